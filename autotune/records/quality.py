"""How a variant's answers compare with the baseline's."""

from typing import Literal

from autotune.records.base import Record
from autotune.records.policy import MEASURE

Verdict = Literal["pass", "inconclusive", "fail", "unchecked"]


class Score(Record):
    score: float | None
    delta: float | None


class Movement(Record):
    """How far an output lies from the baseline's. It is unchecked where the metric judges it."""

    moved_share: float  # of the rows, in which it changed grossly
    drift: float | None = None  # the length of the change over the length of the output, all told
    verdict: Verdict = "unchecked"
    changed_values: int = 0  # of integers or text, which have no drift
    changed_share: float = 0  # of those that are not 0 on either side


class CollapsedClass(Record):
    """A class of which a variant finds at most half of what the baseline finds."""

    label: str
    baseline_found: int  # in so many independent rows
    found: int
    verdict: Verdict

    def __str__(self) -> str:
        before = f"where the baseline finds {self.baseline_found:,}"
        return f"{self.found:,} of the class '{self.label}', {before}"


class BatchedCheck(Record):
    """A variant's quality under concurrent load, when real batches form."""

    largest_batch: int
    rows: int
    score: float | None = None
    delta: float | None = None
    verdict: Verdict = "unchecked"
    deciding_slice: str | None = None
    cause: str | None = None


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
    independent_rows: int | None = None  # equal rows count once, and so does a group
    missable_share: float | None = None  # a fault in fewer of those could have gone unseen
    flipped_share: float | None = None  # of the answers, whose class is not the baseline's
    outputs: dict[str, Movement] = {}
    collapsed: tuple[CollapsedClass, ...] = ()
    cause: str | None = None  # what makes the verdict worse than the metric's own

    @property
    def rows_words(self) -> str:
        """Say how many rows were scored, and how many independent ones they are worth, if fewer."""
        rows, independent = self.rows or 0, self.independent_rows or self.rows or 0
        worth = f" (worth {independent:,} independent ones)" if independent < 0.9 * rows else ""
        return f"{rows:,} rows{worth}"

    @property
    def worst_verdict(self) -> Verdict:
        """Return the verdict, which is no pass unless it is one under batching too."""
        return self.batched.verdict if self.batched and self.verdict == "pass" else self.verdict

    @property
    def is_checked_in_batches(self) -> bool:
        """Say whether it has had the whole check under batching, and not only a brief one."""
        due = min(self.rows or 0, MEASURE.batched_rows)
        return self.batched is not None and self.batched.rows >= due

    @property
    def gain(self) -> float:
        """Return the change in score from the baseline's, signed so that more is better."""
        return (self.delta or 0.0) * (1 if self.higher_is_better else -1)
