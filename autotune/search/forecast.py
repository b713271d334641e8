"""The search's prior: a config's figures, by simulation on the timing of a measured one."""

import math
from collections.abc import Container, Sequence
from operator import attrgetter

from autotune.load.schedule import Pattern
from autotune.measure.session import Load
from autotune.ranking.pareto import Point, point_of
from autotune.records import SEARCH, Config, Timing, Trial
from autotune.simulation.batcher import Batcher
from autotune.simulation.limit import simulated_limit
from autotune.simulation.token_limit import MODELLED, TokenSimulation
from autotune.study.target import Target


def same_layout(first: Config, second: Config) -> bool:
    """Say whether a batch should take the same time in both configs."""
    layout = attrgetter("variant", "instance_count", "threads_per_instance", "execution")
    return layout(first) == layout(second)


def within_reach(config: Config, anchor: Config) -> bool:
    """Say whether a measured config's timing predicts another's, rather than only bounding it."""
    return same_layout(config, anchor) and config.largest_batch <= anchor.largest_batch


def anchor_of(config: Config, measured: Sequence[Trial], too_large: Container[int]) -> Trial:
    """Return the one of these trials that can best forecast a config. `too_large` has the `id` of
    each that suffers from its batch size."""
    return min(measured, key=lambda trial: _distance(config, trial, id(trial) in too_large))


def is_too_large(trial: Trial, measured: Sequence[Trial]) -> bool:
    """Say whether a trial seems to suffer from its batch size: it met no rate, or far less than one
    with smaller batches in no more instances."""
    own, beaten_at = trial.config, SEARCH.miss_factor**2 * (trial.limit_rps or 0)
    return not trial.limit_rps or any(
        (other.limit_rps or 0) > beaten_at
        and other.config.most_merged < own.most_merged
        and _instances(other.config) <= _instances(own)
        and other.config.settings == own.settings
        for other in measured
    )


def at_best(config: Config, anchor: Trial) -> Point:
    """Return the best that a config can be on each objective but throughput, given its anchor."""
    known, loaded = anchor.config, anchor.memory_mb or 0
    idle = min(anchor.idle_memory_mb or loaded, loaded)
    memory = idle + (loaded - idle) * min(1, config.most_merged / known.most_merged)
    memory *= min(1, _instances(config) / _instances(known))
    waited_ms = (config.queue_delay_us - known.queue_delay_us) / 1e3
    latency = max(0.0, (anchor.idle_latency_ms or 0) + waited_ms) * min(1, _threads(known, config))
    guess = {"config": config, "throughput_rps": None, "limit_rps": None}
    figures = {"gpu_memory_mb": memory, "host_memory_mb": memory, "idle_latency_ms": latency}
    return point_of(anchor.model_copy(update=guess | figures), 0)


def _instances(config: Config) -> int:
    return sum(part.instance_count for part in config.parts.values() if part.executes)


def _threads(known: Config, config: Config) -> float:
    return (known.threads_per_instance or 1) / (config.threads_per_instance or 1)


def _carried_over(timing: Timing, known: Config, config: Config) -> Timing:
    """Scale a measured config's timing to another's threads, assuming the best: more threads scale
    perfectly, and fewer instances with more threads each lose nothing in total."""
    if (threads := _threads(known, config)) == 1:
        return timing
    speedup = min(1, threads, config.instance_count / known.instance_count)
    return timing.but(scale=timing.scale * speedup, contention=0)


def _distance(config: Config, anchor: Trial, suffers: bool) -> tuple[float, ...]:
    """Return a sort key that is least for the trial that can best forecast a config: one with as
    many threads and batches as large. One whose instances contend speaks for any number of them."""
    known, contends = anchor.config, anchor.timing is not None and anchor.timing.contention > 0
    return (
        abs(math.log(_threads(known, config))),
        # One that suffers from its size says little of far smaller ones.
        suffers and 2 * config.most_merged <= known.most_merged,
        known.most_merged < config.most_merged,
        known.execution != config.execution,
        known.settings != config.settings,
        not anchor.limit_rps,
        abs(known.most_merged - config.most_merged) if contends else math.inf,
        abs(math.log(_instances(config) / _instances(known))),
        abs(known.most_merged - config.most_merged),
        abs(known.queue_delay_us - config.queue_delay_us),
    )


