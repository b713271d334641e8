"""What setting a served model against its export showed."""

from typing import Literal

from autotune.records.base import Record
from autotune.records.probe import Probe

Outcome = Literal["ok", "differs", "unchecked"]


class Check(Record):
    name: Literal["files", "served", "config", "answers", "speed", "latency", "load", "interface"]
    outcome: Outcome
    words: str
    figures: dict[str, float | None] = {}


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
