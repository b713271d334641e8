"""The product's words as frozen records. Their fields are the store's and the JSON's: only add."""

import hashlib
import json
from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, PlainSerializer, computed_field

Verdict = Literal["pass", "inconclusive", "fail", "unchecked"]
LimitedBy = Literal["target", "client", "budget"]
Failure = Literal["load", "crash", "hang", "quality", "batching", "target", "constraint"]
RunStatus = Literal["running", "interrupted", "failed", "finished"]
# A mapping in JSON, and hashable here.
Pairs = Annotated[
    tuple[tuple[str, str], ...],
    BeforeValidator(lambda pairs: sorted(dict(pairs).items())),
    PlainSerializer(dict, return_type=dict[str, str]),
]
BATCHER_SETTINGS = ("preferred_batch_size", "max_queue_size", "queue_timeout_us", "pad_batches")
LLM_SETTINGS = ("kv_precision", "max_batched_tokens", "tensor_parallel", "prefix_caching")
SETTINGS = (
    "cuda_graphs",
    *BATCHER_SETTINGS,
    "response_cache",
    "rate_limiter",
    "priority",
    *LLM_SETTINGS,
)
# The reasons for which a GPU protects itself by cutting its clocks. A power cap is not among
# them, since it is how a healthy GPU runs at full load.
SLOWDOWNS = {
    "thermal": "under thermal slowdown",
    "power brake": "under a power brake",
    "hardware slowdown": "under hardware slowdown",
}
USUAL_SEQUENCES = 256  # about what an LLM server runs at once, unless it is told


def is_the_batchers(setting: str) -> bool:
    """Whether a setting, by its name or its path, means nothing without dynamic batching."""
    return setting in BATCHER_SETTINGS or setting.startswith("dynamic_batching.")


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)

    def but(self, **changes: Any) -> Self:
        """Return a validated copy with these fields changed."""
        if unknown := changes.keys() - self.__dict__.keys():
            raise TypeError(f"{type(self).__name__} has no field {', '.join(sorted(unknown))}")
        return type(self).model_validate(dict(self) | changes)


class Variant(Record):
    backend: str
    runtime: Literal["runner", "native"] = "runner"
    device: str = "cpu"
    provider: str | None = None  # ONNX Runtime's on a GPU, or the library that lowers PyTorch's
    precision: str | None = None  # unknown for a model that is tuned on its serving knobs alone
    quantization: str | None = None
    name: str | None = None  # of one that the user built

    @property
    def label(self) -> str:
        place = self.provider or ("gpu" if self.on_gpu and self.backend != "tensorrt" else None)
        words = " ".join(filter(None, (self.backend, place, self.precision, self.quantization)))
        return f"{self.name} ({words})" if self.name else words

    @property
    def on_gpu(self) -> bool:
        return self.device == "gpu"

    @property
    def always_batches(self) -> bool:
        """Whether Triton adds a dynamic batcher unasked, wherever one can merge."""
        return self.backend == "tensorrt"

    @property
    def overlaps_batches(self) -> bool:
        """Whether an instance takes its next batch before the last has ended. Under load, Triton's
        statistics then count the wait for the earlier batch as part of the later one."""
        return self.backend == "tensorrt"


