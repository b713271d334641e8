"""What a run asks of its search."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from autotune.records import Config, Trial


@dataclass(frozen=True)
class Proposal:
    trial: Trial
    code: str  # why this one: a code of the search phase in records/decision.py


class Searcher(Protocol):
    def propose(self, trials: Sequence[Trial], pending: Sequence[Config] = ()) -> Proposal | None:
        """Return the next trial, or None if nothing is worth trying now. Results of other workers'
        `pending` configs may reopen the search."""

    def rate_to_beat(self, trial: Trial, trials: Sequence[Trial]) -> float:
        """Return the limit that this trial must pass to join the front."""

    def untried(self, trials: Sequence[Trial]) -> list[Config]:
        """List the unmeasured configs that might still change the answer."""
