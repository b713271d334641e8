"""Estimates what a measured config carries at another target, or under burstier traffic.

Each estimate is anchored: at the run's own target and traffic, it gives the figure that was
measured. `scripts/benchmark_plan.py` measures its error, and how often the range holds.
"""

import math
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache

import numpy as np
from scipy.optimize import brentq

from autotune.load.schedule import Pattern
from autotune.ranking.latency_curve import interpolated_limit
from autotune.ranking.token_estimates import stepped_limit
from autotune.records import Run, Trial
from autotune.records.sizing import Basis, Throughput
from autotune.simulation.batcher import Batcher
from autotune.simulation.limit import simulated_limit
from autotune.study.arrays import Array
from autotune.study.target import Bound, observed_ms

SIMULATED_REQUESTS = 15_000
MOST_RESCALING = 2.0  # a simulation that must be stretched by more does not model the config
CLOSED_LOOP_FACTOR = 1.2  # full batches carry at most this times what a short closed loop did
SPEED_ERROR_SHARE = 0.05  # a range allows this much error in a config's speed, beside the drift
SEARCH_ERROR_SHARE = 0.1  # or this much, for a config that had only the search's short probes
EXTRAPOLATION_ERROR_SHARE = 0.25  # and this much of the estimate's distance from what was measured
SURE_SHARE = 0.8  # a confirmation within this much of a bound is the bottom of the range too
Bounds = tuple[Bound, ...]


@dataclass(frozen=True, eq=False)
class Estimator:
    run: Run
    measured_at: Bounds
    wanted: Bounds
    measured_under: Pattern
    expected: Pattern | None = None  # the traffic to come, where it is burstier

    @property
    def is_as_measured(self) -> bool:
        return set(self.wanted) == set(self.measured_at) and self.expected is None

    @cached_property
    def _is_tighter(self) -> bool:
        return all(_implies(self.wanted, bound) for bound in self.measured_at)

    def rps(self, trial: Trial, at_worst: bool = False) -> float | None:
        """Return a trial's likeliest throughput or the bottom of its range, or None if the run
        cannot tell."""
        if (key := (trial.trial, at_worst)) not in self._rates:
            found = self._estimate(trial, -1 if at_worst else 0)
            self._rates[key] = None if found is None else found[0]
        return self._rates[key]

    def throughput(self, trial: Trial) -> Throughput | None:
        """Return a trial's throughput with its range, or None if the run cannot tell."""
        if (found := self._estimate(trial, 0)) is None:
            return None
        rps, basis = found
        at_least = bool(rps) and trial.limited_by in ("client", "budget")
        if basis == "measured":
            return Throughput(rps=rps, basis=basis, at_least=at_least)
        low, high = ((self._estimate(trial, side) or found)[0] for side in (-1, 1))
        at_least = at_least and low > 0  # no bound can be set on what may be nothing
        return Throughput(
            rps=rps, basis=basis, range_rps=(min(low, rps), max(high, rps)), at_least=at_least
        )

    def is_simulated(self, trial: Trial) -> bool:
        is_plain = all(b.measure == "latency" and not b.model for b in self.wanted)
        return is_plain and self._batcher(trial) is not None

    def follows_bursts(self, trial: Trial) -> bool:
        """Say whether a trial's estimate allows for burstier traffic."""
        return self.is_simulated(trial) or self._stepped(trial, 1) is not None

    def _estimate(self, trial: Trial, side: int) -> tuple[float, Basis] | None:
        """Return a throughput and its basis. A `side` of -1 or 1 gives an end of its range."""
        if trial.failure not in (None, "target"):
            return None
        if trial.failure and self._is_tighter:
            return 0.0, "measured"
        if trial.throughput_rps and self.is_as_measured:
            return trial.throughput_rps, "measured"
        if not trial.probes:
            return None
        share = SPEED_ERROR_SHARE if trial.throughput_rps else SEARCH_ERROR_SHARE
        error = side * math.hypot(share, 2 * (self.run.drift or 0))
        basis: Basis
        if self.is_as_measured:
            limit, basis = (trial.limit_rps or 0) * math.exp(error), "searched"
        elif self.is_simulated(trial):
            limit, basis = self._simulated(trial, math.exp(-error)), "simulated"
        elif (read := self._stepped(trial, math.exp(-error))) is not None:
            limit, basis = read, "simulated"
        elif (read := interpolated_limit(trial, self.measured_at, self.wanted, side)) is not None:
            limit, basis = read * math.exp(error), "interpolated"
        else:
            return None
        if limit and trial.limit_rps:
            distance = abs(math.log(limit / trial.limit_rps))
            limit *= math.exp(side * EXTRAPOLATION_ERROR_SHARE * distance)
        rps = 0.0 if self._stalls_too_long(trial) else limit * self._share_of_limit(trial)
        if rps < (held := self._held_rps(trial, SURE_SHARE if side < 0 else 1)):
            return held, "observed"
        return float(f"{rps:.4g}"), basis

    def _held_rps(self, trial: Trial, share: float) -> float:
        """Return a trial's throughput if its confirmation also kept within that share of each new
        bound, or else 0."""
        new = (bound for bound in self.wanted if not _implies(self.measured_at, bound))
        is_met = all((observed_ms(trial, bound) or math.inf) <= share * bound.ms for bound in new)
        return trial.throughput_rps or 0 if is_met and self.expected is None else 0

    def _share_of_limit(self, trial: Trial) -> float:
        """Return the share of its limit at which a trial was confirmed, or would have been."""
        if trial.throughput_rps and trial.limit_rps:
            return trial.throughput_rps / trial.limit_rps
        headroom = self.run.conditions.measurement.get("headroom")
        return 1 - float(headroom or self.run.spec.get("target", {}).get("headroom", 0))

    def _stalls_too_long(self, trial: Trial) -> bool:
        """Say whether the model's periodic stalls alone break the target, at any rate."""
        soaks = (each.soak for each in (trial, *self.run.front) if each.soak)
        stalls = next((soak.stalls for soak in soaks if soak.stalls), None)
        if not (stalls and stalls.period_s):
            return False
        waits_ms = stalls.longest_ms + (trial.idle_latency_ms or 0)
        tightened = (b for b in self.wanted if not _implies(self.measured_at, b))
        return any(
            (waits_ms - b.ms) / 1e3 / stalls.period_s > 1 - b.quantile
            for b in tightened
            if b.measure == "latency"
        )

    def _stepped(self, trial: Trial, slowdown: float) -> float | None:
        wanted = self.wanted, self.expected or self.measured_under
        measured = self.measured_at, self.measured_under
        return stepped_limit(self.run, trial, measured, wanted, slowdown)

    def _simulated(self, trial: Trial, slowdown: float) -> float:
        batcher = self._batcher(trial)
        assert batcher is not None
        slowed = Batcher(trial.config, batcher.timing.but(scale=batcher.scale * slowdown))
        schedule = _schedule(self.expected or self.measured_under)
        limit = simulated_limit(slowed, schedule, {b.quantile: b.ms for b in self.wanted})
        return min(limit, _ceiling_rps(trial) / slowdown)

    @cached_property
    def _rates(self) -> dict[tuple[int, bool], float | None]:
        return {}

    @cached_property
    def _batchers(self) -> dict[int, Batcher | None]:
        return {}

    def _batcher(self, trial: Trial) -> Batcher | None:
        if trial.trial not in self._batchers:
            schedule = _schedule(self.measured_under)
            self._batchers[trial.trial] = _anchored(trial, self.measured_at, schedule)
        return self._batchers[trial.trial]


