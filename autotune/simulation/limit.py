"""Finds the rate at which a simulated config just meets the target, and fits it to a real probe."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np
from scipy.optimize import brentq

from autotune.simulation.batcher import Batcher
from autotune.study.arrays import Array

Bounds = dict[float, float]  # the latency allowed at each quantile, in milliseconds
LOWEST_UTILISATION = 0.01
SCALES = (0.25, 6.0)  # the least and the most that a fit may scale execution time by
MEDIAN_TOLERANCE = 1.6  # the factor by which the median's scale may differ from the tail's


def tail_ratio(latency_ms: Array, bounds: Bounds) -> float:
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

    def slack(rate: float) -> float:
        tails = np.quantile(batcher.latency_ms(pattern / rate), list(bounds))
        return float(min(list(bounds.values()) / tails)) - 1

    # A long queue delay can meet the target in heavy traffic alone, which is no use to anyone.
    if batcher.latency_ms(pattern[:1])[0] > min(bounds.values()):
        return 0.0
    return highest_rate(slack, batcher.capacity_rps, above)


def highest_rate(slack_at: Callable[[float], float], capacity: float, above: float) -> float:
    """Return the highest rate under `capacity` whose slack is not negative, or 0 if none from
    `above` up is. Slack is the target over the tail latency, less 1: nearly linear in the rate."""

    @cache
    def slack(rate: float) -> float:
        return -1.0 if rate >= capacity else slack_at(rate)

    if above >= capacity:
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

    def figures(latency_ms: Array) -> tuple[float, float]:
        return tail_ratio(latency_ms[warmup:], bounds), float(np.median(latency_ms[warmup:]))

    def replay(scale: float) -> tuple[float, float]:
        return figures(batcher.latency_ms(schedule, scale))

    return matching_scale(replay, *figures(measured_ms)) or (batcher.scale, False)


def matching_scale(
    replay: Callable[[float], tuple[float, float]], tail: float, median_ms: float
) -> tuple[float, bool] | None:
    """Return the scale at which a replay has a probe's tail ratio, and whether it then has about
    its median latency too; or None if no scale does. `replay` gives those two for a scale."""
    if not math.isfinite(tail):
        return None

    @cache
    def excess(log_scale: float) -> float:
        return math.log(replay(math.exp(log_scale))[0] / tail)

    least, most = map(math.log, SCALES)
    if excess(least) > 0 or excess(most) < 0:
        return None
    scale = math.exp(brentq(excess, least, most, xtol=0.002))
    # The median must call for much the same scale, or the tail is not that of a queue.
    fastest, slowest = (replay(scale * MEDIAN_TOLERANCE**side)[1] for side in (-1, 1))
    alike = fastest <= median_ms <= slowest
    return scale, alike and SCALES[0] * 1.1 < scale < SCALES[1] / 1.1
