"""All that a run needs to know of its study, whatever the kind of model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from autotune.load.schedule import Pattern
from autotune.records import Caveat, Conditions, Decision, LeftOut, Run, Trial
from autotune.search.forecast import Forecaster
from autotune.search.space import Space
from autotune.study.spec import Study


@dataclass(frozen=True)
class Task:
    study: Study
    space: Space
    pattern: Pattern
    forecaster: Forecaster | None  # the search's prior, if a simulation gives one
    conditions: Callable[[str, float], Conditions]  # given the probes' duration and the headroom
    left_out: Sequence[LeftOut] = ()
    notes: Sequence[Caveat] = ()
    earlier: Sequence[tuple[Run, Sequence[Trial]]] = ()  # finished runs to start from, newest first
    # Given the run and its trials, finds the deployed model: one of those, or still to measure.
    deployed: Callable[[Run, Sequence[Trial]], Trial] | None = None
    deployed_from: tuple[int, int] | None = None  # the run and the trial that it was exported from
    decisions: Sequence[Decision] = ()  # those made before the run was stored
    gpu: str | None = None  # the UUID of this worker's GPU
