"""Defines the keys under `search_space`."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, create_model

from autotune.records.backends import PROVIDERS, selectable_backends
from autotune.records.knobs import KNOBS
from autotune.study.recipe import Recipe
from autotune.study.values import Invalid, Section, distinct, knob_type, listed, named, several

PRECISIONS = ("fp32", "tf32", "fp16", "bf16", "int8", "fp8")
QUANTIZATIONS = ("dynamic", "static")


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
        yield path, distinct(map(text, listed(value)))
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


if TYPE_CHECKING:

    class _TableKeys(Section):
        def __getattr__(self, knob: str) -> tuple[Any, ...] | None: ...

else:
    _keys = {knob.name: (knob_type(knob), None) for knob in KNOBS}
    _TableKeys = create_model("_TableKeys", __base__=Section, **_keys)


class Knobs(_TableKeys):
    precision: Annotated[tuple[str, ...] | None, named(*PRECISIONS)] = None
    quantization: Annotated[tuple[str, ...], several(*QUANTIZATIONS)] = QUANTIZATIONS
    device: Annotated[tuple[str, ...] | None, several("cpu", "gpu")] = None
    provider: Annotated[tuple[str, ...] | None, several(*PROVIDERS)] = None
    mixed_precision: bool | None = None
    compiled: Annotated[
        tuple[bool, ...] | None, BeforeValidator(listed), AfterValidator(distinct)
    ] = None
    config: Annotated[dict[str, tuple[str, ...]], _once(_paths)] = Field(default_factory=dict)


class ModelSpace(Knobs):
    backend: Annotated[tuple[str, ...] | None, named(*selectable_backends())] = None
    backends: Annotated[dict[str, Knobs], _once(_by_backend)] = Field(default_factory=dict)

    def of(self, backend: str) -> Knobs:
        return self.under(self.backends.get(backend, Knobs()))

    def under(self, own: Knobs) -> Self:
        changes = {name: getattr(own, name) for name in own.model_fields_set}
        return self.model_copy(update=changes | {"config": self.config | own.config})


class SearchSpace(ModelSpace):
    members: dict[str, ModelSpace] = Field(default_factory=dict)
    servers: dict[str, Recipe] = Field(default_factory=dict)
