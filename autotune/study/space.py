"""The keys under `search_space`."""

from collections.abc import Callable, Iterator
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field

from autotune.study.recipe import Recipe
from autotune.study.values import (
    Invalid,
    Section,
    distinct,
    knob,
    listed,
    microseconds,
    named,
    several,
    whole,
)

BACKENDS = ("onnxruntime", "openvino", "tensorrt", "pytorch", "python")
PRECISIONS = ("fp32", "tf32", "fp16", "bf16", "int8", "fp8")
QUANTIZATIONS = ("dynamic", "static")
MOST_BATCH = 4096


def _size_lists(value: Any) -> tuple[tuple[int, ...], ...]:
    """Each value is a list itself, so [4, 8] is two values and [[4, 8]] is one."""
    size = whole(1, MOST_BATCH)
    return distinct(tuple(tuple(sorted(set(map(size, listed(v))))) for v in listed(value)))


def _paths(value: Any, path: str = "") -> Iterator[tuple[str, tuple[str, ...]]]:
    def text(item: Any) -> str:
        if isinstance(item, list | tuple):
            return f"[{', '.join(map(text, item))}]"
        if item is None or isinstance(item, dict):
            raise Invalid(f"a value of {path} is empty or a mapping", "put it in quotes")
        return str(item)

    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _paths(inner, f"{path}.{key}" if path else key)
    elif path:
        yield path, distinct(tuple(map(text, listed(value))))
    else:
        raise Invalid("this names no field", "write lines like 'parameters.beam: [1, 4]'")


def _once(pairs: Callable[[Any], Iterator[tuple[str, Any]]]) -> BeforeValidator:
    def gather(value: Any) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, inner in pairs(value):
            if key in found:
                raise Invalid(f"'{key}' is set twice", "keep one")
            found[key] = inner
        return found

    return BeforeValidator(gather)


def _by_backend(value: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, dict):
        fix = "to choose backends use 'backend'; here write 'tensorrt: {cuda_graphs: true}'"
        raise Invalid("this is for the knobs of one backend", fix)
    return ((str(name).lower(), knobs) for name, knobs in value.items())


Switch = Annotated[tuple[bool, ...] | None, BeforeValidator(listed), AfterValidator(distinct)]


class Knobs(Section):
    precision: Annotated[tuple[str, ...] | None, named(*PRECISIONS)] = None
    quantization: Annotated[tuple[str, ...], several(*QUANTIZATIONS)] = QUANTIZATIONS
    device: Annotated[tuple[str, ...] | None, several("cpu", "gpu")] = None
    provider: Annotated[tuple[str, ...] | None, several("cuda", "tensorrt")] = None
    max_batch_size: Annotated[tuple[int, ...] | None, knob(1, MOST_BATCH)] = None
    queue_delay_us: Annotated[tuple[int, ...] | None, knob(0, 60_000_000, microseconds)] = None
    instance_count: Annotated[tuple[int, ...] | None, knob(1, 256)] = None
    threads_per_instance: Annotated[tuple[int, ...] | None, knob(1, 1024)] = None
    cuda_graphs: Switch = None
    pad_batches: Switch = None
    response_cache: Switch = None
    rate_limiter: Switch = None
    priority: Annotated[tuple[int, ...] | None, knob(1, 1000)] = None
    preferred_batch_size: Annotated[
        tuple[tuple[int, ...], ...] | None, BeforeValidator(_size_lists)
    ] = None
    max_queue_size: Annotated[tuple[int, ...] | None, knob(0, 2**31)] = None
    queue_timeout_us: Annotated[tuple[int, ...] | None, knob(0, 2**32, microseconds)] = None
    kv_precision: Annotated[tuple[str, ...] | None, named()] = None
    max_batched_tokens: Annotated[tuple[int, ...] | None, knob(1, 2**24)] = None
    tensor_parallel: Annotated[tuple[int, ...] | None, knob(1, 64)] = None
    prefix_caching: Switch = None
    config: Annotated[dict[str, tuple[str, ...]], _once(_paths)] = Field(default_factory=dict)


class ModelSpace(Knobs):
    backend: Annotated[tuple[str, ...] | None, named(*BACKENDS)] = None
    backends: Annotated[dict[str, Knobs], _once(_by_backend)] = Field(default_factory=dict)

    def of(self, backend: str) -> Knobs:
        return self.under(self.backends.get(backend, Knobs()))

    def under(self, own: Knobs) -> Self:
        changes = {name: getattr(own, name) for name in own.model_fields_set}
        return self.model_copy(update=changes | {"config": self.config | own.config})


class SearchSpace(ModelSpace):
    members: dict[str, ModelSpace] = Field(default_factory=dict)
    servers: dict[str, Recipe] = Field(default_factory=dict)
