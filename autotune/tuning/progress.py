"""What a run shows on a live display. All else that it has to say goes through `autotune.log`."""

from dataclasses import dataclass

from autotune.records import Trial


@dataclass(frozen=True)
class Status:
    trial: Trial | None  # the one in hand
    best: Trial | None
    seconds_left: float | None  # below 0 past the budget; None where another process keeps it
    comparing: bool = False  # the trial is only taking its turn in a round


class Progress:
    """A live display that shows nothing. It is called between probes, so as to delay no request."""

    def began(self, status: Status) -> None:
        """Show that work on a trial has begun."""

    def ended(self, status: Status) -> None:
        """Show that the trial in hand has been measured or confirmed, and stored."""
