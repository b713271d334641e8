"""Simulates requests passing through a queue, a dynamic batcher and a number of instances."""

from bisect import bisect_right
from functools import cache
from heapq import heapreplace
from itertools import cycle

import numpy as np

from autotune.records import Config, Timing
from autotune.simulation.curve import curve_ms
from autotune.study.arrays import Array

JITTER_DRAWS = 2003


@cache
def _jitter_factors(jitter: float) -> list[float]:
    """Return factors on the times of successive executions, log-normal with a mean of 1."""
    factors = np.random.default_rng(0).lognormal(0, jitter, JITTER_DRAWS)
    return list(map(float, factors / factors.mean()))


class Batcher:
    def __init__(self, config: Config, timing: Timing) -> None:
        self.largest = config.largest_batch
        self.delay_s = config.queue_delay_us / 1e6 if self.largest > 1 else 0.0
        self.instances = config.instance_count
        self.timing, self.scale = timing, timing.scale
        self.curve_s = curve_ms(timing.batch_ms, self.largest) / 1e3

    @property
    def capacity_rps(self) -> float:
        rates = np.arange(1, self.largest + 1) / self.curve_s[1:]
        at_once = 1 / max(1 / self.instances, self.timing.contention)
        return float(rates.max()) * at_once / self.scale

    def latency_ms(self, schedule: Array, scale: float | None = None) -> Array:
        """Simulate a schedule of arrivals, and return each request's latency. A batch starts when
        an instance is free, and it is full or its oldest request has waited the queue delay. For
        the last share of its time, the contention, it needs the device to itself."""
        arrivals, count = schedule.tolist(), len(schedule)
        service = (self.curve_s * (scale or self.scale)).tolist()
        largest, delay, shared = self.largest, self.delay_s, self.timing.contention
        arrivals += [np.inf] * largest
        free, device_free = [0.0] * self.instances, 0.0
        ends, sizes = [], []
        first = 0
        for factor in cycle(_jitter_factors(self.timing.jitter)):
            if first == count:
                break
            start = arrivals[first]
            if delay:
                start = min(start + delay, arrivals[first + largest - 1])
            if start < free[0]:
                start = free[0]
            size = bisect_right(arrivals, start, first, first + largest) - first
            end = start + service[size] * factor
            if shared:
                end = device_free = max(end, device_free + shared * service[size] * factor)
            heapreplace(free, end)
            ends.append(end)
            sizes.append(size)
            first += size
        latency: Array = (np.repeat(ends, sizes) - schedule) * 1e3 + self.timing.overhead_ms
        return latency
