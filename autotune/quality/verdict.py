"""Compares a variant's score with the baseline's: the delta, its 95% interval, and the verdict."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from scipy.special import stdtrit

from autotune.quality.metrics import Metric
from autotune.quality.spool import blocks
from autotune.records import Quality, Verdict
from autotune.study.arrays import Array
from autotune.study.spec import MaxDrop

GROUPS = 50


class MetricFailed(Exception):
    pass


@contextmanager
def _computing(metric: Metric) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        words = str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"
        raise MetricFailed(f"{metric.name} cannot be computed: {words}") from None


class Scorer:
    """Scores one model's outputs with a metric, on all of their rows or on a choice of them."""

    def __init__(self, metric: Metric, outputs: Array, truth: Array) -> None:
        self.metric, self.outputs, self._truth = metric, outputs, truth
        self._by_row: Array | None = None
        if metric.total and not _is_ragged(outputs, truth):
            with _computing(metric):
                parts = [metric.function(outputs[at], truth[at]) for at in blocks(outputs)]
                self._by_row = np.concatenate(parts)

    def on(self, rows: slice | Array = slice(None)) -> float:
        metric = self.metric
        with _computing(metric):
            if self._by_row is not None:
                found = self._by_row[rows]
            else:
                outputs, truth = self.outputs[rows], self._truth[rows]
                if metric.against_baseline and not metric.file and _is_ragged(outputs, truth):
                    # Each token then counts as a row.
                    outputs, truth = np.concatenate(list(outputs)), np.concatenate(list(truth))
                # Pass copies, since the user's function may write to them.
                found = metric.function(np.array(outputs), np.array(truth))
            value = float(metric.total(found) if metric.total else found)
        if not math.isfinite(value):
            raise MetricFailed(f"{metric.name} came out as {value}")
        return value


def score(metric: Metric, outputs: Array, truth: Array) -> float:
    return Scorer(metric, outputs, truth).on()


def _is_ragged(*sides: Array) -> bool:
    return any(side.ndim == 1 and isinstance(side[0], np.ndarray) for side in sides)


def compare(
    metric: Metric,
    outputs: Array,
    reference: Array,
    truth: Array,
    bar: MaxDrop,
    sampled: bool = False,
) -> Quality:
    """Judge the difference between the outputs' score and the baseline's against the allowed drop.
    Equal outputs get no margin of error, unless `sampled` says that other rows may differ."""
    sides = Scorer(metric, outputs, truth), Scorer(metric, reference, truth)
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
    """Say whether a partial score fails by twice its 95% margin: enough to test it repeatedly."""
    low, high = quality.interval or (-math.inf, math.inf)
    return quality.gain + (high - low) < -(quality.max_drop or 0)


def _same(outputs: Array, reference: Array) -> bool:
    """Say whether outputs are equal but for fp32 rounding, so that other rows would agree too."""
    if _is_ragged(outputs, reference):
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


def _margin(sides: tuple[Scorer, Scorer], baseline: float) -> float:
    """Return the 95% margin of error of the paired difference in score, by a grouped jackknife,
    which serves any metric. A group is a run of rows, so a sequence mostly stays together."""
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
