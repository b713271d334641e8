"""Defines a study's keys, types and defaults. docs/study.md explains each."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from autotune.records import SEARCH
from autotune.records.objectives import OBJECTIVES
from autotune.study import values
from autotune.study.lengths import Lengths
from autotune.study.quality import QualitySpec
from autotune.study.server import ServerSpec
from autotune.study.space import PRECISIONS, SearchSpace
from autotune.study.target import Bound, Goal, Target
from autotune.study.values import (
    Count,
    File,
    Finite,
    Fraction,
    Invalid,
    Milliseconds,
    Positive,
    Section,
)

MOST_RPS = 10_000_000
STREAM_TIMEOUT_MS = 60_000
USUAL_MOST_TOKENS = 1000


def _printable(name: str) -> str:
    if not name.strip() or not name.replace("\u200d", "").isprintable() or len(name) > 200:
        raise Invalid("this cannot be a name", "use 1 to 200 printable characters")
    return name


Name = Annotated[str, AfterValidator(_printable)]


class Arrivals(Section):
    """The arrival pattern: a trace, or gaps whose coefficient of variation is `burstiness`, which
    is 0 for constant arrivals and 1 for Poisson."""

    burstiness: Annotated[float, Field(ge=0, le=10), BeforeValidator(values.plain_number)] = 1.0
    trace: File | None = None
    column: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _by_name(cls, value: Any) -> Any:
        if isinstance(value, dict) and "burstiness" in value and "trace" in value:
            raise Invalid("a trace has its own burstiness", "keep one of the two")
        if isinstance(value, dict) and "column" in value and "trace" not in value:
            raise Invalid("'column' is a column of a trace", "add 'trace: FILE'")
        if isinstance(value, dict | Arrivals):
            return value
        named = {"poisson": 1.0, "constant": 0.0}.get(str(value).lower())
        if named is None:
            fix = "use poisson, constant, {burstiness: CV} or {trace: FILE}"
            raise Invalid(f"'{value}' is no pattern", fix)
        return {"burstiness": named}

    def __str__(self) -> str:
        if self.trace:
            return f"trace {self.trace.name}"
        names = {1.0: "poisson", 0.0: "constant"}
        return names.get(self.burstiness, f"burstiness {self.burstiness:g}")


class Workload(Section):
    inputs: File | None = None
    arrivals: Arrivals = Arrivals()
    expected_rps: Annotated[Positive, Field(le=MOST_RPS)] | None = None
    timeout_ms: Milliseconds | None = None
    client_processes: Annotated[Count, Field(le=256)] | None = None
    repeats: Fraction | None = None
    sequence_by: str | None = None
    sequence_length: Annotated[Count, Field(le=10_000)] | None = None
    step_gap_ms: Milliseconds = 50
    prompt_tokens: Lengths | None = None
    output_tokens: Lengths | None = None
    shared_prefix: Fraction | None = None


class Neighbour(Section):
    """Another model that shares the device, with its own target and share of the requests."""

    model: Annotated[str, Field(min_length=1)]
    target: Target
    share: Fraction
    inputs: File | None = None

    @field_validator("target")
    @classmethod
    def _bounds_no_errors(cls, target: Target) -> Target:
        if target.max_error_rate is not None:
            fix = "move max_error_rate to the study's own target"
            raise Invalid("errors are counted over all the models' requests together", fix)
        return target


class PreprocessSpec(Section):
    function: str | None = None
    tokenizer: str | None = None
    text: Annotated[tuple[str, ...], Field(max_length=2), BeforeValidator(values.listed)] = ()
    max_tokens: Annotated[Count, Field(ge=4)] | None = None
    image_mean: Annotated[tuple[Finite, ...], BeforeValidator(values.listed)] = (0.0,)
    image_std: Annotated[tuple[Positive, ...], BeforeValidator(values.listed)] = (1.0,)
    columns: Annotated[tuple[str, ...], BeforeValidator(values.listed)] = ()
    serve: bool = False

    @model_validator(mode="after")
    def _is_one_way(self) -> Self:
        if self.function and self.tokenizer:
            raise Invalid("a function makes all the inputs itself", "tokenize there, or remove it")
        if self.columns and (self.function or self.tokenizer):
            raise Invalid("columns, a function and a tokenizer each make the inputs", "keep one")
        if twice := [name for name in self.columns if self.columns.count(name) > 1]:
            raise Invalid(f"'{twice[0]}' is among the columns twice", "list each once")
        if self.serve and (self.function or self.columns):
            cause = "only a tokenizer, or the steps for an image, can be served"
            raise Invalid(cause, "remove 'serve'; or write an ensemble, and give that as the model")
        return self


class Calibration(Section):
    data: File


class OwnVariant(Section):
    """A variant of the model that the user built."""

    model: Annotated[str, Field(min_length=1)]
    precision: Annotated[str, values.named(*PRECISIONS, many=False)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _by_path(cls, value: Any) -> Any:
        return {"model": value} if isinstance(value, str) else value


class Constraints(Section):
    gpu_memory_mb: Positive | None = None
    host_memory_mb: Positive | None = None


PLAIN_NUMBER = BeforeValidator(values.plain_number)


class Budget(Section):
    minutes: Annotated[Positive, Field(le=100_000)] = 10
    trials: Count = 40
    build_minutes: Annotated[Positive, Field(le=10_000)] = 30
    soak_seconds: Annotated[float | None, Field(ge=0, le=86_400), PLAIN_NUMBER] = None
    rounds: Annotated[int, Field(ge=0, le=100), PLAIN_NUMBER] = 5

    @property
    def soak_s(self) -> float:
        """Return the seconds for which the winner must hold its rate."""
        usual = min(SEARCH.soak_s, SEARCH.most_soak_share * self.minutes * 60)
        return usual if self.soak_seconds is None else self.soak_seconds

    @property
    def copy_s(self) -> float:
        """Return the seconds allowed for copying a model as it is, even on the smallest budget."""
        return max(3600, self.build_minutes * 60)


class Study(Section):
    name: Name
    model: Annotated[str, Field(min_length=1)]
    target: Target
    workload: Workload = Workload()
    quality: QualitySpec | None = None
    calibration: Calibration | None = None
    preprocess: PreprocessSpec = PreprocessSpec()
    variants: dict[Name, OwnVariant] = Field(default_factory=dict)
    members: Annotated[tuple[str, ...], BeforeValidator(values.listed)] = ()
    shared_with: dict[str, Neighbour] = Field(default_factory=dict)
    search_space: SearchSpace | None = None
    objectives: Annotated[tuple[str, ...], values.several(*OBJECTIVES)] = tuple(OBJECTIVES)[:3]
    pick: Annotated[str, values.one_of(*OBJECTIVES)] = "throughput"
    constraints: Constraints = Constraints()
    server: ServerSpec = ServerSpec()
    budget: Budget = Budget()
    seed: Annotated[int, Field(ge=0, lt=2**31), PLAIN_NUMBER] = 0
    trust_remote_code: bool = False
    allow_pickle: bool = False

    @field_validator("pick")
    @classmethod
    def _is_an_objective(cls, pick: str, info: Any) -> str:
        if pick not in info.data.get("objectives", (pick,)):
            raise Invalid(f"'{pick}' is not among the objectives", "add it to 'objectives'")
        return pick

    @field_validator("shared_with")
    @classmethod
    def _leaves_a_share(cls, others: dict[str, Neighbour]) -> dict[str, Neighbour]:
        if (total := sum(other.share for other in others.values())) > 0.999:
            cause = f"these shares come to {total:.0%}, and leave the study's own model none"
            raise Invalid(cause, "give each its share of all requests, the model's included")
        return others

    @property
    def timeout_ms(self) -> float:
        targets = (self.target, *(other.target for other in self.shared_with.values()))
        least: float = 5000 if self.target.bounds_ms else STREAM_TIMEOUT_MS
        lengths = self.workload.output_tokens
        tokens = lengths and (lengths.max or (lengths.mean or 0) + 5 * lengths.std)
        gap_ms = max((b.ms for b in self.target.bounds if b.measure in ("tpot", "itl")), default=0)
        least = max(least, 2 * gap_ms * (tokens or USUAL_MOST_TOKENS))
        return self.workload.timeout_ms or max(least, *(10 * t.longest_ms for t in targets))

    @property
    def own_share(self) -> float:
        return 1 - sum(other.share for other in self.shared_with.values())

    @property
    def goal(self) -> Target:
        bounds = [replace(bound, share=self.own_share) for bound in self.target.bounds]
        for name, other in self.shared_with.items():
            bounds += (replace(b, model=name, share=other.share) for b in other.target.bounds)
        # Gaps between tokens say nothing of a queue, which only the timeout then bounds.
        if not any(bound.measure in ("latency", "ttft") for bound in bounds):
            bounds.append(Bound("latency", max(b.quantile for b in bounds), self.timeout_ms))
        headroom, errors = self.target.headroom, self.target.max_error_rate
        return Goal(headroom=headroom, max_error_rate=errors, together=tuple(bounds))


class StudyFile(Section):
    """A study, with the line of each key, so that faults found later can name their place too."""

    study: Study
    path: Path
    places: dict[str, str]

    def place(self, key: str) -> str:
        return place_of(key, self.places, self.path)


def place_of(key: str, places: dict[str, str], path: Path) -> str:
    known = key
    while known and known not in places:
        known = known.rpartition(".")[0]
    where = places.get(known, str(path))
    return f"{where}: {key}" if key else where
