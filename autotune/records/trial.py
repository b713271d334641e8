"""All that is stored of one measured config."""

from datetime import datetime
from typing import Literal, Self

from pydantic import computed_field

from autotune.errors import plain_words
from autotune.records.base import BASELINE, Record
from autotune.records.config import Config
from autotune.records.probe import GpuUse, LatencySplit, Observed, Percentiles, Probe
from autotune.records.proof import Gain, Soak, Speed, Visit
from autotune.records.quality import Quality

LimitedBy = Literal["target", "client", "budget"]
Failure = Literal["load", "crash", "hang", "quality", "batching", "target", "constraint", "errors"]


class StepTime(Record):
    """How long one step of an LLM server takes: a base, and more for each token that it handles."""

    overhead_ms: float  # what a request spends outside the queue and the steps
    base_ms: float
    prompt_token_ms: float  # on average, where some of each prompt is cached
    request_ms: float  # for each request that is decoding
    default_slots: int | None = None  # the most that ran at once, where the config sets no number

    def scaled(self, factor: float) -> Self:
        terms = ("base_ms", "prompt_token_ms", "request_ms")
        return self.model_copy(update={term: factor * getattr(self, term) for term in terms})


class Timing(Record):
    """The measured batch times and overheads from which the simulation models a config."""

    batch_ms: dict[int, tuple[float, int]]  # by batch size: mean time, and executions seen
    overhead_ms: float  # what a request spends outside the queue and the model
    jitter: float = 0.0  # the relative standard deviation of an execution's time
    contention: float = 0.0  # the share of a batch's time in which no other can have the device
    scale: float = 1.0  # stretches batch_ms so that a replayed probe matches the measured one
    steps: StepTime | None = None  # an LLM's, which `scale` stretches in the place of batch_ms


class Artifact(Record):
    """The exact model folder that was measured."""

    variant_key: str
    files: dict[str, str]  # path in the folder: SHA-256
    requirements: tuple[str, ...]
    config_pbtxt: str
    members: dict[str, "Artifact"] = {}  # each before any that calls it
    texts: dict[str, str] = {}  # small files that each config has its own of, by path
    examples: str | None = None  # the cache's key of some requests, with its answers

    @property
    def configs(self) -> dict[str, str]:
        """Return the text of each file that holds the config's knobs, by path."""
        return ({"config.pbtxt": self.config_pbtxt} if self.config_pbtxt else {}) | self.texts

    @property
    def cache_keys(self) -> set[str]:
        own = (each.variant_key for each in (self, *self.members.values()))
        return {*own, *filter(None, [self.examples])}


class ExpectedLoad(Record):
    rps: float
    replicas: int
    rps_per_replica: float
    latency_ms: Percentiles | None = None


class Burst(Record):
    """How a config recovered from a short load at twice its throughput."""

    rps: float
    seconds: float
    recovery_s: float | None  # from its end until the target is met; None if that was not seen
    watched_s: float
    failure: str | None = None


class Trial(Observed):
    """One measured config, as it is stored."""

    trial: int
    config: Config
    status: Literal["measured", "confirmed", "infeasible"] = "measured"
    failure: Failure | None = None
    cause: str | None = None  # a known cause behind the failure: see serving/causes.py
    reason: str | None = None
    throughput_rps: float | None = None  # set by confirmation alone
    limit_rps: float | None = None
    limit_interval_rps: tuple[float, float] | None = None
    limited_by: LimitedBy | None = None
    compared_limit_rps: float | None = None  # from a comparison's rounds, less the machine's drift
    speed: Speed | None = None
    visits: tuple[Visit, ...] = ()
    gain: Gain | None = None  # over the baseline; set in a finished run's front
    soak: Soak | None = None
    error_rate: float | None = None  # the share of its confirming probe's requests that failed
    memory_growth_mb_per_minute: float | None = None  # under load; None if it did not grow
    latency_ms: Percentiles | None = None
    latency_split_ms: LatencySplit | None = None
    missed_ms: dict[str, float] = {}  # where no rate meets the target: a bound, and the least seen
    bottleneck: str | None = None  # the stage where requests queued longest, at its limit
    idle_latency_ms: float | None = None
    cold_start_s: float | None = None  # from the call to load it until its first answer
    setup_s: float | None = None  # to start its server, load it and warm it up
    cost_per_million_requests: float | None = None
    cost_per_million_tokens: float | None = None  # of output
    burst: Burst | None = None  # for the winner alone
    gpu: GpuUse | None = None
    expected_load: ExpectedLoad | None = None
    quality: Quality = Quality()
    gpu_memory_mb: float | None = None
    host_memory_mb: float | None = None
    idle_gpu_memory_mb: float | None = None
    idle_host_memory_mb: float | None = None
    calibrated_limit_rps: float | None = None  # simulated on its own timing, before any probe
    predicted_limit_rps: float | None = None  # simulated on another trial's, before it was loaded
    predicted_is_bound: bool = False  # that trial showed only the best that could happen
    predicted_from: int | None = None  # the trial whose timing gave the prediction
    probes: tuple[Probe, ...] = ()
    timing: Timing | None = None
    artifact: Artifact | None = None
    seconds: float = 0.0
    confirmed_at: datetime | None = None
    worker: str | None = None  # the host and process that last measured it

    @computed_field  # type: ignore[prop-decorator]
    @property
    def config_id(self) -> str:
        return self.config.id

    @property
    def memory_mb(self) -> float | None:
        """Return the GPU memory that the config took, or its host memory if it uses no GPU."""
        return self.gpu_memory_mb if self.config.uses_gpu else self.host_memory_mb

    @property
    def idle_memory_mb(self) -> float | None:
        return self.idle_gpu_memory_mb if self.config.uses_gpu else self.idle_host_memory_mb

    @property
    def feasible(self) -> bool:
        return self.status != "infeasible"

    @property
    def is_baseline(self) -> bool:
        return self.trial == BASELINE

    @property
    def is_soaked(self) -> bool:
        return self.status == "confirmed" and self.soak is not None and self.soak.passed

    @property
    def joules_per_request(self) -> float | None:
        return self.gpu.joules_per_request if self.gpu else None

    def failed(self, failure: Failure, reason: str) -> Self:
        """Return a copy of the trial that is marked as infeasible, for that reason."""
        rps, reason = 0.0 if failure == "target" else None, plain_words(reason)
        return self.but(status="infeasible", failure=failure, reason=reason, throughput_rps=rps)
