"""All that a run needs to know of its study, whatever the kind of model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from autotune.load.schedule import Pattern
from autotune.records import Caveat, Conditions, Config, LeftOut, Run, Trial
from autotune.search.space import Space
from autotune.study.spec import Study


@dataclass(frozen=True)
class Task:
    study: Study
    space: Space
    pattern: Pattern
    simulated: bool  # the queue simulation can forecast its configs
    conditions: Callable[[str, float], Conditions]  # given the probes' duration and the headroom
    left_out: Sequence[LeftOut] = ()
    notes: Sequence[Caveat] = ()
    last_front: Sequence[Config] = ()
    # Given the run and its trials, finds the deployed model: one of those, or still to measure.
    deployed: Callable[[Run, Sequence[Trial]], Trial] | None = None
    gpu: str | None = None  # the UUID of this worker's GPU
