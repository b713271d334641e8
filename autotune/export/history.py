"""Finds the folders that exports have replaced in a model repository. Nothing here writes.

Triton loads every folder at the top of a repository, hidden ones too, and a rollback must be a
rename. So a model's history is beside the repository, or, where no rename can reach that, inside
the model's own folder. An entry's name is the time of an export, with an ending:

    (none)       replaced by that export, and what a rollback puts back
    .undone      replaced by a rollback
    .restored    put back by a copy, since it lies on another file system
    .partial     being written or deleted
    .in-INODE    the new folder, if it still has that inode; otherwise the one that it replaced
    .back-INODE  the folder being put back, if it still has that inode; otherwise the undone one
    .aside       the live folder, for the instant in which a file system that cannot swap has none

Where the history is inside, the last four lie at the top of the repository, under hidden names.
"""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from autotune.model.files import HISTORY
from autotune.records import digest

STAMP = r"\d{8}T\d{6}\.\d{6}Z"
STAMP_FORMAT = "%Y%m%dT%H%M%S.%fZ"
ASIDE = ".aside"
NOTE = ".autotune-history"  # a file in the repository, which names the histories outside it


@dataclass(frozen=True)
class Entry:
    """One folder of a model's history."""

    model: str
    name: str
    path: Path

    @property
    def settled(self) -> str | None:
        """The name that it has once any swap is over, or None if it is to be deleted."""
        if self.name.endswith(".partial"):
            return None
        if not (marked := re.fullmatch(r"(.+)\.(in|back)-(\d+)", self.name.removesuffix(ASIDE))):
            return self.name
        name, way, inode = marked.groups()
        is_swapped = self.path.lstat().st_ino != int(inode)
        if way == "in":
            return name if is_swapped else None
        return f"{name}.undone" if is_swapped else name

    @property
    def stamp(self) -> str:
        return self.name[: self.name.index("Z") + 1]

    @property
    def time(self) -> datetime:
        return datetime.strptime(self.stamp, STAMP_FORMAT).replace(tzinfo=UTC)


@dataclass(frozen=True)
class History:
    """All the places where a repository's replaced folders may be."""

    repository: Path  # with its links resolved
    spares: Path  # the state folder's place for repositories that have no room beside them

    @property
    def beside(self) -> Path:
        return self.repository.parent / f".{self.repository.name}.autotune"

    @property
    def spare(self) -> Path:
        """Where such a repository's exports are staged. Version 0.1.0 kept its history there."""
        return self.spares.absolute() / f"{self.repository.name}-{digest(self.repository)[:8]}"

    def _note(self) -> tuple[list[Path], bool]:
        """Return the histories that the repository names, and whether it is no mere copy."""
        try:
            note = json.loads((self.repository / NOTE).read_text(encoding="utf-8"))
            return list(map(Path, note["folders"])), note["inode"] == self.repository.stat().st_ino
        except (OSError, KeyError, TypeError, ValueError):
            return [], False

    @property
    def noted(self) -> list[Path]:
        """The histories that the repository names. A copy of it may not take from them."""
        folders, is_own = self._note()
        return folders if is_own else []

    def out_of_reach(self, model: str) -> list[Path]:
        """List the folders that were given some of a model's history, and cannot be read here."""
        named = (path for path in self._note()[0] if path.name == model)
        lost = (path for path in named if not os.access(path, os.R_OK))
        return [path for path in lost if path != self.beside / model or os.path.lexists(path)]

    def entries(self, model: str) -> Iterator[Entry]:
        """Yield all that is kept of a model, in any state."""
        live = self.repository / model
        passing = [entry for entry in self.passing() if entry.model == model]
        # During a swap, the history may still be in the folder that is leaving.
        holders = [path for path in (live, *(each.path for each in passing)) if is_folder(path)]
        places = [self.beside / model, self.spare / model, *(path / HISTORY for path in holders)]
        places += (path for path in self.noted if path.name == model)
        for place in dict.fromkeys(map(Path.resolve, places)):
            yield from entries_in(place, model)
        yield from passing

    def passing(self) -> Iterator[Entry]:
        """Yield the entries that lie at the top of the repository."""
        for path in sorted(self.repository.iterdir()):
            if found := re.fullmatch(rf"\.autotune-(.+)-({STAMP}.*)", path.name):
                yield Entry(found[1], found[2], path)

    def set_aside(self) -> list[Entry]:
        """List the live folders that a swap in three steps has taken out, and not yet settled."""
        found = [*self.passing(), *entries_under(self.beside)]
        return [entry for entry in found if entry.name.endswith(ASIDE)]

    def replaced(self, model: str) -> list[Entry]:
        """List what rollbacks of a model could still put back, oldest first."""
        kept = (entry for entry in self.entries(model) if entry.settled == entry.stamp)
        return sorted(kept, key=lambda entry: entry.stamp)


def entries_in(place: Path, model: str) -> list[Entry]:
    """List the entries in one folder of a model's history, which need not exist."""
    paths = sorted(place.iterdir()) if os.access(place, os.R_OK) and place.is_dir() else []
    return [Entry(model, path.name, path) for path in paths if re.match(STAMP, path.name)]


def entries_under(history: Path) -> list[Entry]:
    """List the entries of all models in a history outside the repository."""
    return [entry for place in history.glob("*") for entry in entries_in(place, place.name)]


def is_folder(path: Path) -> bool:
    """Say whether a path is a folder itself, and not a link to one."""
    return path.is_dir() and not path.is_symlink()
