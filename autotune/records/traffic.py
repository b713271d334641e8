"""What was understood of a trace of traffic."""

from typing import Literal

from autotune.records.base import Record
from autotune.records.run import Plan


class Traffic(Record):
    file: str
    kind: Literal["arrivals", "gaps", "rates"]  # a row is a request's time, a gap, or a rate
    column: str  # of the times or the gaps; blank in a file with no header
    rate_column: str | None = None
    read_as: str  # what a row was taken for, in words
    rows: int
    span_s: float
    mean_rps: float
    peak_rps: float
    peak_over_s: float  # the peak is the mean rate over the busiest stretch of this length
    burstiness: float | None  # the gaps' coefficient of variation within such a stretch


class CheckedStudy(Plan):
    """What a run of a study would try, and what was understood of its trace."""

    traffic: Traffic | None = None
