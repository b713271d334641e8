"""Requests through a queue, a dynamic batcher and a number of instances."""

from bisect import bisect_right
from heapq import heapreplace

import numpy as np

from autotune.simulation.curve import curve_ms
from autotune.study.arrays import Array
from autotune.study.words import Config, Timing


class Batcher:
    def __init__(self, config: Config, timing: Timing) -> None:
        self.largest = config.largest_batch
        self.delay_s = config.queue_delay_us / 1e6 if self.largest > 1 else 0.0
        self.instances = config.instance_count
        self.overhead_ms = timing.overhead_ms
        self.scale = timing.scale
        self.curve_s = curve_ms(timing.batch_ms, self.largest) / 1e3

    @property
    def capacity_rps(self) -> float:
        rates = np.arange(1, self.largest + 1) / self.curve_s[1:]
        return float(rates.max()) * self.instances / self.scale

    def latency_ms(self, schedule: Array, scale: float | None = None) -> Array:
        """A batch leaves when an instance is free, and it is full or its oldest has waited."""
        arrivals, count = schedule.tolist(), len(schedule)
        service = (self.curve_s * (scale or self.scale)).tolist()
        largest, delay = self.largest, self.delay_s
        arrivals += [np.inf] * largest
        free = [0.0] * self.instances
        ends, sizes = [], []
        first = 0
        while first < count:
            start = arrivals[first]
            if delay:
                start = min(start + delay, arrivals[first + largest - 1])
            if start < free[0]:
                start = free[0]
            size = bisect_right(arrivals, start, first, first + largest) - first
            end = start + service[size]
            heapreplace(free, end)
            ends.append(end)
            sizes.append(size)
            first += size
        latency: Array = (np.repeat(ends, sizes) - schedule) * 1e3 + self.overhead_ms
        return latency
