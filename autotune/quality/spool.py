"""Collects a variant's outputs on an evaluation set. All but texts are kept on disk."""

import math
import tempfile
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise

import numpy as np

from autotune.data.cells import as_objects
from autotune.quality.outputs import Outputs, is_ragged
from autotune.study.arrays import Array

BLOCK_BYTES = 2**24


class _Output:
    """Holds one output's rows, which may differ in shape."""

    def __init__(self, dtype: np.dtype[np.generic]) -> None:
        self._dtype, self._shapes = dtype, list[tuple[int, ...]]()
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._texts: list[bytes] = []

    def add(self, rows: Array) -> None:
        for block in (row[None] for row in rows) if is_ragged(rows) else [rows]:
            self._shapes += [block.shape[1:]] * len(block)
            if self._dtype.kind == "O":
                self._texts += block.flat
            else:
                block.astype(self._dtype, copy=False).tofile(self._file)

    @property
    def rows(self) -> Array:
        ends = np.cumsum([0, *map(math.prod, self._shapes)])
        if self._dtype.kind == "O" or not ends[-1]:
            flat = np.fromiter(self._texts, self._dtype)
        else:
            flat = np.asarray(np.memmap(self._file, self._dtype, "r", shape=(ends[-1],)))
        if len(set(self._shapes)) == 1:
            return flat.reshape(len(self._shapes), *self._shapes[0])
        spans = zip(pairwise(ends), self._shapes, strict=True)
        return as_objects(flat[start:end].reshape(shape) for (start, end), shape in spans)


class Spool:
    def __init__(self) -> None:
        self._outputs: dict[str, _Output] = {}
        self.count = 0

    def add(self, outputs: Outputs) -> None:
        self.__dict__.pop("outputs", None)
        for name, rows in outputs.items():
            if name not in self._outputs:
                self._outputs[name] = _Output((rows[0] if is_ragged(rows) else rows).dtype)
            self._outputs[name].add(rows)
        self.count += len(rows)

    @cached_property
    def outputs(self) -> Outputs:
        return {name: output.rows for name, output in self._outputs.items()}


def blocks(rows: Array) -> Iterator[slice]:
    step = max(1, BLOCK_BYTES // max(1, rows[:1].nbytes))
    return (slice(start, start + step) for start in range(0, len(rows), step))


def paired_blocks(ours: Array, theirs: Array) -> Iterator[tuple[Array, Array]]:
    """Yield two outputs' rows, a few at a time. Where rows differ in shape, that is one."""
    if is_ragged(ours) or is_ragged(theirs):
        for new, old in zip(ours, theirs, strict=True):
            yield np.asarray(new)[None], np.asarray(old)[None]
    else:
        yield from ((ours[at], theirs[at]) for at in blocks(theirs))
