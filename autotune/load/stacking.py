"""Builds single requests that carry a whole batch, so that a batch of an exact size can run."""

from dataclasses import dataclass

import numpy as np

from autotune.data.rows import Rows
from autotune.load.transport import Wire
from autotune.study.arrays import Array

Tensors = dict[str, Array]


@dataclass(frozen=True)
class Stacker:
    """Encodes the workload's rows of the commonest, the largest and the smallest shape."""

    wire: Wire
    model: str
    usual: Tensors
    longest: Tensors
    shortest: Tensors

    def batch(self, rows: int, longest: bool = False) -> bytes:
        """Encode one request that is a batch of `rows` copies of the usual or longest row."""
        row = self.longest if longest else self.usual
        stacked = {name: np.repeat(tensor[:1], rows, axis=0) for name, tensor in row.items()}
        return self.wire.encode(self.model, stacked)

    def extremes(self) -> list[bytes]:
        """Encode the longest request and the shortest, or neither if all have one size."""
        if self.longest is self.shortest:
            return []
        return [self.wire.encode(self.model, row) for row in (self.longest, self.shortest)]


def make_stacker(wire: Wire, model: str, workload: Rows) -> Stacker:
    sizes = np.sum([workload.row_sizes(name) for name in workload.columns], axis=0)
    _, first_rows, counts = np.unique(sizes, return_index=True, return_counts=True)
    picks = (first_rows[counts.argmax()], first_rows[-1], first_rows[0])
    requests = {row: workload.request(int(row)) for row in set(picks)}
    return Stacker(wire, model, *(requests[row] for row in picks))
