"""How many requests a probe has."""

from autotune.load.evidence import fewest_requests
from autotune.study.spec import Target

FEWEST_USEFUL = 20


def fewest_to_prove(target: Target) -> int:
    return fewest_requests(max(target.bounds_ms))


def _wanted(rate: float, target: Target, evidence: float, seconds: float, targets: int) -> float:
    # Misses come in bursts that last some multiple of the target, so a probe spans many of those.
    span_s = max(seconds, targets * max(target.bounds_ms.values()) / 1e3)
    return max(evidence * fewest_to_prove(target), min(rate * span_s, 50_000))


def search_requests(rate: float, target: Target, most_s: float) -> int:
    return round(max(FEWEST_USEFUL, min(_wanted(rate, target, 1, 2, 30), rate * most_s)))


def confirm_requests(rate: float, target: Target, share_s: float, most_s: float) -> int:
    """Within `share_s`; or within `most_s`, if it takes that to prove the percentile at all."""
    fewest = min(fewest_to_prove(target), rate * most_s)
    wanted = _wanted(rate, target, 4.4, 6, 100)
    return round(max(FEWEST_USEFUL, fewest, min(wanted, rate * share_s)))
