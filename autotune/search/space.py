"""The configs that a run may try."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from autotune.records.config import Config, Variant
from autotune.search.choices import KnobChoices

T = TypeVar("T")


@dataclass(frozen=True)
class Space:
    """A position is an index into the values of each of the four knobs that are simulated."""

    baseline: Config
    by_variant: dict[Variant, KnobChoices]
    cores: int
    name: str = ""  # the model's
    gpus: int = 0  # for an LLM's replicas to share out
    members: dict[str, "Space"] = field(default_factory=dict)
    steps: dict[str, tuple[str, ...]] = field(default_factory=dict)  # by ensemble, inner first

    @property
    def variants(self) -> tuple[Variant, ...]:
        return tuple(self.by_variant)

    def _choices(self, config: Config) -> KnobChoices:
        """The baseline's variant need not be in the space."""
        return self.by_variant.get(config.variant) or next(iter(self.by_variant.values()))

    def position(self, config: Config) -> list[int]:
        """For each knob, the index of the value nearest to the config's."""
        return [
            min(
                range(len(values)),
                key=lambda i: abs((values[i] or 0) - (getattr(config, name) or 0)),
            )
            for name, values in self._choices(config).knobs.items()
        ]

    def apart(self, first: Config, second: Config) -> float:
        """Each knob's whole range counts as 1, and so does another variant."""
        knobs = self._choices(first).knobs.values()
        steps = zip(self.position(first), self.position(second), knobs, strict=True)
        return (first.label != second.label) + sum(abs(a - b) / len(knob) for a, b, knob in steps)

    def at(self, variant: Variant, position: Sequence[int], like: Config | None = None) -> Config:
        """With the settings of another config, or else the first of each."""
        choices = self.by_variant[variant]
        chosen = zip(choices.knobs.values(), position, strict=True)
        knobs = [values[min(index, len(values) - 1)] for values, index in chosen]
        return choices.config(knobs, choices.settings_of(like) if like else {})

    def nearest(self, config: Config) -> Config:
        return self.at(config.variant, self.position(config), config)

    def neighbours(self, config: Config, lines: int = 0) -> Iterator[Config]:
        """One step away on one knob; or at so many values along each."""
        if config.variant not in self.by_variant:
            return
        position = self.position(config)
        for knob, values in enumerate(self._choices(config).knobs.values()):
            steps = [position[knob] - 1, position[knob] + 1]
            for index in map(values.index, spread(values, lines)) if lines else steps:
                if 0 <= index < len(values):
                    moved = [*position[:knob], index, *position[knob + 1 :]]
                    yield self.at(config.variant, moved, config)

    def variations(self, config: Config, most: int) -> Iterator[Config]:
        """With one setting changed, to each of at most so many values."""
        if choices := self.by_variant.get(config.variant):
            chosen = zip(choices.knobs.values(), self.position(config), strict=True)
            knobs, own = [values[index] for values, index in chosen], choices.settings_of(config)
            for name, values in choices.settings.items():
                # Numbers are in order, so a few stand for the rest. Words are not.
                for value in spread(values, most) if isinstance(values[0], int) else values:
                    if value != own[name]:
                        yield choices.config(knobs, own | {name: value})

    def configs(
        self, most: Sequence[int] | None = None, like: Config | None = None
    ) -> Iterator[Config]:
        """All of them at the first of each setting, some twice; or with at most so many values of
        each knob. With `like`, those of its variant and its settings."""
        for variant, choices in self.by_variant.items():
            if like and like.variant != variant:
                continue
            values, settings = (
                list(choices.knobs.values()),
                choices.settings_of(like) if like else {},
            )
            if most:
                values = [spread(knob, count) for knob, count in zip(values, most, strict=True)]
            for chosen in itertools.product(*values):
                yield choices.config(chosen, settings)


def spread(values: tuple[T, ...], most: int) -> tuple[T, ...]:
    """The ends, and values between them that are denser near the low one."""
    if len(values) <= most:
        return values
    picks = {round(len(values) ** (step / (most - 1))) - 1 for step in range(most)}
    return tuple(values[index] for index in sorted(picks))
