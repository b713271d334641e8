"""Makes up requests for a study that gives none."""

import math
from collections.abc import Sequence

import numpy as np

from autotune.data.rows import Rows
from autotune.model.signature import Tensor

GENERATED_ROWS = 256
GENERATED_LENGTH = 16
MOST_GENERATED_VALUES = 2**23  # for each input


def generate_rows(inputs: Sequence[Tensor], seed: int) -> Rows:
    """Make random requests. Integers are 0 or 1, valid as any kind of id; masks are all ones."""
    random = np.random.default_rng(seed)
    arrays, shapes = {}, {}
    for tensor in [tensor for tensor in inputs if not tensor.optional] or inputs:
        first, *sizes = (GENERATED_LENGTH if size < 0 else size for size in tensor.shape)
        shapes[tensor] = (first if tensor.lengthwise else abs(tensor.shape[0]), *sizes)
    fitting = MOST_GENERATED_VALUES // max(1, *map(math.prod, shapes.values()))
    for tensor, row in shapes.items():
        shape = (min(GENERATED_ROWS, max(2, fitting)), *row)
        if tensor.datatype == "BYTES":
            values = np.full(shape, b"text")
        elif "mask" in tensor.name.lower():
            values = np.ones(shape, tensor.dtype)
        elif tensor.dtype.kind in "biu":
            values = random.integers(0, 2, shape).astype(tensor.dtype)
        else:
            values = random.random(shape, np.float32).astype(tensor.dtype)
        arrays[tensor.name] = values
    return Rows.of("generated", arrays)
