"""Holds, which keep nightly runs from replacing a model until a person lifts them.

A hold is a file at the top of the repository, so it binds every machine that exports there. Triton
passes over files there. An empty one holds too, so a full disk does not prevent it.
"""

import getpass
import json
import os
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from autotune.errors import BadInput
from autotune.records import Hold

PREFIX = ".autotune-hold-"
MOST_REASON_CHARACTERS = 1000


def _file(model: Path) -> Path:
    return model.with_name(PREFIX + model.name)


def hold_on(model: Path) -> Hold | None:
    """Return the hold on a model's folder, if there is one. A file that cannot be read holds."""
    if not os.path.lexists(file := _file(model)):
        return None
    with suppress(OSError, KeyError, TypeError, ValueError):
        saved = json.loads(file.read_text(encoding="utf-8"))
        since = datetime.fromisoformat(saved["since"]).astimezone(UTC)
        return Hold(path=str(model), since=since, by=saved["by"], reason=saved["reason"])
    return Hold(path=str(model), since=datetime.fromtimestamp(int(file.lstat().st_mtime), UTC))


def held_in(repository: Path) -> list[str]:
    """List the names of a repository's models that are on hold, even if their folders are gone."""
    names = (path.name for path in repository.iterdir())
    return sorted(name.removeprefix(PREFIX) for name in names if name.startswith(PREFIX))


def check_reason(reason: str | None) -> None:
    if reason and len(reason) > MOST_REASON_CHARACTERS:
        cause = f"it is over {MOST_REASON_CHARACTERS:,} characters long"
        raise BadInput("--reason", cause, "shorten it")


def place(model: Path, reason: str | None) -> Hold:
    """Put a model on hold. On a full disk, who did so and why are left out."""
    saved = {"since": datetime.now(UTC).isoformat(timespec="seconds"), "by": None, "reason": reason}
    with suppress(KeyError, OSError):  # a container's user may have no name
        saved["by"] = getpass.getuser()
    if not os.path.lexists(file := _file(model)):
        file.touch()
    with suppress(OSError):
        file.write_text(json.dumps(saved, indent=2) + "\n", encoding="utf-8")
    hold = hold_on(model)
    assert hold is not None
    return hold


def lift(model: Path) -> Hold | None:
    """Lift a model's hold, and return it; or None if there was none."""
    if hold := hold_on(model):
        _file(model).unlink(missing_ok=True)
    return hold
