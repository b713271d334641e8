"""What a run tells whoever is watching it."""

from dataclasses import dataclass
from typing import Protocol

from autotune.records.trial import Trial


@dataclass(frozen=True)
class Status:
    activity: str
    trial: Trial | None  # the one in hand
    best: Trial | None
    seconds_left: float | None  # None where another process keeps the time


class Progress(Protocol):
    """Called between probes only: drawing during one would delay its requests."""

    def show(self, status: Status) -> None: ...

    def ended(self, status: Status) -> None:
        """The trial in hand has been measured or confirmed, and stored."""

    def note(self, words: str) -> None: ...


class Silent:
    def show(self, status: Status) -> None: ...

    def ended(self, status: Status) -> None: ...

    def note(self, words: str) -> None: ...
