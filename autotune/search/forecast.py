"""What an unmeasured config would give, by simulation on the timing of the nearest measured one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from autotune.load.schedule import schedule
from autotune.search.pareto import Point, point
from autotune.simulation.batcher import Batcher
from autotune.simulation.limit import simulated_limit
from autotune.study.spec import Arrivals, Target
from autotune.study.words import Config, Timing, Trial

SIMULATED_REQUESTS = 4000


@dataclass(frozen=True)
class Forecast:
    point: Point
    limit_rps: float
    anchor: int


def same_layout(first: Config, second: Config) -> bool:
    """Whether a batch takes the same time in both."""

    def layout(config: Config) -> object:
        return config.variant, config.instance_count, config.threads_per_instance

    return layout(first) == layout(second)


class Forecaster:
    def __init__(self, target: Target, arrivals: Arrivals) -> None:
        self._target = target
        self._pattern = schedule(arrivals, 1, SIMULATED_REQUESTS, seed=0)
        self._limits: dict[tuple[object, ...], float] = {}

    def forecast(self, config: Config, anchors: Sequence[Trial]) -> Forecast:
        """`anchors` are measured trials of the config's variant.

        Across layouts the forecast is the best that could happen, since contention cannot be
        foreseen: more instances or threads scale perfectly, and fewer lose nothing in total.
        """
        anchor = min(anchors, key=lambda trial: _distance(config, trial.config))
        known, timing = anchor.config, anchor.timing
        assert timing is not None
        threads = (known.threads_per_instance or 1) / (config.threads_per_instance or 1)
        instances = config.instance_count / known.instance_count
        speedup = min(1, instances, threads)
        limit = self._limit(config, timing.but(scale=timing.scale * speedup), anchor.trial)
        if anchor.limit_rps and (own := self._limit(known, timing, anchor.trial)):
            limit *= anchor.limit_rps / own  # whatever the simulation gets wrong in both

        loaded = anchor.host_memory_mb or 0
        idle = min(anchor.idle_host_memory_mb or loaded, loaded)
        memory = idle + (loaded - idle) * min(1, config.largest_batch / known.largest_batch)
        waited_ms = (config.queue_delay_us - known.queue_delay_us) / 1e3
        return Forecast(
            point(
                config,
                limit * (1 - self._target.headroom),
                anchor.quality,
                memory * min(1, instances),
                max(0.0, (anchor.idle_latency_ms or 0) + waited_ms) * min(1, threads),
            ),
            round(limit, 2),
            anchor.trial,
        )

    def _limit(self, config: Config, timing: Timing, anchor: int) -> float:
        key = (
            anchor,
            timing.scale,
            config.largest_batch,
            config.queue_delay_us,
            config.instance_count,
        )
        if key not in self._limits:
            batcher = Batcher(config, timing)
            self._limits[key] = simulated_limit(batcher, self._pattern, self._target.bounds_ms)
        return self._limits[key]


def _distance(config: Config, known: Config) -> tuple[float, ...]:
    """An anchor should have the same layout, and have seen batches as large."""
    return (
        abs(math.log(config.instance_count / known.instance_count))
        + abs(math.log((config.threads_per_instance or 1) / (known.threads_per_instance or 1))),
        known.largest_batch < config.largest_batch,
        abs(known.largest_batch - config.largest_batch),
        abs(known.queue_delay_us - config.queue_delay_us),
    )
