"""Scores a variant through the server: row by row, and then with real batches forming."""

import numpy as np

from autotune.data.rows import Rows
from autotune.load.kserve import decode_answer, encode_rows
from autotune.measure.rig import Rig
from autotune.model.source import Model
from autotune.quality.judge import Judge
from autotune.quality.outputs import BadOutputs, Outputs, gather
from autotune.quality.verdict import MetricFailed
from autotune.serving.server import ConfigFailed
from autotune.study.arrays import Array
from autotune.study.words import BatchedCheck, Failure, Quality, Variant

UNJUDGED_ROWS = 64
BATCHED_ROWS = 5000
# With no metric, batching is wrong when this share of rows moves by this share of its length.
GROSS_SHARE = 0.1
GROSS_ERROR = 0.25


class Scorer:
    """The first variant scored is the baseline. With no judge, `rows` are the workload's."""

    def __init__(self, model: Model, rows: Rows, judge: Judge | None) -> None:
        self.rows = rows if judge else rows.take(slice(UNJUDGED_ROWS))
        self._outputs, self._judge = model.outputs, judge
        self._payloads = encode_rows(model.name, self.rows)
        self._reference: Outputs | None = None
        self._repeatable: dict[Variant, Outputs] = {}

    def rehearse(self, rig: Rig, rows: int) -> None:
        """Tries the metric on all the labels, with the answers to the first rows standing in."""
        outputs = self._collect(rig, min(rows, len(self.rows)), [1], "quality")
        if self._judge:
            repeated = np.arange(len(self.rows)) % min(rows, len(self.rows))
            self._judge.assess_baseline({name: rows[repeated] for name, rows in outputs.items()})

    def alone(self, rig: Rig) -> Quality:
        """The rig's config must merge no requests, so that anyone can repeat this score."""
        count, concurrency = len(self.rows), [rig.saturating_concurrency]
        outputs = self._collect(rig, count, concurrency, "quality")
        first, self._reference = self._reference is None, self._reference or outputs
        if self._judge is None:
            if not _moved(self._collect(rig, count, concurrency, "quality"), outputs):
                self._repeatable[rig.config.variant] = outputs
            return Quality()
        if first:
            return self._judge.assess_baseline(outputs)
        try:
            return self._judge.assess(outputs, self._reference)
        except MetricFailed as error:
            raise ConfigFailed("quality", str(error)) from None

    def batched(self, rig: Rig) -> BatchedCheck:
        """A quarter of the rows meet batches of growing size, and the rest the largest."""
        top, count = rig.saturating_concurrency, min(len(self.rows), BATCHED_ROWS)
        rig.batches()
        rising = np.linspace(2, top, count // 4 if count >= 8 * top else 0).round().astype(int)
        outputs = self._collect(rig, count, [*rising.tolist(), top], "batching", filler=top)
        largest = max(rig.batches(), default=1)
        if self._judge is None or self._reference is None:
            alone = self._repeatable.get(rig.config.variant)
            if alone and (share := _moved(outputs, alone)):
                words = f"{share:.0%} of its answers change when batches of up to {largest} form"
                raise ConfigFailed("batching", words)
            return BatchedCheck(largest_batch=largest, rows=count)
        try:
            found = self._judge.assess(outputs, self._reference)
        except MetricFailed as error:
            raise ConfigFailed("batching", f"when batched, {error}") from None
        return BatchedCheck(
            largest_batch=largest,
            rows=count,
            score=found.score,
            delta=found.delta,
            verdict=found.verdict,
        )

    def _collect(
        self, rig: Rig, count: int, concurrency: list[int], failure: Failure, filler: int = 0
    ) -> Outputs:
        """The last concurrency goes on to the end. Filler gives the last rows batch-mates."""
        rows = [*range(count), *(row % count for row in range(filler))]
        levels = concurrency + concurrency[-1:] * (len(rows) - len(concurrency))
        answers = rig.answers([self._payloads[row] for row in rows], levels)
        try:
            decoded = [decode_answer(answer) for answer in answers[:count]]
            return gather(decoded, self._outputs, self._reference)
        except (BadOutputs, ValueError) as error:
            when = "when batched, " if failure == "batching" else ""
            raise ConfigFailed(failure, f"{when}{error}") from None


def _moved(outputs: Outputs, before: Outputs) -> float:
    """The share of rows that changed grossly, or 0 when few did."""

    def differs(ours: Array, theirs: Array) -> bool:
        if np.shape(ours) != np.shape(theirs) or np.asarray(ours).dtype.kind != "f":
            return not np.array_equal(ours, theirs)
        ours, theirs = (np.nan_to_num(side, posinf=0, neginf=0) for side in (ours, theirs))
        return bool(np.linalg.norm(ours - theirs) > GROSS_ERROR * np.linalg.norm(theirs))

    share = max(float(np.mean(list(map(differs, outputs[k], before[k])))) for k in outputs)
    return share if share > GROSS_SHARE else 0.0
