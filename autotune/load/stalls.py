"""Finds the stretches in which a server that had requests waiting answered none."""

from collections.abc import Sequence

import numpy as np

from autotune.load.generator import Timestamps
from autotune.records import MEASURE, Stalls
from autotune.study.target import Bound

MOST_KEPT = 100


def stalls(times: Timestamps, bound: Bound) -> tuple[tuple[float, float], ...]:
    """Return when each of a probe's stalls began, in seconds on the clock, and its length in ms.
    One that held the generator up too was the whole machine's, and is left out."""
    due, heard, streams = times.scheduled, times.ended, times.ledger.streams.items()
    waits = heard - due
    if parts := [(due[i], at - times.start) for i, stream in streams for at in stream.times]:
        waits = np.array([s.times[0] - times.start - due[i] for i, s in streams if s.times])
        due, heard = np.transpose(parts)
    order = np.argsort(heard)
    heard, oldest_waiting = heard[order], np.minimum.accumulate(due[order][::-1])[::-1]
    began = np.maximum(np.append(0, heard[:-1]), oldest_waiting)
    usual_s = MEASURE.stall_latencies * np.median(waits)
    found, lag = [], times.sent - times.scheduled
    for index in np.flatnonzero(
        heard - began > max(usual_s, MEASURE.stall_bound_share * bound.ms / 1e3)
    ):
        start, seconds = began[index], heard[index] - began[index]
        during = slice(*np.searchsorted(times.scheduled, [start, start + seconds]))
        if lag[during].max(initial=0) < seconds / 2:
            found.append((round(times.start + start, 3), round(seconds * 1e3, 1)))
    return tuple(found[:MOST_KEPT])


def stalls_finding(found: Sequence[tuple[float, float]], bound: Bound) -> Stalls | None:
    """Sum up a soak's stalls, if one broke the bound by itself or they keep a period."""
    if not found:
        return None
    began, lengths_ms = np.transpose(found)
    gaps, breaks_bound = np.diff(began), lengths_ms.max() > bound.ms
    period = None
    if len(gaps) >= (1 if breaks_bound else 2):
        # A stall may fall between two probes, so a gap can span several periods.
        shortest = gaps.min()
        periods = gaps / np.round(gaps / shortest)
        is_even = np.ptp(periods) <= MEASURE.even_period_share * shortest
        if is_even and np.median(gaps) < 1.5 * shortest:
            period = round(float(np.median(periods)), 1)
    if not (breaks_bound or period):
        return None
    return Stalls(count=len(found), longest_ms=round(lengths_ms.max()), period_s=period)
