"""What `autotune plan` works out from a finished run."""

from typing import Literal

from autotune.records.base import Record
from autotune.records.config import Config
from autotune.records.run import Run
from autotune.records.traffic import Traffic

# How a throughput is known: it was confirmed; that confirmation also met this target; it is below
# the limit that the search found; the queue was simulated on the config's measured timing; or it
# was read between the config's probes.
Basis = Literal["measured", "observed", "searched", "simulated", "interpolated"]


class Throughput(Record):
    """The rate that one replica carries within a target. It is 0 where no rate meets that."""

    rps: float
    basis: Basis
    range_rps: tuple[float, float] | None = None  # an estimate's
    at_least: bool = False  # the load generator or the budget kept it from being measured higher

    @property
    def is_estimate(self) -> bool:
        return self.basis != "measured"


class Fleet(Record):
    """The replicas that a load needs, spares included, and what a month of them costs."""

    replicas: int  # at the peak
    devices: int
    by_hour: tuple[int, ...]  # for each hour of the load; a steady load has none
    device_hours: float  # in a month, with the peak's replicas all the time
    scaled_device_hours: float | None  # with each hour's
    cost: float | None
    scaled_cost: float | None


class Option(Record):
    """One measured config, as it would serve the load."""

    trial: int
    config: Config
    quality_verdict: str
    throughput: Throughput | None  # None where the run cannot tell
    cost_per_million_requests: float | None = None
    fleet: Fleet | None = None
    # At the top of an estimate's range, and at its bottom, where that is above 0.
    smallest_fleet: Fleet | None = None
    largest_fleet: Fleet | None = None


class Hour(Record):
    start_s: float  # from 1970 if the load is dated, or else from its beginning
    peak_rps: float
    share: float  # of the load's whole time


class Demand(Record):
    """The load that a fleet is sized for."""

    peak_rps: float
    mean_rps: float
    source: str  # in words
    hours: tuple[Hour, ...] = ()
    is_dated: bool = False
    traffic: Traffic | None = None


class Sizing(Record):
    run: Run
    target: dict[str, float]
    demand: Demand | None
    price_per_hour: float | None
    spare: int
    best: Option
    baseline: Option
    others: tuple[Option, ...]  # the rest of the front at this target
    confirm: tuple[str, ...]  # the arguments of a command that measures the best's estimate
    retune: tuple[str, ...]  # those of one that searches at this target
    export: tuple[str, ...]
    warnings: tuple[str, ...]
