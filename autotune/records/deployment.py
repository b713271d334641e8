"""What a model repository holds, as read from the repository alone."""

import shlex
from datetime import datetime
from pathlib import Path

from autotune.records.base import Record
from autotune.records.run import Conditions
from autotune.records.trial import Trial


class Contents(Record):
    """What a model folder's manifest says of it. A folder that is no export has only a path."""

    path: str
    study: str | None = None
    run: int | None = None
    exported_at: datetime | None = None
    models: tuple[str, ...] = ()  # all that were exported together, the study's own last
    canary_of: str | None = None
    as_measured: bool = True
    measured: Trial | None = None
    conditions: Conditions | None = None

    @property
    def trial(self) -> int | None:
        return self.measured.trial if self.measured else None

    def __str__(self) -> str:
        if self.study is None:
            return "a model that autotune did not export"
        trial = f", trial {self.trial}: {self.measured.config}" if self.measured else ""
        return f"study {self.study}, run {self.run}{trial}"


class Hold(Record):
    """Keeps nightly runs from replacing a model, until a person lifts it."""

    path: str  # the model's folder
    since: datetime
    by: str | None = None
    reason: str | None = None

    @property
    def lift_command(self) -> str:
        return shlex.join(["autotune", "hold", self.path, "--lift"])

    def __str__(self) -> str:
        by, why = f" by {self.by}" if self.by else "", f" ({self.reason})" if self.reason else ""
        return f"{Path(self.path).name} was put on hold{by} at {self.since:%Y-%m-%d %H:%M} UTC{why}"


class ModelStatus(Record):
    name: str
    deployed: Contents | None  # None if its folder is gone
    edits: tuple[str, ...]  # how its files differ from those that were exported
    hold: Hold | None
    rollback: Contents | None  # what a rollback would restore
    replaced_at: datetime | None  # when that was replaced
    rollback_with: tuple[str, ...]  # the other models that the rollback would restore
    rollbacks: int  # how many could be made in a row
    out_of_reach: tuple[str, ...]  # the folders of its history that cannot be read here
    warnings: tuple[str, ...]
