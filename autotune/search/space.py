"""The configs that a run may try."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from autotune.records import Config, Variant
from autotune.search.choices import KnobChoices

T = TypeVar("T")


@dataclass(frozen=True)
class Space:
    """The configs of one model. A position is an index into each simulated knob's values."""

    baseline: Config
    by_variant: dict[Variant, KnobChoices]
    cores: int
    name: str = ""  # the model's own name
    gpus: int = 0  # for an LLM's replicas to share out
    members: dict[str, "Space"] = field(default_factory=dict)
    steps: dict[str, tuple[str, ...]] = field(default_factory=dict)  # by ensemble, inner first

    @property
    def variants(self) -> tuple[Variant, ...]:
        return tuple(self.by_variant)

    def _choices(self, config: Config) -> KnobChoices:
        """Return the knob choices of a config's variant, or the first variant's if it has none."""
        return self.by_variant.get(config.variant) or next(iter(self.by_variant.values()))

    def position(self, config: Config) -> list[int]:
        """Return, for each knob, the index of the value that is nearest to the config's."""
        position = []
        for name, values in self._choices(config).knobs.items():
            gaps = [abs((value or 0) - (getattr(config, name) or 0)) for value in values]
            position.append(gaps.index(min(gaps)))
        return position

    def apart(self, first: Config, second: Config) -> float:
        """Return the distance between configs. A knob's whole range, or a new variant, adds 1."""
        knobs = self._choices(first).knobs.values()
        steps = zip(self.position(first), self.position(second), knobs, strict=True)
        return (first.label != second.label) + sum(abs(a - b) / len(knob) for a, b, knob in steps)

    def at(self, variant: Variant, position: Sequence[int], like: Config | None = None) -> Config:
        """Return the config at a position, with the settings of `like` or else the first ones."""
        choices = self.by_variant[variant]
        chosen = zip(choices.knobs.values(), position, strict=True)
        knobs = [values[min(index, len(values) - 1)] for values, index in chosen]
        return choices.config(knobs, choices.settings_of(like) if like else {})

    def nearest(self, config: Config) -> Config:
        return self.at(config.variant, self.position(config), config)

    def neighbours(self, config: Config, lines: int = 0) -> Iterator[Config]:
        """Yield the configs that change one knob: by one step, or to `lines` spread-out values."""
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
        """Yield the configs that differ in one setting, trying at most `most` of its numbers."""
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
        """Yield every combination of knobs, some twice, at the first value of each setting. `most`
        limits each knob's values, and `like` keeps to that config's variant and settings."""
        for variant, choices in self.by_variant.items():
            if like and like.variant != variant:
                continue
            values = list(choices.knobs.values())
            settings = choices.settings_of(like) if like else {}
            if most:
                values = [spread(knob, count) for knob, count in zip(values, most, strict=True)]
            for chosen in itertools.product(*values):
                yield choices.config(chosen, settings)


def spread(values: tuple[T, ...], most: int) -> tuple[T, ...]:
    """Pick up to `most` values: the ends, and others that are denser near the low end."""
    if len(values) <= most:
        return values
    picks = {round(len(values) ** (step / (most - 1))) - 1 for step in range(most)}
    return tuple(values[index] for index in sorted(picks))
