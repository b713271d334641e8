"""Locks each device to one command at a time, across users. A lock ends with its process."""

import contextlib
import fcntl
import os
import re
import time
from collections.abc import Iterable, Iterator
from io import FileIO
from pathlib import Path

from autotune.errors import AutotuneError, BadInput
from autotune.log import log

POLL_S = 0.2


def _open(device: str) -> FileIO:
    """Open a device's lock file. It is not under TMPDIR, which schedulers set for each job."""
    folder = Path(os.environ.get("AUTOTUNE_LOCKS") or "/dev/shm/autotune-locks")
    path = folder / re.sub(r"[^\w.-]", "_", device)[:200]
    try:
        with contextlib.suppress(FileExistsError):
            folder.mkdir(parents=True)
            folder.chmod(0o1777)
        # In a sticky folder, O_CREAT is refused on another user's file.
        with contextlib.suppress(FileExistsError):
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL)
            os.fchmod(descriptor, 0o666)
            return FileIO(descriptor, "r+")
        return FileIO(os.open(path, os.O_RDWR | os.O_NOFOLLOW), "r+")
    except OSError as error:
        fix = "name a folder that all of the machine's users can write to in AUTOTUNE_LOCKS"
        raise BadInput(path, f"cannot lock the device: {error.strerror}", fix) from None


def _try_lock(file: FileIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def is_held(device: str) -> bool:
    with _open(device) as file:
        return not _try_lock(file)


@contextlib.contextmanager
def holding_all(devices: Iterable[str], study: str, wait_s: float = 0) -> Iterator[None]:
    """Lock several devices, in sorted order so that two commands cannot wait for each other."""
    with contextlib.ExitStack() as stack:
        for device in sorted(set(devices)):
            stack.enter_context(holding(device, study, wait_s))
        yield


@contextlib.contextmanager
def holding(device: str, study: str, wait_s: float = 0) -> Iterator[None]:
    # Always wait a little, since `is_held` in another process takes the lock for a moment.
    deadline, told = time.monotonic() + max(wait_s, POLL_S), False
    with _open(device) as file:
        while not _try_lock(file):
            holder = os.pread(file.fileno(), 500, 0).decode(errors="replace") or "another command"
            if time.monotonic() > deadline:
                fix = "wait for it to end, or have this command wait with --wait MINUTES"
                raise AutotuneError(device, f"this device is in use by {holder}", fix)
            if wait_s and not told:
                log.info("waiting for %s, which is in use by %s", device, holder)
            told = True
            time.sleep(POLL_S)
        words = f"process {os.getpid()} of user {os.getuid()}, on the study '{study}'"
        with contextlib.suppress(OSError):
            file.truncate(0)
            file.write(f"{words} since {time.strftime('%F %T')}".encode())
        yield
