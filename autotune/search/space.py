"""The configs that a run may try."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from autotune.study.spec import SearchSpace, Target
from autotune.study.words import Config, Variant

KNOBS = ("max_batch_size", "queue_delay_us", "instance_count", "threads_per_instance")
Choices = tuple[int | None, ...]  # None leaves a knob as the model has it


@dataclass(frozen=True)
class Space:
    baseline: Config
    variants: tuple[Variant, ...]
    knobs: dict[str, Choices]  # in the order of KNOBS
    cores: int
    own_threads: int | None

    def config(
        self,
        variant: Variant,
        max_batch_size: int | None,
        queue_delay_us: int | None,
        instance_count: int | None,
        threads_per_instance: int | None,
    ) -> Config:
        """Choices that would serve alike give one and the same config."""
        given = self.baseline
        size = max_batch_size or given.max_batch_size
        delay = given.queue_delay_us if queue_delay_us is None else queue_delay_us
        swept = max_batch_size is not None or queue_delay_us is not None
        batching = given.dynamic_batching or (swept and size > 1)
        if size == 1 and given.max_batch_size == 0:
            size = 0
        instances = instance_count or given.instance_count
        threads = threads_per_instance or self.own_threads or max(1, self.cores // instances)
        if size <= 1:
            delay = given.queue_delay_us if given.max_batch_size <= 1 else 0
        return Config(
            **dict(variant),
            max_batch_size=size,
            dynamic_batching=batching,
            queue_delay_us=delay if batching else 0,
            instance_count=instances,
            threads_per_instance=threads if variant.runtime == "runner" else None,
        )

    def position(self, config: Config) -> list[int]:
        """For each knob, the index of the value nearest to the config's."""
        return [
            min(
                range(len(values)),
                key=lambda i: abs((values[i] or 0) - (getattr(config, name) or 0)),
            )
            for name, values in self.knobs.items()
        ]

    def apart(self, first: Config, second: Config) -> float:
        """Each knob's whole range counts as 1, and so does another variant."""
        steps = zip(self.position(first), self.position(second), self.knobs.values(), strict=True)
        return (first.label != second.label) + sum(abs(a - b) / len(knob) for a, b, knob in steps)

    def at(self, variant: Variant, position: Sequence[int]) -> Config:
        chosen = zip(self.knobs.values(), position, strict=True)
        return self.config(variant, *(values[index] for values, index in chosen))

    def neighbours(self, config: Config, lines: int = 0) -> Iterator[Config]:
        """One step away on one knob; or at so many values along each."""
        position = self.position(config)
        for knob, values in enumerate(self.knobs.values()):
            steps = [position[knob] - 1, position[knob] + 1]
            for index in map(values.index, _spread(values, lines)) if lines else steps:
                if 0 <= index < len(values) and config.variant in self.variants:
                    yield self.at(config.variant, [*position[:knob], index, *position[knob + 1 :]])

    def configs(self, most: Sequence[int] | None = None) -> Iterator[Config]:
        """All of them, some twice; or with at most so many values of each knob."""
        values = list(self.knobs.values())
        if most:
            values = [_spread(choices, count) for choices, count in zip(values, most, strict=True)]
        for variant in self.variants:
            for chosen in itertools.product(*values):
                yield self.config(variant, *chosen)


def _spread(choices: Choices, most: int) -> Choices:
    """The ends, and values between them that are denser near the low one."""
    if len(choices) <= most:
        return choices
    picks = {round(len(choices) ** (step / (most - 1))) - 1 for step in range(most)}
    return tuple(choices[index] for index in sorted(picks))


def default_search_space(
    baseline: Config, target: Target, cores: int, has_evaluation: bool
) -> SearchSpace:
    """Fitted to the model and the machine. Precision is lowered only where it can be judged."""
    runner = baseline.runtime == "runner"
    lowered = runner and has_evaluation and baseline.precision == "fp32"
    given = max(1, baseline.max_batch_size)
    # Python code may have been written for the limit that it declares.
    largest = given if given > 1 and not runner else math.inf
    most_instances = min(cores if runner else max(2, cores), 16)
    powers = (2**power for power in range(int(math.log2(most_instances)) + 1))
    return SearchSpace.model_validate(
        {
            "max_batch_size": [n for n in (1, 2, 4, 8, 16, 32, given) if n <= largest],
            "queue_delay_us": {
                "min": 0,
                "max": min(int(min(target.bounds_ms.values()) * 250), 10**6),
            },
            "instance_count": [*powers, most_instances],
        }
        | ({"backend": ["onnxruntime", "openvino"]} if runner else {})
        | ({"precision": ["fp32", "int8", "bf16", "fp16"]} if lowered else {})
    )


def knob_choices(
    asked: SearchSpace, baseline: Config, can_batch: bool
) -> tuple[dict[str, Choices], list[str]]:
    """The values of each knob, and a note on any that this model cannot have."""
    knobs: dict[str, Choices] = {name: getattr(asked, name) or (None,) for name in KNOBS}
    notes = []
    if not can_batch and (asked.max_batch_size or asked.queue_delay_us):
        knobs["max_batch_size"] = knobs["queue_delay_us"] = (None,)
        how = (
            "export it with a dynamic first axis on every input and output"
            if baseline.runtime == "runner"
            else "its max_batch_size is 0"
        )
        notes.append(f"batching is not tuned, since the model cannot merge requests: {how}")
    elif asked.queue_delay_us and not asked.max_batch_size and baseline.max_batch_size <= 1:
        notes.append("queue_delay_us does nothing at batch size 1: sweep max_batch_size too")
    if baseline.runtime != "runner" and asked.threads_per_instance:
        knobs["threads_per_instance"] = (None,)
        notes.append("threads_per_instance is not tuned, since a Python model sets its own")
    return knobs, notes
