"""Says when each request is to be sent."""

from dataclasses import dataclass

import numpy as np

from autotune.study.arrays import Array


@dataclass(frozen=True, eq=False)
class Pattern:
    """An arrival pattern: gaps from a gamma distribution whose coefficient of variation is
    `burstiness`, or the gaps of a trace, in a loop."""

    burstiness: float = 1.0
    trace: Array | None = None

    @property
    def cycle(self) -> int:
        """Return the number of requests in one pass through the trace, or 0 without a trace."""
        return 0 if self.trace is None else len(self.trace)

    def first_row(self, seed: int) -> int:
        """Return the row of the trace at which that seed's schedule begins."""
        return int(np.random.default_rng(seed).integers(max(1, self.cycle)))

    def schedule(self, rate: float, requests: int, seed: int) -> Array:
        """Return send times in seconds. One seed gives one shape, which the rate stretches."""
        random, variance = np.random.default_rng(seed), self.burstiness**2
        if self.trace is not None:
            start = self.first_row(seed)
            gaps = self.trace.take(np.arange(start, start + requests), mode="wrap")
        else:
            gaps = random.gamma(1 / variance, variance, requests) if variance else np.ones(requests)
        times: Array = np.cumsum(gaps)
        # Scaled to span exactly requests / rate, so that the load offered is the load stated.
        return times * (requests / rate / times[-1]) if times[-1] else times
