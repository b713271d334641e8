"""A variant of a model, and a config: a variant with its serving knobs."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, PlainSerializer

from autotune.records.backends import backend_row
from autotune.records.base import Record, digest
from autotune.records.knobs import effects_of, knob_names, needs_batcher

# Written as a mapping in JSON, and held as sorted pairs so that it can be hashed.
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
    provider: str | None = None  # ONNX Runtime's on a GPU, or what lowers or compiles PyTorch
    precision: str | None = None  # unknown for a model that is tuned on its serving knobs alone
    quantization: str | None = None
    name: str | None = None  # only a variant that the user built has one
    mix: int | None = None  # from 1: the higher, the more of its layers stay in floats
    built_for: int | None = None  # the batch size that an engine was rebuilt for

    @property
    def label(self) -> str:
        names_gpu = self.on_gpu and not backend_row(self.backend).gpu_only
        place = self.provider or ("gpu" if names_gpu else None)
        words = " ".join(filter(None, (self.backend, place, self.precision, self.quantization)))
        words += f" mix {self.mix}" if self.mix else ""
        words += f" built for {self.built_for}" if self.built_for else ""
        return f"{self.name} ({words})" if self.name else words

    @property
    def is_built_on_demand(self) -> bool:
        return bool(self.mix or self.built_for)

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
    """A variant with its serving knobs. Field names and defaults are fixed, as `id` hashes them."""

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
    trim_padding: bool | None = None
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
        """Return each model's own config by name, with the study's main model under MAIN."""
        own = self.model_copy(update={"members": {}}) if self.members else self
        return {MAIN: own, **self.members}

    @property
    def uses_gpu(self) -> bool:
        return any(part.on_gpu for part in self.parts.values())

    @property
    def devices(self) -> int:
        """Return the number of devices that the config takes. Only an LLM may take several."""
        several = self.continuous_batching and self.on_gpu
        return self.schedulers * self.shards if several else 1

    @property
    def shards(self) -> int:
        """Return the GPUs over which one copy of an LLM is split."""
        return (self.tensor_parallel or 1) * self._count("pipeline_parallel")

    @property
    def schedulers(self) -> int:
        """Return the copies of an LLM that each form batches of their own, over all replicas."""
        return self.instance_count * self._count("data_parallel")

    def _count(self, setting: str) -> int:
        value = dict(self.fields).get(setting, "") if self.fields else ""
        return max(1, int(value)) if value.isdecimal() else 1

    @property
    def most_merged(self) -> int:
        return max(part.largest_batch for part in self.parts.values())

    @property
    def most_rows(self) -> int:
        """Return the rows in the largest batch that any of the config's models may form."""
        return max(part.batch_rows for part in self.parts.values())

    @property
    def most_instances(self) -> int:
        return max(part.instance_count for part in self.parts.values())

    @property
    def settings(self) -> dict[str, Any]:
        """Return the settings that have a value, by name or by path in config.pbtxt."""
        named = {name: getattr(self, name, None) for name in knob_names()}
        return {k: v for k, v in named.items() if v is not None} | dict(self.fields)

    def with_settings(self, settings: Mapping[str, Any], **changes: Any) -> "Config":
        """Return a copy with exactly these settings, and with `changes` to other fields."""
        own = {name: settings.get(name) for name in knob_names() if name in Config.model_fields}
        others = {k: str(v) for k, v in settings.items() if k not in own and v is not None}
        return self.but(**own, fields=others, **changes)

    def _affecting(self, effect: str) -> tuple[tuple[str, Any], ...]:
        settings = self.settings.items()
        return tuple((k, v) for k, v in settings if effect in effects_of(k) and v is not False)

    @property
    def answers(self) -> object:
        """Return a key that is equal for configs that should answer a lone request alike."""
        return tuple((p.label, p._affecting("answers"), p.repads) for p in self.parts.values())

    @property
    def repads(self) -> bool:
        """Say whether the runner may change even a lone request's padding."""
        return bool(self.trim_padding or (self.cuda_graphs and self.runtime == "runner"))

    @property
    def execution(self) -> object:
        """Return the config's settings that may change how long a batch takes."""
        return self._affecting("execution")

    @property
    def unbatched(self) -> "Config":
        """Return the nearest config that merges no requests, as far as its backend allows."""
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
    def variants(self) -> tuple[str, ...]:
        """Return the label of each of its models' variants."""
        return tuple(part.label for part in self.parts.values())

    @property
    def sizes(self) -> tuple[tuple[int, int, int], ...]:
        """Return the batch size, the queue delay and the instance count of each of its models."""
        return tuple(
            (p.batch_rows, p.queue_delay_us, p.instance_count) for p in self.parts.values()
        )

    @property
    def largest_batch(self) -> int:
        """Return how many requests the server may merge into one batch."""
        return max(1, self.batch_rows // self.rows_per_request)

    @property
    def batch_rows(self) -> int:
        """Return how many rows the server may merge into one batch."""
        if self.continuous_batching:
            return self.max_batch_size or USUAL_SEQUENCES
        return max(1, self.max_batch_size) if self.dynamic_batching or self.sequence_batching else 1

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
        members = (f"{name}: {member._words}" for name, member in self.members.items())
        return "; ".join([self._words, *members])

    @property
    def _words(self) -> str:
        if not self.executes:
            return ", ".join([self.label, *self.setting_words])
        if self.continuous_batching:
            replicas = [f"{self.instance_count} replicas"] if self.instance_count > 1 else []
            sequences = f"{self.batch_words} sequence{_plural(self.max_batch_size)}"
            return ", ".join([self.label, sequences, *replicas, *self.setting_words])
        parts = [self.label, f"batch {self.batch_rows}"]
        if self.queue_delay_us:
            parts.append(f"delay {self.queue_delay_us} us")
        parts.append(f"{self.instance_count} instance{_plural(self.instance_count)}")
        if threads := self.threads_per_instance:
            parts[-1] += f" x {threads} thread{_plural(threads)}"
        return ", ".join([*parts, *self.setting_words])

    @property
    def setting_words(self) -> list[str]:
        settings = self.settings.items()
        return [f"{k} {v if isinstance(v, str) else json.dumps(v)}" for k, v in settings]


def _plural(count: int) -> str:
    return "" if count == 1 else "s"
