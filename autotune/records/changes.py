"""What is worked out from stored runs: comparisons, a night's outcome, and a report's insights."""

from dataclasses import dataclass
from typing import Any, Literal

from autotune.records.base import Record
from autotune.records.decision import Decision
from autotune.records.deployment import Hold
from autotune.records.objectives import OBJECTIVES
from autotune.records.proof import Gain
from autotune.records.run import Run
from autotune.records.trial import Trial

Outcome = Literal["better", "same", "worse", "unknown"]


class Difference(Record):
    """How two configs differ on one objective."""

    objective: str
    before: float | None
    now: float | None
    noise: float | None
    outcome: Outcome
    gain: Gain | None = None  # where it was judged by a ratio from interleaved rounds
    too_noisy: bool = False  # its outcome is "same" only because the noise could hide much


class Change(Record):
    """One condition that differs between two runs."""

    key: str
    before: Any
    now: Any
    comparable: bool  # the runs can still be compared


class Comparison(Record):
    run: Run
    against: Run
    outcome: Outcome  # unknown where the runs cannot be compared
    differences: tuple[Difference, ...]  # between the two winners
    changes: tuple[Change, ...]

    @property
    def unclear(self) -> list[Difference]:
        """The differences that could have decided the outcome, had they been less noisy."""
        pick = "throughput" if OBJECTIVES[self.run.pick].by_rate else self.run.pick
        deciding = (each for each in self.differences if each.objective in (pick, "quality"))
        return [each for each in deciding if each.too_noisy and self.outcome == "same"]

    @property
    def joined(self) -> list[Trial]:
        return _only(self.run, self.against)

    @property
    def left(self) -> list[Trial]:
        return _only(self.against, self.run)


def _only(run: Run, other: Run) -> list[Trial]:
    return [t for t in run.front if all(t.config != rival.config for rival in other.front)]


class Night(Record):
    """What a nightly run did for one study."""

    study: str
    action: Literal["exported", "kept", "failed"]
    reason: str
    exit_code: int = 0
    run: Run | None = None
    comparison: Comparison | None = None
    challenger: Trial | None = None
    path: str | None = None  # the deployed model's folder
    diff: str | None = None  # between the exported config and the one that it replaced
    warnings: tuple[str, ...] = ()
    seconds: float = 0.0
    hold: Hold | None = None
    dry_run: bool = False
    would_export: bool = False  # in a dry run
    concerns: tuple[str, ...] = ()  # what a person should look at, though the study did not fail

    @property
    def attention(self) -> tuple[str, ...]:
        """Why this night needs a person. It is empty if it does not."""
        failure = (self.reason,) if self.action == "failed" else ()
        return tuple(dict.fromkeys((*failure, *self.concerns)))


@dataclass(frozen=True)
class Effect:
    """One knob's effect, as shown by two trials at different values of it."""

    knob: str
    worse: Trial
    better: Trial
    values: tuple[str, str]  # the worse one's, and the better one's
    alone: bool  # they differ in nothing else

    @property
    def factor(self) -> float:
        return (self.better.limit_rps or 0) / (self.worse.limit_rps or 1)


class Explanation(Record):
    """Why a run chose as it did, in sentences."""

    winner: tuple[str, ...]
    limited_by: Literal["compute", "queueing", "client", "memory", "budget", "soak"] | None
    limit: str | None
    rivals: dict[int, str]  # by trial, why it did not win
    skipped: tuple[str, ...]


@dataclass(frozen=True)
class Insights:
    run: Run
    trials: list[Trial]
    reasons: dict[int, str]  # by trial, why it is not on the front
    effects: list[Effect]  # the largest first
    findings: list[str]
    history: list[tuple[Run, list[Change]]]  # oldest first, each with its changes of conditions
    explanation: Explanation
    decisions: list[Decision]  # in the order in which they were made
