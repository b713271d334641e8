"""What a run's trials show beyond their own figures, as worked out for the report."""

from dataclasses import dataclass

from autotune.records.changes import Change
from autotune.records.decision import Decision
from autotune.records.run import Run
from autotune.records.trial import Trial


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


@dataclass(frozen=True)
class Insights:
    run: Run
    trials: list[Trial]
    reasons: dict[int, str]  # by trial, why it is not on the front
    effects: list[Effect]  # the largest first
    findings: list[str]
    history: list[tuple[Run, list[Change]]]  # oldest first, each with its changes of conditions
    decisions: list[Decision]  # in the order in which they were made
