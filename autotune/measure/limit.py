"""Which rate to probe next, and what the probes so far say of a config's limit.

A probe that the simulation reproduces gives an estimate of its own, trusted when it is near the
rate probed. Otherwise the limit is bracketed between rates that met and missed the target.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from autotune.records import MEASURE, Decision, LimitedBy, Probe, decided


@dataclass(frozen=True)
class Limit:
    rps: float  # 0 when no rate met the target
    interval: tuple[float, float]
    limited_by: LimitedBy


def distance(probe: Probe) -> float:
    """Return how far a probe's estimate of the limit is from its own rate, as a log ratio."""
    estimate = probe.limit_estimate_rps
    return abs(math.log(estimate / probe.offered_rps)) if estimate else math.inf


def unsteadiness(probes: Iterable[Probe]) -> float | None:
    """Return the relative standard deviation of execution time, from one probe to the next."""
    steps = [math.log(probe.pace) for probe in probes if probe.pace]
    return math.sqrt(float(np.mean(np.square(steps))) / 2) if steps else None


def searched(probes: Sequence[Probe]) -> list[Probe]:
    return [probe for probe in probes if probe.purpose == "search"]


def trusted(probes: Sequence[Probe]) -> list[Probe]:
    """List the probes whose estimate is near their own rate. An unsteady machine widens 'near'."""
    reach = MEASURE.trusted_distance + (unsteadiness(probes) or 0)
    return [p for p in probes if distance(p) <= min(reach, MEASURE.most_trusted_distance)]


def _bracket(probes: Sequence[Probe]) -> tuple[float, float]:
    """Return the highest rate that met the target below any miss, and the lowest that missed it."""
    missed = min((p.offered_rps for p in probes if not p.met_target), default=math.inf)
    met = (p for p in probes if p.met_target and p.offered_rps < missed)
    # A pass was luck when its own replay puts the limit well below it.
    lucky = MEASURE.lucky_share
    sound = (p for p in met if (p.limit_estimate_rps or math.inf) > lucky * p.offered_rps)
    return max((p.offered_rps for p in sound), default=0.0), missed


def _tight(probes: Sequence[Probe]) -> float:
    """Return the ratio within which two rates cannot be told apart. Short probes widen it."""
    noise = MEASURE.bracket_deviations / math.sqrt(max(probe.requests for probe in probes))
    return max(MEASURE.tight_bracket_factor, 1 + noise)


def may_be_brief(probes: Sequence[Probe], rate_to_beat: float) -> bool:
    """Say whether the next probe may be short: it only feeds the simulation, or the config has
    already missed the target at `rate_to_beat` or less."""
    if not probes or _bracket(probes)[1] <= rate_to_beat:
        return True
    return MEASURE.trusted_distance < distance(probes[-1]) < math.inf


def next_rate(probes: Sequence[Probe], rate_to_beat: float = 0) -> Decision:
    """Decide the next rate to probe, or that the limit is known well enough.

    `rate_to_beat` is the limit that this config must pass to join the front. A close race gets a
    second probe, and a lost one needs no precision.
    """
    last, (low, high), believed = probes[-1], _bracket(probes), trusted(probes)
    decide = partial(decided, met_rps=low, missed_rps=high, rate_to_beat=rate_to_beat)
    # A probe cut short saw only a moment, and a moment on a shared machine can be far from typical.
    if last in believed and not last.cut_short:
        found, (least, most) = estimate_limit(probes).rps, MEASURE.close_race_shares
        if len(believed) == 1 and least * rate_to_beat < found < most * rate_to_beat:
            return decide("close_race", rps=found * MEASURE.aim_share)
        return decide("estimate_trusted", limit_rps=found)
    estimate = last.limit_estimate_rps or 0
    # An estimate is followed once in any case, so that a loser too is likely to get a fair figure.
    unexplored = len(probes) < MEASURE.exploring_probes and low < estimate < high
    losing = low > 0 and estimate < rate_to_beat and not unexplored
    if high <= rate_to_beat and (last in believed or losing):
        return decide("beaten")
    if high <= low * _tight(probes):
        return decide("bracketed")
    latest = [probe.limit_estimate_rps for probe in probes[-MEASURE.hopeless_probes :]]
    if not low and latest.count(0) == MEASURE.hopeless_probes:
        return decide("hopeless")
    if len(probes) >= MEASURE.most_probes:
        return decide("out_of_probes", probes=len(probes))
    settling = MEASURE.close_race_shares[0] * rate_to_beat
    if losing and low * _tight(probes) < settling < high:
        return decide("settle_race", rps=settling)
    if low < estimate < high:
        return decide("follow_estimate", rps=estimate * MEASURE.aim_share)
    if not low:
        share = MEASURE.back_off_shares[0 if len(probes) == 1 else 1]
        return decide("back_off", rps=min(high, last.achieved_rps or high) * share)
    if math.isinf(high):
        return decide("raise_rate", rps=low * MEASURE.raise_factor)
    return decide("bisect", rps=math.sqrt(low * high))


def estimate_limit(probes: Sequence[Probe]) -> Limit:
    if near := trusted(probes):
        weights = [probe.requests for probe in near]
        logs = np.log([probe.limit_estimate_rps or 0 for probe in near])
        centre = float(np.average(logs, weights=weights))
        spread = float(np.average((logs - centre) ** 2, weights=weights))
        reach = float(np.average([distance(probe) for probe in near], weights=weights))
        variance = spread + 1 / sum(weights) + (MEASURE.extrapolation_error_share * reach) ** 2
        margin = math.sqrt(variance + MEASURE.simulation_error_share**2)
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
