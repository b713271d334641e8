"""Reads NumPy's .npy files and .npz archives, a few rows at a time. Nothing is ever unpickled."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np

from autotune.data.formats.chunk import CHUNK_BYTES, Chunk, Wanted, plain_name
from autotune.errors import BadInput
from autotune.study.arrays import Array

NPY: Any = np.lib.format
DAMAGE = (ValueError, EOFError, TokenError, RuntimeError, zipfile.BadZipFile, zlib.error)
MOST_ROWS_AT_ONCE, MOST_BYTES_AT_ONCE = 2**16, 2**31


class _NpyFile:
    def __init__(self, file: IO[bytes], name: str, path: Path) -> None:
        self._file, self._name, self._path, self._at = file, name, path, 0
        self._whole: Array | None = None
        try:
            first = NPY.read_magic(file) == (1, 0)
            header = NPY.read_array_header_1_0 if first else NPY.read_array_header_2_0
            self.shape, self._fortran_order, self._dtype = header(file)
        except DAMAGE as error:
            raise self._damaged(error) from None
        self.rows = self.shape[0] if self.shape else 0
        self.is_pickled = self._dtype.hasobject
        self.row_bytes = math.prod(self.shape[1:]) * self._dtype.itemsize

    def read(self, rows: int) -> Array:
        if self.is_pickled:
            cause = f"'{self._name}' holds Python objects, and reading those could run code"
            fix = "save numbers in rows of one shape, and text as dtype=str; or use JSON Lines"
            raise BadInput(self._path, cause, fix)
        if not self._fortran_order:
            return self._next(rows).reshape(rows, *self.shape[1:])
        if self._whole is None:  # each row is spread over the whole file, so read it all
            self._whole = self._next(self.rows).reshape(self.shape, order="F")
        self._at += rows
        return self._whole[self._at - rows : self._at]

    def _next(self, rows: int) -> Array:
        if rows * self.row_bytes > MOST_BYTES_AT_ONCE:
            cause = f"'{self._name}' can only be read in pieces of over 2 GB"
            raise BadInput(self._path, cause, "save it in C order, with a row for each request")
        try:
            data = self._file.read(rows * self.row_bytes)
            if len(data) < rows * self.row_bytes:
                raise EOFError("it is cut short")
            return np.frombuffer(data, self._dtype)
        except DAMAGE as error:
            raise self._damaged(error) from None

    def _damaged(self, error: Exception) -> BadInput:
        cause = f"the array '{self._name}' is damaged: {error}"
        return BadInput(self._path, cause, "write it again with numpy.save or numpy.savez")


def read_npz(path: Path, wanted: Wanted) -> Iterator[Chunk]:
    fix = "write it with numpy.savez(FILE, NAME=array, ...)"
    with ExitStack() as stack:
        try:
            archive = stack.enter_context(zipfile.ZipFile(path))
            members = {n[:-4]: archive.open(n) for n in archive.namelist() if n.endswith(".npy")}
        except DAMAGE:
            raise BadInput(path, "this is not an .npz archive, or it is cut short", fix) from None
        streams = {name: _NpyFile(file, name, path) for name, file in members.items()}
        yield from _chunks(streams, path, wanted)


def read_npy(path: Path, wanted: Wanted) -> Iterator[Chunk]:
    """Read a .npy file as a model's one input, and other named columns from files beside it."""
    needed = [tensor.name for tensor in wanted.inputs if not tensor.optional]
    if len(needed) > 1:
        cause = f"a .npy file holds one array, and the model has {len(needed)} inputs"
        raise BadInput(path, cause, "use numpy.savez, with an array named after each")
    files = {(needed or [wanted.inputs[0].name])[0]: path}
    for name in wanted.others:
        if (beside := path.parent / f"{name.removesuffix('.npy')}.npy").is_file():
            files[name] = beside
    with ExitStack() as stack:
        streams = {n: _NpyFile(stack.enter_context(f.open("rb")), n, f) for n, f in files.items()}
        yield from _chunks(streams, path, wanted)


def _chunks(streams: dict[str, _NpyFile], path: Path, wanted: Wanted) -> Iterator[Chunk]:
    names = wanted.names
    counts = {name: stream.rows for name, stream in streams.items() if plain_name(name) in names}
    rows = max(counts.values(), default=max((s.rows for s in streams.values()), default=0))
    if set(counts.values()) - {rows} or not rows:
        found = ", ".join(f"'{name}' has {count}" for name, count in counts.items()) or "none"
        fix = "give each array one row per request, and at least one"
        raise BadInput(path, f"its row counts do not work: {found}", fix)
    # An archive may also hold what is not a column, such as the names of the classes.
    columns = {name for name, s in streams.items() if s.rows == rows and not s.is_pickled}
    used = {name: s for name, s in streams.items() if name in counts or name in columns}
    width = max(1, sum(stream.row_bytes for stream in used.values()))
    step = min(MOST_ROWS_AT_ONCE, max(1, CHUNK_BYTES // width))
    for start in range(0, rows, step):
        count = min(step, rows - start)
        yield Chunk({name: stream.read(count) for name, stream in used.items()}, count)
