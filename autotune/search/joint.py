"""Configs of several models: each has its own space, and one config of the whole is a choice from
each. A single model is the case of one part."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from autotune.records.config import MAIN, Config
from autotune.records.policy import SEARCH
from autotune.search.space import Space, spread


class JointSpace:
    """The configs of several models. Each step costs a trial, so knobs keep only a few values."""

    def __init__(self, space: Space) -> None:
        self._steps = space.steps
        self.parts = {name: _coarse(part) for name, part in ({MAIN: space} | space.members).items()}

    def holds(self, config: Config) -> bool:
        return config.parts.keys() == self.parts.keys() and all(
            part.variant in self.parts[name].by_variant for name, part in config.parts.items()
        )

    def join(self, parts: Mapping[str, Config]) -> Config:
        """Combine each model's config into one. Choices that would serve alike give the same
        config."""
        fitted, limiter = dict(parts), parts[MAIN].rate_limiter
        for name, part in parts.items():
            choices = self.parts[name].by_variant.get(part.variant)
            settings = choices.settings if choices else {}
            own = limiter if "rate_limiter" in settings else None
            priority = part.priority or settings.get("priority", [None])[0]
            fitted[name] = part.but(rate_limiter=own, priority=priority if own else None)
        if (whole := fitted[MAIN]).devices > (gpus := self.parts[MAIN].gpus) > 0:
            fitted[MAIN] = whole.but(instance_count=max(1, gpus // (whole.tensor_parallel or 1)))
        # Triton refuses an ensemble that takes more rows than one of its steps does.
        for name, steps in self._steps.items():
            given = self.parts[name].baseline.max_batch_size
            size = min(given, *(fitted[step].max_batch_size or given for step in steps))
            fitted[name] = fitted[name].but(max_batch_size=size)
        return fitted.pop(MAIN).but(members=fitted)

    def moved(self, config: Config, name: str, part: Config) -> Config:
        parts = config.parts | {name: part}
        limiters = (
            choices.settings.get("rate_limiter", ())
            for choices in self.parts[MAIN].by_variant.values()
        )
        if part.priority not in (None, config.parts[name].priority) and True in next(limiters, ()):
            parts[MAIN] = parts[MAIN].but(rate_limiter=True)  # without it a priority does nothing
        return self.join(parts)

    def neighbours(self, config: Config, name: str) -> Iterator[Config]:
        """Yield the configs that are one step away on one model's knobs, upwards first; and then
        those with one of its settings changed."""
        space, part = self.parts[name], config.parts[name]
        here = space.position(part) if part.variant in space.by_variant else []

        def order(other: Config) -> tuple[bool, ...]:
            batch, delay, instances, _ = map(int.__sub__, space.position(other), here)
            return instances <= 0, batch <= 0, delay == 0

        for other in sorted(space.neighbours(part), key=order):
            yield self.moved(config, name, other)
        limited = part.but(rate_limiter=config.rate_limiter) if name else part
        for other in space.variations(limited, SEARCH.setting_values):
            own = self._priority(space, part) == self._priority(space, other)
            yield self.moved(config, name, other.but(priority=part.priority) if own else other)

    @staticmethod
    def _priority(space: Space, part: Config) -> object:
        return space.by_variant[part.variant].settings_of(part).get("priority")


def _coarse(space: Space) -> Space:
    by_variant = {
        variant: replace(
            choices,
            knobs=dict(
                zip(
                    choices.knobs,
                    map(spread, choices.knobs.values(), SEARCH.coarse_values),
                    strict=True,
                )
            ),
        )
        for variant, choices in space.by_variant.items()
    }
    return replace(space, by_variant=by_variant)
