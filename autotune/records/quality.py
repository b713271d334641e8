"""How a variant's answers compare with the baseline's."""

from typing import Literal

from autotune.records.base import Record
from autotune.records.policy import MEASURE

Verdict = Literal["pass", "inconclusive", "fail", "unchecked"]


class Score(Record):
    score: float | None
    delta: float | None


class BatchedCheck(Record):
    """A variant's quality under concurrent load, when real batches form."""

    largest_batch: int
    rows: int
    score: float | None = None
    delta: float | None = None
    verdict: Verdict = "unchecked"
    deciding_slice: str | None = None


class Slice(Record):
    """The quality on one group of quality.slice_by, which is unchecked if it has too few rows."""

    rows: int
    score: float | None = None
    delta: float | None = None
    interval: tuple[float, float] | None = None
    max_drop: float | None = None
    verdict: Verdict = "unchecked"


class Quality(Record):
    metric: str | None = None
    higher_is_better: bool = True
    score: float | None = None
    delta: float | None = None
    interval: tuple[float, float] | None = None
    max_drop: float | None = None
    rows: int | None = None
    verdict: Verdict = "unchecked"
    rows_to_decide: int | None = None
    report: dict[str, Score] = {}
    batched: BatchedCheck | None = None
    slices: dict[str, Slice] = {}
    from_run: int | None = None  # an earlier run that scored it; never so for a confirmed trial
    deciding_slice: str | None = None  # the one whose verdict is worse than the whole set's

    @property
    def is_checked_in_batches(self) -> bool:
        """Say whether it has had the whole check under batching, and not only a brief one."""
        due = min(self.rows or 0, MEASURE.batched_rows)
        return self.batched is not None and self.batched.rows >= due

    @property
    def gain(self) -> float:
        """Return the change in score from the baseline's, signed so that more is better."""
        return (self.delta or 0.0) * (1 if self.higher_is_better else -1)
