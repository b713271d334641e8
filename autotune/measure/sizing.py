"""How many requests a probe has, and when it may end early."""

import math

from autotune.load.evidence import Sequential, allowed_misses, fewest_requests
from autotune.records import MEASURE
from autotune.study.target import Target


def fewest_to_prove(target: Target) -> int:
    """Return the fewest requests that can prove every bound of a target."""
    spare, bounds = MEASURE.mixed_traffic_factor, (b for b in target.bounds if b.measure != "itl")
    counts = (fewest_requests(b.quantile) / (b.share / spare if b.share < 1 else 1) for b in bounds)
    return math.ceil(max(counts))


def _spanning(rate: float, target: Target, seconds: float, targets: int) -> float:
    # Misses come in bursts that last some multiple of the target, so a probe spans many of those.
    spanning = min(rate * targets * target.longest_ms / 1e3, MEASURE.most_spanning_requests)
    return min(max(rate * seconds, spanning), MEASURE.most_requests)


def search_requests(rate: float, target: Target, most_s: float, brief: bool = False) -> int:
    """Return how many requests a search probe sends. A brief one is only enough for a replay."""
    if brief:
        wanted = max(MEASURE.fewest_brief_requests, _spanning(rate, target, *MEASURE.brief_span))
    else:
        wanted = max(fewest_to_prove(target), _spanning(rate, target, *MEASURE.search_span))
    return round(max(MEASURE.fewest_requests, min(wanted, rate * most_s)))


def is_too_light(rate: float, most_s: float) -> bool:
    """Say whether even the fewest useful requests would take far longer than a probe may."""
    return MEASURE.fewest_requests / rate > MEASURE.patience_factor * most_s


def confirm_looks(
    rate: float, target: Target, share_s: float, most_s: float, least: int = 0
) -> list[int]:
    """Return the request counts at which a confirming probe may pass. The last is its end.

    They are within `share_s`; or within `most_s`, if it takes that to prove the percentile at all.
    The first is `least` or more, where `share_s` allows.
    """
    fewest = fewest_to_prove(target)
    wanted = max(fewest, least, _spanning(rate, target, *MEASURE.confirm_span))
    first = max(MEASURE.fewest_requests, min(fewest, rate * most_s), min(wanted, rate * share_s))
    last = max(first, rate * min(share_s, MEASURE.extended_probe_s))
    # As it sends, the generator sees only one kind of bound, and cannot pass the others early.
    sees_all = target.is_plain or len(target.bounds) == 1
    multiples = MEASURE.look_multiples if sees_all else MEASURE.look_multiples[1:2]
    return sorted({round(min(first * n, last, MEASURE.most_requests)) for n in multiples})


def search_rule(requests: int, target: Target) -> Sequential:
    bound = target.watched
    share = min(MEASURE.most_hopeless_share, MEASURE.hopeless_factor * (1 - bound.quantile))
    most_late = max(MEASURE.fewest_hopeless_misses, round(requests * share))
    return Sequential(bound.ms / 1e3, most_late, [], bound.measure == "ttft")


def confirm_rule(looks: list[int], target: Target) -> Sequential:
    bound = target.watched
    allowed = [(look, allowed_misses(look, bound.quantile)) for look in looks]
    # With too few requests for a proof, meeting the target is all that can be asked.
    provable = looks[-1] >= fewest_to_prove(target)
    most_late = allowed[-1][1] if provable else int(looks[-1] * (1 - bound.quantile))
    return Sequential(bound.ms / 1e3, most_late, allowed[:-1], bound.measure == "ttft")
