"""What setting a served model against its export showed."""

from typing import Literal

from autotune.records.base import Record
from autotune.records.probe import Probe
from autotune.records.quality import Quality

Outcome = Literal["ok", "differs", "unchecked"]


class Check(Record):
    name: Literal["files", "served", "config", "answers", "speed", "latency", "load", "interface"]
    outcome: Outcome
    words: str
    figures: dict[str, int | float] = {}


class Verification(Record):
    model: str
    url: str
    study: str
    run: int
    trial: int
    config_id: str
    exported_at: str
    promised_rps: float | None
    target: dict[str, float]
    measured_on: str
    checks: tuple[Check, ...]
    probe: Probe | None = None  # of the load that was sent, if any
    warnings: tuple[str, ...] = ()

    @property
    def differences(self) -> list[Check]:
        return [check for check in self.checks if check.outcome == "differs"]


class Side(Record):
    """A canary or its incumbent, as a comparison on the live server found it."""

    model: str
    # From its manifest, if it is an export.
    run: int | None = None
    trial: int | None = None
    config: str | None = None
    promised_rps: float | None = None
    target: dict[str, float] | None = None
    measured_on: str | None = None
    quality: Quality | None = None
    # From the server's statistics, between its load and the comparison.
    requests: int | None = None
    failures: int | None = None
    mean_ms: float | None = None
    lone_ms: float | None = None  # the median time of an example in the server
    probe: Probe | None = None


class Agreement(Record):
    """How far the answers of a canary and its incumbent agree, on the canary's examples."""

    examples: int
    alike: int  # within the tolerance that an export's own answers are held to
    largest_difference: float  # as a share of the norm of the incumbent's answer
    same_class: int | None = None  # for a classifier


class CanaryComparison(Record):
    verification: Verification  # of the canary, with whether it can stand in for the incumbent
    canary: Side
    incumbent: Side
    agreement: Agreement | None = None
    lone_ratio: float | None = None  # the canary's time for an example over the incumbent's
    lone_interval: tuple[float, float] | None = None  # 95%
