"""Reads a config's limit at another target from its probes, where no simulation models it.

In a queue, and in a batcher whose batches grow with the load, the inverse of a latency falls about
linearly with the rate. So the curve is drawn in those terms: from a lone request, through the
probes, to the most that the config can answer.
"""

import numpy as np
from scipy.optimize import isotonic_regression

from autotune.records import Probe, Trial
from autotune.study.target import Bound, observed_ms

# Under light load a tail is this many times a lone request's time: at worst, likeliest and at best.
# A request that just misses a batch waits for all of it.
LIGHT_TAIL_FACTORS = {-1: 3.0, 0: 2.0, 1: 1.3}
LIGHT_SHARE = 0.05  # of the capacity, is a light load
LIGHT_GAP_FACTORS = {-1: 1.1, 0: 1.0, 1: 0.85}  # the same for the gaps between tokens
CAPACITY_FACTORS = {-1: 0.95, 0: 1.0, 1: 1.15}  # a short closed loop shows a capacity only roughly
LEAST_ROOM_FACTOR = 1.05  # the capacity is at least this times the limit


def interpolated_limit(
    trial: Trial, measured_at: tuple[Bound, ...], wanted: tuple[Bound, ...], side: int
) -> float | None:
    """Return the rate at which a trial would only just meet the `wanted` bounds, or None if its
    probes did not record one of them. A `side` of -1 or 1 assumes the worst or the best."""
    limits = [_limit(trial, measured_at, bound, side) for bound in wanted]
    return None if None in limits else min(limit or 0.0 for limit in limits)


def _limit(trial: Trial, measured_at: tuple[Bound, ...], bound: Bound, side: int) -> float | None:
    points = _points(trial, measured_at, bound)
    if not points:
        return None
    rates, ms, weights = np.array(sorted(points)).T
    inverses = isotonic_regression(1 / ms, weights=weights, increasing=False).x
    # Probes whose order is only noise are pooled into one point.
    levels = np.unique(inverses)
    rates = np.array(
        [np.average(rates[inverses == v], weights=weights[inverses == v]) for v in levels]
    )
    lone = max(1 / _lone_ms(trial, bound, side), 1.1 * levels[-1])
    capacity = _capacity_rps(trial) * CAPACITY_FACTORS[side]
    capacity = max(capacity, LEAST_ROOM_FACTOR * (trial.limit_rps or 0))
    if bound.measure in ("tpot", "itl"):  # they do not include the queue, so never grow without end
        curve = [0, *levels, lone], [rates[0] * lone / (lone - levels[0]), *rates, 0]
    else:
        factor = LIGHT_TAIL_FACTORS[side] if bound.quantile > 0.5 else 1.01
        light, light_rps = max(lone / factor, 1.05 * levels[-1]), LIGHT_SHARE * capacity
        ends = [max(capacity, rates[0]), *rates, min(light_rps, rates[-1]), 0]
        curve = [0, *levels, light, lone], ends
    return min(capacity, float(np.interp(1 / bound.ms, *curve)))


def _points(
    trial: Trial, measured_at: tuple[Bound, ...], bound: Bound
) -> list[tuple[float, float, float]]:
    """List a rate, a latency and a weight for each probe, and for the limit if the bound set it."""
    steady = [p for p in trial.probes if not p.cut_short] or list(trial.probes)
    points = [
        (p.offered_rps, ms, float(p.requests)) for p in steady if (ms := observed_ms(p, bound))
    ]
    limit = trial.limit_rps
    if not limit or not points:
        return points
    # Over the limit a queue grows for as long as the probe lasts, so its latency says little.
    points = [point for point in points if point[0] <= limit] or points
    binding = _binding(trial, measured_at)
    if binding and (binding.key, binding.model) == (bound.key, bound.model):
        below = [(rate, min(ms, binding.ms), weight) for rate, ms, weight in points if rate < limit]
        return [*below, (limit, binding.ms, sum(weight for *_, weight in points))]
    return points


def _binding(trial: Trial, bounds: tuple[Bound, ...]) -> Bound | None:
    """Return the bound that set a trial's limit: that which its slowest miss missed by most."""
    missed = [probe for probe in trial.probes if not probe.met_target]
    if not missed:
        return None
    probe: Probe = min(missed, key=lambda probe: abs(probe.offered_rps - (trial.limit_rps or 0)))
    return max(bounds, key=lambda bound: (observed_ms(probe, bound) or 0) / bound.ms)


def _lone_ms(trial: Trial, bound: Bound, side: int) -> float:
    """Return what a lone request would show of a bound's measure."""
    median = Bound(bound.measure, 0.5, 0, bound.model)
    seen = (observed_ms(probe, each) for probe in trial.probes for each in (median, bound))
    lone = min(filter(None, seen))
    tokens = next((probe.tokens.output for probe in trial.probes if probe.tokens), None)
    if trial.idle_latency_ms and not bound.model:
        if bound.measure == "latency":
            lone = min(lone, trial.idle_latency_ms)
        elif bound.measure != "ttft" and tokens:
            return min(lone, trial.idle_latency_ms / tokens) * LIGHT_GAP_FACTORS[side]
    if bound.measure == "latency" and not bound.model and trial.idle_latency_ms:
        return lone
    return lone / 2  # only its median under load is known


def _capacity_rps(trial: Trial) -> float:
    """Return the most that a config was seen to answer, in a closed loop or in a probe."""
    readings = trial.speed.readings_rps if trial.speed else ()
    return max(float(np.mean(readings or [0])), *(probe.achieved_rps for probe in trial.probes))
