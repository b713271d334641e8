"""Puts model folders into a repository, each in one step, and keeps what they replace.

Only an export writes data. An undo and a rollback rename, so they need no free space. Each step
leaves names from which the next command can finish the work: `history.py` lists them.
"""

import contextlib
import ctypes
import errno
import fcntl
import json
import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from autotune.errors import BadInput
from autotune.export.history import (
    ASIDE,
    NOTE,
    STAMP_FORMAT,
    Entry,
    History,
    entries_in,
    entries_under,
    is_folder,
)
from autotune.model.files import HISTORY

AT_FDCWD = -100
RENAME_EXCHANGE = 2


def refuse_source(target: Path, source: Path) -> None:
    """Raise BadInput if an export to `target` would write over the study's own model. The baseline
    must stay the original, or losses in quality would add up from run to run."""
    for ours in (target.resolve(), target.parent.resolve() / target.name):
        for theirs in (source.resolve(), source.parent.resolve() / source.name):
            if ours.is_relative_to(theirs) or theirs.is_relative_to(ours):
                cause = f"this would write over the study's own model, {source}"
                raise BadInput(target, cause, "export to another repository")


@dataclass(frozen=True)
class Repository:
    """An open model repository and its history. No other command changes it while it is open."""

    history: History
    beside: bool  # a rename can go between the repository and the history beside it
    stamp: str

    @property
    def folder(self) -> Path:
        return self.history.repository

    @property
    def _outside(self) -> Path:
        return self.history.beside if self.beside else self.history.spare

    def stage(self, name: str, write: Callable[[Path], None]) -> Path:
        """Have `write` fill a new model folder out of Triton's sight, and return its path."""
        partial = self._outside / name / f"{self.stamp}.partial"
        partial.parent.mkdir(parents=True, exist_ok=True)
        write(partial)
        return partial

    def swap(self, name: str, partial: Path, ending: str = "") -> Path | None:
        """Put a staged folder into the repository, and return where any old one is kept."""
        target = self.folder / name
        if not self.beside:
            partial = self._copy_in(name, partial)
        if os.path.lexists(target) and not ending:
            self._prepare_history(name, partial)
        _freshen(partial)
        return self._put(name, partial, f"{self.stamp}{ending}.in")

    def restore(self, name: str, kept: Path) -> Path | None:
        """Put back a kept folder, and return where any that it replaced has gone."""
        try:
            _freshen(kept)
            if _can_rename(kept.parent, self.folder):
                return self._put(name, kept, f"{kept.name}.back")
        except OSError as error:  # its files are another user's, or cannot be renamed
            if error.errno not in (errno.EPERM, errno.EACCES, errno.EROFS, errno.EXDEV):
                raise
            if not os.path.lexists(kept):
                raise
        copy = self.stage(name, lambda partial: _copy(kept, partial)) if self.beside else kept
        undone = self.swap(name, copy, ".undone")
        with contextlib.suppress(OSError):  # the model is back, even if its history is read-only
            kept.rename(kept.with_name(f"{kept.name}.restored"))
        return undone

    def undo(self, name: str) -> None:
        """Take back this command's swap of a model, if it made one, and delete the new folder."""
        own = [entry for entry in self.history.replaced(name) if entry.stamp == self.stamp]
        if own and (refused := self.restore(name, own[0].path)):
            _delete(refused)

    def remove(self, name: str) -> None:
        """Take a model out of the repository in one step, and delete it."""
        _delete((self.folder / name).rename(self._way(name, f"{self.stamp}.removed.partial")))

    def tidy(self) -> None:
        """Delete half-written folders and finish any half-done swap, even of a killed command."""
        for entry in self.history.set_aside():
            is_absent = not os.path.lexists(target := self.folder / entry.model)
            entry.path.rename(target if is_absent else entry.path.with_suffix(""))
        for entry in (*entries_under(self._outside), *self.history.passing()):
            if entry.settled != entry.name:
                self._settle(entry)
        inside = (path / HISTORY for path in self.folder.iterdir() if is_folder(path))
        for folder in (*inside, *self._outside.glob("*"), self._outside):
            with contextlib.suppress(OSError):
                folder.rmdir()

    def _way(self, name: str, entry: str) -> Path:
        """Return the path of a folder on its way in or out: one rename from the model's place."""
        if self.beside:
            with contextlib.suppress(OSError):
                (self._outside / name).mkdir(parents=True, exist_ok=True)
                return self._outside / name / entry
        return self.folder / f".autotune-{name}-{entry}"

    def _put(self, name: str, folder: Path, mark: str) -> Path | None:
        """Rename a folder into the model's place, and return where any old one is kept."""
        if not os.path.lexists(target := self.folder / name):
            folder.rename(target)
            return None
        entry = f"{mark}-{folder.lstat().st_ino}"
        marked = folder.rename(self._way(name, entry))
        _exchange(marked, target)
        return self._settle(Entry(name, entry, marked))

    def _settle(self, entry: Entry) -> Path | None:
        """Give a folder that was part of a swap its lasting name and place, and return that."""
        if (name := entry.settled) is None:
            _delete(entry.path)
            return None
        live, outside = self.folder / entry.model, self._outside / entry.model
        inside = live / HISTORY if is_folder(live) else outside
        if is_folder(entry.path) and (carried := entry.path / HISTORY).is_dir():
            _merge(carried, inside)
        home = outside if self.beside else inside
        home.mkdir(parents=True, exist_ok=True)
        _move(entry.path, home / name)
        return home / name

    def _prepare_history(self, name: str, partial: Path) -> None:
        """Write all that keeping the old folder takes, while a full disk can still stop a swap."""
        if not self.beside:
            (partial / HISTORY).mkdir(exist_ok=True)
        used = [self.history.beside / name] if self.beside else []
        spare = self.history.spare / name
        used += [spare] if any(each.settled for each in entries_in(spare, name)) else []
        if set(used) - set(noted := self.history.noted):
            folders = list(map(str, dict.fromkeys([*noted, *used])))
            note = self.folder / f".autotune-note-{self.stamp}.partial"
            text = json.dumps({"inode": self.folder.stat().st_ino, "folders": folders}, indent=2)
            note.write_text(text + "\n", encoding="utf-8")
            note.replace(self.folder / NOTE)

    def _copy_in(self, name: str, source: Path) -> Path:
        """Copy a folder to the top of the repository. Triton passes over loose files there, so the
        slow part is done as those, and a folder is made of them only at the end."""
        partial, loose = self._way(name, f"{self.stamp}.partial"), dict[str, Path]()
        for root, _, names in () if source.is_symlink() else os.walk(source):
            for file in (Path(root, each) for each in names):
                if not file.is_symlink():
                    loose[str(file)] = self._way(name, f"{self.stamp}.{len(loose)}.partial")
                    _freshen(Path(shutil.copy(file, loose[str(file)])))
        _copy(source, partial, lambda file, to: loose[file].rename(to))
        return partial


