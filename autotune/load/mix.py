"""Chooses which request is sent at each time of a schedule."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from autotune.load.payloads import OnDemand
from autotune.load.schedule import Pattern
from autotune.load.transport import Payloads
from autotune.records import MAIN
from autotune.study.arrays import Array


@dataclass(frozen=True)
class Traffic:
    schedule: Array
    payloads: Payloads  # sent in rotation
    models: Array | None = None  # each request's model, named as in the target's bounds


@dataclass
class Mix:
    """Supplies the workload's requests, in rotation."""

    payloads: Payloads

    def traffic(self, pattern: Pattern, rate: float, requests: int, seed: int) -> Traffic:
        return Traffic(pattern.schedule(rate, requests, seed), self.unscheduled(requests))

    def fit(self, counted: Callable[[bytes], int | None]) -> None:
        """Fit the requests to a server, given a way to have it count a prompt's tokens."""

    def unscheduled(self, requests: int) -> Payloads:
        return self.own(requests)

    def own(self, requests: int) -> Payloads:
        """Return requests for the study's own model alone, which its cache has not seen."""
        return self.payloads

    def for_each_model(self, requests: int) -> Payloads:
        """Return `requests` payloads for each model that takes traffic, one model after another."""
        return _first(self.own(requests), requests)


def _first(payloads: Payloads, count: int) -> list[bytes]:
    return [payloads[index % len(payloads)] for index in range(count)]


@dataclass
class Shares(Mix):
    """Supplies several models' requests, shuffled together in the given shares."""

    others: Mapping[str, Payloads]
    shares: Sequence[float]  # the study's own model's, and then each of the others'

    def traffic(self, pattern: Pattern, rate: float, requests: int, seed: int) -> Traffic:
        owners = self._owners(requests, seed)
        names = np.array([MAIN, *self.others])[owners]
        return Traffic(pattern.schedule(rate, requests, seed), self._payloads(owners), names)

    def unscheduled(self, requests: int) -> Payloads:
        return self._payloads(self._owners(requests, 0))

    def for_each_model(self, requests: int) -> Payloads:
        sets = (self.payloads, *self.others.values())
        return [payload for own in sets for payload in _first(own, requests)]

    def _owners(self, requests: int, seed: int) -> Array:
        positions = (np.arange(requests) + 0.5) / requests
        owners = np.searchsorted(np.cumsum(self.shares)[:-1], positions)
        return np.random.default_rng([seed, 1]).permutation(owners)

    def _payloads(self, owners: Array) -> Payloads:
        sets = [self.payloads, *self.others.values()]
        return [sets[owner][index % len(sets[owner])] for index, owner in enumerate(owners)]


@dataclass
class Repeats(Mix):
    """Supplies requests of which a share repeat the first, and so hit the response cache. The
    others cycle through the remaining payloads; the cache is sized to hold under half of those."""

    share: float
    _sent: int = field(default=0, init=False)

    def traffic(self, pattern: Pattern, rate: float, requests: int, seed: int) -> Traffic:
        repeated = np.arange(requests) < round(self.share * requests)
        fresh = iter(self.own(int((~repeated).sum())))
        order = np.random.default_rng([seed, 1]).permutation(repeated)
        payloads = [self.payloads[0] if again else next(fresh) for again in order]
        return Traffic(pattern.schedule(rate, requests, seed), payloads)

    def own(self, requests: int) -> Payloads:
        first, rest = self._sent, len(self.payloads) - 1
        self._sent += requests
        return OnDemand(requests, lambda index: self.payloads[1 + (first + index) % rest])
