"""Collects a variant's outputs on an evaluation set, on disk while their rows have one shape."""

import tempfile
from collections.abc import Iterator
from typing import IO

import numpy as np

from autotune.quality.outputs import Outputs, joined
from autotune.study.arrays import Array

BLOCK_BYTES = 2**24


class Spool:
    def __init__(self) -> None:
        self._files: dict[str, IO[bytes]] = {}
        self._parts: dict[str, list[Array]] = {}

    def add(self, outputs: Outputs) -> None:
        for name, rows in outputs.items():
            parts = self._parts.setdefault(name, [])
            if not parts and rows.dtype.kind != "O" and rows.size:
                self._files[name] = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            first = parts[0] if parts else rows
            alike = rows.shape[1:] == first.shape[1:] and rows.dtype == first.dtype
            if name in self._files and alike:
                rows.tofile(self._files[name])
                shape = (len(rows) + sum(map(len, parts)), *rows.shape[1:])
                parts[:] = [np.memmap(self._files[name], rows.dtype, "r", shape=shape)]
            else:
                self._files.pop(name, None)
                parts.append(rows)

    @property
    def outputs(self) -> Outputs:
        return {
            name: parts[0] if len(parts) == 1 else joined([{name: p} for p in parts])[name]
            for name, parts in self._parts.items()
        }


def blocks(rows: Array) -> Iterator[slice]:
    step = max(1, BLOCK_BYTES // max(1, rows[:1].nbytes))
    return (slice(start, start + step) for start in range(0, len(rows), step))
