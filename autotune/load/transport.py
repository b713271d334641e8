"""The seam between the generator and a protocol."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol


@dataclass
class Ledger:
    """What became of each request, by index. Flat lists, so that the hot loop builds nothing."""

    ended: list[float]  # perf_counter() at the answer or the error; 0 until then
    errors: dict[int, str] = field(default_factory=dict)
    rejected: set[int] = field(default_factory=set)  # errors by which a full queue sheds load
    answers: dict[int, bytes] | None = None  # give a dict to keep them


class Transport(Protocol):
    """Sends requests encoded beforehand. Nothing here blocks but `wait`, and nothing raises
    because of the server: each request ends in the ledger, exactly once."""

    ledger: Ledger
    in_flight: int
    capacity: int  # the most that may be in flight

    def send(self, index: int, payload: bytes) -> None: ...

    def wait(self, seconds: float) -> None:
        """Returns when something arrives, or after that long."""

    def abandon(self, index: int, reason: str) -> None: ...

    def close(self) -> None: ...


Payloads = Sequence[bytes]