class Forecaster:
    """Simulates configs' limits. It simulates no more than it must, and caches the results."""

    modelled: frozenset[str] = frozenset()  # the settings whose effect it simulates
    least_gain = 1.0  # the factor by which a config must promise to lead, to be worth a trial

    def __init__(self, target: Target, pattern: Pattern) -> None:
        self._bounds = target.bounds_ms
        self._schedule = pattern.schedule(1, max(SEARCH.simulated_requests, pattern.cycle), seed=0)
        self._known: dict[tuple[object, ...], tuple[float, float]] = {}

    def limit(self, config: Config, anchor: Trial, above: float = 0) -> float:
        """Return a config's limit on its anchor's timing, or 0 if that is not over `above`."""
        assert anchor.timing is not None
        key = (anchor.config, anchor.timing.scale, anchor.timing.overhead_ms, config)
        limit, below = self._known.get(key, (0.0, math.inf))
        if not limit and above < below:
            limit = self._simulate(config, anchor, anchor.timing, above)
            self._known[key] = limit, above
        return limit if limit > above else 0.0

    def anchor(self, config: Config, measured: Sequence[Trial], too_large: Container[int]) -> Trial:
        """Return the one of its variant's trials that can best forecast a config."""
        return anchor_of(config, measured, too_large)

    def speaks_for(self, anchor: Config, config: Config) -> bool:
        """Say whether an anchor's timing tells anything of a config: none of larger batches."""
        return config.variants == anchor.variants and config.largest_batch <= anchor.largest_batch

    def unmodelled(self, config: Config) -> Config:
        """Return a config without the settings that are simulated."""
        kept = {k: v for k, v in config.settings.items() if k not in self.modelled}
        return config if len(kept) == len(config.settings) else config.with_settings(kept)

    def _simulate(self, config: Config, anchor: Trial, timing: Timing, above: float) -> float:
        batcher = Batcher(config, _carried_over(timing, anchor.config, config))
        return simulated_limit(batcher, self._schedule, self._bounds, above)


class StepForecaster(Forecaster):
    """Simulates an LLM server's configs, on the step time of a measured one."""

    modelled, least_gain = MODELLED, SEARCH.llm_gain_factor

    def __init__(self, simulation: TokenSimulation) -> None:
        self._simulation, self._known = simulation, {}

    def anchor(self, config: Config, measured: Sequence[Trial], too_large: Container[int]) -> Trial:
        # A step takes as long whatever the scheduler's limits, and the fastest config saw the most.
        def distance(trial: Trial) -> tuple[float, ...]:
            known, lacks_steps = trial.config, not (trial.timing and trial.timing.steps)
            copies = abs(math.log(known.schedulers / config.schedulers))
            return lacks_steps, known.execution != config.execution, copies, -(trial.limit_rps or 0)

        return min(measured, key=distance)

    def speaks_for(self, anchor: Config, config: Config) -> bool:
        return config.variants == anchor.variants

    def _simulate(self, config: Config, anchor: Trial, timing: Timing, above: float) -> float:
        if timing.steps is None:  # it was stored by a version that fitted none
            return anchor.limit_rps or 0.0
        # Assume the best: more GPUs, or more of the cores, speed a step up in full.
        known = anchor.config
        speedup = (
            config.shards / known.shards if config.on_gpu else known.schedulers / config.schedulers
        )
        return self._simulation.limit(
            config, timing.but(scale=timing.scale / max(1, speedup)), above
        )


def forecaster_for(load: Load) -> Forecaster | None:
    """Return what forecasts the configs that serve a load, or None if no simulation can."""
    if simulation := load.token_simulation():
        return StepForecaster(simulation)
    return Forecaster(load.target, load.pattern) if load.traits.simulated else None
