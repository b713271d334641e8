"""The configs that a run may try."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from autotune.records import Config, Variant
from autotune.search.choices import KnobChoices

T = TypeVar("T")


@dataclass(frozen=True)
class Space:
    """The configs of one model, and the spaces of its members."""

    baseline: Config
    by_variant: dict[Variant, KnobChoices]
    cores: int
    name: str = ""  # the model's own name
    gpus: int = 0  # for an LLM's replicas to share out
    members: dict[str, "Space"] = field(default_factory=dict)
    steps: dict[str, tuple[str, ...]] = field(default_factory=dict)  # by ensemble, inner first
    obstacle: Callable[[Config], str | None] = lambda _: None  # why a config cannot even start

    @property
    def variants(self) -> tuple[Variant, ...]:
        """List the variants that a run begins with."""
        return tuple(variant for variant in self.by_variant if not variant.mix)

    @property
    def mixes(self) -> tuple[Variant, ...]:
        """List the variants that are built only once the one before them has failed its bar."""
        return tuple(variant for variant in self.by_variant if variant.mix)

    def configs(self) -> Iterator[Config]:
        """Yield every combination of knobs, some twice, at the first value of each setting."""
        for choices in map(self.by_variant.__getitem__, self.variants):
            for chosen in itertools.product(*choices.knobs.values()):
                yield choices.config(chosen, {})


def spread(values: tuple[T, ...], most: int) -> tuple[T, ...]:
    """Pick up to `most` values: the ends, and others that are denser near the low end."""
    if len(values) <= most:
        return values
    picks = {round(len(values) ** (step / (most - 1))) - 1 for step in range(most)}
    return tuple(values[index] for index in sorted(picks))
