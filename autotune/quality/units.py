"""Tells which rows of an evaluation set are independent: not equal, and not of one group."""

from itertools import pairwise

import numpy as np

from autotune.data.rows import Rows
from autotune.study.arrays import Array


class Units:
    """Numbers the first rows, so that those which stand or fall together have one number."""

    def __init__(self, rows: Rows) -> None:
        self._rows, self._keys = rows, np.zeros(0, np.uint64)

    def of_first(self, count: int) -> Array:
        more = self._rows.take(slice(len(self._keys), count)).keys()
        self._keys = np.concatenate([self._keys, more])
        keys, rows = self._keys[:count], self._rows
        together = rows.sequences if rows.groups is None else rows.groups
        if together is None:
            return np.asarray(np.unique(keys, return_inverse=True)[1])
        ends = [*np.flatnonzero(np.diff(together[:count], prepend=-1)), count]
        numbers: dict[frozenset[int], int] = {}  # a group that repeats another is no new one
        groups = (frozenset(keys[start:end].tolist()) for start, end in pairwise(ends))
        return np.repeat([numbers.setdefault(g, len(numbers)) for g in groups], np.diff(ends))
