"""A variant of a model, and a config: a variant with its serving knobs."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, PlainSerializer

from autotune.records.backends import backend_row
from autotune.records.base import Record, digest
from autotune.records.knobs import effects_of, knob_names, needs_batcher

# A mapping in JSON, and hashable here.
Pairs = Annotated[
    tuple[tuple[str, str], ...],
    BeforeValidator(lambda pairs: sorted(dict(pairs).items())),
    PlainSerializer(dict, return_type=dict[str, str]),
]
MAIN = ""  # among the parts of a config, the name of the study's own model
USUAL_SEQUENCES = 256  # about what an LLM server runs at once, unless it is told


class Variant(Record):
    """The model as built for one backend, device and precision."""

    backend: str
    runtime: Literal["runner", "native"] = "runner"
    device: str = "cpu"
    provider: str | None = None  # ONNX Runtime's on a GPU, or the library that lowers PyTorch's
    precision: str | None = None  # unknown for a model that is tuned on its serving knobs alone
    quantization: str | None = None
    name: str | None = None  # of one that the user built

    @property
    def label(self) -> str:
        place = self.provider or (
            "gpu" if self.on_gpu and not backend_row(self.backend).gpu_only else None
        )
        words = " ".join(filter(None, (self.backend, place, self.precision, self.quantization)))
        return f"{self.name} ({words})" if self.name else words

    @property
    def on_gpu(self) -> bool:
        return self.device == "gpu"

    @property
    def always_batches(self) -> bool:
        return backend_row(self.backend).always_batches

    @property
    def executes(self) -> bool:
        return backend_row(self.backend).executes


class Config(Variant):
    """A variant with its serving knobs. Names, nesting and defaults are frozen by `id`."""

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
    fields: Pairs = ()  # other settings, by their knob's name or by their path in config.pbtxt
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
        """The config of each model by itself, with the study's own model under MAIN."""
        own = self.model_copy(update={"members": {}}) if self.members else self
        return {MAIN: own, **self.members}

    @property
    def uses_gpu(self) -> bool:
        return any(part.on_gpu for part in self.parts.values())

    @property
    def devices(self) -> int:
        """The number of devices that it takes. Only an LLM may take several."""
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
        """The settings that have a value, by name or by path."""
        named = {name: getattr(self, name, None) for name in knob_names()}
        return {k: v for k, v in named.items() if v is not None} | dict(self.fields)

    def with_settings(self, settings: Mapping[str, Any], **changes: Any) -> "Config":
        """Return a copy that has these settings and no others, and any other changes."""
        own = {name: settings.get(name) for name in knob_names() if name in Config.model_fields}
        others = {k: str(v) for k, v in settings.items() if k not in own and v is not None}
        return self.but(**own, fields=others, **changes)

    def _affecting(self, effect: str) -> tuple[tuple[str, Any], ...]:
        found = (pair for pair in self.settings.items() if effect in effects_of(pair[0]))
        return tuple(pair for pair in found if pair[1] is not False)

    @property
    def answers(self) -> object:
        """A key that is equal for configs that should give a lone request the same answer."""
        return tuple((part.label, part._affecting("answers")) for part in self.parts.values())

    @property
    def execution(self) -> object:
        """The settings that may change how long a batch takes."""
        return self._affecting("execution")

    @property
    def unbatched(self) -> "Config":
        """The nearest config that answers each request by itself, as far as its backend can."""
        kept = {name: value for name, value in self.settings.items() if not needs_batcher(name)}
        return self.with_settings(
            kept | {"response_cache": None},
            dynamic_batching=self.dynamic_batching and self.always_batches,
            queue_delay_us=0,
            members={name: member.unbatched for name, member in self.members.items()},
        )

    @property
    def variant(self) -> Variant:
        return Variant(**{name: getattr(self, name) for name in Variant.model_fields})

    @property
    def largest_batch(self) -> int:
        """How many requests the server may merge."""
        return max(1, self.batch_rows // self.rows_per_request)

    @property
    def batch_rows(self) -> int:
        """How many rows the server may merge into one batch."""
        if self.continuous_batching:
            return self.max_batch_size or USUAL_SEQUENCES
        return max(1, self.max_batch_size * (self.dynamic_batching or self.sequence_batching))

    @property
    def batch_words(self) -> str:
        unset = self.continuous_batching and not self.max_batch_size
        return "default" if unset else str(self.batch_rows)

    @property
    def delay_words(self) -> str:
        return "-" if self.continuous_batching else f"{self.queue_delay_us / 1e3:.3g}"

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
        if not self.executes:
            return ", ".join([self.label, *self.setting_words])
        if self.continuous_batching:
            replicas = [f"{self.instance_count} replicas"] if self.instance_count > 1 else []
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
