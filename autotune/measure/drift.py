"""How much the machine's speed moves during a run, and the margin that this calls for.

The baseline and each config on the front are measured in the search, and again at confirmation.
Where one config's limit differs between those times, the machine has changed and not the config.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from autotune.measure.limit import distance, estimate_limit, trusted, unsteadiness
from autotune.records import MEASURE, SEARCH, Probe


def drift(probes_by_config: Iterable[Sequence[Probe]]) -> float | None:
    """Return how much the machine's speed varied, or None if nothing was measured twice: the pooled
    relative standard deviation of a config's limit, or of its execution time if that is more."""
    squares, freedom, everything = 0.0, 0, list[Probe]()
    for probes in probes_by_config:
        everything += probes
        searched = trusted([probe for probe in probes if probe.purpose == "search"])
        confirming = (probe for probe in probes if probe.purpose == "confirm")
        again = [probe for probe in confirming if distance(probe) <= MEASURE.drift_distance]
        first = [estimate_limit(searched).rps] if searched else []
        logs = np.log(first + [probe.limit_estimate_rps or 0 for probe in again])
        if len(logs) > 1:
            squares += float(np.square(logs - logs.mean()).sum())
            freedom += len(logs) - 1
    found = (math.sqrt(squares / freedom) if freedom else None, unsteadiness(everything))
    return max((value for value in found if value is not None), default=None)


def beyond_drift(drift: float | None) -> float:
    """Return the factor by which a config must look better than another to be worth a trial."""
    return math.exp(SEARCH.lead_deviations * (drift or 0))


def widened(headroom: float, drift: float | None) -> float:
    """Return the margin to keep below a config's limit, widened for the machine's drift."""
    margin = max(0.0, MEASURE.drift_deviations * (drift or 0) - MEASURE.drift_within_headroom)
    return 1 - (1 - headroom) * math.exp(-min(MEASURE.most_drift_margin, margin))
