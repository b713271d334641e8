"""The table of objectives. The study's keys, the front, comparisons and `--pick` read it."""

from collections.abc import Callable
from dataclasses import dataclass

from autotune.records.trial import Trial


@dataclass(frozen=True)
class Objective:
    """One figure by which configs are ranked. Lower is better, but for rates and quality."""

    read: Callable[[Trial], float | None]  # gives None if the trial did not measure it
    unit: str
    noise: float  # differences within this share of the value do not count
    by_rate: bool = False  # at one price for the device, it follows from the throughput
    unmeasured: float = 0.0  # what a probed trial ranks with when it has no value


OBJECTIVES = {
    "throughput": Objective(lambda trial: trial.throughput_rps, "requests/s", 0.03, by_rate=True),
    "quality": Objective(lambda trial: trial.quality.score, "", 0.0),  # its interval is its noise
    "memory": Objective(lambda trial: trial.memory_mb, "MB", 0.05),
    "latency": Objective(lambda trial: trial.idle_latency_ms, "ms", 0.1),
    "energy": Objective(lambda trial: trial.joules_per_request, "J", 0.05, unmeasured=1e9),
    "cost": Objective(lambda trial: trial.throughput_rps, "", 0.03, by_rate=True),
}
