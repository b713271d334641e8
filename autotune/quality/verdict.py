"""A quality delta, its paired 95% interval, and the verdict against the bar."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from scipy.special import stdtrit

from autotune.quality.metrics import Metric
from autotune.quality.spool import blocks
from autotune.records.quality import Quality, Verdict
from autotune.study.arrays import Array
from autotune.study.spec import MaxDrop

GROUPS = 50


class MetricFailed(Exception):
    pass


Rows = slice | Array  # all of them, or a mask


@contextmanager
def _computing(metric: Metric) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        words = str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"
        raise MetricFailed(f"{metric.name} cannot be computed: {words}") from None


class Scored:
    """One side's outputs, ready to be scored on any choice of their rows."""

    def __init__(self, metric: Metric, outputs: Array, truth: Array) -> None:
        self.metric, self.outputs, self._truth = metric, outputs, truth
        self._summary: Array | None = None
        if metric.summary and not _ragged(outputs, truth):
            with _computing(metric):
                parts = [metric.summary(outputs[at], truth[at]) for at in blocks(outputs)]
                self._summary = np.concatenate(parts)

    def on(self, rows: Rows = slice(None)) -> float:
        metric = self.metric
        with _computing(metric):
            if self._summary is not None:
                value = float(metric.total(self._summary[rows]))
            else:
                outputs, truth = self.outputs[rows], self._truth[rows]
                if metric.against_baseline and not metric.file and _ragged(outputs, truth):
                    # Each token then counts as a row.
                    outputs, truth = np.concatenate(list(outputs)), np.concatenate(list(truth))
                # Copies, since the user's function may write to them.
                value = float(metric.function(np.array(outputs), np.array(truth)))
        if not math.isfinite(value):
            raise MetricFailed(f"{metric.name} came out as {value}")
        return value


def score(metric: Metric, outputs: Array, truth: Array) -> float:
    return Scored(metric, outputs, truth).on()


def _ragged(*sides: Array) -> bool:
    return any(side.ndim == 1 and isinstance(side[0], np.ndarray) for side in sides)


def compare(
    metric: Metric,
    outputs: Array,
    reference: Array,
    truth: Array,
    bar: MaxDrop,
    sampled: bool = False,
) -> Quality:
    """With `sampled`, outputs that are equal on these rows may yet differ on others."""
    sides = Scored(metric, outputs, truth), Scored(metric, reference, truth)
    ours, theirs = (side.on() for side in sides)
    delta, allowed, rows = ours - theirs, bar.allowed(theirs), len(truth)
    margin = 0.0 if not sampled and _same(outputs, reference) else _margin(sides, theirs)
    room = allowed + (delta if metric.higher_is_better else -delta) + 1e-6 * abs(theirs) + 1e-12
    verdict: Verdict = "fail" if room < 0 else "pass" if room >= margin else "inconclusive"
    needed = rows * (margin / room) ** 2 if verdict == "inconclusive" and room > 0 else math.inf
    return Quality(
        metric=metric.name,
        higher_is_better=metric.higher_is_better,
        score=ours,
        delta=delta,
        interval=(delta - margin, delta + margin),
        max_drop=allowed,
        rows=rows,
        verdict=verdict,
        rows_to_decide=math.ceil(needed) if needed < 1e8 else None,
    )


def surely_fails(quality: Quality) -> bool:
    """On the first rows alone. Twice the 95% margin leaves room for a look at each of several."""
    low, high = quality.interval or (-math.inf, math.inf)
    return quality.gain + (high - low) < -(quality.max_drop or 0)


def _same(outputs: Array, reference: Array) -> bool:
    """Equal but for fp32 rounding: the same function, so no other rows could tell them apart."""
    if _ragged(outputs, reference):
        outputs, reference = (np.concatenate([r.ravel() for r in s]) for s in (outputs, reference))
    if outputs.shape != reference.shape:
        return False
    if outputs.dtype.kind != "f":
        return all(map(np.array_equal, outputs, reference))
    for ours, theirs in ((outputs[at], reference[at]) for at in blocks(reference)):
        typical = float(np.abs(theirs[np.isfinite(theirs)]).mean(dtype=float))
        if not np.allclose(ours, theirs, rtol=1e-4, atol=1e-4 * typical):
            return False
    return True


def _margin(sides: tuple[Scored, Scored], baseline: float) -> float:
    """A grouped jackknife of the paired difference: it serves any metric, the user's included.
    A group is a run of rows, so that the steps of a sequence mostly stay together."""
    rows = len(sides[0].outputs)
    groups = min(GROUPS, rows)
    deltas = []
    for group in range(groups):
        kept = np.arange(rows) * groups // rows != group
        try:
            pair = [side.on(kept) for side in sides]
        except MetricFailed:  # this group held the only rows of some class
            continue
        deltas.append(pair[0] - pair[1])
    variance = (groups - 1) * float(np.var(deltas)) if deltas else baseline**2
    # One more row might have gone wrong. Without this, ten rows that agree would prove a pass.
    variance += (baseline / rows) ** 2
    return float(stdtrit(groups - 1, 0.975)) * math.sqrt(variance)
