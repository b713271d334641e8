"""Says what a repository's model folders hold, and what a rollback of one would restore."""

import os
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from autotune.export.folder import MANIFEST, read_manifest
from autotune.export.history import Entry, History
from autotune.model.files import files_under, sha256
from autotune.records import Conditions, Contents, Trial


def model_names(repository: Path) -> list[str]:
    """List a repository's folders that hold a model."""
    paths = (path for path in repository.iterdir() if not path.name.startswith(".autotune"))
    return sorted(path.name for path in paths if is_model(path))


def is_model(folder: Path) -> bool:
    """Say whether a folder has a config, a manifest or a version."""
    if not (os.access(folder, os.R_OK) and folder.is_dir()):
        return False
    names = [path.name for path in folder.iterdir()]
    return any(name in ("config.pbtxt", MANIFEST) or name.isdecimal() for name in names)


def contents_of(folder: Path) -> Contents:
    """Say which export a folder holds, as far as its manifest can be read."""
    manifest, found = read_manifest(folder), Contents(path=str(folder))
    with suppress(AttributeError, IndexError, KeyError, TypeError, ValueError):
        models = [name for name in manifest.get("models", ()) if _is_name(name)]
        found = found.but(models=models)
        found = found.but(study=manifest["study"], run=manifest["run"])
        found = found.but(measured=Trial.model_validate(manifest["measured"]))
        conditions = Conditions.model_validate(manifest["conditions"])
        live = conditions.model["name"]
        found = found.but(
            exported_at=datetime.fromisoformat(manifest["exported_at"]),
            canary_of=(manifest.get("member") or live) if models[-1:] not in ([], [live]) else None,
            as_measured=manifest.get("as_measured", True),
            conditions=conditions,
        )
    return found


def _is_name(name: str) -> bool:
    return "/" not in name and name not in ("", ".", "..")


def edits_in(folder: Path) -> list[str]:
    """List the files of an export that are not as its manifest has them, each with how."""
    written = read_manifest(folder).get("files")
    if not isinstance(written, dict):
        return [f"{MANIFEST} is damaged"] if (folder / MANIFEST).exists() else []
    found, edits = files_under(folder), []
    for name in sorted((written.keys() | found.keys()) - {MANIFEST}):
        if name not in written:
            edits.append(f"{name} was added")
        elif name not in found or not found[name].is_file():
            edits.append(f"{name} is missing")
        elif not os.access(found[name], os.R_OK):
            edits.append(f"{name} cannot be read")
        elif sha256(found[name]) != written[name]:
            edits.append(f"{name} was changed")
    return edits


def rollback_of(history: History, model: str) -> dict[str, Entry]:
    """Return what a rollback of a model puts back, by name: its own last entry, and those that the
    same export replaced."""
    if not (earlier := history.replaced(model)):
        return {}
    names = [*contents_of(history.repository / model).models, model]
    entries = (entry for name in names for entry in history.replaced(name))
    return {entry.model: entry for entry in entries if entry.stamp == earlier[-1].stamp}


def was_exported(study: str, spares: Path, folder: Path, run: int, trial: int) -> bool:
    """Say whether a folder holds this export, or did so once."""
    if not folder.is_dir():
        return False
    history = History(folder.parent.resolve(), spares)
    kept = [entry.path for entry in history.entries(folder.name) if entry.settled]
    found = map(contents_of, (folder, *kept))
    return any((each.study, each.run, each.trial) == (study, run, trial) for each in found)
