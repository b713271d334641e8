"""How much the machine's speed moves during a run, and the margin that this calls for.

The baseline and each config on the front are measured in the search, and again at confirmation.
Where one config's limit differs between those times, the machine has changed and not the config.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from autotune.measure.limit import distance, estimate_limit, trusted, unsteadiness
from autotune.records.probe import Probe

COMPARABLE = 0.25  # an estimate farther than this from the rate probed says more of the simulation
DEVIATIONS = 1.5
WITHIN_HEADROOM = 0.04  # this much of the margin is what headroom is there for
MOST_MARGIN = 0.3


def drift(probes_by_config: Iterable[Sequence[Probe]]) -> float | None:
    """The pooled relative standard deviation of a config's limit, or of its execution time if
    that is more. None when nothing was measured twice."""
    squares, freedom, everything = 0.0, 0, list[Probe]()
    for probes in probes_by_config:
        everything += probes
        searched = trusted([probe for probe in probes if probe.purpose == "search"])
        again = [p for p in probes if p.purpose == "confirm" and distance(p) <= COMPARABLE]
        first = [estimate_limit(searched).rps] if searched else []
        logs = np.log(first + [probe.limit_estimate_rps or 0 for probe in again])
        if len(logs) > 1:
            squares += float(np.square(logs - logs.mean()).sum())
            freedom += len(logs) - 1
    found = (math.sqrt(squares / freedom) if freedom else None, unsteadiness(everything))
    return max((value for value in found if value is not None), default=None)


def beyond_drift(drift: float | None) -> float:
    """The factor by which a config must look better than another to be worth the server's time."""
    return math.exp((drift or 0) / 2)


def widened(headroom: float, drift: float | None) -> float:
    margin = min(MOST_MARGIN, max(0.0, DEVIATIONS * (drift or 0) - WITHIN_HEADROOM))
    return 1 - (1 - headroom) * math.exp(-margin)
