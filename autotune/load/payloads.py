"""Encodes rows as requests, within a bound on memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from autotune.data.rows import Rows
from autotune.load.transport import Wire

MOST_ROTATION_BYTES = 64 * 2**20
MOST_ROTATION_ROWS = 10_000


def encode_rotation(wire: Wire, model: str, rows: Rows) -> list[bytes]:
    """Encode as many of the rows as a probe may keep in memory."""
    fitting = max(1, MOST_ROTATION_BYTES // len(wire.encode(model, rows.request(0))))
    count = min(len(rows), fitting, MOST_ROTATION_ROWS)
    return [wire.encode(model, rows.request(row)) for row in range(count)]


@dataclass(frozen=True)
class OnDemand(Sequence[bytes]):
    """A list that encodes each request as it is read, for when memory matters more than time."""

    length: int
    encode: Callable[[int], bytes]

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: Any) -> Any:
        return self.encode(range(self.length)[index])
