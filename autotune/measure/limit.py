"""Which rate to probe next, and what the probes so far say of a config's limit.

A probe that the simulation reproduces gives an estimate of its own, trusted when it is near the
rate probed. Otherwise the limit is bracketed between rates that met and missed the target.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from autotune.records.policy import MEASURE
from autotune.records.probe import Probe
from autotune.records.trial import LimitedBy


@dataclass(frozen=True)
class Limit:
    rps: float  # 0 when no rate met the target
    interval: tuple[float, float]
    limited_by: LimitedBy


def distance(probe: Probe) -> float:
    estimate = probe.limit_estimate_rps
    return abs(math.log(estimate / probe.offered_rps)) if estimate else math.inf


def unsteadiness(probes: Iterable[Probe]) -> float | None:
    """The relative standard deviation of execution time, from one probe to the next."""
    steps = [math.log(probe.pace) for probe in probes if probe.pace]
    return math.sqrt(float(np.mean(np.square(steps))) / 2) if steps else None


def trusted(probes: Sequence[Probe]) -> list[Probe]:
    """On an unsteady machine an estimate is farther from its probe, through no fault of its own."""
    reach = min(
        MEASURE.most_trusted_distance, MEASURE.trusted_distance + (unsteadiness(probes) or 0)
    )
    return [probe for probe in probes if distance(probe) <= reach]


def _bracket(probes: Sequence[Probe]) -> tuple[float, float]:
    missed = min((p.offered_rps for p in probes if not p.met_target), default=math.inf)
    # A pass was luck when its own replay puts the limit well below it.
    sound = (
        p
        for p in probes
        if (p.limit_estimate_rps or math.inf) > MEASURE.lucky_share * p.offered_rps
    )
    met = (p.offered_rps for p in sound if p.met_target and p.offered_rps < missed)
    return max(met, default=0.0), missed


def _tight(probes: Sequence[Probe]) -> float:
    """Probes of a few dozen requests cannot tell close rates apart."""
    return max(
        MEASURE.tight_bracket_factor, 1 + 1.5 / math.sqrt(max(probe.requests for probe in probes))
    )


def _beaten(probes: Sequence[Probe], rate_to_beat: float) -> bool:
    return _bracket(probes)[1] <= rate_to_beat


def may_be_brief(probes: Sequence[Probe], rate_to_beat: float) -> bool:
    """Whether the next probe only serves a replay, or measures a config that has lost already."""
    if not probes or _beaten(probes, rate_to_beat):
        return True
    return MEASURE.trusted_distance < distance(probes[-1]) < math.inf


def next_rate(probes: Sequence[Probe], rate_to_beat: float = 0) -> float | None:
    """None when the limit is known well enough. `rate_to_beat` is the limit that this config must pass
    to join the front: a close race gets a second probe, and a lost one needs no precision."""
    last, (low, high) = probes[-1], _bracket(probes)
    hopeless = not low and [p.limit_estimate_rps for p in probes[-2:]] == [0, 0]
    believed = trusted(probes)
    near = last in believed
    # A probe cut short saw only a moment, and a moment on a shared machine can be far from typical.
    if near and not last.cut_short:
        found, once = estimate_limit(probes).rps, len(believed) == 1
        return (
            found * MEASURE.aim_share
            if once
            and MEASURE.close_race_shares[0] * rate_to_beat
            < found
            < MEASURE.close_race_shares[1] * rate_to_beat
            else None
        )
    estimate = last.limit_estimate_rps or 0
    # An estimate is followed once in any case, so that a loser too is likely to get a fair figure.
    losing = (
        bool(low) and estimate < rate_to_beat and not (len(probes) < 3 and low < estimate < high)
    )
    if _beaten(probes, rate_to_beat) and (near or losing):
        return None
    if high <= low * _tight(probes) or hopeless or len(probes) >= MEASURE.most_probes:
        return None
    if losing and low < 0.99 * rate_to_beat < math.inf:
        return 0.99 * rate_to_beat  # a miss there settles it, and takes a moment
    if low < estimate < high:
        return estimate * MEASURE.aim_share
    if not low:
        return min(high, last.achieved_rps or high) * (0.8 if len(probes) == 1 else 0.5)
    return low * 1.4 if math.isinf(high) else math.sqrt(low * high)


def estimate_limit(probes: Sequence[Probe]) -> Limit:
    if near := trusted(probes):
        weights = [probe.requests for probe in near]
        logs = np.log([probe.limit_estimate_rps or 0 for probe in near])
        centre = float(np.average(logs, weights=weights))
        spread = float(np.average((logs - centre) ** 2, weights=weights))
        reach = float(np.average([distance(probe) for probe in near], weights=weights))
        margin = math.sqrt(
            spread + 1 / sum(weights) + (reach / 4) ** 2 + MEASURE.simulation_error_share**2
        )
        low, rps, high = (round(math.exp(centre + side * margin), 2) for side in (-1, 0, 1))
        lagged = sum(p.requests for p in near if p.client_limited) > sum(weights) / 2
        return Limit(rps, (low, high), "client" if lagged else "target")

    low, high = _bracket(probes)
    if not low:
        # The time ran out on the way down; confirmation will show whether the estimate holds.
        high = high if high < math.inf else max(probe.offered_rps for probe in probes)
        estimate = min(probes[-1].limit_estimate_rps or 0.0, high)
        return Limit(estimate, (0.0, high), "budget" if estimate else "target")
    if math.isinf(high):
        return Limit(low, (low, low), "budget")
    lagged = any(probe.client_limited for probe in probes if probe.offered_rps == high)
    tight = high <= low * _tight(probes)
    return Limit(low, (low, high), "client" if lagged else "target" if tight else "budget")
