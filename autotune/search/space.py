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
    """The configs of one model. A position is an index into each simulated knob's values."""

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
        """Return the choices of a config's variant, or any others if the space lacks that
        variant."""
        return self.by_variant.get(config.variant) or next(iter(self.by_variant.values()))

    def position(self, config: Config) -> list[int]:
        """Return, for each knob, the index of the value that is nearest to the config's."""
        return [
            min(
                range(len(values)),
                key=lambda i: abs((values[i] or 0) - (getattr(config, name) or 0)),
            )
            for name, values in self._choices(config).knobs.items()
        ]

    def apart(self, first: Config, second: Config) -> float:
        """Return the distance between two configs. A knob's whole range, or another variant, is
        1."""
        knobs = self._choices(first).knobs.values()
        steps = zip(self.position(first), self.position(second), knobs, strict=True)
        return (first.label != second.label) + sum(abs(a - b) / len(knob) for a, b, knob in steps)

    def at(self, variant: Variant, position: Sequence[int], like: Config | None = None) -> Config:
        """Return the config at a position, with the settings of `like` or else the first of
        each."""
        choices = self.by_variant[variant]
        chosen = zip(choices.knobs.values(), position, strict=True)
        knobs = [values[min(index, len(values) - 1)] for values, index in chosen]
        return choices.config(knobs, choices.settings_of(like) if like else {})

    def nearest(self, config: Config) -> Config:
        return self.at(config.variant, self.position(config), config)

    def neighbours(self, config: Config, lines: int = 0) -> Iterator[Config]:
        """Yield the configs one step away on one knob; or with `lines`, at so many values of
        each."""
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
        """Yield the configs that change one setting, to each of at most so many values."""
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
        """Yield every config at the first of each setting, some twice. `most` limits the values of
        each knob, and `like` keeps to that config's variant and settings."""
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
    """Pick at most so many values: the ends, and others that are denser near the low end."""
    if len(values) <= most:
        return values
    picks = {round(len(values) ** (step / (most - 1))) - 1 for step in range(most)}
    return tuple(values[index] for index in sorted(picks))
