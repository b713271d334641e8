"""A quality delta, its paired 95% interval, and the verdict against the bar."""

import math

import numpy as np
from scipy.special import stdtrit

from autotune.quality.metrics import Metric
from autotune.study.arrays import Array
from autotune.study.spec import MaxDrop
from autotune.study.words import Quality, Verdict

GROUPS = 50


class MetricFailed(Exception):
    pass


def score(metric: Metric, outputs: Array, truth: Array) -> float:
    try:
        if metric.against_baseline and not metric.file and _ragged(outputs, truth):
            # Each token then counts as a row.
            outputs, truth = np.concatenate(list(outputs)), np.concatenate(list(truth))
        # Copies, since the user's function may write to them.
        value = float(metric.function(outputs.copy(), truth.copy()))
    except Exception as error:
        words = str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"
        raise MetricFailed(f"{metric.name} cannot be computed: {words}") from None
    if not math.isfinite(value):
        raise MetricFailed(f"{metric.name} came out as {value}")
    return value


def _ragged(*sides: Array) -> bool:
    return any(side.ndim == 1 and isinstance(side[0], np.ndarray) for side in sides)


def compare(
    metric: Metric, outputs: Array, reference: Array, truth: Array, bar: MaxDrop
) -> Quality:
    ours, theirs = score(metric, outputs, truth), score(metric, reference, truth)
    delta, allowed, rows = ours - theirs, bar.allowed(theirs), len(truth)
    margin = (
        0.0 if _same(outputs, reference) else _margin(metric, outputs, reference, truth, theirs)
    )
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
    typical = float(np.abs(reference[np.isfinite(reference)]).mean(dtype=float))
    return bool(np.allclose(outputs, reference, rtol=1e-4, atol=1e-4 * typical))


def _margin(
    metric: Metric, outputs: Array, reference: Array, truth: Array, baseline: float
) -> float:
    """A grouped jackknife of the paired difference: it serves any metric, the user's included."""
    rows = len(truth)
    groups = min(GROUPS, rows)
    deltas = []
    for group in range(groups):
        kept = np.arange(rows) % groups != group
        try:
            pair = [score(metric, side[kept], truth[kept]) for side in (outputs, reference)]
        except MetricFailed:  # this group held the only rows of some class
            continue
        deltas.append(pair[0] - pair[1])
    variance = (groups - 1) * float(np.var(deltas)) if deltas else baseline**2
    # One more row might have gone wrong. Without this, ten rows that agree would prove a pass.
    variance += (baseline / rows) ** 2
    return float(stdtrit(groups - 1, 0.975)) * math.sqrt(variance)
