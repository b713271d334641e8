"""Compares a variant's score with the baseline's: the delta, its 95% interval, and the verdict."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from autotune.errors import BadInput, described
from autotune.quality.evaluation import Metric
from autotune.quality.interval import spread
from autotune.quality.tally import Tally, TooFewRows
from autotune.records import MEASURE, Quality, Verdict
from autotune.study.arrays import Array
from autotune.study.quality import MaxDrop

VERDICTS = ("fail", "inconclusive", "pass", "unchecked")  # the worst first


class MetricFailed(Exception):
    needs_rows = False  # more rows may mend it


@contextmanager
def computing(metric: Metric) -> Iterator[None]:
    """Turn any failure of a metric within the block into MetricFailed."""
    try:
        yield
    except BadInput:
        raise
    except Exception as error:
        is_ours = type(error) in (ValueError, TooFewRows)
        words = str(error) if is_ours else described(error)
        failed = MetricFailed(f"{metric.name} cannot be computed: {words}")
        failed.needs_rows = isinstance(error, TooFewRows)
        raise failed from None


def score(metric: Metric, tally: Tally, items: Array | None = None) -> float:
    with computing(metric):
        value = tally.score(tally.items if items is None else items)
    if not math.isfinite(value):
        raise MetricFailed(f"{metric.name} came out as {value}")
    return value


def compare(
    metric: Metric,
    tallies: tuple[Tally, Tally],
    items: Array,
    units: Array,
    bar: MaxDrop,
    is_exact: bool = False,
) -> Quality:
    """Judge the difference between a variant's score and the baseline's against the allowed drop.
    `units` numbers the items that are not independent alike. If `is_exact`, the two are known to
    compute the same, and no other row could tell them apart."""
    ours, theirs = (score(metric, side, items) for side in tallies)
    delta, allowed = ours - theirs, bar.allowed(theirs)
    room = allowed + (delta if metric.higher_is_better else -delta) + 1e-6 * abs(theirs) + 1e-12
    found = Quality(
        metric=metric.name,
        higher_is_better=metric.higher_is_better,
        score=ours,
        delta=delta,
        interval=(delta, delta),
        max_drop=allowed,
        rows=len(items),
        verdict="fail" if room < 0 else "pass",
    )
    if is_exact:
        return found
    with computing(metric):
        doubt = spread(*tallies, items, units)
    worse = doubt.below if metric.higher_is_better else doubt.above
    growth = worse.growth_to(room) if 0 < room < worse.margin else 0.0
    if ruin := tallies[1].ruin:
        growth = max(growth, units_to_show(ruin(theirs, 2 * allowed)) / doubt.units)
    is_settled = worse.margin <= room and (not ruin or growth <= 1)
    verdict: Verdict = "fail" if room < 0 else "pass" if is_settled else "inconclusive"
    needed = len(items) * growth if verdict == "inconclusive" else 0
    high = delta + doubt.above.margin
    return found.but(
        interval=(delta - doubt.below.margin, min(high, 1 - theirs) if metric.is_bounded else high),
        verdict=verdict,
        rows_to_decide=math.ceil(needed) if 0 < needed < 1e8 else None,
        independent_rows=round(doubt.units),
        missable_share=float(f"{1 - MEASURE.miss_chance ** (1 / doubt.units):.3g}"),
    )


def units_to_show(share: float) -> float:
    """Return how many independent rows it takes to meet a fault that is in this share of them."""
    if share <= 0:
        return math.inf
    return 1 if share >= 1 else math.log(MEASURE.miss_chance) / math.log1p(-share)


def _best_case(quality: Quality) -> float:
    """Return the end of a delta's interval that favours the variant, signed like its gain."""
    low, high = quality.interval or (-math.inf, math.inf)
    return high if quality.higher_is_better else -low


def more_rows_may_decide(quality: Quality) -> bool:
    """Say whether a verdict is open, and not because an output has moved."""
    if any(each.verdict in VERDICTS[:2] for each in quality.outputs.values()):
        return False
    if quality.verdict == "fail" and not (quality.cause or quality.deciding_slice):
        return _best_case(quality) > -(quality.max_drop or 0)
    return quality.verdict == "inconclusive"


def surely_fails(quality: Quality) -> bool:
    """Say whether a partial score fails by twice its 95% margin: enough to test it repeatedly."""
    return 2 * _best_case(quality) - quality.gain < -(quality.max_drop or 0)
