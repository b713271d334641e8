"""The true limits of the test models, by long simulation of their known timing.

This shares no code with autotune's simulation, so that a fault in one does not hide in the other.
"""

import math
import statistics
from dataclasses import dataclass
from functools import cache

import numpy as np
import optuna

REQUESTS = 100_000
# What Triton's Python backend and the transport add. The benchmark's spot checks test these.
BATCH_MS, ROW_MS, TRANSPORT_MS = 0.3, 0.1, 0.4
ARRIVALS = np.random.default_rng(2024).exponential(size=REQUESTS).cumsum()
SEARCHES = 100


@dataclass(frozen=True)
class Known:
    """The settings of tests/known_model.py."""

    base_ms: float
    row_ms: float
    step_at: int = 10**6
    step_ms: float = 0
    padded: int = 0
    one_device: bool = False

    def ms(self, size: int, largest: int) -> float:
        rows = largest if self.padded else size
        return self.base_ms + self.row_ms * rows + self.step_ms * (rows >= self.step_at)


def _late_share(
    model: Known, largest: int, instances: int, delay_ms: float, rate: float, target_ms: float
) -> float:
    times = (ARRIVALS * 1e3 / rate).tolist()
    free, device, first, late = [0.0] * instances, 0.0, 0, 0
    while first < REQUESTS - largest and late <= REQUESTS / 100:
        instance = free.index(min(free))
        start = max(free[instance], min(times[first] + delay_ms, times[first + largest - 1]))
        size = 1
        while size < largest and times[first + size] <= start:
            size += 1
        device = max(start, device * model.one_device) + model.ms(size, largest)
        free[instance] = end = device + BATCH_MS + ROW_MS * size
        late += sum(end + TRANSPORT_MS - at > target_ms for at in times[first : first + size])
        first += size
    return late / REQUESTS


@cache
def true_limit(
    model: Known, largest: int, instances: int, target_ms: float, delay_ms: float = 0
) -> float:
    low, high = 4.0, 4000.0
    while high / low > 1.004:
        rate = math.sqrt(low * high)
        misses = _late_share(model, largest, instances, delay_ms, rate, target_ms) > 0.01
        low, high = (low, rate) if misses else (rate, high)
    return low if low > 4 else 0.0


def trials_needed(limits: dict[tuple[int, int], float], sampler: str) -> float:
    """The mean number of distinct configs that a sampler tries, up to the first within 95% of the
    best. It is told each config's true limit, free of noise, and a repeat costs it nothing.
    Like autotune it has the baseline, the first config, for free."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    axes = [sorted({key[axis] for key in limits}) for axis in range(2)]
    good = {key for key, limit in limits.items() if limit >= 0.95 * max(limits.values())}
    if sampler == "random":
        return len(limits) / (len(good) + 1)
    counts = []
    for seed in range(SEARCHES):
        study = optuna.create_study(
            direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed)
        )
        study.enqueue_trial({"0": 0, "1": 0})
        tried: set[tuple[int, ...]] = set()
        while not tried & good and len(study.trials) < 5 * len(limits):
            trial = study.ask()
            key = tuple(a[trial.suggest_int(str(n), 0, len(a) - 1)] for n, a in enumerate(axes))
            study.tell(trial, limits[key])
            tried.add(key)
        counts.append(len(tried) - 1)
    return statistics.mean(counts)
