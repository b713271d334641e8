"""The keys under `search_space`."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, create_model

from autotune.records.backends import PROVIDERS, selectable_backends
from autotune.records.knobs import KNOBS, MOST_BATCH, Knob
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

PRECISIONS = ("fp32", "tf32", "fp16", "bf16", "int8", "fp8")
QUANTIZATIONS = ("dynamic", "static")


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


def _study_key(row: Knob) -> Any:
    """Return the type and the default of the key under which a study lists a knob's values."""
    types = {
        "switch": Annotated[
            tuple[bool, ...] | None, BeforeValidator(listed), AfterValidator(distinct)
        ],
        "count": Annotated[tuple[int, ...] | None, knob(*row.limits)],
        "microseconds": Annotated[tuple[int, ...] | None, knob(*row.limits, microseconds)],
        "sizes": Annotated[tuple[tuple[int, ...], ...] | None, BeforeValidator(_size_lists)],
        "word": Annotated[tuple[str, ...] | None, named()],
    }
    return types[row.type], None


if TYPE_CHECKING:

    class _TableKeys(Section):
        def __getattr__(self, knob: str) -> tuple[Any, ...] | None: ...

else:
    _TableKeys = create_model(
        "_TableKeys", __base__=Section, **{k.name: _study_key(k) for k in KNOBS}
    )


class Knobs(_TableKeys):
    precision: Annotated[tuple[str, ...] | None, named(*PRECISIONS)] = None
    quantization: Annotated[tuple[str, ...], several(*QUANTIZATIONS)] = QUANTIZATIONS
    device: Annotated[tuple[str, ...] | None, several("cpu", "gpu")] = None
    provider: Annotated[tuple[str, ...] | None, several(*PROVIDERS)] = None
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
