"""Thresholds for runs whose figures do not matter, such as those that are there to be killed."""

from unittest import mock

from autotune.records import MEASURE
from tests.forked import BRIEF_PROBES

SHORT = BRIEF_PROBES | {
    "brief_span": (0.2, 1),
    "search_span": (0.2, 1),
    "confirm_span": (0.3, 2),
    "fewest_requests": 12,
    "fewest_brief_requests": 20,
    "lead_in_bounds": 1,
    "lone_requests_s": 0.05,
    "most_first_calls": 3,
    "shortest_burst_s": 0.1,
    "burst_targets": 1,
    "least_recovery_bursts": 1,
    "recovery_bursts": 1,
}


def short_runs():
    return mock.patch.dict(vars(MEASURE), SHORT)
