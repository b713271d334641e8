"""Works out the shapes that a TensorRT engine is built for, from the rows that it will meet."""

import statistics
from collections.abc import Mapping, Sequence

import numpy as np

from autotune.data.rows import Rows
from autotune.model.source import Model
from autotune.variants.backend import ShapeProfile


def graph_shape(model: Model, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape in which the graph sees a request's tensor, after any `reshape`."""
    for entry in model.config.input:
        if entry.name == name and entry.HasField("reshape"):
            batch = shape[: model.config.max_batch_size > 0]
            return np.empty(shape, "V0").reshape(*batch, *entry.reshape.shape).shape
    return shape


def shape_profile(model: Model, sets: Sequence[Rows], batch_sizes: Sequence[int]) -> ShapeProfile:
    """Return the range of shapes in `sets`. The optimum is the first set's commonest shape, at the
    middle batch size."""
    assert model.graph is not None
    sizes = sorted({max(1, size) for size in batch_sizes})
    profile: dict[str, dict[str, tuple[int, ...]]] = {"min": {}, "opt": {}, "max": {}}
    for tensor in (tensor for tensor in model.graph.inputs if -1 in tensor.shape):
        sent = (s for rows in sets if tensor.name in rows.columns for s in rows.shapes(tensor.name))
        shapes = [graph_shape(model, tensor.name, shape) for shape in sent]
        axes = list(zip(*shapes, strict=True))
        bounds = {
            "min": (1, tuple(map(min, axes))),
            "opt": (statistics.median_high(sizes), shapes[0]),
            "max": (sizes[-1], tuple(map(max, axes))),
        }
        for bound, (batch, shape) in bounds.items():
            rows = batch if model.config.max_batch_size else shape[0] * batch
            profile[bound][tensor.name] = (rows, *shape[1:])
    return profile


def shapes_text(shapes: Mapping[str, tuple[int, ...]]) -> str:
    return ",".join(f"{name}:{'x'.join(map(str, shape))}" for name, shape in shapes.items())