@contextlib.contextmanager
def opened(
    folder: Path, spares: Path, on_wait: Callable[[], object] = lambda: None
) -> Iterator[Repository]:
    """Lock and open a repository. `on_wait` is called if another command has it. Where there is no
    room beside it, new folders are staged under `spares`."""
    folder.mkdir(parents=True, exist_ok=True)
    history, descriptor = History(folder.resolve(), spares), os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some network file systems cannot lock a folder
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                on_wait()
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        near = history.beside if history.beside.is_dir() else history.beside.parent
        beside = _can_rename(near, history.repository)
        repository = Repository(history, beside, datetime.now(UTC).strftime(STAMP_FORMAT))
        repository.tidy()
        try:
            yield repository
        finally:
            repository.tidy()
    finally:
        os.close(descriptor)


def _can_rename(source: Path, repository: Path) -> bool:
    """Say whether what is in a folder can be renamed into a repository, and write nothing.

    A bind mount looks like any folder until a rename tries to cross it. Linux refuses that before
    it looks for the file, so a file that does not exist will do."""
    try:
        (source / ".autotune-absent").rename(repository / ".autotune-absent")
    except OSError as error:
        if error.errno != errno.ENOENT:
            return False
    return source.stat().st_dev == repository.stat().st_dev and os.access(source, os.W_OK)


def _copy(source: Path, to: Path, file: Callable[[str, str], object] = shutil.copy2) -> None:
    """Copy a folder, or a link to one, with its links as they are."""
    if source.is_symlink():
        to.symlink_to(source.readlink())
    else:
        shutil.copytree(source, to, symlinks=True, copy_function=file)


def _move(source: Path, to: Path) -> None:
    """Move a folder. Across file systems, no half of it is ever under a name that is trusted."""
    try:
        source.rename(to)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        if not os.path.lexists(to):
            _copy(source, partial := to.with_name(f"{to.name}.partial"))
            partial.rename(to)
        _delete(source)


def _merge(source: Path, to: Path) -> None:
    """Move what one folder holds into another, by one rename if that is absent or empty."""
    try:
        source.rename(to)
    except OSError:
        to.mkdir(parents=True, exist_ok=True)
        for path in source.iterdir():
            _move(path, to / path.name)
        source.rmdir()


def _delete(path: Path) -> None:
    """Delete an entry of a history, first giving it a name that says so."""
    if not path.name.endswith(".partial"):
        path = path.rename(path.with_name(f"{path.name}.partial"))
    if is_folder(path):
        shutil.rmtree(path)
    else:
        path.unlink()


def _freshen(top: Path) -> None:
    """Flush a folder or a file to disk, and update the times by which Triton sees a change."""
    if top.is_symlink():
        return
    for path in (*top.rglob("*"), top):
        if not path.is_symlink():
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.utime(descriptor)
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def _exchange(marked: Path, target: Path) -> None:
    """Swap two folders, in one step where the file system can."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None)
    if swap and swap(AT_FDCWD, bytes(marked), AT_FDCWD, bytes(target), RENAME_EXCHANGE) == 0:
        return
    # This file system cannot swap, so for an instant the model is absent; never half there.
    # If a step fails, `tidy` puts back what was set aside.
    aside = target.rename(marked.with_name(marked.name + ASIDE))
    marked.rename(target)
    aside.rename(marked)
