"""Chooses the next config to measure.

1. Each variant opens at its largest batch size, which gives its quality and its timing.
2. Optuna's proposals and a coarse grid are forecast, and the fastest that could join the front
   is measured.
3. When none could, the forecasts are put to the test. If they hold, the search has converged. If
   they keep missing, Optuna goes on alone, until the budget or the space runs out.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import chain, islice

from autotune.search.forecast import Forecast, Forecaster, same_layout
from autotune.search.pareto import covers, point_of
from autotune.search.sampler import proposals
from autotune.search.space import Space
from autotune.study.spec import Study
from autotune.study.words import Config, Trial

GRID = (7, 3, 5, 3)  # the most values of each knob
PROPOSALS = 8
MOST_DRAWS = 60
WORTH_MEASURING = 2  # a forecast must clear the front by this many times the noise
TESTS = 2
MISS = 1.25


class Planner:
    def __init__(self, space: Space, study: Study) -> None:
        self._space, self._study = space, study
        self._forecaster = Forecaster(study.target, study.workload.arrivals)
        self._grid = list(dict.fromkeys(space.configs(GRID)))

    def next_trial(self, trials: Sequence[Trial]) -> Trial | None:
        """None when the search has converged."""
        if openings := self._openings(trials):
            return Trial(trial=len(trials), config=openings[0])
        drawn = self._drawn(trials)
        errors = forecast_errors(trials)
        if forecasts_miss(trials):
            rest = (c for c in self._space.configs() if is_open(c, trials))
            config = next(chain(drawn, rest), None)
            return self._planned(config, trials) if config else None

        drawn = list(islice(drawn, PROPOSALS))
        forecasts = self._forecasts([*drawn, *self._grid], trials)
        chosen = self._promising(forecasts, trials)
        if not chosen and len(errors) < TESTS * (2 if any(e > MISS for e in errors) else 1):
            chosen = _tests(forecasts, drawn, trials, len(errors))
        return self._planned(chosen[0].point.config, trials) if chosen else None

    def untried(self, trials: Sequence[Trial]) -> list[Config]:
        """The best hope of each layout that might still change the answer."""
        forecasts = self._forecasts(self._grid, trials)
        if not forecasts_miss(trials):
            forecasts = self._promising(forecasts, trials)
        best: list[Config] = []
        for config in (forecast.point.config for forecast in forecasts):
            if not any(same_layout(config, other) for other in best):
                best.append(config)
        return self._openings(trials) + best

    def _drawn(self, trials: Sequence[Trial]) -> Iterable[Config]:
        study = self._study
        drawn = proposals(self._space, trials, study.objectives, study.target.headroom, study.seed)
        return (config for config in islice(drawn, MOST_DRAWS) if is_open(config, trials))

    def _planned(self, config: Config, trials: Sequence[Trial]) -> Trial:
        trial = Trial(trial=len(trials), config=config)
        for forecast in self._forecasts([config], trials):
            return trial.but(predicted_limit_rps=forecast.limit_rps, predicted_from=forecast.anchor)
        return trial

    def _openings(self, trials: Sequence[Trial]) -> list[Config]:
        """Lower precisions come first: a short budget should find the likeliest gain."""
        openings = []
        for variant in sorted(self._space.variants, key=lambda v: v.precision == "fp32"):
            if _anchors(trials, variant.label):
                continue
            broken = [t.config for t in trials if t.config.variant == variant and not t.feasible]
            unloadable = [t.config.instance_count for t in trials if t.failure == "load"]
            candidates = [c for c in self._grid if c.variant == variant and is_open(c, trials)]

            def caution(config: Config, broken: list[Config] = broken) -> int:
                return sum(config.largest_batch >= other.largest_batch for other in broken)

            if candidates:
                openings.append(
                    min(
                        candidates,
                        key=lambda c: (
                            caution(c) + sum(c.instance_count >= n for n in unloadable),
                            self._oversubscribes(c),
                            -c.largest_batch,
                            -c.instance_count,
                            c.queue_delay_us,
                            -(c.threads_per_instance or 0),
                        ),
                    )
                )
        return openings

    def _oversubscribes(self, config: Config) -> bool:
        return config.instance_count * (config.threads_per_instance or 0) > self._space.cores

    def _forecasts(self, configs: Iterable[Config], trials: Sequence[Trial]) -> list[Forecast]:
        """Fastest first; among equals the least delay, then the batch size that shows the most."""
        forecasts = [
            self._forecaster.forecast(config, anchors)
            for config in dict.fromkeys(configs)
            if is_open(config, trials) and (anchors := _anchors(trials, config.label))
        ]
        return sorted(
            (forecast for forecast in forecasts if forecast.limit_rps),
            key=lambda f: (
                -round(math.log(f.limit_rps) / 0.02),
                f.point.config.queue_delay_us,
                -f.point.config.largest_batch,
            ),
        )

    def _promising(self, forecasts: list[Forecast], trials: Sequence[Trial]) -> list[Forecast]:
        study = self._study
        # Against the limits, not the confirmed rates: a step down would befall the newcomer too.
        measured = [
            point_of(trial.but(throughput_rps=None), study.target.headroom)
            for trial in trials
            if trial.feasible
        ]
        most_mb = study.constraints.host_memory_mb or math.inf
        return [
            forecast
            for forecast in forecasts
            if -forecast.point.values["memory"] <= most_mb
            and not any(
                covers(p, forecast.point, study.objectives, WORTH_MEASURING) for p in measured
            )
        ]


def _anchors(trials: Sequence[Trial], label: str) -> list[Trial]:
    return [t for t in trials if t.config.label == label and t.timing and t.limit_rps is not None]


def _tests(
    forecasts: list[Forecast], drawn: Sequence[Config], trials: Sequence[Trial], made: int
) -> list[Forecast]:
    """By turns, the best unmeasured batch size, and Optuna's own choice."""
    fair = [f for f in forecasts if _within_reach(f.point.config, trials[f.anchor].config)]
    if made % 2:
        return [f for config in drawn for f in fair if f.point.config == config] or fair
    return [
        f for f in fair if f.point.config.largest_batch != trials[f.anchor].config.largest_batch
    ] or fair


