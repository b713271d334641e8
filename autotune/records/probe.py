"""What one stretch of load at one rate showed."""

from typing import Literal

from autotune.records.base import Record

# The reasons for which a GPU protects itself by cutting its clocks. A power cap is not among
# them, since it is how a healthy GPU runs at full load.
SLOWDOWNS = {
    "thermal": "under thermal slowdown",
    "power brake": "under a power brake",
    "hardware slowdown": "under hardware slowdown",
}


class Percentiles(Record):
    """Times in milliseconds by percentile. One that falls on an error or a timeout is None."""

    p50: float | None
    p90: float | None
    p95: float | None
    p99: float | None


class LatencySplit(Record):
    """Where a request's time goes, as means in milliseconds."""

    queue: float
    compute: float
    other: float  # the network, the server's front end and the generator


class GpuUse(Record):
    """What the GPU did over one probe. A counter that the device does not offer is None."""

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
    """The time that one model of a pipeline takes, as means for each request to the pipeline."""

    queue_ms: float
    compute_ms: float  # a BLS model's includes the models that it waits for
    busy: float  # the share of its instances' time


class Tokens(Record):
    """The mean token counts of a request to an LLM, as the server reports them."""

    prompt: float | None
    output: float
    per_chunk: float
    cached_share: float | None  # of the prompts' tokens


class Observed(Record):
    """The optional figures of a probe, which a trial takes over from its confirmation."""

    ttft_ms: Percentiles | None = None
    tpot_ms: Percentiles | None = None
    itl_ms: Percentiles | None = None
    first_answer_ms: Percentiles | None = None  # where reasoning comes before it
    tokens: Tokens | None = None
    output_tokens_per_s: float | None = None
    others_latency_ms: dict[str, Percentiles] = {}  # of the models that share the device
    stages: dict[str, Stage] = {}
    cache_hit_share: float | None = None
    batch_sizes: dict[int, int] = {}  # how many batches formed of each size in rows
    latency_quantiles_ms: tuple[tuple[float, float], ...] = ()  # left empty in search probes


class Probe(Observed):
    purpose: Literal["search", "compare", "confirm", "expected", "measure"]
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
    missed_share: float | None = None  # of the requests, for the bound that they missed most
    stalls: tuple[tuple[float, float], ...] = ()  # when each began, in s on the clock, and its ms
    met_target: bool  # as observed
    proven: bool  # with the evidence that MLPerf's rule asks for
    cut_short: bool
    client_limited: bool
    client_processes: int = 1
    client_cpu_us: float | None = None  # the generator's, per request
    limit_estimate_rps: float | None = None
    pace: float | None = None  # its batch times divided by those of the config's previous probe
    latency_split_ms: LatencySplit | None = None
    gpu: GpuUse | None = None
    repeated: bool = False  # a first attempt was disturbed by the GPU's state
    disturbed: str | None = None  # how this attempt too was disturbed
