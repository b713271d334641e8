"""Describes a virtual model. Every fault is off by default, and `but` switches it on."""

import math
from dataclasses import dataclass, field, replace

from autotune.records import MAIN
from autotune.study.spec import Study


@dataclass(frozen=True)
class Precision:
    """One variant of a stage."""

    speed: float = 1.0
    accuracy_change: float = 0.0
    build_s: float = 0.0
    builds: bool = True
    mixes: tuple["Precision", ...] = ()


@dataclass(frozen=True)
class Effect:
    """A factor on a stage's speed, for the configs that have all of these knobs and settings."""

    when: dict
    speed: float


@dataclass(frozen=True)
class Stage:
    """One model of a pipeline, or the only one. For an LLM, a batch is one step of decoding."""

    base_ms: float
    row_ms: float
    prompt_token_ms: float = 0.0
    # An LLM server with `cache_tokens` is of the kind that `paged_batches` describes.
    cache_tokens: int = 0  # that fill its whole memory
    weight_share: float = 0.0  # of that memory, at the first precision
    context_token_ms: float = 0.0
    lanes: int = 4  # how many batches its hardware runs at once
    given_batch: int = 1  # the baseline's
    instance_mb: float = 100.0
    precisions: dict[str, Precision] = field(default_factory=lambda: {"fp32": Precision()})
    effects: tuple[Effect, ...] = ()

    def precision_of(self, variant):
        own = self.precisions[variant.precision]
        return own.mixes[variant.mix - 1] if variant.mix else own

    def speed(self, part):
        """Return how many times faster than its stated times it runs in that config."""
        values = dict(part) | part.settings
        met = (effect for effect in self.effects if effect.when.items() <= values.items())
        return self.precision_of(part).speed * math.prod(effect.speed for effect in met)


@dataclass(frozen=True, eq=False)
class VirtualModel:
    """A model, the machine that it runs on, and the keys of its study."""

    stages: dict[str, Stage]  # in order; a plain model or an LLM has one, named MAIN
    keys: dict
    is_llm: bool = False
    has_prior: bool = True  # an LLM's search may be denied its simulation
    device: str = "cpu"
    backend: str = "onnxruntime"
    accuracy: float = 0.9
    scored_rows: int = 200
    load_s: float = 2.0
    first_calls: int = 0  # so many calls of each instance ...
    first_call_ms: float = 0.0  # ... take this much longer
    noise: float = 0.0  # the relative standard deviation of one batch's time
    drift: float = 0.0  # that of the machine's speed, which wanders over about a minute
    stall_every_s: float = math.inf  # counted from its load; no batch starts ...
    stall_ms: float = 0.0  # ... for this long
    decay_per_minute: float = 0.0  # the share by which batches lengthen with its age
    leak_mb_per_minute: float = 0.0
    leak_minutes: float = math.inf  # its memory stops growing at this age
    error_share: float = 0.0  # of the requests ...
    errors_from_batch: int = 1  # ... in batches of this size or more
    crash_at_batch: float = math.inf
    wrong_at_batch: float = math.inf
    no_memory_at_instances: float = math.inf

    @property
    def is_pipeline(self):
        return MAIN not in self.stages

    def study(self, seed=0):
        return Study.model_validate({"name": "s", "model": "m", "seed": seed} | self.keys)

    def but(self, **changes):
        return replace(self, **changes)

    def with_keys(self, **keys):
        return self.but(keys=self.keys | keys)

    def slowed(self, factor):
        """Return the model with each batch taking so many times longer."""
        slower = Effect({}, 1 / factor)
        stages = {n: replace(s, effects=(*s.effects, slower)) for n, s in self.stages.items()}
        return self.but(stages=stages)

    def accuracy_change(self, config):
        parts = config.parts
        return sum(s.precision_of(parts[n]).accuracy_change for n, s in self.stages.items())
