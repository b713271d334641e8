"""Says how many misses a pass allows, by MLPerf's Server scenario rule at 99% confidence."""

import math
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
from scipy.special import bdtr

DOUBT = 0.01
EarlyEnd = Literal["enough", "hopeless"]


def allowed_misses(requests: int, quantile: float) -> int:
    """Return the most misses that still prove the quantile, or -1 if the requests are too few."""
    misses = np.arange(int(requests * (1 - quantile)) + 1)
    return int((bdtr(misses, requests, 1 - quantile) < DOUBT).sum()) - 1


def fewest_requests(quantile: float) -> int:
    return math.floor(math.log(DOUBT) / math.log(quantile)) + 1


class Rule(Protocol):
    """Decides when a probe may end early. A request is late if it fails, or takes over `late_s` to
    finish (with `to_first`, to send the first part of its stream)."""

    @property
    def late_s(self) -> float: ...

    @property
    def to_first(self) -> bool: ...

    def decide(self, judged: int, late: int) -> EarlyEnd | None: ...


@dataclass
class Sequential:
    """Ends a probe when over `most_late` requests are late, or a check proves the quantile."""

    late_s: float
    most_late: int
    looks: list[tuple[int, int]]  # when to check: a count of requests, and the misses it allows
    to_first: bool = False

    def decide(self, judged: int, late: int) -> EarlyEnd | None:
        if late > self.most_late:
            return "hopeless"
        # Check at these few counts only: checking after each request would pass lucky starts.
        while self.looks and judged >= self.looks[0][0]:
            if late <= self.looks.pop(0)[1]:
                return "enough"
        return None
