"""How many misses a pass allows: MLPerf's rule for its Server scenario, at 99% confidence."""

import math
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
from scipy.special import bdtr

DOUBT = 0.01
Decision = Literal["enough", "hopeless"]


def allowed_misses(requests: int, quantile: float) -> int:
    """The most misses that still prove the quantile; -1 when the requests are too few."""
    misses = np.arange(int(requests * (1 - quantile)) + 1)
    return int((bdtr(misses, requests, 1 - quantile) < DOUBT).sum()) - 1


def fewest_requests(quantile: float) -> int:
    return math.floor(math.log(DOUBT) / math.log(quantile)) + 1


class Rule(Protocol):
    """Ends a probe early. A request is late when it fails, or takes longer than `late_s`: to
    its end, or with `to_first` to the first part of its stream."""

    @property
    def late_s(self) -> float: ...

    @property
    def to_first(self) -> bool: ...

    def decide(self, judged: int, late: int) -> Decision | None: ...


@dataclass
class Sequential:
    """Hopeless past `most_late`. Enough at the first look that proves the quantile."""

    late_s: float
    most_late: int
    looks: list[tuple[int, int]]  # requests, and the misses allowed among them
    to_first: bool = False

    def decide(self, judged: int, late: int) -> Decision | None:
        if late > self.most_late:
            return "hopeless"
        # Only at these few counts: a look after each request would pass many a lucky start.
        while self.looks and judged >= self.looks[0][0]:
            if late <= self.looks.pop(0)[1]:
                return "enough"
        return None
