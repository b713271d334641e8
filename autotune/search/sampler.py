"""Chooses the next config, as the sampler of the run's Optuna study.

1. The last run's front goes first. Each variant that is still unknown opens at its largest config,
   which gives its quality and its timing.
2. Of the configs that could join the front with some luck, the one that promises most is measured.
3. When none could, the best of the baseline's variant is measured, if none has been. The estimates
   are then put to the test: the search ends when two in a row have added nothing, as was forecast.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import optuna
from optuna.distributions import BaseDistribution

from autotune.measure.drift import beyond_drift, drift
from autotune.ranking.gains import reference
from autotune.ranking.pareto import Point, front_trials, point_of, rate_to_beat
from autotune.records import MAIN, SEARCH, Config, Trial, Variant
from autotune.search.forecast import Forecaster, within_reach
from autotune.search.joint import JointSpace, Params
from autotune.search.openings import is_open, may_not_load, opening_order, ruled_out_by
from autotune.search.surrogate import Estimate, as_remembered, estimates
from autotune.search.warm import WarmStart
from autotune.study.spec import Study
from autotune.variants.backends import backend_named


@dataclass(frozen=True)
class Proposal:
    trial: Trial
    code: str  # why this one: a code of the search phase in records/decision.py


class GuidedSampler(optuna.samplers.BaseSampler):
    """Proposes configs from the run's journal, which has the timings that Optuna's trials lack."""

    def __init__(
        self,
        space: JointSpace,
        study: Study,
        forecaster: Forecaster | None,
        warm: WarmStart,
    ) -> None:
        self.space, self._study, self._forecaster, self.warm = space, study, forecaster, warm
        self._most = SEARCH.grid_values if forecaster else SEARCH.flat_grid_values
        self._params: dict[Config, Params] = {}  # of each config that has been considered
        self._proposed: Params = {}
        self.unbuildable: set[Variant] = set()  # of those that are built on demand

    def infer_relative_search_space(self, study: Any, trial: Any) -> dict[str, BaseDistribution]:
        return self.space.distributions

    def sample_relative(self, study: Any, trial: Any, search_space: dict[str, Any]) -> Params:
        """Return the parameters of the latest proposal."""
        return {key: self._proposed[key] for key in search_space}

    def sample_independent(
        self, study: Any, trial: Any, param_name: str, param_distribution: Any
    ) -> Any:
        return self._proposed[param_name]

    def propose(self, trials: Sequence[Trial], pending: Sequence[Config] = ()) -> Proposal | None:
        """Return the next trial, or None if nothing is worth trying now. Results of other workers'
        `pending` configs may reopen the search."""
        if self.space.is_empty:
            return None
        if opening := next(self._openings(trials, pending), None):
            found = Proposal(Trial(trial=len(trials), config=opening), "opening")
        elif chosen := self._by_estimate(trials, pending):
            found = Proposal(self._forecast_trial(chosen[0], trials), chosen[1])
        else:
            return None
        self._proposed = self._params[found.trial.config]
        return found

    def rate_to_beat(self, trial: Trial, trials: Sequence[Trial]) -> float:
        """Return the limit that this trial must pass to join the front."""
        return rate_to_beat(point_of(trial, 0), measured_points(trials), self._study.objectives)

    def untried(self, trials: Sequence[Trial]) -> list[Config]:
        """List the configs that might still change the answer: the best of each kind of layout."""
        if self.space.is_empty:
            return []
        found, left = list(self._openings(trials, ())), self.estimates(trials)
        while best := self.most_promising(left, measured_points(trials)):
            found.append(best.config)
            left = [each for each in left if _layout(each.config) != _layout(best.config)]
        return list(dict.fromkeys(found))

    def estimates(self, trials: Sequence[Trial], pending: Sequence[Config] = ()) -> list[Estimate]:
        """Estimate each candidate that is worth a trial."""
        configs = [c for c in self.candidates(trials) if self._is_open(c, trials, pending)]
        found = estimates(configs, trials, earlier := self._earlier(trials), self._forecaster)
        return [as_remembered(e, earlier) for e in found] if self.warm.has_same_target else found

    def fits(self, estimate: Estimate) -> bool:
        """Say whether a config could keep within the study's limit on memory."""
        limits = self._study.constraints
        most_mb = limits.gpu_memory_mb if estimate.config.uses_gpu else limits.host_memory_mb
        return -estimate.point.values["memory"] <= (most_mb or math.inf)

    def candidates(self, trials: Sequence[Trial]) -> list[Config]:
        """List the configs to choose from: around each config of the front, a grid over each
        model's variants and knobs, and the combinations of all the settings."""
        space, found = self.space, list[Params]()
        modelled = self._forecaster.modelled if self._forecaster else ()
        for around in self._centres(trials):
            for name, variant in self._variants(trials):
                for each in space.setting_grid(around, variant.label, modelled):
                    found += space.grid(each, name, variant.label, self._most)
            found += space.setting_combinations(around, self._study.seed)
        return list(dict.fromkeys(map(self._config, found)))

    def ruled_out_by(self, config: Config, trials: Sequence[Trial]) -> Trial | None:
        """Return a trial, of this run or an earlier one, whose failure a config would repeat."""
        return ruled_out_by(config, [*trials, *self.warm.failed])

    def rebuilt(self, leader: Config, trials: Sequence[Trial]) -> Config | None:
        """Return the leader with an engine for its own batch size, if it has one for a larger."""
        choices = self.space.parts[MAIN].by_variant.get(leader.variant)
        is_ours = leader.precision and not leader.name and leader != self.space.baseline
        if not (choices and is_ours and backend_named(leader.backend).needs_shapes(leader)):
            return None
        config = leader.but(built_for=leader.max_batch_size)
        is_new = config.variant not in {*self.unbuildable, *(t.config.variant for t in trials)}
        return config if is_new and 0 < leader.max_batch_size < max(choices.batch_sizes) else None

    def _variants(self, trials: Sequence[Trial]) -> list[tuple[str, Variant]]:
        """List each model's variants, with each mix whose forerunner has failed its bar."""
        failed = [t.config.parts for t in (*trials, *self.warm.failed) if t.failure == "quality"]
        passed = [t.config.parts for t in trials if t.timing]  # so a setting was to blame
        found = []
        for name, part in self.space.parts.items():
            gone = {p[name].variant for p in failed} - {p[name].variant for p in passed}
            due = (mix for mix in part.mixes if mix.but(mix=(mix.mix or 1) - 1 or None) in gone)
            found += [(name, v) for v in (*part.variants, *due) if v not in self.unbuildable]
        return found

    def _config(self, params: Params) -> Config:
        self._params.setdefault(config := self.space.config(params), params)
        return config

    def _earlier(self, trials: Sequence[Trial]) -> list[Trial]:
        measured = {trial.config for trial in trials}
        return [trial for trial in self.warm.measured if trial.config not in measured]

    def _is_open(self, config: Config, trials: Sequence[Trial], pending: Sequence[Config]) -> bool:
        """Say whether a config is worth a trial. One that differs from a pending trial only in its
        queue delay is not, since that trial will tell of it."""
        delayed = (other.but(queue_delay_us=config.queue_delay_us) for other in pending)
        is_new = is_open(config, trials) and config not in delayed
        is_new = is_new and not self.space.parts[MAIN].obstacle(config)
        return is_new and not ruled_out_by(config, self.warm.failed)

    def _centres(self, trials: Sequence[Trial]) -> list[Params]:
        """Return the parameters of the front's configs, the leader's first; or else the first."""
        known = [t for t in (*trials, *self._earlier(trials)) if self.space.holds(t.config)]
        front = self._front(known)
        if len(known) == 1 and not self._forecaster:  # the baseline alone, which may set no knob
            front = []
        return [self.space.params(trial.config) for trial in front] or [self._largest(trials)]

    def _front(self, trials: Sequence[Trial]) -> list[Trial]:
        limits = [trial.model_copy(update={"throughput_rps": None}) for trial in trials]
        return front_trials(limits, self._study.objectives, self._study.pick, 0)

    def _largest(self, trials: Sequence[Trial]) -> Params:
        """Return parameters with each model in its given variant, at its opening's knobs."""
        params = self.space.first()
        for name, part in self.space.config(params).parts.items():
            params = self._in_opening_order(params, name, part.label, trials)[0]
        return params

    def _in_opening_order(
        self, around: Params, name: str, label: str, trials: Sequence[Trial]
    ) -> list[Params]:
        failed = [trial for trial in (*trials, *self.warm.failed) if not trial.feasible]
        cores = self.space.parts[name].cores

        def order(params: Params) -> tuple[int, ...]:
            return opening_order(self._config(params).parts[name], failed, name, cores)

        return sorted(self.space.grid(around, name, label, self._most), key=order)

    def _openings(self, trials: Sequence[Trial], pending: Sequence[Config]) -> Iterator[Config]:
        """Yield the last run's front, and a first config for each variant that is still unknown.
        Lower precisions come first, so that a short budget finds the likeliest gain."""
        space, begun = self.space, [config for config in pending if config != self.space.baseline]
        for last in filter(space.holds, self.warm.front):
            if self._is_open(config := self._config(space.params(last)), trials, pending):
                begun.append(config)
                yield config
        timed = [t for t in (*trials, *self.warm.measured) if t.timing and t.limit_rps is not None]
        # The baseline opens its variant only if the simulation can go on from it.
        opens = self._forecaster and all(
            c.settings.keys() <= self._forecaster.modelled
            for c in space.parts[MAIN].by_variant.values()
        )
        begun += [t.config for t in timed if t.config != space.baseline or (opens and t.feasible)]
        wanted = self._variants(trials)
        given = self.space.config(space.first()).parts
        if self._forecaster:
            wanted.sort(key=lambda pair: pair[1].precision in ("fp32", "tf32"))
        else:  # one trial opens every model's given variant
            wanted.sort(key=lambda pair: pair[1].label != given[pair[0]].label)
        for name, variant in wanted:
            if any(config.parts[name].label == variant.label for config in begun):
                continue
            is_tuned = any(t.feasible and not t.is_baseline for t in trials)
            around = self._centres(trials)[0] if is_tuned else self._largest(trials)
            ordered = self._in_opening_order(around, name, variant.label, trials)
            # It may be the first value of a setting that fails.
            ordered += space.setting_combinations(ordered[0], self._study.seed)
            ordered[:0] = self._best_on_known_steps(around, variant, trials)
            configs = (c for c in map(self._config, ordered) if self._is_open(c, trials, pending))
            if opening := next(configs, None):
                begun.append(opening)
                yield opening

    def _best_on_known_steps(
        self, around: Params, variant: Variant, trials: Sequence[Trial]
    ) -> list[Params]:
        """Return an LLM variant's best parameters, were its steps as fast as the leader's. Steps
        can be learnt on any config, so its opening may as well be that one."""
        forecaster, known = self._forecaster, [t for t in trials if t.timing and t.timing.steps]
        if not (forecaster and known):
            return []
        leader, best, to_beat = max(known, key=lambda t: t.limit_rps or 0), [], 0.0
        for each in self.space.setting_grid(around, variant.label, forecaster.modelled):
            # The most slots come first, since a faster variant can fill more.
            for params in self._in_opening_order(each, MAIN, variant.label, trials):
                is_open = self._is_open(config := self._config(params), trials, ())
                if is_open and (limit := forecaster.limit(config, leader, to_beat)):
                    best, to_beat = [params], limit * SEARCH.equal_factor
        return best

    def _by_estimate(
        self, trials: Sequence[Trial], pending: Sequence[Config]
    ) -> tuple[Estimate, str] | None:
        found, front = self.estimates(trials, pending), self._front(trials)
        idle = [t for t in trials if t.predicted_limit_rps is not None and t.timing]
        idle = [t for t in idle if t.trial > max((each.trial for each in front), default=0)]
        has_patience = len(idle) < SEARCH.patience_trials
        safe = [each for each in found if not may_not_load(each.config, trials)]
        for among in (safe, found) if len(safe) < len(found) else (found,):
            if has_patience and (best := self.most_promising(among, measured_points(trials))):
                return best, "forecast"
        given = self.space.baseline.variants
        if front and front[0].config.variants != given and not reference(trials) and not pending:
            kept = [each for each in found if each.config.variants == given]
            if best := self.most_promising(kept, []):
                return best, "reference"
        latest, drifted = idle[-SEARCH.forecast_tests :], drift(trials) or 0
        is_tested = len(latest) == SEARCH.forecast_tests or bool(self.warm.measured)
        if not has_patience or (is_tested and all(_agrees(trial, drifted) for trial in latest)):
            return None
        # Another queue delay would test little.
        tried = {_layout(t.config, with_batch=True) for t in (*trials, *self.warm.measured)}
        unlike = [each for each in safe if _layout(each.config, with_batch=True) not in tried]
        test = self.most_promising(unlike, [])
        return (test, "forecast_test") if test else None

    def most_promising(
        self, found: Sequence[Estimate], measured: Sequence[Point]
    ) -> Estimate | None:
        """Return the estimate with the highest optimistic limit, among those that could join the
        front. Most are ruled out by one simulation, or none."""
        best, to_beat = None, 0.0
        for each in sorted(filter(self.fits, found), key=lambda each: _simplest_first(each.config)):
            needed = max(to_beat, self.needed_rps(each, measured))
            if limit := each.optimistic_rps(above=needed):
                best, to_beat = each, limit * SEARCH.equal_factor
        return best

    def needed_rps(self, estimate: Estimate, measured: Sequence[Point]) -> float:
        """Return the limit that a config must promise, to be worth a trial."""
        gain = self._forecaster.least_gain if self._forecaster else 1
        return gain * rate_to_beat(estimate.point, measured, self._study.objectives)

    def _forecast_trial(self, estimate: Estimate, trials: Sequence[Trial]) -> Trial:
        anchor, config = estimate.anchor, estimate.config
        return Trial(
            trial=len(trials),
            config=config,
            predicted_limit_rps=estimate.limit_rps,
            predicted_from=anchor.trial if any(anchor is trial for trial in trials) else None,
            predicted_is_bound=bool(self._forecaster) and not within_reach(config, anchor.config),
        )