def is_open(config: Config, trials: Sequence[Trial]) -> bool:
    """Whether a config is unmeasured, and not doomed by what befell a smaller one."""
    for trial in trials:
        tried = trial.config
        if tried == config:
            return False
        if trial.feasible or tried.label != config.label:
            continue
        as_large = config.largest_batch >= tried.largest_batch
        if trial.failure == "quality" or (trial.failure == "batching" and as_large):
            return False
        broke = trial.failure in ("load", "crash", "hang")
        # The baseline's failure alone does not write off its variant.
        if broke and trial.trial and as_large and config.instance_count >= tried.instance_count:
            return False
    return True


def _within_reach(config: Config, anchor: Config) -> bool:
    """Beyond an anchor's layout and batch size, a forecast is a bound and not a prediction."""
    return same_layout(config, anchor) and config.largest_batch <= anchor.largest_batch


def forecast_errors(trials: Sequence[Trial]) -> list[float]:
    """By what factor each prediction was out."""
    errors = []
    for trial in trials:
        anchor, predicted, found = trial.predicted_from, trial.predicted_limit_rps, trial.limit_rps
        if anchor is None or predicted is None or found is None:
            continue
        if _within_reach(trial.config, trials[anchor].config):
            low, high = sorted((predicted, found))
            errors.append(high / low if low else math.inf if high else 1.0)
    return errors


def forecasts_miss(trials: Sequence[Trial]) -> bool:
    errors = forecast_errors(trials)
    misses = sum(error > MISS for error in errors)
    return misses >= 2 and misses >= len(errors) / 2


def needs_batching_check(config: Config, trials: Sequence[Trial]) -> bool:
    """Until confirmation, a pass at a larger batch size stands for the smaller ones."""
    return not any(
        trial.config.label == config.label
        and trial.quality.batched is not None
        and trial.quality.batched.verdict != "fail"
        and trial.config.largest_batch >= config.largest_batch
        for trial in trials
    )
