"""Scores a variant through the server: row by row, and then with real batches forming."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from autotune.data.rows import Rows
from autotune.load.payloads import OnDemand
from autotune.load.sequences import steps
from autotune.load.transport import Payloads
from autotune.measure.session import Session, Traits
from autotune.model.source import Model
from autotune.quality.judge import Judge
from autotune.quality.outputs import BadOutputs, Outputs, gather
from autotune.quality.spool import Spool
from autotune.quality.verdict import MetricFailed, surely_fails
from autotune.records import MEASURE, SEARCH, BatchedCheck, Failure, Quality
from autotune.serving.server import ConfigFailed, RequestRefused
from autotune.study.arrays import Array

ROWS_AT_ONCE = 2048


class Scorer:
    """Scores variants against the first, the baseline. With no judge, `rows` are the workload's."""

    def __init__(self, model: Model, rows: Rows, judge: Judge | None, traits: Traits) -> None:
        self.rows = rows if judge else rows.take(slice(traits.unjudged_rows))
        self.name, self._outputs, self._judge = model.name, model.outputs, judge
        self._reference: Outputs | None = None
        self._alone: dict[object, Outputs] = {}

    def rehearse(self, session: Session, rows: int) -> None:
        """Check that the metric works on all the labels, with the answers to a few rows standing
        in. Rows with NaN are tried, not refused: some models take it as a missing value."""
        tried = [*self.rows.not_finite()[:rows], *range(min(rows, len(self.rows)))]
        outputs = self._outputs_for(session, tried, 1)
        if self._judge:
            repeated = np.arange(len(self.rows)) % len(tried)
            standing_in = {name: rows[repeated] for name, rows in outputs.items()}
            self._judge.assess_baseline(standing_in, whole=False)

    def seconds(self, session: Session) -> float:
        """Estimate how long `alone` takes, by timing ever more rows. The first are not timed, since
        first calls are slow. With few rows, the answer is not worth its cost, and is 0."""
        level, starts = self._level(session), np.append(self.rows.starts(), len(self.rows))
        count, taken_s = level, 0.0
        while taken_s < SEARCH.scoring_sample_s and (count := 2 * count) <= len(self.rows) / 8:
            rows, began = range(starts[np.searchsorted(starts, count)]), session.clock.now()
            self._outputs_for(session, rows, level)
            each_s = (session.clock.now() - began) / len(rows)
            taken_s = 0 if count == 2 * level else each_s * len(rows)
        return each_s * len(self.rows) if taken_s else 0.0

    def _level(self, session: Session) -> int:
        """Return how many rows are in flight while a variant is scored."""
        config = session.config
        if not session.load.traits.scored_under_load:
            return session.saturating_concurrency if config.most_merged == 1 else 1
        slots = config.batch_rows * config.instance_count
        return max(1, min(slots, MEASURE.most_scored_at_once, len(self.rows) // 2))

    def alone(self, session: Session) -> Quality:
        """Score a variant with no requests merging, so that anyone can repeat the score. A model
        with the trait `scored_under_load` is scored under concurrent load instead."""
        judge, level = self._judge, self._level(session)
        if not session.load.traits.scored_under_load:
            return self._score(session, level)
        metrics = (judge.metric, *judge.report) if judge else ()
        if judge and not self._reference and any(metric.against_baseline for metric in metrics):
            lighter = max(1, level // MEASURE.rescoring_load_divisor)
            earlier = self._outputs_for(session, range(len(self.rows)), lighter)
            self._judge = replace(judge, earlier=earlier)
        found = self._score(session, level)
        return found.but(batched=_as_batched(found, level, len(self.rows)))

    def _score(self, session: Session, level: int) -> Quality:
        count = len(self.rows)
        spool, starts = Spool(), np.append(self.rows.starts(), count)
        early = MEASURE.early_fail_rows if self._judge and self._reference else ()
        looks = {int(starts[np.searchsorted(starts, n)]) for n in early if n <= count / 2} - {count}
        cuts = starts[np.searchsorted(starts, range(0, count, ROWS_AT_ONCE))].tolist()
        # Some rows at a time, since a raw answer takes many times the memory of the numbers in it.
        for start, end in pairwise(sorted({*cuts, *looks, count})):
            spool.add(self._outputs_for(session, range(start, end), level))
            if end in looks and (failed := self._failed_early(spool.outputs)):
                return failed
        outputs = spool.outputs
        first, self._reference = self._reference is None, self._reference or outputs
        if self._judge is None:
            self._alone[session.config.answers] = outputs
            return Quality()
        if first:
            return self._judge.assess_baseline(outputs)
        try:
            return self._judge.assess(outputs, self._reference)
        except MetricFailed as error:
            raise ConfigFailed("quality", str(error)) from None

    def batched(self, session: Session, brief: bool = False) -> BatchedCheck:
        """Score a config under load. A `brief` check ends on a few rows, unless those fail."""
        count = min(len(self.rows), MEASURE.batched_rows)
        if brief and 2 * MEASURE.brief_batched_rows < count:
            with contextlib.suppress(MetricFailed):  # these rows may lack a class
                found = self._under_load(session, MEASURE.brief_batched_rows)
                if found.verdict != "fail":
                    return found
        try:
            return self._under_load(session, count)
        except MetricFailed as error:
            raise ConfigFailed("batching", f"when batched, {error}") from None

    def _under_load(self, session: Session, count: int) -> BatchedCheck:
        """Score the first rows: some in growing batches, and the rest in full ones."""
        top = session.saturating_concurrency
        top *= round(len(self.rows) / len(self.rows.starts()))  # a sequence's steps take turns
        session.batches()
        share = MEASURE.rising_rows_share if count >= MEASURE.rising_rows_factor * top else 0
        rising = np.linspace(2, top, int(count * share)).round().astype(int)
        rows = [row % count for row in range(count + top)]  # so that the last have batch-mates
        answers = self._ask(session, rows, [*rising.tolist(), top])
        outputs = self._gather(session, answers[:count], "batching")
        largest = max(session.batches(), default=1)
        if self._judge is None or self._reference is None:
            alone = self._alone.get(session.config.answers)
            if alone and (moved := _moved(outputs, alone)) and self._repeatable(session):
                words = f"{moved:.0%} of its answers change when batches of up to {largest} form"
                raise ConfigFailed("batching", words)
            return BatchedCheck(largest_batch=largest, rows=count)
        return _as_batched(self._judge.assess(outputs, self._reference), largest, count)

    def _failed_early(self, outputs: Outputs) -> Quality | None:
        assert self._judge and self._reference
        with contextlib.suppress(MetricFailed):  # these rows may lack a class
            if surely_fails(found := self._judge.assess(outputs, self._reference)):
                return found
        return None

    def _repeatable(self, session: Session) -> bool:
        rows = range(len(self.rows))
        return not _moved(self._outputs_for(session, rows, 1), self._outputs_for(session, rows, 1))

    def _outputs_for(self, session: Session, rows: Sequence[int], level: int) -> Outputs:
        return self._gather(session, self._ask(session, rows, [level]), "quality", rows)

    def _ask(self, session: Session, rows: Sequence[int], concurrency: list[int]) -> list[bytes]:
        """Send the rows and return raw answers. Rows beyond `concurrency` use its last value."""
        encode, request = session.load.wire.encode, self.rows.request
        payloads: Payloads = OnDemand(len(rows), lambda at: encode(self.name, request(rows[at])))
        if self.rows.sequences is not None:
            numbers = self.rows.sequences[list(rows)]
            anew = (np.diff(numbers, prepend=-1) != 0) | (np.diff(rows, prepend=0) != 1)
            payloads = steps(payloads, np.cumsum(anew))
        levels = concurrency + concurrency[-1:] * (len(rows) - len(concurrency))
        try:
            return session.answers(payloads, levels)
        except RequestRefused as refusal:
            refusal.row = rows[refusal.row or 0]
            raise

    def _gather(
        self, session: Session, answers: list[bytes], failure: Failure, rows: Sequence[int] = ()
    ) -> Outputs:
        try:
            decoded = [session.load.wire.decode(answer) for answer in answers]
            reference = self._reference
            if reference and isinstance(rows, range):
                reference = {name: known[rows.start :] for name, known in reference.items()}
            return gather(decoded, self._outputs, reference)
        except (BadOutputs, ValueError) as error:
            if isinstance(error, BadOutputs) and error.row is not None and not self._reference:
                refusal = RequestRefused(failure, str(error))
                refusal.row = rows[error.row] if rows else error.row
                raise refusal from None
            when = "when batched, " if failure == "batching" else ""
            raise ConfigFailed(failure, f"{when}{error}") from None


def _moved(outputs: Outputs, before: Outputs) -> float:
    """Return the share of rows whose answers changed grossly, or 0 when few did."""

    def differs(ours: Array, theirs: Array) -> bool:
        if np.shape(ours) != np.shape(theirs) or np.asarray(ours).dtype.kind != "f":
            return not np.array_equal(ours, theirs)
        ours, theirs = (np.nan_to_num(a.astype(float), posinf=0, neginf=0) for a in (ours, theirs))
        allowed = MEASURE.moved_length_share * np.linalg.norm(theirs)
        return bool(np.linalg.norm(ours - theirs) > allowed)

    share = max(float(np.mean(list(map(differs, outputs[k], before[k])))) for k in outputs)
    return share if share > MEASURE.moved_rows_share else 0.0


def _as_batched(found: Quality, largest_batch: int, rows: int) -> BatchedCheck:
    shown = found.model_dump(include={"score", "delta", "verdict", "deciding_slice"})
    return BatchedCheck(largest_batch=largest_batch, rows=rows, **shown)
