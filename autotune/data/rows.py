"""Holds requests and their labels: all of a file's rows, or a choice of them in any order."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from autotune.data.column import ABSENT, Column, column_of
from autotune.study.arrays import Array


@dataclass(frozen=True)
class Rows:
    source: str
    columns: dict[str, Column]
    positions: Array  # where each row is in the columns
    labels: Array | None = None
    groups: Array | None = None  # each row's value of quality.slice_by
    lines: Array | None = None  # the line number of each position, if the file has lines
    notes: tuple[str, ...] = ()
    sequences: Array | None = None  # each row's sequence number; a sequence's rows are adjacent

    @classmethod
    def of(cls, source: str, arrays: Mapping[str, Array]) -> Self:
        """Make rows from arrays: `arrays[name][i]` is request i's tensor, batch axis included."""
        columns = {name: column_of(array) for name, array in arrays.items()}
        return cls(source, columns, np.arange(len(next(iter(arrays.values())))))

    def __len__(self) -> int:
        return len(self.positions)

    def request(self, row: int) -> dict[str, Array]:
        found = {name: column[self.positions[row]] for name, column in self.columns.items()}
        return {name: tensor for name, tensor in found.items() if tensor is not None}

    def shapes(self, name: str) -> list[tuple[int, ...]]:
        """List the shapes that an input has in these rows, the commonest first."""
        column = self.columns[name]
        kinds = np.frombuffer(column.kinds, np.int32)[self.positions]
        counts = np.bincount(kinds[kinds != ABSENT], minlength=len(column.shapes))
        return [column.shapes[kind] for kind in np.argsort(-counts, kind="stable") if counts[kind]]

    def row_sizes(self, name: str) -> Array:
        """Count the values that each row has for an input, its first axis apart; 0 if absent."""
        column = self.columns[name]
        sizes = np.array([*(math.prod(shape[1:]) for shape in column.shapes), 0])  # ABSENT is -1
        return np.take(sizes, np.frombuffer(column.kinds, np.int32)[self.positions])

    def take(self, rows: Array | slice) -> Self:
        names = ("positions", "labels", "groups", "sequences")
        kept = {name: a[rows] for name in names if (a := getattr(self, name)) is not None}
        return replace(self, **kept)

    def place(self, row: int) -> str:
        at = self.positions[row]
        where = f"row {at}" if self.lines is None else f"line {self.lines[at]}"
        return f"{where} of {self.source}"

    def shuffled(self, seed: int) -> Self:
        """Return the rows in a random order, keeping the steps of each sequence together."""
        random = np.random.default_rng(seed)
        if self.sequences is None:
            return self.take(random.permutation(len(self)))
        places = random.permutation(self.sequences.max() + 1)[self.sequences]
        return self.take(np.argsort(places, kind="stable"))

    def starts(self) -> Array:
        """Return the index of each sequence's first row; without sequences, of every row."""
        if self.sequences is None:
            return np.arange(len(self))
        return np.flatnonzero(np.diff(self.sequences, prepend=-1))

    def not_finite(self) -> list[int]:
        """List the indices of some of the rows that hold NaN or an infinity."""
        odd = [position for column in self.columns.values() for position in column.not_finite]
        return list(map(int, np.flatnonzero(np.isin(self.positions, odd))))

    def keys(self) -> Array:
        """Return a hash of each row's inputs, by which equal rows can be found."""

        def key(position: int) -> int:
            data = b"|".join(column.raw(position) for column in self.columns.values())
            return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest())

        return np.fromiter(map(key, self.positions), np.uint64, len(self))

    @property
    def hash(self) -> str:
        state = hashlib.sha256(b"".join(column.hash for column in self.columns.values()))
        arrays = self.positions, self.labels, self.groups, self.sequences
        for array in (a for a in arrays if a is not None):
            state.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
        return state.hexdigest()
