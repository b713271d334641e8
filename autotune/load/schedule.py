"""When requests leave."""

import numpy as np

from autotune.study.arrays import Array
from autotune.study.spec import Arrivals


def schedule(arrivals: Arrivals, rate: float, requests: int, seed: int) -> Array:
    """Seconds from the start. One seed gives one pattern, which the rate only stretches."""
    variance = arrivals.burstiness**2
    random = np.random.default_rng(seed)
    gaps = random.gamma(1 / variance, variance, requests) if variance else np.ones(requests)
    times: Array = np.cumsum(gaps)
    # Scaled to span exactly requests / rate, so that the load offered is the load stated.
    return times * (requests / rate / times[-1]) if times[-1] else times
