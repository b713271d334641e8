"""How much the machine's speed moves during a run, and the margin that this calls for.

The baseline and each config on the front are measured in the search, and again at confirmation.
Where one config's limit differs between those times, the machine has changed and not the config.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from autotune.measure.limit import NEAR, distance, estimate_limit
from autotune.study.words import Probe

COMPARABLE = 0.25  # an estimate farther than this from the rate probed says more of the simulation
DEVIATIONS = 1.5
WITHIN_HEADROOM = 0.04  # this much of the margin is what headroom is there for
MOST_MARGIN = 0.3


def drift(probes_by_config: Iterable[Sequence[Probe]]) -> float | None:
    """The pooled relative standard deviation of a limit; None when none was measured twice."""
    squares, freedom = 0.0, 0
    for probes in probes_by_config:
        searched = [p for p in probes if p.purpose == "search" and distance(p) <= NEAR]
        again = [p for p in probes if p.purpose == "confirm" and distance(p) <= COMPARABLE]
        first = [estimate_limit(searched).rps] if searched else []
        logs = np.log(first + [probe.limit_estimate_rps or 0 for probe in again])
        if len(logs) > 1:
            squares += float(np.square(logs - logs.mean()).sum())
            freedom += len(logs) - 1
    return math.sqrt(squares / freedom) if freedom else None


def widened(headroom: float, drift: float | None) -> float:
    margin = min(MOST_MARGIN, max(0.0, DEVIATIONS * (drift or 0) - WITHIN_HEADROOM))
    return 1 - (1 - headroom) * math.exp(-margin)
