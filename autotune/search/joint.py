"""A run's whole space as Optuna's parameters: each model's variant, knobs and settings."""

import itertools
import math
import random
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from autotune.records import MAIN, SEARCH, Config
from autotune.records.knobs import KNOBS
from autotune.search.choices import KnobChoices
from autotune.search.space import Space, spread

Params = dict[str, Any]
VARIANT = "variant"


class JointSpace:
    """Turns parameters into configs, and back. A member's parameters have its name before them."""

    def __init__(self, built: Space, asked: Space | None = None) -> None:
        """The parameters are those of the space that was `asked` for, so that workers agree on them
        whatever each has built."""
        self.baseline, self._steps = built.baseline, built.steps
        self.parts = {MAIN: built} | built.members
        self._choices = {
            name: {variant.label: choices for variant, choices in part.by_variant.items()}
            for name, part in self.parts.items()
        }
        self._values, asked = dict[str, dict[Any, None]](), asked or built
        for name, part in ({MAIN: asked} | asked.members).items():
            for variant, choices in part.by_variant.items():
                for knob, values in ({VARIANT: [variant.label]} | _values_of(choices)).items():
                    known = self._values.setdefault(_key(name, knob), {})
                    known |= dict.fromkeys(map(_plain, values))
        self._firsts = {key: next(iter(known)) for key, known in self._values.items()}
        for name, usual in ((each.name, each.usual) for each in KNOBS):
            if usual and all(type(v) is int for v in self._values.get(name, [None])):
                self._firsts[name] = _nearest(list(self._values[name]), usual)
        self._configs: dict[tuple[Any, ...], Config] = {}

    @property
    def distributions(self) -> dict[str, BaseDistribution]:
        """Return Optuna's distribution of each parameter that has several values."""
        return {
            key: IntDistribution(min(values), max(values))
            if all(type(value) is int for value in values)
            else CategoricalDistribution(list(values))
            for key, values in self._values.items()
            if len(values) > 1
        }

    @property
    def is_empty(self) -> bool:
        """Say whether some model has no variant that was built, so that there is no config."""
        return not all(self._choices.values())

    def holds(self, config: Config) -> bool:
        """Say whether a config has this space's models, each in a variant that was built."""
        known = (part.label in self._choices[name] for name, part in config.parts.items())
        return config.parts.keys() == self.parts.keys() and all(known)

    def config(self, params: Params) -> Config:
        """Return the config that parameters give. It is always legal: a value that its variant
        lacks gives way to the nearest. Choices that serve alike give equal configs."""
        values = tuple(params.get(key, first) for key, first in self._firsts.items())
        if values not in self._configs:
            whole = dict(zip(self._values, values, strict=True))
            self._configs[values] = self._join({n: self._part(n, whole) for n in self.parts})
        return self._configs[values]

    def params(self, config: Config) -> Params:
        """Return the parameters of the nearest config to one that the space `holds`."""
        found = dict(self._firsts)
        for name, part in config.parts.items():
            choices = self._choices[name][part.label]
            own = {
                knob: _nearest(values, getattr(part, knob))
                for knob, values in _knobs_of(choices).items()
            }
            own |= choices.settings_of(part) | {VARIANT: part.label}
            found |= {_key(name, knob): _plain(value) for knob, value in own.items()}
        return found

    def first(self) -> Params:
        """Return parameters at which each model has its given variant, if that is in the space."""
        given = self.baseline.parts
        labels = {
            n: given[n].label if given[n].label in own else next(iter(own))
            for n, own in self._choices.items()
        }
        return self._firsts | {_key(name, VARIANT): label for name, label in labels.items()}

    def grid(self, around: Params, name: str, label: str, most: Sequence[int]) -> Iterator[Params]:
        """Yield parameters with one model in that variant, at each combination of its knobs.
        `most` limits each knob's values."""
        knobs = _knobs_of(self._choices[name][label])
        lines = (spread(values, count) for values, count in zip(knobs.values(), most, strict=True))
        keys, base = [_key(name, knob) for knob in knobs], around | {_key(name, VARIANT): label}
        return (base | dict(zip(keys, chosen, strict=True)) for chosen in itertools.product(*lines))

    def setting_grid(self, around: Params, label: str, names: Container[str]) -> Iterator[Params]:
        """Yield parameters at each combination of these settings of the main model's variant."""
        own = self._choices[MAIN][label].settings if label in self._choices[MAIN] else {}
        lines = {k: spread(v, SEARCH.modelled_values) for k, v in own.items() if k in names}
        for chosen in itertools.product(*lines.values()):
            yield around | dict(zip(lines, chosen, strict=True))

    def setting_combinations(self, around: Params, seed: int) -> Iterator[Params]:
        """Yield parameters with other settings: each changed alone, and then their combinations,
        or a sample of those."""
        lines = {}
        for name in self.parts:
            for setting, values in self._choices[name][
                around[_key(name, VARIANT)]
            ].settings.items():
                # Numbers are in order, so a few stand for the rest. Words are not.
                few = spread(values, SEARCH.setting_values) if type(values[0]) is int else values
                lines[_key(name, setting)] = list(map(_plain, few))
        yield from (around | {key: value} for key, values in lines.items() for value in values)
        combinations: Iterator[Sequence[Any]] = itertools.product(*lines.values())
        if math.prod(map(len, lines.values())) > SEARCH.setting_combinations:
            draw = random.Random(seed).choice
            combinations = (
                list(map(draw, lines.values())) for _ in range(SEARCH.setting_combinations)
            )
        yield from (around | dict(zip(lines, chosen, strict=True)) for chosen in combinations)

    def _part(self, name: str, params: Params) -> Config:
        own = self._choices[name]
        choices = own.get(params[_key(name, VARIANT)]) or next(iter(own.values()))
        knobs = [
            None if values == (None,) else _nearest(values, params[_key(name, knob)])
            for knob, values in choices.knobs.items()
        ]
        settings = {
            setting: next(
                (v for v in values if _plain(v) == params[_key(name, setting)]), values[0]
            )
            for setting, values in choices.settings.items()
        }
        return choices.config(knobs, settings)

    def _join(self, parts: Mapping[str, Config]) -> Config:
        """Combine each model's config into one."""
        fitted, limiter = dict(parts), parts[MAIN].rate_limiter
        for name, part in parts.items():
            own = limiter if "rate_limiter" in self._choices[name][part.label].settings else None
            fitted[name] = part.but(rate_limiter=own, priority=part.priority if own else None)
        if (whole := fitted[MAIN]).devices > (gpus := self.parts[MAIN].gpus) > 0:
            replicas = gpus // (whole.devices // whole.instance_count)
            fitted[MAIN] = whole.but(instance_count=max(1, replicas))
        # Triton refuses an ensemble that takes more rows than one of its steps does.
        for name, steps in self._steps.items():
            given = self.parts[name].baseline.max_batch_size
            size = min(given, *(fitted[step].max_batch_size or given for step in steps))
            fitted[name] = fitted[name].but(max_batch_size=size)
        return fitted.pop(MAIN).but(members=fitted)


def _key(name: str, knob: str) -> str:
    return knob if name == MAIN else f"{name}: {knob}"


def _knobs_of(choices: KnobChoices) -> dict[str, tuple[Any, ...]]:
    """Return a variant's simulated knobs, with the model's own value for one that is not swept."""
    given = choices.given
    return {k: (getattr(given, k),) if v == (None,) else v for k, v in choices.knobs.items()}


def _values_of(choices: KnobChoices) -> dict[str, Sequence[Any]]:
    return {**_knobs_of(choices), **choices.settings}


def _plain(value: Any) -> Any:
    """Return a value as Optuna can store it: a list of sizes becomes text."""
    return str(list(value)) if isinstance(value, tuple) else value


def _nearest(values: Sequence[Any], wanted: int | None) -> Any:
    return min(values, key=lambda value: abs((value or 0) - (wanted or 0)))
