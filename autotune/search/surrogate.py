"""Estimates untried configs: a prior, times a correction that is learnt from the trials.

The prior is a simulation of the server, or where none applies a constant. So where the simulation
is wrong or absent the correction takes over, and there is one search for every kind of model.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from autotune.measure.drift import drift
from autotune.ranking.pareto import Point
from autotune.records import SEARCH, Config, Trial
from autotune.search.correction import corrections
from autotune.search.forecast import Forecaster, anchor_of, at_best, is_too_large


@dataclass(frozen=True)
class Estimate:
    """What is expected of an untried config. It is never shown as a result."""

    point: Point  # its other objectives, at best
    anchor: Trial  # the measured config that is most like it
    correction: float  # the log of its limit over the prior's
    deviation: float  # of that log
    least_prior: float  # stands in for a prior that is lower, or 0
    forecaster: Forecaster | None

    @property
    def config(self) -> Config:
        return self.point.config

    @property
    def limit_rps(self) -> float:
        return self._limit(math.exp(self.correction), 0)

    def optimistic_rps(self, above: float = 0) -> float:
        """Return its limit with some luck, or 0 if even that is not over `above`."""
        return self._limit(
            math.exp(self.correction + SEARCH.optimism_deviations * self.deviation), above
        )

    def _limit(self, factor: float, above: float) -> float:
        prior = (
            self.forecaster.limit(self.config, self.anchor, above / factor)
            if self.forecaster
            else 1
        )
        # A prior of 0 is overruled only by trials that did far better than they were forecast to.
        if self.forecaster and factor > SEARCH.miss_factor**2:
            prior = max(prior, self.least_prior)
        return round(prior * factor, 2) if prior * factor > above else 0.0


def estimates(
    configs: Sequence[Config],
    trials: Sequence[Trial],
    earlier: Sequence[Trial],
    forecaster: Forecaster | None,
) -> list[Estimate]:
    """Estimate each config that has an anchor, from this run's trials and from earlier runs'."""
    known = [trial for trial in (*trials, *earlier) if trial.timing and trial.limit_rps is not None]
    by_variants: dict[object, list[Trial]] = defaultdict(list)
    for trial in known:
        by_variants[trial.config.variants].append(trial)
    too_large = {id(t) for alike in by_variants.values() for t in alike if is_too_large(t, alike)}
    groups: dict[int, list[tuple[Config, Trial]]] = defaultdict(list)
    for config in configs:
        if alike := by_variants.get(config.variants) or (None if forecaster else known):
            anchor = (forecaster.anchor if forecaster else anchor_of)(config, alike, too_large)
            groups[id(anchor) if forecaster else 0].append((config, anchor))
    drifted, remembered = drift(trials) or 0, set(map(id, earlier))
    return [
        estimate
        for group in groups.values()
        for estimate in _corrected(group, known, remembered, drifted, forecaster)
    ]


def as_remembered(estimate: Estimate, earlier: Sequence[Trial]) -> Estimate:
    """Replace an estimate on a flat prior by the config's own limit in an earlier run, if any."""
    own = next((t for t in earlier if t.config == estimate.config and t.limit_rps), None)
    if own is None or estimate.forecaster:
        return estimate
    return replace(estimate, correction=math.log(_likely_limit(own)), deviation=_own_error(own))


def _corrected(
    group: Sequence[tuple[Config, Trial]],
    known: Sequence[Trial],
    remembered: set[int],
    drifted: float,
    forecaster: Forecaster | None,
) -> Iterator[Estimate]:
    """Estimate configs that share one prior, by how far that prior is out on the known trials."""
    anchor, priors = group[0][1], [1.0] * len(known)
    least = SEARCH.least_limit_share * max(1e-3, *(trial.limit_rps or 0 for trial in known))
    if forecaster:
        known = [trial for trial in known if forecaster.speaks_for(anchor.config, trial.config)]
        priors = [max(least, forecaster.limit(trial.config, anchor)) for trial in known]
    unmodelled = forecaster.unmodelled if forecaster else lambda config: config
    means, deviations = corrections(
        [unmodelled(trial.config) for trial in known],
        [math.log(max(least, _likely_limit(t)) / p) for t, p in zip(known, priors, strict=True)],
        [math.hypot(_own_error(trial), drifted) for trial in known],
        [id(trial) in remembered for trial in known],
        [unmodelled(config) for config, _ in group],
        SEARCH.simulated_deviations if forecaster else SEARCH.flat_deviations,
    )
    for (config, own_anchor), mean, deviation in zip(group, means, deviations, strict=True):
        yield Estimate(at_best(config, own_anchor), own_anchor, mean, deviation, least, forecaster)


def _likely_limit(trial: Trial) -> float:
    """Return a trial's limit, or the middle of its bracket where the limit is the lower end."""
    low, high = trial.limit_interval_rps or (0, 0)
    return math.sqrt(low * high) if low == trial.limit_rps else trial.limit_rps or 0


def _own_error(trial: Trial) -> float:
    """Return the deviation of the log of a trial's limit, from the interval of its search."""
    low, high = trial.limit_interval_rps or (0, 0)
    return max(0.01, math.log(high / low) / 4) if low else 0.1
