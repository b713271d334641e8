"""Estimates execution time against batch size, from Triton's statistics."""

import numpy as np

from autotune.study.arrays import Array

BatchTimes = dict[int, tuple[float, int]]  # by batch size: mean milliseconds, and executions
ENOUGH_EXECUTIONS = 6


def pooled(first: BatchTimes, second: BatchTimes) -> BatchTimes:
    merged = dict(first)
    for size, (ms, count) in second.items():
        old_ms, old_count = merged.get(size, (0.0, 0))
        total = old_count + count
        merged[size] = (round((old_ms * old_count + ms * count) / total, 4), total)
    return dict(sorted(merged.items()))


def pace(now: BatchTimes, before: BatchTimes) -> float | None:
    """Return how many times longer the same batch sizes take now, or None if too few are shared."""
    weights = {size: min(now[size][1], before[size][1]) for size in now.keys() & before.keys()}
    if sum(weights.values()) < ENOUGH_EXECUTIONS:
        return None
    ours, theirs = (sum(side[size][0] * n for size, n in weights.items()) for side in (now, before))
    return round(ours / theirs, 3)


def curve_ms(seen: BatchTimes, largest: int) -> Array:
    """Estimate the execution time of each batch size from 0 to `largest`.

    Sizes seen often stand alone, so bends and steps show; rare neighbours are averaged. Beyond
    the sizes seen, the overall slope goes on.
    """
    groups: list[list[tuple[int, float, int]]] = [[]]
    for size, (ms, count) in sorted(seen.items()):
        last = groups[-1]
        if last and (sum(n for *_, n in last) >= ENOUGH_EXECUTIONS or size > 1.5 * last[0][0]):
            groups.append([])
        groups[-1].append((size, ms, count))
    points = [np.average(np.array(g)[:, :2], axis=0, weights=np.array(g)[:, 2]) for g in groups]
    sizes, times = np.array(points).T
    slope = max(0.0, np.polyfit(sizes, times, 1)[0]) if len(sizes) > 1 else 0.0
    wanted = np.arange(largest + 1)
    curve: Array = np.interp(wanted, sizes, times) + slope * np.maximum(wanted - sizes[-1], 0)
    return curve
