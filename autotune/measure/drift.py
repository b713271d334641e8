"""How much the machine's speed moves during a run, and the margin that this calls for.

Each time that a config is loaded, its speed is read in the same way. Where the readings of one
config differ, the machine has changed and not the config.
"""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np
from scipy.special import logsumexp, softmax

from autotune.measure.calibration import Ramp
from autotune.measure.limit import unsteadiness
from autotune.measure.session import Session
from autotune.records import MEASURE, SEARCH, Speed, Trial
from autotune.study.arrays import Array

# The relative standard deviations that drift, and chance, may have. All begin equally likely.
DEVIATIONS = np.geomspace(0.002, 0.4, 81)


def speed_for(reached: Ramp, rounds: int) -> Speed:
    """Choose the closed loop that reads a config's speed: at the best level of its ramp."""
    requests = max(rounds * reached.concurrency, round(MEASURE.speed_reading_s * reached.rps))
    return Speed(concurrency=reached.concurrency, requests=requests)


def read_speed(session: Session, speed: Speed, pairs: int = 1) -> Speed:
    """Add a reading of a warm deployment's speed, from so many pairs of closed loops."""
    levels = [speed.concurrency] * speed.requests
    taken_s = [float(session.closed(levels).ended.max()) for _ in range(2 * pairs)]
    session.batches()  # a closed loop's batch times are not those of a probe
    rps = len(taken_s) * speed.requests / sum(taken_s)
    gap = math.log(sum(taken_s[::2]) / sum(taken_s[1::2]))
    return speed.but(
        readings_rps=(*speed.readings_rps, round(rps, 3)),
        gaps=(*speed.gaps, round(gap, 4)),
        pairs=(*speed.pairs_of_each, pairs),
    )


def long_pairs(speed: Speed) -> int:
    """Return the pairs of closed loops in a reading that is long enough to outlast a hiccup."""
    return max(2, round(MEASURE.watch_reading_s / speed.pair_s))


def drift(trials: Iterable[Trial], confidence: float = 0.5) -> float | None:
    """Return how much the machine's speed varied, as a relative standard deviation: the value that
    it is under with that confidence. Until a config has two readings, it is that of execution
    times between probes, or None."""
    trials = list(trials)
    speeds = [t.speed for t in trials if t.speed and len(t.speed.readings_rps) > 1]
    if not speeds:
        return unsteadiness(probe for trial in trials for probe in trial.probes)
    belief = softmax(sum(map(_log_likelihood, speeds)))
    return round(float(np.interp(confidence, np.cumsum(belief) - belief / 2, DEVIATIONS)), 4)


@lru_cache(256)
def _log_likelihood(speed: Speed) -> Array:
    """Return how well each of DEVIATIONS, as the drift, explains one config's readings. Neither
    the config's own speed nor how much chance moves a reading is known, so both are summed out."""
    chance = DEVIATIONS[:, None] ** 2 / speed.pairs_of_each
    # The gap between a reading's halves varies four times as much as their mean.
    of_gaps = (np.log(chance) + np.square(speed.gaps) / (4 * chance)).sum(axis=-1)
    weights, logs = 1 / (DEVIATIONS[:, None, None] ** 2 + chance), np.log(speed.readings_rps)
    total = weights.sum(axis=-1)
    misfit = weights * (logs - ((weights * logs).sum(axis=-1) / total)[..., None]) ** 2
    of_readings = (misfit - np.log(weights)).sum(axis=-1) + np.log(total)
    return np.asarray(logsumexp(-(of_gaps + of_readings) / 2, axis=-1))


def decay_noise(speed: Speed, drift: float) -> float:
    """Return the factor by which drift and chance may set two readings of one config apart."""
    gaps = [gap * math.sqrt(n) for gap, n in zip(speed.gaps, speed.pairs_of_each, strict=True)]
    chance = math.hypot(*gaps) / math.sqrt(2 * len(gaps))
    return 1 + max(MEASURE.decay_share, MEASURE.decay_deviations * math.hypot(drift, chance))


def beyond_drift(drift: float | None) -> float:
    """Return the factor by which a config must look better than another to be worth a trial."""
    return math.exp(SEARCH.lead_deviations * (drift or 0))


def drift_margin(drift: float | None) -> float:
    """Return how far below a limit to stay for that much drift, as the log of a ratio."""
    margin = MEASURE.drift_deviations * (drift or 0) - MEASURE.drift_within_headroom
    return min(MEASURE.most_drift_margin, max(0.0, margin))


def margin_of_doubt(trials: Sequence[Trial]) -> float:
    """Return the further margin for drift that the readings so far are too few to rule out. A run
    that has made no rounds has too few to tell, and gets none."""
    if not any(trial.visits for trial in trials):
        return 0.0
    return drift_margin(drift(trials, MEASURE.drift_confidence)) - drift_margin(drift(trials))


def widened(headroom: float, trials: Sequence[Trial]) -> float:
    """Return the margin to keep below a config's limit, widened for the machine's drift."""
    return 1 - (1 - headroom) * math.exp(-drift_margin(drift(trials)) - margin_of_doubt(trials))
