"""The table of serving knobs. The study's keys, the search, config.pbtxt and reports read it."""

from dataclasses import dataclass
from functools import cache
from typing import Literal


@dataclass(frozen=True)
class Knob:
    """One serving knob. If `Config` has no field of its name, `Config.fields` holds its value."""

    name: str
    type: Literal["switch", "count", "microseconds", "sizes", "word", "share"]
    limits: tuple[int, int] = (1, 2**31)  # the least and the greatest number that a study may give
    affects: tuple[Literal["queue", "execution", "answers"], ...] = ()
    pbtxt_path: str | None = None  # where its value goes, unless code has to write it
    simulated: bool = False  # the queue simulation models it; the other knobs are "settings"
    taken_by: Literal["all", "listing backends", "presets"] = "all"
    usual: int | None = None  # a search begins at the value nearest to this, or else at the first


MOST_BATCH = 4096
USUAL_STEP_TOKENS = 8192  # about what an LLM server reads in one step, unless it is told
_POLICY = "dynamic_batching.default_queue_policy"
_TIMEOUT = f"{_POLICY}.default_timeout_microseconds"
KNOBS = [
    Knob("max_batch_size", "count", (1, MOST_BATCH), simulated=True),
    Knob("queue_delay_us", "microseconds", (0, 60_000_000), simulated=True),
    Knob("instance_count", "count", (1, 256), simulated=True),
    Knob("threads_per_instance", "count", (1, 1024), simulated=True),
    Knob("cuda_graphs", "switch", affects=("execution",), taken_by="listing backends"),
    Knob("preferred_batch_size", "sizes", (1, MOST_BATCH), ("queue",)),
    Knob("max_queue_size", "count", (0, 2**31), ("queue",), f"{_POLICY}.max_queue_size"),
    Knob("queue_timeout_us", "microseconds", (0, 2**32), ("queue",), _TIMEOUT),
    Knob("pad_batches", "switch", affects=("queue", "execution")),
    Knob("trim_padding", "switch", affects=("execution", "answers")),
    Knob("response_cache", "switch", affects=("execution",)),
    Knob("rate_limiter", "switch"),
    Knob("priority", "count", (1, 1000)),
    Knob("kv_precision", "word", affects=("execution", "answers"), taken_by="presets"),
    Knob("max_batched_tokens", "count", (1, 2**24), taken_by="presets", usual=USUAL_STEP_TOKENS),
    Knob("tensor_parallel", "count", (1, 64), ("execution", "answers"), taken_by="presets"),
    Knob("prefix_caching", "switch", affects=("execution",), taken_by="presets"),
    Knob("memory_share", "share", taken_by="presets"),
    Knob("context", "count", (1, 2**24), taken_by="presets"),
    Knob("chunked_prefill", "switch", taken_by="presets"),
    Knob("speculation", "word", affects=("execution", "answers"), taken_by="presets"),
    Knob("data_parallel", "count", (1, 64), taken_by="presets"),
    Knob("pipeline_parallel", "count", (1, 64), ("execution", "answers"), taken_by="presets"),
    Knob("expert_parallel", "switch", affects=("execution", "answers"), taken_by="presets"),
]


def knob_names(simulated: bool = False, taken_by: str | None = None) -> list[str]:
    """List the names of the knobs that the simulation models if `simulated`, or else of the rest.
    Given `taken_by`, list only those whose `Knob.taken_by` equals it."""
    return [k.name for k in KNOBS if k.simulated == simulated and taken_by in (None, k.taken_by)]


@cache
def effects_of(setting: str) -> tuple[str, ...]:
    """Say what a setting may change, given its name or its path in config.pbtxt."""
    of_a_path = ("queue",) if setting.startswith("dynamic_batching.") else ("execution", "answers")
    return next((knob.affects for knob in KNOBS if knob.name == setting), of_a_path)


def needs_batcher(setting: str) -> bool:
    """Say whether a setting does nothing without dynamic batching."""
    return "queue" in effects_of(setting)
