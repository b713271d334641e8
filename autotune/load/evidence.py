"""How many misses a pass allows: MLPerf's rule for its Server scenario, at 99% confidence."""

import math

from scipy.stats import binom

DOUBT = 0.01


def allowed_misses(requests: int, quantile: float) -> int:
    """The most misses that still prove the quantile; -1 when the requests are too few."""
    return int(binom.ppf(DOUBT, requests, 1 - quantile)) - 1


def fewest_requests(quantile: float) -> int:
    return math.floor(math.log(DOUBT) / math.log(quantile)) + 1