def _ceiling_rps(trial: Trial) -> float:
    """Return the most that a trial can carry at any target. A simulation that is fitted to a tail
    can overstate that, so it is taken from the batch times and the speed as they were measured."""
    assert trial.timing is not None
    most = Batcher(trial.config, trial.timing.but(scale=1)).capacity_rps
    if trial.speed and trial.speed.readings_rps:
        most = min(most, CLOSED_LOOP_FACTOR * float(np.mean(trial.speed.readings_rps)))
    return max(most, trial.limit_rps or 0)


def _implies(bounds: Bounds, other: Bound) -> bool:
    alike = (b for b in bounds if (b.model, b.measure) == (other.model, other.measure))
    return any(b.quantile >= other.quantile and b.ms <= other.ms for b in alike)


@lru_cache(maxsize=2)
def _schedule(pattern: Pattern) -> Array:
    return pattern.schedule(1, max(SIMULATED_REQUESTS, pattern.cycle), seed=0)


def _anchored(trial: Trial, bounds: Bounds, pattern: Array) -> Batcher | None:
    """Return a simulation of a trial whose limit is the measured one, or None if the simulation
    reproduced none of its probes."""
    if not trial.timing or all(probe.limit_estimate_rps is None for probe in trial.probes):
        return None
    if any(probe.tokens for probe in trial.probes):  # an LLM's server is no such batcher
        return None
    batcher = Batcher(trial.config, trial.timing)
    if not trial.limit_rps:
        return None if trial.soak else batcher  # it does not show what made a soak miss
    schedule = pattern / trial.limit_rps

    @cache
    def excess(log_scale: float) -> float:
        latency_ms = batcher.latency_ms(schedule, batcher.scale * math.exp(log_scale))
        return math.log(max(float(np.quantile(latency_ms, b.quantile)) / b.ms for b in bounds))

    most = math.log(MOST_RESCALING)
    if excess(-most) > 0 or excess(most) < 0:
        return None
    scale = batcher.scale * math.exp(brentq(excess, -most, most, xtol=0.002))
    return Batcher(trial.config, trial.timing.but(scale=scale))
