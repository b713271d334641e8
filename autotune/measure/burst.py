"""How long a config takes to meet the target again, after a burst at twice its throughput."""

import math
from dataclasses import dataclass, replace

import numpy as np

from autotune.load.evidence import EarlyEnd
from autotune.load.summary import timings
from autotune.measure.session import Session
from autotune.records import MEASURE, Burst
from autotune.serving.server import ConfigFailed
from autotune.study.arrays import Array


@dataclass
class _Recovered:
    """A rule that ends the load once `window` requests after the burst have met the target."""

    late_s: float
    after: int
    window: int
    allowed: int
    to_first: bool = False
    _since: tuple[int, int] = (0, 0)

    def decide(self, judged: int, late: int) -> EarlyEnd | None:
        if self._since[0] < self.after or late - self._since[1] > self.allowed:
            self._since = judged, late
        return "enough" if judged - self._since[0] >= self.window else None


def burst_seconds(rps: float, bound_ms: float) -> float:
    spanning_s = MEASURE.burst_targets * bound_ms / 1e3
    return round(max(MEASURE.shortest_burst_s, spanning_s, MEASURE.fewest_requests / rps), 1)


def first_sound(late: Array, after: int, window: int, allowed: int) -> int | None:
    """Find where the target is met again: the first request from `after` on that is in time, and
    begins a window of requests with at most `allowed` late."""
    sums = np.concatenate([[0], np.cumsum(late)])
    sound = (sums[window:] - sums[:-window] <= allowed) & ~late[: max(0, len(late) - window + 1)]
    return next((after + int(index) for index in np.flatnonzero(sound[after:])), None)


def recovery(session: Session, rps: float, seed: int, most_s: float) -> Burst:
    """Send the workload at a rate, then briefly at twice that, and time the recovery afterwards."""
    load, bound = session.load, session.load.target.watched
    seconds = burst_seconds(rps, bound.ms)
    affordable = min(MEASURE.recovery_bursts * seconds, most_s, MEASURE.recovery_requests / rps)
    watched = max(MEASURE.least_recovery_bursts * seconds, affordable)
    times = np.cumsum([0, seconds / 2, seconds, watched])
    counts = np.cumsum([0, *(np.diff(times) * [rps, 2 * rps, rps])])
    steady = load.mix.traffic(load.pattern, rps, int(counts[-1]), seed)
    schedule = np.interp(steady.schedule * rps, counts, times)
    after, window = int(np.searchsorted(schedule, times[2])), math.ceil(rps * seconds)
    allowed = int(window * (1 - bound.quantile))
    burst = Burst(rps=round(2 * rps, 2), seconds=seconds, recovery_s=None, watched_s=0)
    try:
        rule = _Recovered(bound.ms / 1e3, after, window, allowed, bound.measure == "ttft")
        sent = session.send(replace(steady, schedule=schedule), rule)
    except ConfigFailed as error:
        return burst.but(failure=str(error))
    late = timings(sent, bound.measure, np.arange(len(sent.ended))) > bound.ms
    first = first_sound(late, after, window, allowed)
    burst = burst.but(watched_s=round(sent.scheduled[-1] - times[2], 1))
    if first is None:
        return burst
    return burst.but(recovery_s=0 if first == after else round(schedule[first] - times[2], 2))
