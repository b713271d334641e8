"""How much the machine's speed moves during a run, and the margin that this calls for.

Each time that a config is loaded, its speed is read in the same way. Where the readings of one
config differ, the machine has changed and not the config.
"""

import math
from collections.abc import Iterable

import numpy as np

from autotune.measure.calibration import Ramp
from autotune.measure.limit import unsteadiness
from autotune.measure.session import Session
from autotune.records import MEASURE, SEARCH, Speed, Trial


def speed_for(reached: Ramp, rounds: int) -> Speed:
    """Choose the closed loop that reads a config's speed: at the best level of its ramp."""
    requests = max(rounds * reached.concurrency, round(MEASURE.speed_reading_s * reached.rps))
    return Speed(concurrency=reached.concurrency, requests=requests)


def read_speed(session: Session, speed: Speed) -> Speed:
    """Add a reading of a warm deployment's speed."""
    levels = [speed.concurrency] * speed.requests
    first_s, second_s = (float(session.closed(levels).ended.max()) for _ in range(2))
    session.batches()  # a closed loop's batch times are not those of a probe
    rps, gap = 2 * speed.requests / (first_s + second_s), math.log(first_s / second_s)
    readings = (*speed.readings_rps, round(rps, 3))
    return speed.but(readings_rps=readings, gaps=(*speed.gaps, round(gap, 4)))


def drift(trials: Iterable[Trial]) -> float | None:
    """Return how much the machine's speed varied: the pooled relative standard deviation of each
    config's readings, less what chance explains. Until one has two, it is that of execution times
    between probes, or None."""
    trials = list(trials)
    speeds = [t.speed for t in trials if t.speed and len(t.speed.readings_rps) > 1]
    if freedom := [len(speed.readings_rps) - 1 for speed in speeds]:
        seen = np.average([np.log(s.readings_rps).var(ddof=1) for s in speeds], weights=freedom)
        # The mean of two loops varies a quarter as much as the gap between them.
        chance = np.average([np.square(s.gaps).mean() / 4 for s in speeds], weights=freedom)
        doubt = math.sqrt(4 / sum(freedom))  # the relative error of those two variances together
        return math.sqrt(max(0.0, float(seen - chance * (1 + doubt))))
    return unsteadiness(probe for trial in trials for probe in trial.probes)


def beyond_drift(drift: float | None) -> float:
    """Return the factor by which a config must look better than another to be worth a trial."""
    return math.exp(SEARCH.lead_deviations * (drift or 0))


def widened(headroom: float, drift: float | None) -> float:
    """Return the margin to keep below a config's limit, widened for the machine's drift."""
    margin = max(0.0, MEASURE.drift_deviations * (drift or 0) - MEASURE.drift_within_headroom)
    return 1 - (1 - headroom) * math.exp(-min(MEASURE.most_drift_margin, margin))