def _layout(config: Config, with_batch: bool = False) -> object:
    """Return a key that is equal for configs that differ only in how requests queue."""
    return tuple(
        (
            p.label,
            p.instance_count,
            p.threads_per_instance,
            p.execution,
            with_batch and p.largest_batch,
        )
        for p in config.parts.values()
    )


def _simplest_first(config: Config) -> list[int]:
    parts = [(p.queue_delay_us, p.instance_count, -p.largest_batch) for p in config.parts.values()]
    return list(map(sum, zip(*parts, strict=True)))


def _agrees(trial: Trial, drifted: float) -> bool:
    """Say whether a trial's limit was near its forecast. A bound is wrong only if passed."""
    found, predicted = trial.limit_rps or 0, trial.predicted_limit_rps or 0
    factor = SEARCH.miss_factor * math.exp(SEARCH.excused_deviations * drifted)
    return found <= predicted * factor and (trial.predicted_is_bound or predicted <= found * factor)


def measured_points(trials: Sequence[Trial]) -> list[Point]:
    """Return the feasible trials as points at their limits, to compare with estimates."""
    lead, feasible = beyond_drift(drift(trials)), (trial for trial in trials if trial.feasible)
    return [
        point_of(t.model_copy(update={"throughput_rps": lead * (t.limit_rps or 0)}), 0)
        for t in feasible
    ]
