"""Holds requests and their labels: all of a file's rows, or a choice of them in any order."""

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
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
    slices: Array | None = None  # each row's value of quality.slice_by
    lines: Array | None = None  # the line number of each position, if the file has lines
    notes: tuple[str, ...] = ()
    sequences: Array | None = None  # each row's sequence number; a sequence's rows are adjacent
    groups: Array | None = None  # each row's number by quality.group_by, adjacent once shuffled
    cells: Mapping[str, Array] = field(default_factory=dict)  # other columns, by position
    paired: dict[str, Column] | None = None  # the inputs for each row's second text
    # For preprocess.serve: the texts or files that the inputs were made of, and the second texts.
    raw: dict[str, Column] = field(default_factory=dict)
    raw_paired: dict[str, Column] | None = None
    class_names: tuple[str, ...] = ()  # that the labels were numbered by
    features: tuple[str, ...] = ()  # the columns that made up one input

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
        names = ("positions", "labels", "slices", "sequences", "groups")
        kept = {name: a[rows] for name in names if (a := getattr(self, name)) is not None}
        return replace(self, **kept)

    def cell(self, name: str) -> Array:
        """Return each row's value in a column that was kept beside the inputs."""
        return np.asarray(self.cells[name][self.positions])

    @property
    def unlabelled(self) -> Self:
        """Return the rows as requests alone."""
        return replace(self, labels=None, slices=None, groups=None, cells={}, paired=None)

    @property
    def second(self) -> Self:
        """Return the requests for the second text of each pair."""
        assert self.paired
        return replace(self.unlabelled, columns=self.paired)

    @property
    def as_raw(self) -> Self:
        """Return the same rows, with their texts or files as the requests."""
        return replace(self, columns=self.raw, paired=self.paired and self.raw_paired)

    def place(self, row: int) -> str:
        at = self.positions[row]
        where = f"row {at}" if self.lines is None else f"line {self.lines[at]}"
        return f"{where} of {self.source}"

    def shuffled(self, seed: int) -> Self:
        """Return the rows in a random order, keeping each sequence and each group together."""
        random = np.random.default_rng(seed)
        if self.sequences is None:
            rows = self.take(random.permutation(len(self)))
        else:
            rows = self.take(_together(self.sequences, random))
        return rows if rows.groups is None else rows.take(_together(rows.groups, random))

    def cut(self, count: int) -> int:
        """Return the least number of first rows, from `count` up, that splits no group and no
        sequence."""
        starts = self.starts() if self.groups is None else _starts(self.groups)
        return int(np.append(starts, len(self))[np.searchsorted(starts, count)])

    def starts(self) -> Array:
        """Return the index of each sequence's first row; without sequences, of every row."""
        if self.sequences is None:
            return np.arange(len(self))
        return _starts(self.sequences)

    def not_finite(self) -> list[int]:
        """List the indices of some of the rows that hold NaN or an infinity."""
        odd = [position for column in self.columns.values() for position in column.not_finite]
        return list(map(int, np.flatnonzero(np.isin(self.positions, odd))))

    def keys(self) -> Array:
        """Return a hash of each row's inputs, by which equal rows can be found."""

        def key(position: int) -> int:
            data = b"|".join(column.raw(position) for column in self._every_column)
            return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest())

        return np.fromiter(map(key, self.positions), np.uint64, len(self))

    @property
    def _every_column(self) -> list[Column]:
        return [*self.columns.values(), *(self.paired or {}).values()]

    @property
    def hash(self) -> str:
        state = hashlib.sha256(b"".join(column.hash for column in self._every_column))
        arrays = self.positions, self.labels, self.slices, self.sequences, self.groups
        for array in (a for a in (*arrays, *self.cells.values()) if a is not None):
            data = _spelt(array) if array.dtype.kind == "O" else array.tobytes()
            state.update(f"{array.dtype}{array.shape}".encode() + data)
        return state.hexdigest()


def _starts(numbers: Array) -> Array:
    return np.flatnonzero(np.diff(numbers, prepend=-1))


def _together(numbers: Array, random: np.random.Generator) -> Array:
    """Return a random order of the rows' numbers, in which rows of one number keep their order."""
    return np.argsort(random.permutation(numbers.max() + 1)[numbers], kind="stable")


def _spelt(cells: Array) -> bytes:
    """Write out cells of any type. A file is known by its name, since its folder may move."""

    def plain(cell: object) -> object:
        if isinstance(cell, Path):
            return cell.name
        return cell.tolist() if isinstance(cell, np.ndarray) else str(cell)

    return json.dumps(cells.tolist(), default=plain).encode()
