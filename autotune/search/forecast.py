"""Forecasts an unmeasured config by simulation, on the timing of the nearest measured one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter

from autotune.load.schedule import Pattern
from autotune.measure.drift import drift
from autotune.ranking.pareto import Point, point_of
from autotune.records import SEARCH, Config, Timing, Trial
from autotune.simulation.batcher import Batcher
from autotune.simulation.limit import simulated_limit
from autotune.study.target import Target


@dataclass(frozen=True)
class Forecast:
    """An unmeasured config's expected figures, but for its limit: see `Forecaster.limit`."""

    point: Point  # with no throughput
    anchor: Trial
    batcher: Batcher

    @property
    def config(self) -> Config:
        return self.point.config

    @property
    def is_prediction(self) -> bool:
        return within_reach(self.config, self.anchor.config)


def same_layout(first: Config, second: Config) -> bool:
    """Say whether a batch should take the same time in both configs."""
    layout = attrgetter("variant", "instance_count", "threads_per_instance", "execution")
    return layout(first) == layout(second)


def within_reach(config: Config, anchor: Config) -> bool:
    """Say whether a measured config's timing predicts another's, rather than only bounding it."""
    return same_layout(config, anchor) and config.largest_batch <= anchor.largest_batch


def forecast(config: Config, anchors: Sequence[Trial]) -> Forecast:
    """Forecast a config from its anchor: the most similar of these trials of its variant."""
    anchor = min(anchors, key=lambda trial: _distance(config, trial))
    known = anchor.config
    assert anchor.timing is not None
    loaded = anchor.memory_mb or 0
    idle = min(anchor.idle_memory_mb or loaded, loaded)
    memory = idle + (loaded - idle) * min(1, config.largest_batch / known.largest_batch)
    memory *= min(1, config.instance_count / known.instance_count)
    waited_ms = (config.queue_delay_us - known.queue_delay_us) / 1e3
    latency = max(0.0, (anchor.idle_latency_ms or 0) + waited_ms) * min(1, _threads(known, config))
    batcher = Batcher(config, _carried_over(anchor.timing, known, config))
    guess = {"config": config, "throughput_rps": None, "limit_rps": None}
    figures = {"gpu_memory_mb": memory, "host_memory_mb": memory, "idle_latency_ms": latency}
    return Forecast(point_of(anchor.model_copy(update=guess | figures), 0), anchor, batcher)


def _threads(known: Config, config: Config) -> float:
    return (known.threads_per_instance or 1) / (config.threads_per_instance or 1)


def _carried_over(timing: Timing, known: Config, config: Config) -> Timing:
    """Scale a measured config's timing to another's threads, assuming the best: more threads scale
    perfectly, and fewer instances with more threads each lose nothing in total."""
    if (threads := _threads(known, config)) == 1:
        return timing
    speedup = min(1, threads, config.instance_count / known.instance_count)
    return timing.but(scale=timing.scale * speedup, contention=0)


def _distance(config: Config, anchor: Trial) -> tuple[float, ...]:
    """Return a sort key that is least for the trial that can best forecast a config: one with as
    many threads and batches as large. One whose instances contend speaks for any number of them."""
    known, contends = anchor.config, anchor.timing is not None and anchor.timing.contention > 0
    return (
        known.execution != config.execution,
        abs(math.log(_threads(known, config))),
        known.largest_batch < config.largest_batch,
        known.settings != config.settings,
        abs(known.largest_batch - config.largest_batch) if contends else math.inf,
        abs(math.log(config.instance_count / known.instance_count)),
        abs(known.largest_batch - config.largest_batch),
        abs(known.queue_delay_us - config.queue_delay_us),
    )


class Forecaster:
    """Forecasts configs' limits. It simulates no more than it must, and caches the results."""

    def __init__(self, target: Target, pattern: Pattern) -> None:
        self._bounds = target.bounds_ms
        self._schedule = pattern.schedule(1, max(SEARCH.simulated_requests, pattern.cycle), seed=0)
        self._known: dict[tuple[object, ...], tuple[float, float]] = {}

    def limit(self, forecast: Forecast, above: float = 0) -> float:
        """Return a config's forecast limit in requests/s, or 0 if that is not over `above`."""
        anchor, correction = forecast.anchor, 1.0
        # Whatever the simulation gets wrong in the anchor, it likely gets wrong here too.
        if anchor.limit_rps and (own := self._simulate(anchor.config, anchor, None, 0)):
            correction = anchor.limit_rps / own
        found = self._simulate(forecast.config, anchor, forecast.batcher, above / correction)
        return round(found * correction, 2)

    def _simulate(
        self, config: Config, anchor: Trial, batcher: Batcher | None, above: float
    ) -> float:
        assert anchor.timing is not None
        key = (anchor.trial, anchor.timing.scale, config)
        limit, below = self._known.get(key, (0.0, math.inf))
        if not limit and above < below:
            batcher = batcher or Batcher(config, anchor.timing)
            limit = simulated_limit(batcher, self._schedule, self._bounds, above)
            self._known[key] = limit, above
        return limit if limit > above else 0.0


def forecast_errors(trials: Sequence[Trial]) -> list[float]:
    """List the factor by which each forecast was out, beyond what the machine's drift explains."""
    drifted = drift(trial.probes for trial in trials) or 0
    errors, excused = [], math.exp(SEARCH.excused_deviations * drifted)
    for trial in trials:
        anchor, predicted, found = trial.predicted_from, trial.predicted_limit_rps, trial.limit_rps
        if anchor is None or predicted is None or found is None:
            continue
        low, high = sorted((predicted, found))
        # A bound is wrong only when it is passed.
        known = next(other.config for other in trials if other.trial == anchor)
        passed = found > SEARCH.miss_factor * predicted
        alike = known.execution == trial.config.execution
        if within_reach(trial.config, known) or (passed and alike):
            errors.append(high / low / excused if low else math.inf if high else 1.0)
    return errors


def forecasts_miss(trials: Sequence[Trial]) -> bool:
    errors = forecast_errors(trials)
    misses = sum(error > SEARCH.miss_factor for error in errors)
    too_many = max(SEARCH.fewest_misses, SEARCH.missed_share * len(errors))
    return misses >= too_many or _lone_requests_differ(trials)


def _lone_requests_differ(trials: Sequence[Trial]) -> bool:
    """Say whether knobs changed a lone request's time, which the simulation assumes they do not."""
    times: dict[object, list[float]] = {}
    for trial in trials:
        if trial.idle_latency_ms:
            config = trial.config
            lone_ms = trial.idle_latency_ms - config.queue_delay_us / 1e3
            alike = config.label, config.threads_per_instance, config.execution
            times.setdefault(alike, []).append(lone_ms)
    return any(max(ms) > SEARCH.unlike_factor * min(ms) + SEARCH.unlike_ms for ms in times.values())
