"""What the shapes of a study's requests mean for batching."""

from dataclasses import replace

import numpy as np

from autotune.data.rows import Rows
from autotune.data.sets import DataSets
from autotune.errors import BadInput
from autotune.model import pbtxt
from autotune.model.source import Model, Padding


def most_carried(model: Model, data: DataSets) -> int:
    """Return the most rows that any one request carries as its own batch."""
    sets = (data.workload, *data.scored)
    carried = (shape[0] for rows in sets for name in rows.columns for shape in rows.shapes(name))
    return max(carried) if model.config.max_batch_size else 1


def mean_carried(model: Model, workload: Rows) -> int:
    if not model.config.max_batch_size:
        return 1
    sample = map(workload.request, range(min(len(workload), 256)))
    return round(np.mean([len(next(iter(request.values()), [0])) for request in sample]))


def with_room(model: Model, carried: int, place: str) -> Model:
    """Raise a max_batch_size that we chose to fit one request's rows. Never raise the user's."""
    if carried <= max(1, limit := model.config.max_batch_size):
        return model
    if model.graph is None or (model.path / "config.pbtxt").exists():
        cause = f"a request carries {carried} rows, and max_batch_size is {limit}"
        raise BadInput(place, cause, "raise that in config.pbtxt, or send smaller requests")
    config = pbtxt.copy(model.config)
    config.max_batch_size = carried
    return replace(model, config=config)


def with_padding(model: Model, data: DataSets) -> Model:
    """Note on a model whether its sequences may be cut or padded, and how its requests come."""
    rows, declared = data.workload, model.graph.inputs if model.graph else model.inputs
    masks = [t for t in declared if len(t.shape) == 2 and "mask" in t.name.lower()]
    masks = [t for t in masks if "pad" not in t.name.lower() and t.name in rows.columns]
    if len(masks) != 1 or not model.convertible:
        return model
    mask, length = masks[0].name, masks[0].shape[1]
    longest = max(shape[-1] for each in (rows, *data.scored) for shape in each.shapes(mask))
    follows = any(size in (-1, longest) for tensor in model.outputs for size in tensor.shape[1:2])
    if follows or (length > 0 and not model.graph):
        return model
    is_sent = any(not rows.request(row)[mask][:, -1].any() for row in range(min(len(rows), 256)))
    fixed = tuple(t.name for t in declared if length > 0 and t.shape[1:2] == (length,))
    return replace(model, padding=Padding(mask, longest, is_sent, fixed))


def lengths_vary(workload: Rows) -> bool:
    return any(len({shape[1:] for shape in workload.shapes(name)}) > 1 for name in workload.columns)


def can_pad(model: Model) -> bool:
    """Say whether requests can be padded with zeros, because a mask, padded too, hides them."""
    free = [tensor for tensor in model.inputs if -1 in tensor.shape[1:]]
    sequences = all(-1 not in t.shape[2:] and t.datatype != "BYTES" for t in free)
    masks = (t for t in free if len(t.shape) == 2 and "mask" in t.name.lower())
    # A padding mask is 1 where it hides, so zeros would show what they add.
    return sequences and any("pad" not in tensor.name.lower() for tensor in masks)
