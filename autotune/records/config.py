"""A variant of a model, and a config: a variant with its serving knobs."""

import json
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, PlainSerializer

from autotune.records.base import Record, digest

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
USUAL_SEQUENCES = 256  # about what an LLM server runs at once, unless it is told


def is_the_batchers(setting: str) -> bool:
    """Whether a setting, by its name or its path, means nothing without dynamic batching."""
    return setting in BATCHER_SETTINGS or setting.startswith("dynamic_batching.")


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
