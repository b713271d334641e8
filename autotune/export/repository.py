"""Puts model folders into a repository, each in one step, and keeps what they replace.

Triton loads every folder in a repository, hidden ones too, so the work is done beside it. A folder
there is named by the time of its export, with an ending that says what it is:

    .partial    being written
    .in-INODE   the new folder, if it still has that inode; otherwise the one that it replaced
    (none)      replaced by that export, and what a rollback puts back
    .restored   put back
    .undone     replaced by a rollback, or after a failed load
"""

import contextlib
import ctypes
import fcntl
import os
import re
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from autotune.errors import BadInput
from autotune.records import digest

AT_FDCWD = -100
RENAME_EXCHANGE = 2
STAMP = r"\d{8}T\d{6}\.\d{6}Z"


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

    folder: Path
    history: Path
    beside: bool  # the history is beside the folder, so a rename can go between the two
    stamp: str

    def stage(self, name: str, write: Callable[[Path], None]) -> Path:
        """Have `write` fill a new model folder out of Triton's sight, and return its path."""
        partial = self.history / name / f"{self.stamp}.partial"
        partial.parent.mkdir(parents=True, exist_ok=True)
        write(partial)
        return partial

    def swap(self, name: str, partial: Path, ending: str = "") -> Path | None:
        """Put a staged folder into the repository, and return where any old one is kept."""
        target, kept = self.folder / name, self.history / name / f"{self.stamp}{ending}"
        if not self.beside:
            inside = self.folder / f".autotune-{name}-{self.stamp}.partial"
            partial = Path(shutil.move(partial, inside))
        _freshen(partial)
        if not os.path.lexists(target):
            partial.rename(target)
            return None
        mark = f"{ending}.in-{partial.lstat().st_ino}"
        staged = partial.rename(partial.with_name(partial.name.replace(".partial", mark)))
        _exchange(staged, target)
        return Path(shutil.move(staged, kept))

    def replaced(self, name: str) -> list[Path]:
        """List the folders that a rollback of this model could still put back, oldest first."""
        found = (self.history / name).glob("*")
        return sorted(path for path in found if re.fullmatch(STAMP, path.name))

    def restore(self, name: str, kept: Path | None) -> Path | None:
        """Put back a kept folder, or given None remove the model. Return where the old one went."""
        if kept is None:
            undone = self.history / name / f"{self.stamp}.undone"
            return Path(shutil.move(self.folder / name, undone))

        def copy(partial: Path) -> None:
            if kept.is_symlink():
                partial.symlink_to(kept.readlink())
            else:
                shutil.copytree(kept, partial, symlinks=True)

        replaced = self.swap(name, self.stage(name, copy), ".undone")
        kept.rename(kept.with_name(f"{kept.name}.restored"))
        return replaced

    def tidy(self) -> None:
        """Delete half-written folders and finish any half-done swap, even of a killed command."""
        pattern = rf"\.autotune-(.+)-({STAMP}.*)"
        inside = (re.fullmatch(pattern, path.name) for path in self.folder.iterdir())
        found = [(self.folder / match[0], match[1], match[2]) for match in inside if match]
        found += [(path, path.parent.name, path.name) for path in self.history.glob("*/*")]
        for path, name, entry in found:
            entry, marked, inode = entry.partition(".in-")
            if entry.endswith(".partial") or (marked and inode == str(path.lstat().st_ino)):
                path.unlink() if path.is_symlink() else shutil.rmtree(path)
            elif marked:
                (self.history / name).mkdir(parents=True, exist_ok=True)
                shutil.rmtree(self.history / name / entry, ignore_errors=True)  # half a copy of it
                shutil.move(path, self.history / name / entry)
        for folder in (*self.history.glob("*"), self.history):
            with contextlib.suppress(OSError):
                folder.rmdir()


@contextlib.contextmanager
def opened(folder: Path, spare: Path) -> Iterator[Repository]:
    """Lock and open a repository. Its history goes beside it if possible, or else under `spare`."""
    folder.mkdir(parents=True, exist_ok=True)
    folder, descriptor = folder.resolve(), os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some network file systems cannot lock a folder
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        beside, stamp = _beside(folder), datetime.now(UTC).strftime("%Y%m%dT%H%M%S.%fZ")
        history = beside or spare / f"{folder.name}-{digest(folder)[:8]}"
        repository = Repository(folder, history, beside is not None, stamp)
        repository.tidy()
        try:
            yield repository
        finally:
            repository.tidy()
    finally:
        os.close(descriptor)


def _beside(repository: Path) -> Path | None:
    """Make and return a history folder beside the repository, or None if folders cannot be renamed
    from there: the repository is a mount of its own, or its parent is not writable."""
    if repository.is_mount():
        return None
    folder = repository.with_name(f".{repository.name}.autotune")
    try:
        folder.mkdir(exist_ok=True)
        # A bind mount looks like any folder until a rename tries to cross it.
        (folder / ".crossing").touch()
        try:
            (folder / ".crossing").rename(repository / ".autotune-crossing").unlink()
        finally:
            (folder / ".crossing").unlink(missing_ok=True)
    except OSError:
        return None
    return folder


def _freshen(folder: Path) -> None:
    """Flush a folder to disk and update its times, by which Triton tells that it has changed."""
    if folder.is_symlink():
        return
    for path in (*folder.rglob("*"), folder):
        if not path.is_symlink():
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.utime(descriptor)
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def _exchange(staged: Path, target: Path) -> None:
    """Swap two folders, in one step where the file system can."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None)
    if swap and swap(AT_FDCWD, bytes(staged), AT_FDCWD, bytes(target), RENAME_EXCHANGE) == 0:
        return
    # This file system cannot swap, so for an instant the model is absent; never half there.
    new = staged.rename(staged.with_name(f"{staged.name.partition('.in-')[0]}.partial"))
    target.rename(staged)
    try:
        new.rename(target)
    except BaseException:
        staged.rename(target)
        raise
