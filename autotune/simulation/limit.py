"""Finds the rate at which a simulated config just meets the target, and fits it to a real probe."""

import math
from functools import cache

import numpy as np
from scipy.optimize import brentq

from autotune.simulation.batcher import Batcher
from autotune.study.arrays import Array

Bounds = dict[float, float]  # the latency allowed at each quantile, in milliseconds
LOWEST_UTILISATION = 0.01
SCALES = (0.25, 6.0)  # the least and the most that a fit may scale execution time by
MEDIAN_TOLERANCE = 1.6  # the factor by which the median's scale may differ from the tail's


def _tail_ratio(latency_ms: Array, bounds: Bounds) -> float:
    """Return tail latency divided by its target, so that 1 is the limit. Each quantile is averaged
    with its neighbours, since in a short probe it rests on a handful of requests."""
    ordered = np.sort(latency_ms)

    def around(quantile: float) -> float:
        half = (1 - quantile) / 2
        low = int((quantile - half) * len(ordered))
        return float(ordered[low : max(low + 1, int((quantile + half) * len(ordered)))].mean())

    return max(around(quantile) / ms for quantile, ms in bounds.items())


def simulated_limit(batcher: Batcher, pattern: Array, bounds: Bounds, above: float = 0) -> float:
    """Return the highest simulated rate that meets the target, or 0 if none from `above` up does
    (which takes one simulation at most). `pattern` is a schedule at one request a second."""

    capacity = batcher.capacity_rps

    @cache
    def slack(rate: float) -> float:
        """Return the target over the tail latency, less 1. That is nearly linear in the rate."""
        if rate >= capacity:
            return -1.0
        tails = np.quantile(batcher.latency_ms(pattern / rate), list(bounds))
        return float(min(list(bounds.values()) / tails)) - 1

    # A long queue delay can meet the target in heavy traffic alone, which is no use to anyone.
    if above >= capacity or batcher.latency_ms(pattern[:1])[0] > min(bounds.values()):
        return 0.0
    low, high = above or capacity / 2, capacity
    while slack(low) < 0:
        low, high = low / 2, low
        if above or low < capacity * LOWEST_UTILISATION:
            return 0.0
    return float(brentq(slack, low, high, rtol=0.006))


def fit_scale(
    batcher: Batcher, schedule: Array, measured_ms: Array, warmup: int, bounds: Bounds
) -> tuple[float, bool]:
    """Return the factor on execution time that reproduces a probe's tail latency, and whether the
    simulation then resembles the probe. It replays the probe's own schedule, bursts included, so
    an unlucky schedule is not mistaken for a slow config."""
    measured = measured_ms[warmup:]
    wanted = _tail_ratio(measured, bounds)
    if not math.isfinite(wanted):
        return batcher.scale, False

    def replay(scale: float) -> Array:
        return batcher.latency_ms(schedule, scale)[warmup:]

    @cache
    def excess(log_scale: float) -> float:
        return math.log(_tail_ratio(replay(math.exp(log_scale)), bounds) / wanted)

    least, most = map(math.log, SCALES)
    if excess(least) > 0 or excess(most) < 0:
        return batcher.scale, False
    scale = math.exp(brentq(excess, least, most, xtol=0.002))
    # The median must call for much the same scale, or the tail is not that of a queue.
    fastest = np.median(replay(scale * (1 / MEDIAN_TOLERANCE)))
    slowest = np.median(replay(scale * MEDIAN_TOLERANCE))
    alike = bool(fastest <= np.median(measured) <= slowest)
    return scale, alike and SCALES[0] * 1.1 < scale < SCALES[1] / 1.1
