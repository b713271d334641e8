"""Chooses the next config to measure.

1. The last run's front goes first. Each other variant opens at its largest batch size, which gives
   its quality and its timing.
2. Optuna's proposals, a grid and the front's neighbours are forecast, and the fastest that could
   join the front is measured.
3. When none could, the forecasts are put to the test. If they hold, the search has converged. If
   they keep missing, each knob is varied around the front, and Optuna's proposals are measured
   until several trials in a row have added nothing.
4. The settings that the simulation does not model are varied on the front, one at a time. One that
   gains is kept, and the search goes on from there.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import chain, islice

from autotune.load.schedule import Pattern
from autotune.measure.drift import beyond_drift, drift
from autotune.ranking.pareto import Point, front_trials, point_of, rate_to_beat
from autotune.records import MAIN, SEARCH, Config, Trial
from autotune.search import forecast
from autotune.search.forecast import Forecast, Forecaster, forecast_errors, forecasts_miss
from autotune.search.openings import is_open, opening
from autotune.search.sampler import proposals
from autotune.search.searcher import Proposal
from autotune.search.space import Space
from autotune.study.spec import Study


class Planner:
    def __init__(
        self, space: Space, study: Study, pattern: Pattern, last_front: Sequence[Config] = ()
    ) -> None:
        self._space, self._study = space, study
        self._pending: Sequence[Config] = ()
        self._forecaster = Forecaster(study.target, pattern)
        self._grid = list(dict.fromkeys(space.configs(SEARCH.grid_values)))
        self._last_front = [space.nearest(c) for c in last_front if c.variant in space.variants]

    def propose(self, trials: Sequence[Trial], pending: Sequence[Config] = ()) -> Proposal | None:
        self._pending = pending
        if not self._space.variants:
            return None
        config, code = next(iter(self._openings(trials)), None), "opening"
        if config is None and forecasts_miss(trials):
            config, code = self._by_measurement(trials), "forecasts_miss"
        elif config is None:
            config, code = self._by_forecast(trials)
        if config is None:
            if not (varied := self._variations(trials)):
                return None
            return Proposal(Trial(trial=len(trials), config=varied[0]), "setting_varied")
        trial = Trial(trial=len(trials), config=config)
        if found := next(iter(self._forecasts([config], trials)), None):
            trial = trial.but(
                predicted_limit_rps=self._forecaster.limit(found),
                predicted_from=found.anchor.trial,
                predicted_is_bound=not found.is_prediction,
            )
        return Proposal(trial, code)

    def rate_to_beat(self, trial: Trial, trials: Sequence[Trial]) -> float:
        return rate_to_beat(point_of(trial, 0), _points(trials), self._study.objectives)

    def untried(self, trials: Sequence[Trial]) -> list[Config]:
        found = [*self._openings(trials), *self._variations(trials)]
        if forecasts_miss(trials):
            return list(dict.fromkeys([*found, *self._neighbours(trials)]))
        left, measured = self._forecasts(self._candidates(trials), trials), _points(trials)
        while best := self._fastest(left, measured):
            found.append(best)
            left = [f for f in left if not forecast.same_layout(f.config, best)]
        return list(dict.fromkeys(found))

    def _is_open(self, config: Config, trials: Sequence[Trial]) -> bool:
        """Say whether a config is worth a trial. One that differs from a pending trial only in its
        queue delay is not, since that trial will tell of it."""
        delayed = (other.but(queue_delay_us=config.queue_delay_us) for other in self._pending)
        return is_open(config, trials) and config not in delayed

    def _by_measurement(self, trials: Sequence[Trial]) -> Config | None:
        # Forecast each batch size only from trials of that size, which assumes the least.
        candidates, sized = self._candidates(trials), []
        for size in {trial.config.largest_batch for trial in trials}:
            known = [trial for trial in trials if trial.config.largest_batch == size]
            configs = (config for config in candidates if config.largest_batch == size)
            sized += self._forecasts(configs, trials, known)
        promising = self._fastest(sized, _points(trials))
        around = [*self._neighbours(trials), *self._neighbours(trials, SEARCH.line_values)]
        # New batch sizes go first, at the instance count that promises most.
        line = list(self._space.neighbours(promising, SEARCH.line_values)) if promising else around
        if resized := self._next_size([c for c in line if self._is_open(c, trials)], trials):
            return resized
        if promising:
            return promising
        if around:
            return max(around, key=lambda c: min(self._space.apart(c, t.config) for t in trials))
        last_gain = max((t.trial for t in self._front(trials)), default=len(trials))
        if len(trials) - last_gain > SEARCH.patience_trials:
            return None
        rest = (c for c in self._space.configs() if self._is_open(c, trials))
        return next(chain(self._drawn(trials), rest), None)

    def _next_size(self, configs: Sequence[Config], trials: Sequence[Trial]) -> Config | None:
        """Choose the config whose batch size is farthest from any tried, then nearest the best."""
        limits = [(self._space.position(t.config)[0], t.limit_rps or 0) for t in trials]
        best = max(limits, key=lambda known: known[1])[0]
        sizes = {trial.config.largest_batch for trial in trials}

        def worth(config: Config) -> tuple[int, ...]:
            step = self._space.position(config)[0]
            return min(abs(step - known) for known, _ in limits), -abs(step - best), step

        return max((c for c in configs if c.largest_batch not in sizes), key=worth, default=None)

    def _by_forecast(self, trials: Sequence[Trial]) -> tuple[Config | None, str]:
        drawn, near = list(islice(self._drawn(trials), SEARCH.proposals)), self._neighbours(trials)
        forecasts = self._forecasts([*drawn, *near, *self._candidates(trials)], trials)
        if promising := self._fastest(forecasts, _points(trials)):
            return promising, "forecast"
        errors = forecast_errors(trials)
        missed = any(error > SEARCH.miss_factor for error in errors)
        if len(errors) >= (SEARCH.forecast_tests_after_miss if missed else SEARCH.forecast_tests):
            return None, "converged"
        # Test by turns another batch size for the front, and Optuna's own choice.
        fair = [f for f in forecasts if f.is_prediction]
        resized = [f for f in fair if f.config.largest_batch != f.anchor.config.largest_batch]
        turns = [[f for f in resized if f.config in near], [f for f in fair if f.config in drawn]]
        for candidates in (turns[len(errors) % 2], resized, fair):
            if test := self._fastest(candidates, []):
                return test, "forecast_test"
        return near[0] if near and not errors else None, "forecast_test"

    def _candidates(self, trials: Sequence[Trial]) -> list[Config]:
        """List the grid's configs, and copies of them with the settings of each on the front."""
        kept = (trial.config for trial in self._front(trials) if trial.config.settings)
        alike = [c for like in kept for c in self._space.configs(SEARCH.grid_values, like)]
        return alike + self._grid

    def _variations(self, trials: Sequence[Trial]) -> list[Config]:
        """List configs that change one setting of a config on the front. For the winner, try every
        value; for the others, only values not yet tried on that variant."""
        seen = {(t.config.label, *pair) for t in trials for pair in t.config.settings.items()}
        found = []
        for place, trial in enumerate(self._front(trials)):
            for config in self._space.variations(trial.config, SEARCH.line_values):
                is_new = any((config.label, *pair) not in seen for pair in config.settings.items())
                if (place == 0 or is_new) and self._is_open(config, trials):
                    found.append(config)
        return found

    def _front(self, trials: Sequence[Trial]) -> list[Trial]:
        limits = [trial.but(throughput_rps=None) for trial in trials]
        return front_trials(limits, self._study.objectives, self._study.pick, 0)

    def _neighbours(self, trials: Sequence[Trial], lines: int = 0) -> list[Config]:
        around = (c for t in self._front(trials) for c in self._space.neighbours(t.config, lines))
        return [config for config in around if self._is_open(config, trials)]

    def _drawn(self, trials: Sequence[Trial]) -> Iterable[Config]:
        drawn = (parts[MAIN] for parts in proposals({MAIN: self._space}, trials, self._study))
        return (config for config in drawn if self._is_open(config, trials))

    def _openings(self, trials: Sequence[Trial]) -> list[Config]:
        """List the last run's front, and a first config for each variant that is still unknown.
        Lower precisions come first, so that a short budget finds the likeliest gain."""
        found = [config for config in self._last_front if self._is_open(config, trials)]
        for variant in sorted(self._space.variants, key=lambda v: v.precision in ("fp32", "tf32")):
            # The baseline says little of the space if it failed, or if its settings are not there.
            choices = self._space.by_variant[variant]
            begun = (c for c in self._pending if c != self._space.baseline)
            anchors = _anchors(trials, variant.label)
            known = any(not t.is_baseline or (t.feasible and not choices.settings) for t in anchors)
            known |= any(c.variant == variant for c in (*found, *begun))
            candidates = [] if known else [c for c in self._grid if c.label == variant.label]
            cores = 0 if variant.on_gpu else self._space.cores
            config = opening(candidates, trials, cores)
            if config is None and (first := opening(candidates, [], cores)):
                # It may be the first value of a setting that fails.
                varied = self._space.variations(first, SEARCH.line_values)
                config = opening(list(varied), trials, cores)
            if config and config not in self._pending:
                found.append(config)
        return found

    def _forecasts(
        self, configs: Iterable[Config], trials: Sequence[Trial], known: Sequence[Trial] = ()
    ) -> list[Forecast]:
        anchors = {v.label: _anchors(known or trials, v.label) for v in self._space.variants}
        limits = self._study.constraints
        forecasts = []
        for config in dict.fromkeys(configs):
            if anchors[config.label] and self._is_open(config, trials):
                found = forecast.forecast(config, anchors[config.label])
                most_mb = limits.gpu_memory_mb if config.on_gpu else limits.host_memory_mb
                if -found.point.values["memory"] <= (most_mb or math.inf):
                    forecasts.append(found)
        return forecasts

    def _fastest(self, forecasts: Sequence[Forecast], measured: Sequence[Point]) -> Config | None:
        """Return the config with the highest forecast among those that could join the front. Most
        are ruled out by one simulation, or none."""
        best, to_beat = None, 0.0
        for found in sorted(forecasts, key=_simplest_first):
            needed = max(to_beat, rate_to_beat(found.point, measured, self._study.objectives))
            if limit := self._forecaster.limit(found, above=needed):
                best, to_beat = found.config, limit * SEARCH.equal_factor
        return best


def _simplest_first(found: Forecast) -> tuple[int, ...]:
    return found.config.queue_delay_us, found.config.instance_count, -found.config.largest_batch


def _points(trials: Sequence[Trial]) -> list[Point]:
    """Return the feasible trials as points at their limits, to compare fairly with forecasts."""
    lead = beyond_drift(drift(trial.probes for trial in trials))
    feasible = (trial for trial in trials if trial.feasible)
    return [point_of(t.but(throughput_rps=lead * (t.limit_rps or 0)), 0) for t in feasible]


def _anchors(trials: Sequence[Trial], label: str) -> list[Trial]:
    return [t for t in trials if t.config.label == label and t.timing and t.limit_rps is not None]
