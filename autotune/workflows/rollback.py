"""autotune rollback and autotune hold: put back what an export replaced, and keep it there."""

import os
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from autotune.errors import AutotuneError, BadInput, suggest
from autotune.export import holds
from autotune.export.contents import contents_of, is_model, model_names, rollback_of
from autotune.export.history import History
from autotune.export.repository import opened
from autotune.export.swapping import in_order, reload
from autotune.ops.home import Home
from autotune.records import Contents, Hold
from autotune.serving.server import ConfigFailed
from autotune.serving.triton import Endpoint

WHOLE_PATH = "give REPOSITORY/MODEL, as 'autotune export' printed it"


@dataclass(frozen=True)
class RollbackOptions:
    reload: Endpoint | None = None
    hold: bool = True
    reason: str | None = None
    on_wait: Callable[[], object] = lambda: None  # is called if another command has the repository


@dataclass(frozen=True)
class RolledBack:
    restored: list[Path]
    undone: Path | None  # where the export that was undone is kept
    now: Contents
    hold: Hold | None
    warnings: tuple[str, ...]


def rollback(model: Path, home: Home, options: RollbackOptions = RollbackOptions()) -> RolledBack:
    """Put back what the last export replaced, for a model and those exported with it, and put the
    model on hold. Done again, it goes one export further back."""
    model = _in_a_repository(model)
    holds.check_reason(options.reason)
    if options.reason and not options.hold:
        raise BadInput("--reason", "it is kept with the hold", "leave out --no-hold or --reason")
    history = History(model.parent.resolve(), home.replaced)
    if not os.access(model.parent, os.W_OK):
        kept = _to_restore(history, model)[model.name]
        cause = f"the repository is read-only here, so {kept} cannot be put back"
        raise AutotuneError(
            model, cause, "roll back as a user, and on a machine, that can write it"
        )
    warnings = [
        f"some of its history cannot be read here, so a later model may have been skipped: {path}"
        for path in history.out_of_reach(model.name)
    ]
    with opened(model.parent, home.replaced, options.on_wait) as repository:
        folders = _to_restore(history, model)
        if options.hold:  # first, so that no kill can leave a rollback that the next night undoes
            warnings += _hold_for_rollback(model, options.reason)
        order = in_order(repository, folders)
        try:
            undone = {name: repository.restore(name, folders[name]) for name in order}
        except OSError as error:
            failed = AutotuneError.of(error)
            cause = f"the rollback did not finish: {failed.place}: {failed.cause}"
            raise AutotuneError(model, cause, f"{failed.fix}; then roll back again") from None
        try:
            if options.reload:
                reload(options.reload, repository.folder, order)
        except ConfigFailed as error:
            cause = f"the files are back, but the server did not load them: {error}"
            fix = "have it load the model; another rollback would go further back"
            raise AutotuneError("--reload", cause, fix) from None
    restored, hold = [model.with_name(name) for name in order], holds.hold_on(model)
    return RolledBack(restored, undone[model.name], contents_of(model), hold, tuple(warnings))


def _hold_for_rollback(model: Path, reason: str | None) -> list[str]:
    """Put a model on hold, and return a warning if that fails: the rollback matters more."""
    earlier, now = holds.hold_on(model), contents_of(model)
    undone = f"rollback of run {now.run}, trial {now.trial}" if now.study else "rollback"
    try:
        if reason or not earlier:
            holds.place(model, reason or undone)
    except OSError as error:
        command = shlex.join(["autotune", "hold", str(model)])
        return [f"it is not on hold ({error.strerror}), so nightly may replace it: run {command}"]
    return []


def _to_restore(history: History, model: Path) -> dict[str, Path]:
    """Return the kept folders that a rollback puts back, by name; or say why there are none."""
    if entries := rollback_of(history, model.name):
        return {name: entry.path for name, entry in entries.items()}
    if lost := history.out_of_reach(model.name):
        cause = f"what exports replaced was kept in {lost[-1]}, which cannot be read here"
        raise BadInput(model, cause, "roll back where it can be, or mount it at that path")
    _refuse_unknown(model)
    now, cause = contents_of(model), "nothing that an export replaced here is left to put back"
    if now.canary_of:
        command = shlex.join(["autotune", "canary", str(model), "--remove"])
        raise BadInput(model, f"this is a canary, and {cause}", f"to remove it, run {command}")
    export = shlex.join(["autotune", "export", now.study or "NAME", str(model.parent), "--run"])
    fix = f"to serve an earlier run's winner, run {export} ID"
    if history.repository.is_mount() or not os.access(history.repository.parent, os.W_OK):
        fix += ". If version 0.1.0 exported it, roll back with that export's AUTOTUNE_HOME"
    raise BadInput(model, cause, fix)


def hold(model: Path, reason: str | None) -> Hold:
    """Keep nightly runs from replacing a model."""
    model = _in_a_repository(model)
    holds.check_reason(reason)
    if (earlier := holds.hold_on(model)) and not reason:
        return earlier
    if not earlier:
        _refuse_unknown(model)
    return holds.place(model, reason)


def lift(model: Path) -> Hold | None:
    """Let nightly runs replace a model again. Return the hold, or None if there was none."""
    model = _in_a_repository(model)
    if not holds.hold_on(model):
        _refuse_unknown(model)
    return holds.lift(model)


def _in_a_repository(model: Path) -> Path:
    """Return a model's absolute path, with the model's own link, if it is one, unresolved."""
    model = model.resolve() if model.name in ("", "..") else model.absolute()
    if not (model.name and model.parent.is_dir()):
        raise BadInput(model, "there is no such repository", WHOLE_PATH)
    return model


def _refuse_unknown(model: Path) -> None:
    """Raise BadInput if a path is a repository's, or names no model of one."""
    if not model.is_dir():
        names = model_names(model.parent)
        fix = suggest(model.name, names) if names else WHOLE_PATH
        raise BadInput(model, "there is no such model", fix)
    if not is_model(model) and (inner := model_names(model)):
        fix = f"name one of its models, such as {model / inner[0]}"
        raise BadInput(model, "this is a repository, and not a model", fix)
