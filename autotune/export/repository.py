"""Puts a model folder into a repository in one step, and keeps what it replaces."""

import contextlib
import ctypes
import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path

from autotune.errors import BadInput

AT_FDCWD = -100
RENAME_EXCHANGE = 2


def refuse_source(target: Path, source: Path) -> None:
    """The baseline must stay the original, or losses in quality would add up from run to run."""
    for ours in (target.resolve(), target.parent.resolve() / target.name):
        for theirs in (source.resolve(), source.parent.resolve() / source.name):
            if ours.is_relative_to(theirs) or theirs.is_relative_to(ours):
                cause = f"this would write over the study's own model, {source}"
                raise BadInput(target, cause, "export to another repository")


def install(target: Path, write: Callable[[Path], None], spare: Path) -> Path | None:
    """Has `write` fill a new folder, which then takes the target's place. Returns where the old
    one is kept: beside the repository, or under `spare` when nothing can be put there."""
    repository = target.parent
    repository.mkdir(parents=True, exist_ok=True)
    with _locked(repository):
        # Triton loads every folder in a repository, hidden ones too, so the work is done outside.
        beside = _beside(repository.resolve(), target.name)
        workshop = beside or repository
        prefix = "" if beside else f".autotune-{target.name}-"
        for stale in workshop.glob(f"{prefix}*.partial"):
            shutil.rmtree(stale)
        stamp = datetime.now(UTC).strftime("%Y%m%dT%H%M%S.%fZ")
        partial, staged = workshop / f"{prefix}{stamp}.partial", workshop / f"{prefix}{stamp}"
        try:
            write(partial)
            _flush(partial)
            if not os.path.lexists(target):
                partial.rename(target)
                return None
            # From here on that name may hold the user's model, and nothing deletes it.
            partial.rename(staged)
            _exchange(staged, target)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
            for folder in (beside, beside.parent) if beside else ():
                with contextlib.suppress(OSError):
                    folder.rmdir()
        if beside:
            return staged
        (spare / target.name).mkdir(parents=True, exist_ok=True)
        return Path(shutil.move(staged, spare / target.name / stamp))


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some network file systems cannot lock a folder
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _beside(repository: Path, name: str) -> Path | None:
    """None when the repository is a mount of its own, or its parent is closed to us."""
    if repository.is_mount():
        return None
    folder = repository.with_name(f".{repository.name}.autotune") / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # A bind mount looks like any folder until a rename tries to cross it.
        (folder / "crossing").touch()
        try:
            (folder / "crossing").rename(repository / ".autotune-crossing").unlink()
        finally:
            (folder / "crossing").unlink(missing_ok=True)
    except OSError:
        return None
    return folder


def _flush(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _exchange(staged: Path, target: Path) -> None:
    swap = getattr(ctypes.CDLL(None), "renameat2", None)
    if swap and swap(AT_FDCWD, bytes(staged), AT_FDCWD, bytes(target), RENAME_EXCHANGE) == 0:
        return
    # This file system cannot swap, so for an instant the model is absent; never half there.
    new = staged.rename(staged.with_name(f"{staged.name}.partial"))
    target.rename(staged)
    try:
        new.rename(target)
    except BaseException:
        staged.rename(target)
        raise
