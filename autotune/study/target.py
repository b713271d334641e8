"""Defines the latency target that a study asks for."""

from dataclasses import dataclass
from typing import Literal, Self

from pydantic import model_validator

from autotune.records import MAIN, Probe, Trial
from autotune.study.values import Invalid, Milliseconds, Section, Share

Measure = Literal["latency", "ttft", "tpot", "itl"]
MEASURES: tuple[Measure, ...] = ("latency", "ttft", "tpot", "itl")
PERCENTILES = (50, 90, 95, 99)


@dataclass(frozen=True)
class Bound:
    measure: Measure
    quantile: float
    ms: float
    model: str = MAIN  # or the name of another model that shares the device
    share: float = 1.0  # the share of all requests that this bound judges

    @property
    def percentile(self) -> str:
        return f"p{self.quantile * 100:g}"

    @property
    def key(self) -> str:
        return f"{self.measure}_{self.percentile}_ms".removeprefix("latency_")

    def __str__(self) -> str:
        words = self.key.removesuffix("_ms").replace("_", " ")
        return f"{self.model} {words} <= {self.ms:g} ms".lstrip()


class Target(Section):
    p50_ms: Milliseconds | None = None
    p90_ms: Milliseconds | None = None
    p95_ms: Milliseconds | None = None
    p99_ms: Milliseconds | None = None
    ttft_p50_ms: Milliseconds | None = None
    ttft_p90_ms: Milliseconds | None = None
    ttft_p95_ms: Milliseconds | None = None
    ttft_p99_ms: Milliseconds | None = None
    tpot_p50_ms: Milliseconds | None = None
    tpot_p90_ms: Milliseconds | None = None
    tpot_p95_ms: Milliseconds | None = None
    tpot_p99_ms: Milliseconds | None = None
    itl_p50_ms: Milliseconds | None = None
    itl_p90_ms: Milliseconds | None = None
    itl_p95_ms: Milliseconds | None = None
    itl_p99_ms: Milliseconds | None = None
    headroom: Share = 0.08
    max_error_rate: Share | None = None

    @model_validator(mode="after")
    def _has_a_bound(self) -> Self:
        if not self.bounds:
            raise Invalid("no latency is given", "add a line such as 'p99_ms: 50'")
        return self

    @property
    def bounds(self) -> tuple[Bound, ...]:
        keys = ((m, p / 100, Bound(m, p / 100, 0).key) for m in MEASURES for p in PERCENTILES)
        return tuple(Bound(m, q, ms) for m, q, key in keys if (ms := getattr(self, key)))

    @property
    def bounds_ms(self) -> dict[float, float]:
        """Return the end-to-end latency allowed to the study's own model, by quantile."""
        return {b.quantile: b.ms for b in self.bounds if b.measure == "latency" and b.model == MAIN}

    @property
    def longest_ms(self) -> float:
        return max(bound.ms for bound in self.bounds)

    @property
    def of_streams(self) -> bool:
        return any(bound.measure != "latency" for bound in self.bounds)

    @property
    def is_plain(self) -> bool:
        return len(self.bounds) == len(self.bounds_ms)

    @property
    def watched(self) -> Bound:
        """Return the one bound whose misses the generator counts as it sends. A request that misses
        it also misses the target."""
        timed = [b for b in self.bounds if b.measure == "ttft"]
        timed = timed or [b for b in self.bounds if b.measure == "latency"]
        tails = {b.model: b for b in sorted(timed, key=lambda b: b.quantile)}.values()
        return Bound(timed[0].measure, min(b.quantile for b in tails), max(b.ms for b in tails))

    def __str__(self) -> str:
        return ", ".join(map(str, self.bounds))


class Goal(Target):
    """All the bounds that a probe must meet, which may be more than the study's `target` gives."""

    together: tuple[Bound, ...]

    @property
    def bounds(self) -> tuple[Bound, ...]:
        return self.together


def observed_ms(seen: Probe | Trial, bound: Bound) -> float | None:
    own = getattr(seen, f"{bound.measure}_ms")
    found = own if bound.model == MAIN else seen.others_latency_ms.get(bound.model)
    return getattr(found, bound.percentile, None)
