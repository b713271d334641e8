"""What comparing configs side by side, and soaking the winner, showed."""

from autotune.records.base import Record


class Speed(Record):
    """How to read a config's speed, and each reading. A reading is the mean rate of short closed
    loops on a newly loaded deployment, so only the machine and chance should change it."""

    concurrency: int
    requests: int
    readings_rps: tuple[float, ...] = ()  # the first is from the search
    gaps: tuple[float, ...] = ()  # the log ratio of each reading's two halves: what chance does
    pairs: tuple[int, ...] = ()  # of loops in each reading; more than one in a watch

    @property
    def pairs_of_each(self) -> tuple[int, ...]:
        return self.pairs or (1,) * len(self.readings_rps)

    @property
    def pair_s(self) -> float:
        """Return how long the latest reading's pair of loops took."""
        return 2 * self.requests / self.readings_rps[-1] if self.readings_rps else 0.0


class Visit(Record):
    """One config's turn in one round of a comparison."""

    round: int
    speed_rps: float
    limit_rps: float
    probed: bool  # a probe gave that limit; if not, it is the search's, scaled by the speed


class Gain(Record):
    """One config's limit divided by another's, with a 95% interval."""

    ratio: float
    interval: tuple[float, float]
    rounds: int  # in which both were measured; with none, the ratio is of the search's limits
    at_least: bool = False  # the first config's limit is only a lower bound

    @property
    def stated(self) -> float:
        """Return the one figure to show: the ratio, or for a lower bound its interval's low end."""
        return self.interval[0] if self.at_least else self.ratio


class Gains(Record):
    """The winner's gain over the baseline, its two parts, and its gain over a deployed model."""

    total: Gain | None = None
    serving: Gain | None = None  # the reference trial's over the baseline
    precision: Gain | None = None  # the winner's over the reference trial, backend included
    reference: int | None = None  # the best trial that keeps the baseline's variant
    over_deployed: Gain | None = None
    twin_over_deployed: Gain | None = None  # that of the best trial with the deployed one's knobs


class Stalls(Record):
    """Stretches in which a server that had requests waiting answered none."""

    count: int
    longest_ms: float
    period_s: float | None  # None unless they came at even intervals


class Soak(Record):
    """What holding a config at its rate showed. A fault that was not seen is None."""

    seconds: float  # of all its attempts
    attempts: int
    passed: bool
    stalls: Stalls | None = None
    decay_per_minute: float | None = None  # the share by which requests lengthen as it ages
    grown_once_mb: float | None = None  # a large growth in memory, which more load did not add to