class Config(Variant):
    max_batch_size: int
    dynamic_batching: bool
    queue_delay_us: int
    instance_count: int
    threads_per_instance: int | None = None  # None on a GPU, and for a model that sets its own
    rows_per_request: int = 1  # not a knob: the mean batch that the workload's requests carry
    # The settings, which the simulation does not model. None leaves one as the model has it.
    cuda_graphs: bool | None = None
    preferred_batch_size: tuple[int, ...] | None = None
    max_queue_size: int | None = None
    queue_timeout_us: int | None = None
    pad_batches: bool | None = None
    response_cache: bool | None = None
    rate_limiter: bool | None = None
    priority: int | None = None
    kv_precision: str | None = None
    max_batched_tokens: int | None = None
    tensor_parallel: int | None = None
    prefix_caching: bool | None = None
    fields: Pairs = ()  # others of config.pbtxt, by path; or of an LLM server's preset
    # Not a knob: it is an LLM. max_batch_size is its concurrent sequences, or 0 for the server's
    # default, and instance_count its replicas.
    continuous_batching: bool = False
    sequence_batching: bool = False  # not a knob: the model keeps state
    members: dict[str, "Config"] = {}  # the models that it calls, or shares its device with

    def __hash__(self) -> int:
        own = (value for name, value in self.__dict__.items() if name != "members")
        return hash((*own, frozenset(self.members.items())))

    @property
    def parts(self) -> dict[str, "Config"]:
        """Each model's own knobs. The study's own model has the empty name."""
        own = self.model_copy(update={"members": {}}) if self.members else self
        return {"": own, **self.members}

    @property
    def uses_gpu(self) -> bool:
        return any(part.on_gpu for part in self.parts.values())

    @property
    def devices(self) -> int:
        """Only an LLM may have several."""
        several = self.continuous_batching and self.on_gpu
        return self.instance_count * (self.tensor_parallel or 1) if several else 1

    @property
    def most_merged(self) -> int:
        return max(part.largest_batch for part in self.parts.values())

    @property
    def most_rows(self) -> int:
        """The rows in the largest batch that any of its models may merge."""
        return max(part.batch_rows for part in self.parts.values())

    @property
    def most_instances(self) -> int:
        return max(part.instance_count for part in self.parts.values())

    @property
    def settings(self) -> dict[str, Any]:
        named = {name: getattr(self, name) for name in SETTINGS}
        return {k: v for k, v in named.items() if v is not None} | dict(self.fields)

    @property
    def answers(self) -> object:
        """Equal for configs that should give a lone request the same answer."""
        return tuple(
            (part.label, part.kv_precision, part.tensor_parallel, part._unbatched_fields)
            for part in self.parts.values()
        )

    @property
    def execution(self) -> object:
        """The settings that may change how long a batch takes."""
        switches = self.cuda_graphs, self.pad_batches, self.response_cache
        return *map(bool, switches), self._unbatched_fields

    @property
    def unbatched(self) -> "Config":
        """As near as the backend comes to answering each request by itself."""
        changes = {
            "dynamic_batching": self.dynamic_batching and self.always_batches,
            "queue_delay_us": 0,
            "fields": self._unbatched_fields,
            "members": {name: member.unbatched for name, member in self.members.items()},
        }
        return self.model_copy(
            update=dict.fromkeys((*BATCHER_SETTINGS, "response_cache")) | changes
        )

    @property
    def _unbatched_fields(self) -> tuple[tuple[str, str], ...]:
        return tuple(pair for pair in self.fields if not is_the_batchers(pair[0]))

    @property
    def variant(self) -> Variant:
        return Variant(**{name: getattr(self, name) for name in Variant.model_fields})

    @property
    def largest_batch(self) -> int:
        """How many requests the server may merge."""
        return max(1, self.batch_rows // self.rows_per_request)

    @property
    def batch_rows(self) -> int:
        """How many rows it may merge."""
        if self.continuous_batching:
            return self.max_batch_size or USUAL_SEQUENCES
        return max(1, self.max_batch_size * (self.dynamic_batching or self.sequence_batching))

    @property
    def batch_words(self) -> str:
        unset = self.continuous_batching and not self.max_batch_size
        return "default" if unset else str(self.batch_rows)

    @property
    def id(self) -> str:
        # Fields at their defaults stay out, so that adding a knob keeps the ids of old configs.
        return digest(self.model_dump(exclude_defaults=True))[:12]

    def __str__(self) -> str:
        own = [
            f"{name}: {part._words}" if name else part._words for name, part in self.parts.items()
        ]
        return "; ".join(own)

    @property
    def _words(self) -> str:
        if self.backend == "ensemble":
            return ", ".join([self.label, *self.setting_words])
        if self.continuous_batching:
            replicas = [f"{self.instance_count} replicas"] * (self.instance_count > 1)
            sequences = f"{self.batch_words} sequence{'s' * (self.max_batch_size != 1)}"
            return ", ".join([self.label, sequences, *replicas, *self.setting_words])
        parts = [self.label, f"batch {self.batch_rows}"]
        if self.queue_delay_us:
            parts.append(f"delay {self.queue_delay_us} us")
        parts.append(f"{self.instance_count} instance{'s' * (self.instance_count != 1)}")
        if threads := self.threads_per_instance:
            parts[-1] += f" x {threads} thread{'s' * (threads != 1)}"
        return ", ".join([*parts, *self.setting_words])

    @property
    def setting_words(self) -> list[str]:
        return [
            f"{name} {value if isinstance(value, str) else json.dumps(value)}"
            for name, value in self.settings.items()
        ]


class Percentiles(Record):
    """A percentile that falls on an error or a timeout is None."""

    p50: float | None
    p90: float | None
    p95: float | None
    p99: float | None


class LatencySplit(Record):
    """Means, in milliseconds."""

    queue: float
    compute: float
    other: float  # the network, the server's front end and the generator


class GpuUse(Record):
    """Over one probe. A counter that the device does not offer is None."""

    peak_memory_mb: float | None = None  # the server's alone; the rest are the whole device's
    utilization: float | None = None
    power_w: float | None = None
    joules_per_request: float | None = None
    throttling: tuple[str, ...] | None = None
    other_processes: int | None = None
    sm_clock_mhz: float | None = None
    lowest_sm_clock_mhz: float | None = None
    memory_clock_mhz: float | None = None

    @property
    def disturbance(self) -> str | None:
        for reason, words in SLOWDOWNS.items():
            if reason in (self.throttling or ()):
                return words
        return "beside another process on the GPU" if self.other_processes else None


class Stage(Record):
    """One model among several. Times are means for each request to the whole."""

    queue_ms: float
    compute_ms: float  # a BLS model's includes the models that it waits for
    busy: float  # the share of its instances' time


class Tokens(Record):
    """Means for a request, by the server's own counts."""

    prompt: float | None
    output: float
    per_chunk: float
    cached_share: float | None  # of the prompts' tokens


class Observed(Record):
    """What a probe sees, where it can, and a trial takes from its confirmation."""

    ttft_ms: Percentiles | None = None
    tpot_ms: Percentiles | None = None
    itl_ms: Percentiles | None = None
    first_answer_ms: Percentiles | None = None  # where reasoning comes before it
    tokens: Tokens | None = None
    output_tokens_per_s: float | None = None
    others_latency_ms: dict[str, Percentiles] = {}  # of the models that share the device
    stages: dict[str, Stage] = {}
    cache_hit_share: float | None = None
    batch_sizes: dict[int, int] = {}  # by rows, how many formed
    latency_quantiles_ms: tuple[tuple[float, float], ...] = ()  # not of a search's probes


class Probe(Observed):
    purpose: Literal["search", "confirm", "expected", "measure"]
    seed: int
    offered_rps: float
    achieved_rps: float
    requests: int
    warmup_requests: int
    seconds: float
    errors: int
    first_error: str | None
    late_answers: int = 0  # errors that were answered, after the timeout
    unsent: int = 0  # errors that timed out behind the bound on requests in flight
    latency_ms: Percentiles
    send_lag_ms: Percentiles
    met_target: bool  # as observed
    proven: bool  # with the evidence that MLPerf's rule asks for
    cut_short: bool
    client_limited: bool
    client_processes: int = 1
    client_cpu_us: float | None = None  # the generator's, per request
    limit_estimate_rps: float | None = None
    pace: float | None = None  # its batches' times, over those of the config's previous probe
    latency_split_ms: LatencySplit | None = None
    gpu: GpuUse | None = None
    repeated: bool = False  # a first attempt was disturbed
    disturbed: str | None = None  # and so was this one, in this way


class Score(Record):
    score: float | None
    delta: float | None


class BatchedCheck(Record):
    """Quality under concurrent load."""

    largest_batch: int
    rows: int
    score: float | None = None
    delta: float | None = None
    verdict: Verdict = "unchecked"
    deciding_slice: str | None = None


class Slice(Record):
    """One group of quality.slice_by. With too few rows for the metric, it is unchecked."""

    rows: int
    score: float | None = None
    delta: float | None = None
    interval: tuple[float, float] | None = None
    max_drop: float | None = None
    verdict: Verdict = "unchecked"


class Quality(Record):
    metric: str | None = None
    higher_is_better: bool = True
    score: float | None = None
    delta: float | None = None
    interval: tuple[float, float] | None = None
    max_drop: float | None = None
    rows: int | None = None
    verdict: Verdict = "unchecked"
    rows_to_decide: int | None = None
    report: dict[str, Score] = {}
    batched: BatchedCheck | None = None
    slices: dict[str, Slice] = {}
    deciding_slice: str | None = None  # the one whose verdict is worse than the whole set's

    @property
    def gain(self) -> float:
        """The delta, signed so that more is better."""
        return (self.delta or 0.0) * (1 if self.higher_is_better else -1)


class Timing(Record):
    """What the simulation knows of a deployed config."""

    batch_ms: dict[int, tuple[float, int]]  # by batch size: mean time, and executions seen
    overhead_ms: float  # what a request spends outside the queue and the model
    jitter: float = 0.0  # the relative standard deviation of an execution's time
    contention: float = 0.0  # the share of a batch's time in which no other can have the device
    scale: float = 1.0  # stretches batch_ms so that a replayed probe matches the measured one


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
        """The files that its knobs are written in."""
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
    """Load at twice the throughput, and then at the throughput again."""

    rps: float
    seconds: float
    recovery_s: float | None  # from its end until the target is met; None if that was not seen
    watched_s: float
    failure: str | None = None


class Trial(Observed):
    trial: int
    config: Config
    status: Literal["measured", "confirmed", "infeasible"] = "measured"
    failure: Failure | None = None
    reason: str | None = None
    throughput_rps: float | None = None  # set by confirmation alone
    limit_rps: float | None = None
    limit_interval_rps: tuple[float, float] | None = None
    limited_by: LimitedBy | None = None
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
        """On the device that it runs on."""
        return self.gpu_memory_mb if self.config.uses_gpu else self.host_memory_mb

    @property
    def idle_memory_mb(self) -> float | None:
        return self.idle_gpu_memory_mb if self.config.uses_gpu else self.idle_host_memory_mb

    @property
    def feasible(self) -> bool:
        return self.status != "infeasible"

    def failed(self, failure: Failure, reason: str) -> Self:
        throughput = 0.0 if failure == "target" else None
        return self.but(
            status="infeasible", failure=failure, reason=reason, throughput_rps=throughput
        )


class Conditions(Record):
    model: dict[str, Any]
    hardware: dict[str, Any]
    software: dict[str, Any]
    workload: dict[str, Any]
    measurement: dict[str, Any]
    evaluation: dict[str, Any]


class LeftOut(Record):
    variant: Variant
    reason: str
    member: str | None = None


class Plan(Record):
    """What a run of a study would try."""

    study: str
    baseline: Config
    variants: tuple[Variant, ...]
    left_out: tuple[LeftOut, ...]
    knobs: dict[str, tuple[Any, ...]]  # a knob with no values is not swept
    warnings: tuple[str, ...]
    conditions: Conditions


class NearestMiss(Record):
    trial: int
    config: Config
    reason: str
    relax: str


class Caveat(Record):
    """A warning, with the figure that it bears on."""

    words: str
    topic: str | None = None  # such as throughput or quality
    trial: int | None = None

    def __str__(self) -> str:
        name = f"trial {self.trial}" if self.trial else "the baseline"
        return self.words if self.trial is None else f"{name}: {self.words}"


class Run(Record):
    study: str
    run: int = 0  # the store gives the number
    status: RunStatus = "running"
    fingerprint: str  # equal for runs that may share trials
    model_path: str  # where the study's model was, which an export must not touch
    member_paths: tuple[str, ...] = ()
    spec: dict[str, Any]  # the study, with its defaults filled in
    started_at: datetime
    finished_at: datetime | None = None
    stopped_by: Literal["converged", "minutes", "trials"] | None = None
    search_seconds: float = 0.0
    build_seconds: float = 0.0
    drift: float | None = None  # the relative standard deviation of a limit measured again
    objectives: tuple[str, ...]
    pick: str
    warnings: tuple[str, ...] = ()
    caveats: tuple[Caveat, ...] = ()  # the warnings again, once it has finished
    conditions: Conditions
    left_out: tuple[LeftOut, ...] = ()
    untried: tuple[Config, ...] = ()
    nearest_miss: NearestMiss | None = None
    baseline: Trial | None = None
    deployed: Trial | None = (
        None  # in a nightly run. Its number is -1 unless it is one of the trials
    )
    front: tuple[Trial, ...] = ()

    @property
    def is_of_an_endpoint(self) -> bool:
        """An LLM server that was running already, and so has nothing to export."""
        attached = self.conditions.software.get("server") == "attach"
        return attached and self.conditions.measurement.get("protocol") == "openai"
