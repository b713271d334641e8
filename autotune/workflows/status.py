"""autotune status: what a repository holds, and what a rollback would restore."""

from pathlib import Path

from autotune.errors import BadInput
from autotune.export.contents import contents_of, edits_in, is_model, model_names, rollback_of
from autotune.export.history import History
from autotune.export.holds import held_in, hold_on
from autotune.export.repository import opened
from autotune.ops.home import Home
from autotune.records import Contents, ModelStatus


def status(path: Path, home: Home, repair: bool = False) -> list[ModelStatus]:
    """Describe each model of a repository, or the one model whose folder is given. Nothing is
    written, but with `repair`, which first finishes the work of any command that was killed."""
    if not path.is_dir():
        cause = "this is a file" if path.exists() else "there is no such folder"
        raise BadInput(path, cause, "name a model repository, or a model's folder in one")
    path = path.resolve() if path.name in ("", "..") else path.absolute()
    inner = (path / name / "config.pbtxt" for name in model_names(path))
    if is_model(path) and not any(map(Path.exists, inner)):
        repository, names = path.parent, [path.name]
    else:
        repository, names = path, sorted({*model_names(path), *held_in(path)})
    if repair:
        with opened(repository, home.replaced):
            return status(path, home)
    history = History(repository.resolve(), home.replaced)
    if repository == path:  # a killed swap may have left a model's place empty
        names = sorted({*names, *(entry.model for entry in history.set_aside())})
    return [_status(repository / name, history) for name in names]


def _status(model: Path, history: History) -> ModelStatus:
    now, earlier = contents_of(model), rollback_of(history, model.name)
    own = earlier.get(model.name)
    return ModelStatus(
        name=model.name,
        deployed=now if model.is_dir() else None,
        edits=edits_in(model),
        hold=hold_on(model),
        rollback=own and contents_of(own.path),
        replaced_at=own and own.time,
        rollback_with=[name for name in earlier if name != model.name],
        rollbacks=len(history.replaced(model.name)),
        out_of_reach=list(map(str, history.out_of_reach(model.name))),
        warnings=_warnings(model, now, history),
    )


def _warnings(model: Path, now: Contents, history: History) -> list[str]:
    warnings = []
    for name in now.models:
        other = contents_of(model.with_name(name))
        if not model.with_name(name).is_dir():
            warnings.append(f"{name}, which was exported with it, is missing")
        elif (other.study, other.run, other.trial) != (now.study, now.run, now.trial):
            warnings.append(f"{name}, which was exported with it, is now {other}")
    passing = [entry for entry in history.passing() if entry.path.is_dir()]
    for entry in dict.fromkeys([*passing, *history.set_aside()]):
        if entry.model == model.name:
            words = f"a command is changing it, or was killed and left {entry.path}"
            warnings.append(f"{words}: run this again with --repair")
    return warnings
