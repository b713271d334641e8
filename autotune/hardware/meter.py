"""Works out what one server uses of a GPU, from readings of the whole device."""

import statistics
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise

from autotune.records import GpuUse

# NVML's utilisation and power are means over up to this long, so the first readings of a probe
# still hold some of the quiet before it.
AVERAGED_S = 1.0


@dataclass(frozen=True)
class Reading:
    at: float
    used_mb: float | None = None
    utilization: float | None = None
    power_w: float | None = None
    energy_j: float | None = None  # a running total
    throttling: frozenset[str] | None = None
    processes: dict[int, float] | None = None  # MB by process id; 0 where the driver does not say
    sm_clock_mhz: float | None = None
    memory_clock_mhz: float | None = None


def together(readings: Sequence[Reading]) -> Reading:
    """Combine the readings of several GPUs, as if they were one."""

    def total(name: str) -> float | None:
        values = [getattr(reading, name) for reading in readings]
        return None if None in values else float(sum(values))

    processes: dict[int, float] = {}
    for reading in readings:
        for pid, mb in (reading.processes or {}).items():
            processes[pid] = processes.get(pid, 0) + mb
    reasons = [reading.throttling for reading in readings if reading.throttling is not None]
    return Reading(
        at=readings[0].at,
        used_mb=total("used_mb"),
        utilization=_mean([reading.utilization for reading in readings]),
        power_w=total("power_w"),
        energy_j=total("energy_j"),
        throttling=frozenset[str]().union(*reasons) if reasons else None,
        processes=None if readings[0].processes is None else processes,
        sm_clock_mhz=_mean([reading.sm_clock_mhz for reading in readings]),
        memory_clock_mhz=_mean([reading.memory_clock_mhz for reading in readings]),
    )


class Meter:
    """Measures a server's use of a GPU. `before` is a reading from before it or its model
    loaded."""

    def __init__(
        self,
        read: Callable[[], Reading],
        before: Reading,
        family: Callable[[], set[int]] = set,
        every_s: float = 0.1,
    ) -> None:
        self._read, self._before, self._family, self._every_s = read, before, family, every_s
        self._adopted: set[int] | None = None
        self._peak_mb: float | None = None

    def held_mb(self) -> float | None:
        reading = self._read()
        return self._used_mb(reading, self._server_pids([reading]))

    def peak_mb(self) -> float | None:
        return _most([self._peak_mb, self.held_mb()])

    @contextmanager
    def sampling(self) -> Iterator[list[Reading]]:
        readings, done = [self._read()], threading.Event()
        if self._adopted is None:
            self._adopted = self._server_pids(readings)

        def sample() -> None:
            while not done.wait(self._every_s):
                readings.append(self._read())

        thread = threading.Thread(target=sample, daemon=True)
        thread.start()
        try:
            yield readings
        finally:
            done.set()
            thread.join()
        readings.append(self._read())

    def use(self, readings: Sequence[Reading], rps: float) -> GpuUse:
        ours = self._server_pids(readings)
        peak = _most([self._used_mb(reading, ours) for reading in readings])
        self._peak_mb = _most([self._peak_mb, peak])
        # The last reading is taken once the load has ended.
        watts, during = _watts(readings), readings[1:-1] or readings[1:]
        loaded = [r for r in during if r.at >= readings[0].at + AVERAGED_S] or during[-1:]
        clocks = [r.sm_clock_mhz for r in loaded if r.sm_clock_mhz is not None]
        reasons = [r.throttling for r in readings if r.throttling is not None]
        running = [set(r.processes) for r in readings if r.processes is not None]
        return GpuUse(
            peak_memory_mb=peak,
            utilization=_mean([reading.utilization for reading in loaded]),
            power_w=_mean([reading.power_w for reading in loaded]),
            joules_per_request=float(f"{watts / rps:.4g}") if watts and rps else None,
            throttling=sorted(frozenset[str]().union(*reasons)) if reasons else None,
            other_processes=len(set[int]().union(*running) - ours) if running else None,
            sm_clock_mhz=_mean(clocks),
            lowest_sm_clock_mhz=min(clocks, default=None),
            memory_clock_mhz=_mean([reading.memory_clock_mhz for reading in loaded]),
        )

    def _server_pids(self, readings: Sequence[Reading]) -> set[int]:
        """Return the server's process ids on the GPU. In a container NVML gives the host's ids, so
        take those that came to the device between the server's start and its first probe."""
        seen = {pid for reading in readings for pid in reading.processes or ()}
        if matched := seen & self._family():
            return matched
        if self._adopted is not None:
            return self._adopted
        return seen - set(self._before.processes or ())

    def _used_mb(self, reading: Reading, ours: set[int]) -> float | None:
        own = [mb for pid, mb in (reading.processes or {}).items() if pid in ours]
        if own and all(own):
            return round(sum(own), 1)
        if reading.used_mb is None or self._before.used_mb is None:
            return None
        return round(max(0.0, reading.used_mb - self._before.used_mb), 1)


def _most(values: Sequence[float | None]) -> float | None:
    return max((value for value in values if value is not None), default=None)


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return round(statistics.fmean(known), 3) if known else None


def _watts(readings: Sequence[Reading]) -> float | None:
    """Return the mean power, timed from the energy counter's first step up to its last."""
    known = [(r.at, r.energy_j) for r in readings if r.energy_j is not None]
    steps = [after for before, after in pairwise(known) if after[1] > before[1]]
    if len(steps) < 2:
        return None
    return (steps[-1][1] - steps[0][1]) / (steps[-1][0] - steps[0][0])
