"""Joins several models' spaces: a config takes one choice from each. One model is one part."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from autotune.records import MAIN, SEARCH, Config
from autotune.search.space import Space, spread


class JointSpace:
    """The configs of several models. Each step costs a trial, so knobs keep only a few values."""

    def __init__(self, space: Space) -> None:
        self._steps = space.steps
        self.parts = {name: _coarse(part) for name, part in ({MAIN: space} | space.members).items()}

    def holds(self, config: Config) -> bool:
        known = (part.variant in self.parts[name].by_variant for name, part in config.parts.items())
        return config.parts.keys() == self.parts.keys() and all(known)

    def join(self, parts: Mapping[str, Config]) -> Config:
        """Combine each model's config into one. Choices that serve alike give equal configs."""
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
        of_main = self.parts[MAIN].by_variant.values()
        limiters = (choices.settings.get("rate_limiter", ()) for choices in of_main)
        if part.priority not in (None, config.parts[name].priority) and True in next(limiters, ()):
            parts[MAIN] = parts[MAIN].but(rate_limiter=True)  # without it a priority does nothing
        return self.join(parts)

    def neighbours(self, config: Config, name: str) -> Iterator[Config]:
        """Yield the configs one step away on one model's knobs, upwards first; and then those that
        change one of its settings."""
        space, part = self.parts[name], config.parts[name]
        here = space.position(part) if part.variant in space.by_variant else []

        def order(other: Config) -> tuple[bool, ...]:
            batch, delay, instances, _ = map(int.__sub__, space.position(other), here)
            return instances <= 0, batch <= 0, delay == 0

        for other in sorted(space.neighbours(part), key=order):
            yield self.moved(config, name, other)
        limited = part if name == MAIN else part.but(rate_limiter=config.rate_limiter)
        for other in space.variations(limited, SEARCH.setting_values):
            chosen = space.by_variant[part.variant].settings_of
            own = chosen(part).get("priority") == chosen(other).get("priority")
            yield self.moved(config, name, other.but(priority=part.priority) if own else other)


def _coarse(space: Space) -> Space:
    by_variant = {}
    for variant, choices in space.by_variant.items():
        counted = zip(choices.knobs.items(), SEARCH.coarse_values, strict=True)
        knobs = {name: spread(values, most) for (name, values), most in counted}
        by_variant[variant] = replace(choices, knobs=knobs)
    return replace(space, by_variant=by_variant)
