"""The values that one variant's knobs may take, and the config that each choice of them gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from autotune.records import Caveat, Config
from autotune.records.knobs import knob_names, needs_batcher
from autotune.study.space import Knobs
from autotune.variants.backends import backend_named

SIMULATED = knob_names(simulated=True)
Choices = tuple[int | None, ...]  # None leaves a knob as the model has it


@dataclass(frozen=True)
class VariantLimits:
    """The limits that a variant puts on its knobs, whatever a study asks."""

    cannot_batch: str | None = None  # if it cannot merge requests, how to make it able to
    most_batch: int | None = None  # the largest batch that it was built for
    threaded: bool = False  # whether we can set its threads
    cores: int = 0  # shared among its instances; 0 leaves that to the backend
    own_threads: int | None = None
    least_batch: int = 1  # the rows that one request carries
    pads: bool = False  # whether requests differ in length, and it can merge them by padding
    batches_itself: bool = False  # its server has a scheduler of its own, and no dynamic batcher
    lacks: frozenset[str] = frozenset()  # settings that mean nothing to it


@dataclass(frozen=True)
class KnobChoices:
    """The values that one variant's knobs and settings may take."""

    given: Config  # the variant, with its knobs as the model has them
    knobs: dict[str, Choices]  # in the order of SIMULATED
    settings: dict[str, tuple[Any, ...]] = field(default_factory=dict)  # by name, or by path
    limits: VariantLimits = VariantLimits()

    @property
    def batch_sizes(self) -> list[int]:
        return [size or self.given.max_batch_size for size in self.knobs["max_batch_size"]]

    def up_to(self, most_batch: int | None) -> "KnobChoices":
        """Return these choices without the batch sizes above `most_batch`."""
        if most_batch is None:
            return self
        sizes = tuple(size for size in self.batch_sizes if size <= most_batch)
        return replace(self, knobs=self.knobs | {"max_batch_size": sizes})

    def config(self, knobs: Sequence[int | None], settings: Mapping[str, Any]) -> Config:
        """Return the config for one choice of values. Choices that would serve alike give the same
        config, and a setting that is not named has its first value."""
        max_batch_size, queue_delay_us, instance_count, threads = knobs
        given, limits = self.given, self.limits
        size = max_batch_size or given.max_batch_size
        delay = given.queue_delay_us if queue_delay_us is None else queue_delay_us
        swept = max_batch_size is not None or queue_delay_us is not None
        swept |= given.always_batches or any(map(needs_batcher, self.settings))
        has_scheduler = given.sequence_batching or limits.batches_itself
        batching = given.dynamic_batching or (swept and size > 1 and not has_scheduler)
        if size == 1 and given.max_batch_size == 0 and not limits.batches_itself:
            size = 0
        instances = instance_count or given.instance_count
        shared_cores = limits.cores and max(1, limits.cores // instances)
        threads = threads or limits.own_threads or shared_cores
        if size <= 1:
            delay = given.queue_delay_us if given.max_batch_size <= 1 else 0
        fitted = {
            name: _fitted(name, settings.get(name, values[0]), size, batching)
            for name, values in self.settings.items()
        }
        return given.with_settings(
            fitted,
            max_batch_size=size,
            dynamic_batching=batching,
            queue_delay_us=delay if batching or given.sequence_batching else 0,
            instance_count=instances,
            threads_per_instance=threads if limits.threaded and threads else None,
        )

    def settings_of(self, config: Config) -> dict[str, Any]:
        """Return the study's value behind each of a config's settings, before any was adjusted."""
        size, batching, own = config.max_batch_size, config.dynamic_batching, config.settings
        chosen = {}
        for name, values in self.settings.items():
            wanted = str(own.get(name))
            same = (v for v in values if str(_fitted(name, v, size, batching)) == wanted)
            chosen[name] = next(same, values[0])
        return chosen


def _fitted(name: str, value: Any, size: int, batching: bool) -> Any:
    if needs_batcher(name) and not batching:
        return None
    return tuple(n for n in value if n <= size) if name == "preferred_batch_size" else value


def make_choices(
    given: Config, asked: Knobs, limits: VariantLimits
) -> tuple[KnobChoices, list[str | Caveat]]:
    """Fit a study's knobs to one variant, with a note on anything asked that it cannot have."""
    knobs: dict[str, Choices] = {name: getattr(asked, name) or (None,) for name in SIMULATED}
    settings = {name: values for name in knob_names() if (values := getattr(asked, name))}
    settings |= asked.config
    if not given.executes:  # an ensemble has only a cache and a limiter; its members, the rest
        knobs = dict.fromkeys(SIMULATED, (None,))
        kept = {"response_cache", "rate_limiter"} - limits.lacks
        return KnobChoices(given, knobs, {k: v for k, v in settings.items() if k in kept}), []
    unfit = [name for name in settings if given.sequence_batching and needs_batcher(name)]
    settings = {k: values for k, values in settings.items() if k not in (*limits.lacks, *unfit)}
    words = "is not tuned, since it is the dynamic batcher's"
    notes: list[str | Caveat] = [f"{name} {words}" for name in unfit if name != "pad_batches"]
    batchers = list(filter(needs_batcher, settings))
    if limits.cannot_batch and (asked.max_batch_size or asked.queue_delay_us or batchers):
        knobs["max_batch_size"] = knobs["queue_delay_us"] = (None,)
        settings = {name: values for name, values in settings.items() if name not in batchers}
        words = "batching is not tuned, since the model cannot merge requests"
        notes.append(Caveat(words=f"{words}: {limits.cannot_batch}", topic="config"))
    elif not asked.max_batch_size and given.max_batch_size <= 1:
        for name in ["queue_delay_us", *batchers] if asked.queue_delay_us else batchers:
            notes.append(f"{name} does nothing at batch size 1: sweep max_batch_size too")
    elif (most := limits.most_batch) and max(asked.max_batch_size or [0]) > most:
        knobs["max_batch_size"] = tuple(sorted({min(n, most) for n in asked.max_batch_size or ()}))
        notes.append(f"{given.label} keeps to batches of {most}, the limit that it was built for")
    if knobs["max_batch_size"] != (None,):
        sizes = {max(limits.least_batch, size or 0) for size in knobs["max_batch_size"]}
        knobs["max_batch_size"] = tuple(sorted(sizes))
    if not limits.pads:
        settings.pop("pad_batches", None)
    if not limits.threaded:
        knobs["threads_per_instance"] = (None,)
        if asked.threads_per_instance and not given.on_gpu:
            notes.append(f"threads_per_instance is not tuned, since {given.label} sets its own")
    for name in knob_names(taken_by="listing backends"):
        if name not in backend_named(given.backend).knobs:
            settings.pop(name, None)
    return KnobChoices(given, knobs, settings, limits), notes
