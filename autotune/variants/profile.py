"""The shapes that a TensorRT engine is built for, from the rows that it will meet."""

import statistics
from collections.abc import Sequence

from autotune.data.rows import Rows
from autotune.model.backends import Profile
from autotune.model.source import Model
from autotune.study.arrays import Array


def graph_inputs(model: Model, rows: Rows) -> dict[str, Array]:
    """In the shapes that the graph sees, which are the requests' after any `reshape`."""
    arrays = dict(rows.inputs)
    for entry in model.config.input:
        if entry.HasField("reshape") and entry.name in arrays:
            batch = [1] * (model.config.max_batch_size > 0)
            arrays[entry.name] = arrays[entry.name].reshape(len(rows), *batch, *entry.reshape.shape)
    return arrays


def shape_profile(model: Model, sets: Sequence[Rows], batch_sizes: Sequence[int]) -> Profile:
    """Optimised for the first set, at the middle batch size. Its least batch is always 1."""
    assert model.graph is not None
    seen = [graph_inputs(model, rows) for rows in sets]
    sizes = sorted({max(1, size) for size in batch_sizes})
    profile: dict[str, dict[str, tuple[int, ...]]] = {"min": {}, "opt": {}, "max": {}}
    for tensor in (tensor for tensor in model.graph.inputs if -1 in tensor.shape):
        shapes = [arrays[tensor.name].shape[1:] for arrays in seen if tensor.name in arrays]
        axes = list(zip(*shapes, strict=True))
        bounds = {
            "min": (1, tuple(map(min, axes))),
            "opt": (statistics.median_high(sizes), shapes[0]),
            "max": (sizes[-1], tuple(map(max, axes))),
        }
        for bound, (batch, shape) in bounds.items():
            profile[bound][tensor.name] = (shape[0] * batch, *shape[1:])
    return profile
