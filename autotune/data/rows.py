"""Rows of a data file, fitted to a model's inputs."""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from autotune.data.npz import read_npz
from autotune.errors import BadInput, suggest
from autotune.model.signature import Tensor
from autotune.study.arrays import Array

READERS: dict[str, Callable[[Path], dict[str, Array]]] = {".npz": read_npz}
GENERATED_ROWS = 256
GENERATED_LENGTH = 16
MOST_GENERATED_VALUES = 2**23  # for each input


@dataclass(frozen=True)
class Rows:
    """`inputs[name][i]` is the tensor that request i carries, batch axis included."""

    source: str
    inputs: dict[str, Array]
    labels: Array | None = None
    positions: Array | None = None  # of each row in the file, when rows were picked

    def __len__(self) -> int:
        return len(next(iter(self.inputs.values())))

    def request(self, row: int) -> dict[str, Array]:
        return {name: array[row] for name, array in self.inputs.items()}

    def take(self, rows: Array | slice) -> "Rows":
        labels = None if self.labels is None else self.labels[rows]
        positions = np.arange(len(self)) if self.positions is None else self.positions
        inputs = {name: array[rows] for name, array in self.inputs.items()}
        return Rows(self.source, inputs, labels, positions[rows])

    def place(self, row: int) -> str:
        return f"row {row if self.positions is None else self.positions[row]} of {self.source}"

    def shuffled(self, seed: int) -> "Rows":
        return self.take(np.random.default_rng(seed).permutation(len(self)))

    def not_finite(self) -> list[int]:
        """The rows that hold NaN or an infinity."""
        floats = (a.reshape(len(a), -1) for a in self.inputs.values() if a.dtype.kind == "f")
        return sorted({int(row) for a in floats for row in np.flatnonzero(~np.isfinite(a).all(1))})

    def keys(self) -> list[bytes]:
        """Equal for rows with equal inputs."""
        return [_digest(list(self.request(row).values())) for row in range(len(self))]

    @property
    def hash(self) -> str:
        labels = [] if self.labels is None else [self.labels]
        return _digest([*self.inputs.values(), *labels]).hex()


def _digest(arrays: list[Array]) -> bytes:
    state = hashlib.sha256()
    for array in arrays:
        state.update(f"{array.dtype}{array.shape}".encode())
        state.update(array.tobytes())
    return state.digest()


def read_rows(
    path: Path, inputs: Sequence[Tensor], place: str, labels: str | None = None, labels_at: str = ""
) -> Rows:
    if not path.is_file():
        raise BadInput(place, f"there is no file {path}", "give its path from the study's folder")
    reader = READERS.get(path.suffix.lower())
    if reader is None:
        fix = f"save the data as {' or '.join(READERS)}, one array per model input"
        raise BadInput(place, f"{path.name} is in a format that this version cannot read", fix)
    try:
        arrays = reader(path)
    except OSError as error:
        raise BadInput(place, f"cannot read {path}: {error}", "make it readable") from None

    for tensor in inputs:
        if tensor.name not in arrays and not tensor.optional:
            cause = f"{path.name} has no array for the model's input '{tensor.name}'"
            fix = f"name one array after each input; the file has: {', '.join(arrays) or 'none'}"
            raise BadInput(place, cause, fix)
    if labels is not None and labels not in arrays:
        raise BadInput(labels_at, f"{path.name} has no array '{labels}'", suggest(labels, arrays))
    present = [tensor for tensor in inputs if tensor.name in arrays]
    used = [tensor.name for tensor in present] + ([] if labels is None else [labels])
    counts = {name: len(arrays[name]) if arrays[name].ndim else 0 for name in used}
    if not present or len(set(counts.values())) != 1 or 0 in counts.values():
        found = ", ".join(f"'{name}' has {count}" for name, count in counts.items()) or "none"
        fix = "give each array one row per request, and at least one"
        raise BadInput(place, f"the row counts in {path.name} do not work: {found}", fix)

    fitted = {}
    for tensor in present:
        where = f"{place}: {path.name}, array '{tensor.name}'"
        fitted[tensor.name] = _cast(_shape(arrays[tensor.name], tensor, where), tensor, where)
    return Rows(path.name, fitted, None if labels is None else arrays[labels])


def _shape(array: Array, tensor: Tensor, place: str) -> Array:
    row = array.shape[1:]
    for shape in (row, (1, *row), *([(1, 1)] if not row else [])):
        if tensor.fits(shape) and 0 not in shape:
            return array.reshape(len(array), *shape)
    wanted = tensor.shape[1:] if tensor.shape[0] in (1, -1) else tensor.shape
    sizes = ", ".join(["rows", *("any" if size < 0 else str(size) for size in wanted)])
    cause = f"its rows have the shape {list(row)}, and the model takes {list(wanted)}"
    raise BadInput(place, cause, f"save it with the shape ({sizes})")


def _cast(array: Array, tensor: Tensor, place: str) -> Array:
    is_text = array.dtype.kind in "SU"
    if is_text != (tensor.datatype == "BYTES") or array.dtype.kind not in "SUbiuf":
        cause = f"it holds {'text' if is_text else array.dtype}; the model takes {tensor.datatype}"
        raise BadInput(place, cause, "save the values that the model takes, after any tokenizer")
    if is_text:
        return np.char.encode(array, "utf-8") if array.dtype.kind == "U" else array
    with np.errstate(all="ignore"):
        cast = array.astype(tensor.dtype, copy=False)
    exact = tensor.dtype.kind in "biu"
    changed = cast != array if exact else np.isfinite(array) & ~np.isfinite(cast)
    if changed.any():
        at = tuple(np.argwhere(changed)[0])
        cause = f"row {at[0]} holds {array[at]}, which does not fit the model's {tensor.datatype}"
        raise BadInput(place, cause, f"correct the value, and save the array as {tensor.dtype}")
    return cast


def generate_rows(inputs: Sequence[Tensor], seed: int) -> Rows:
    """Whole numbers are 0 or 1, valid as any kind of id, and masks are all ones."""
    random = np.random.default_rng(seed)
    arrays = {}
    shapes = {
        tensor: (
            abs(tensor.shape[0]),
            *(GENERATED_LENGTH if n < 0 else n for n in tensor.shape[1:]),
        )
        for tensor in [tensor for tensor in inputs if not tensor.optional] or inputs
    }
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
    return Rows("generated", arrays)
