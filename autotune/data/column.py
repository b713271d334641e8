"""Keeps one input's tensors on disk, so that a data set may be larger than memory."""

import hashlib
import os
import tempfile
import weakref
from array import array

import numpy as np
from tritonclient.utils import deserialize_bytes_tensor, serialize_byte_tensor

from autotune.study.arrays import Array

ABSENT = -1


class Column:
    """Holds one input's tensor for each row. Shapes may differ, and a row may have no tensor."""

    def __init__(self, dtype: np.dtype[np.generic]) -> None:
        self.dtype, self._is_text = dtype, dtype.kind == "O"
        self.shapes: list[tuple[int, ...]] = []
        self.kinds = array("i")  # for each row, the index of its shape, or ABSENT
        self.not_finite: list[int] = []  # the first few rows that hold NaN or an infinity
        self._ends, self._state = array("q", [0]), hashlib.sha256(str(dtype).encode())
        self._descriptor, path = tempfile.mkstemp(prefix="autotune-")
        os.unlink(path)  # noqa: PTH108
        weakref.finalize(self, os.close, self._descriptor)

    def __getitem__(self, row: int) -> Array | None:
        if self.kinds[row] == ABSENT:
            return None
        data = self.raw(row)
        flat = deserialize_bytes_tensor(data) if self._is_text else np.frombuffer(data, self.dtype)
        return np.reshape(flat, self.shapes[self.kinds[row]])

    def raw(self, row: int) -> bytes:
        return os.pread(self._descriptor, self._ends[row + 1] - self._ends[row], self._ends[row])

    @property
    def hash(self) -> bytes:
        layout = repr(self.shapes).encode() + self.kinds.tobytes()
        return hashlib.sha256(self._state.digest() + layout).digest()

    def skip(self, rows: int) -> None:
        self.kinds.extend([ABSENT] * rows)
        self._ends.extend([self._ends[-1]] * rows)

    def extend(self, rows: Array) -> None:
        """Append rows that all have one shape."""
        if rows.shape[1:] not in self.shapes:
            self.shapes.append(rows.shape[1:])
        if rows.dtype.kind == "f" and len(self.not_finite) < 100:
            odd = np.flatnonzero(~np.isfinite(rows.reshape(len(rows), -1)).all(axis=1))
            self.not_finite += (odd[:100] + len(self.kinds)).tolist()
        if self._is_text:
            parts = [serialize_byte_tensor(row).item() for row in rows]
            data, sizes = b"".join(parts), list(map(len, parts))
        else:
            data, sizes = rows.tobytes(), [rows[0].nbytes] * len(rows)
        self.kinds.extend([self.shapes.index(rows.shape[1:])] * len(rows))
        self._ends.extend((self._ends[-1] + np.cumsum(sizes)).tolist())
        self._state.update(data)
        with open(self._descriptor, "ab", closefd=False) as file:
            file.write(data)


def column_of(rows: Array) -> Column:
    column = Column(np.dtype(object) if rows.dtype.kind in "SO" else rows.dtype)
    column.extend(rows)
    return column
