"""The rate at which a simulated config just meets the target, and the fit to a real probe."""

import math
from collections.abc import Callable

import numpy as np

from autotune.simulation.batcher import Batcher
from autotune.study.arrays import Array

Bounds = dict[float, float]  # the latency allowed at each quantile, in milliseconds
LOWEST_UTILISATION = 0.01
SCALES = (0.25, 6.0)
ALIKE = 1.6


def strain(latency_ms: Array, bounds: Bounds) -> float:
    """Tail latency over the target: 1 is the limit. Each quantile is averaged with its neighbours,
    since in a short probe it rests on a handful of requests."""
    ordered = np.sort(latency_ms)

    def around(quantile: float) -> float:
        half = (1 - quantile) / 2
        low = int((quantile - half) * len(ordered))
        return float(ordered[low : max(low + 1, int((quantile + half) * len(ordered)))].mean())

    return max(around(quantile) / ms for quantile, ms in bounds.items())


def _crossing(rising: Callable[[float], bool], low: float, high: float, within: float) -> float:
    while high / low > 1 + within:
        middle = math.sqrt(low * high)
        low, high = (low, middle) if rising(middle) else (middle, high)
    return math.sqrt(low * high)


def simulated_limit(batcher: Batcher, pattern: Array, bounds: Bounds, above: float = 0) -> float:
    """`pattern` is a schedule at one request a second. 0 when no rate from `above` up meets the
    target, which takes one simulation at most to find out."""

    def misses(rate: float) -> bool:
        latency = batcher.latency_ms(pattern / rate)
        return any(np.quantile(latency, quantile) > ms for quantile, ms in bounds.items())

    capacity = batcher.capacity_rps
    # A long queue delay can meet the target in heavy traffic alone, which is no use to anyone.
    if above >= capacity or batcher.latency_ms(pattern[:1])[0] > min(bounds.values()):
        return 0.0
    low, high = above or capacity / 2, capacity
    while misses(low):
        low, high = low / 2, low
        if above or low < capacity * LOWEST_UTILISATION:
            return 0.0
    return _crossing(misses, low, high, 0.006)


def fit_scale(
    batcher: Batcher, schedule: Array, measured_ms: Array, warmup: int, bounds: Bounds
) -> tuple[float, bool]:
    """The stretch of execution time that gives a probe's tail when its schedule is replayed, and
    whether the replay then resembles the probe.

    The replay meets the same bursts as the probe did, so an unlucky schedule is not mistaken for
    a slow config.
    """
    measured = measured_ms[warmup:]
    wanted = strain(measured, bounds)
    if not math.isfinite(wanted):
        return batcher.scale, False

    def replay(scale: float) -> Array:
        return batcher.latency_ms(schedule, scale)[warmup:]

    scale = _crossing(lambda s: strain(replay(s), bounds) > wanted, *SCALES, 0.002)
    # The median must call for much the same stretch, or the tail is not that of a queue.
    fastest, slowest = (np.median(replay(scale * factor)) for factor in (1 / ALIKE, ALIKE))
    alike = bool(fastest <= np.median(measured) <= slowest)
    return scale, alike and SCALES[0] * 1.1 < scale < SCALES[1] / 1.1
