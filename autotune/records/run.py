"""All that is stored of one execution of a study."""

from datetime import datetime
from typing import Any, Literal

from autotune.records.base import BASELINE, Record
from autotune.records.config import Config, Variant
from autotune.records.proof import Gains
from autotune.records.quality import Quality
from autotune.records.trial import Trial

RunStatus = Literal["running", "interrupted", "failed", "finished"]


class Conditions(Record):
    model: dict[str, Any]
    hardware: dict[str, Any]
    software: dict[str, Any]
    workload: dict[str, Any]
    measurement: dict[str, Any]
    evaluation: dict[str, Any]


class LeftOut(Record):
    variant: Variant
    reason: str
    member: str | None = None


class Plan(Record):
    """What a run of a study would try."""

    study: str
    baseline: Config
    variants: tuple[Variant, ...]
    left_out: tuple[LeftOut, ...]
    knobs: dict[str, tuple[Any, ...]]  # a knob with no values is not swept
    warnings: tuple[str, ...]
    conditions: Conditions


class NearestMiss(Record):
    trial: int
    config: Config
    reason: str
    relax: str


class Rejected(Record):
    """A variant that failed on quality, with the first trial that showed it."""

    trial: int
    config: Config
    quality: Quality
    reason: str


class Caveat(Record):
    """A warning about a run's result, with the topic and the trial that it bears on."""

    words: str
    topic: str | None = None  # such as throughput or quality
    trial: int | None = None
    fix: str | None = None  # what to do, unless the words end with it
    cause: str | None = None  # warnings that have the same one are shown together, with one fix
    needs: int | None = (
        None  # the further seconds, or the rows in all, that would have prevented it
    )

    def __str__(self) -> str:
        name = "the baseline" if self.trial == BASELINE else f"trial {self.trial}"
        words = self.words if self.trial is None else f"{name}: {self.words}"
        return f"{words}. Fix: {self.fix}" if self.fix else words


class Run(Record):
    study: str
    run: int = 0  # the store gives the number
    status: RunStatus = "running"
    fingerprint: str  # equal for runs that may share trials
    model_path: str  # where the study's model was, which an export must not touch
    member_paths: tuple[str, ...] = ()
    spec: dict[str, Any]  # the study, with its defaults filled in
    started_at: datetime
    finished_at: datetime | None = None
    stopped_by: Literal["converged", "minutes", "trials"] | None = None
    search_seconds: float = 0.0
    build_seconds: float = 0.0
    drift: float | None = None  # the relative standard deviation of a config's speed, read again
    gains: Gains | None = None
    objectives: tuple[str, ...]
    pick: str
    policy: dict[str, Any] = {}  # the thresholds that it went by
    warnings: tuple[str, ...] = ()  # one for each cause
    caveats: tuple[Caveat, ...] = ()  # what they were gathered from, once it has finished
    conditions: Conditions
    left_out: tuple[LeftOut, ...] = ()
    untried: tuple[Config, ...] = ()
    nearest_miss: NearestMiss | None = None
    rejected: tuple[Rejected, ...] = ()
    baseline: Trial | None = None
    deployed: Trial | None = None  # a nightly run's; numbered DEPLOYED unless it is a usual trial
    deployed_from: tuple[int, int] | None = None  # the run and the trial that its manifest names
    front: tuple[Trial, ...] = ()

    @property
    def is_of_an_endpoint(self) -> bool:
        """Say whether the run measured an already running LLM server, so has nothing to export."""
        attached = self.conditions.software.get("server") == "attach"
        return attached and self.conditions.measurement.get("protocol") == "openai"
