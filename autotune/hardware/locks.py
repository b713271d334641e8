"""One command at a time on each device, for all of a machine's users. A lock ends with it."""

import contextlib
import fcntl
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from autotune.errors import AutotuneError, BadInput

POLL_S = 0.2


def _open(device: str) -> int:
    """Not under TMPDIR, which schedulers give each job one of."""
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
            return descriptor
        return os.open(path, os.O_RDWR | os.O_NOFOLLOW)
    except OSError as error:
        fix = "name a folder that all of the machine's users can write to in AUTOTUNE_LOCKS"
        raise BadInput(path, f"cannot lock the device: {error.strerror}", fix) from None


def _take(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def is_held(device: str) -> bool:
    descriptor = _open(device)
    try:
        return not _take(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def holding_all(
    devices: Iterable[str],
    study: str,
    wait_s: float = 0,
    note: Callable[[str], None] = lambda _: None,
) -> Iterator[None]:
    """In one order, so that two commands cannot each wait for the other."""
    with contextlib.ExitStack() as stack:
        for device in sorted(set(devices)):
            stack.enter_context(holding(device, study, wait_s, note))
        yield


@contextlib.contextmanager
def holding(
    device: str, study: str, wait_s: float = 0, note: Callable[[str], None] = lambda _: None
) -> Iterator[None]:
    descriptor, told = _open(device), False
    deadline = time.monotonic() + max(wait_s, POLL_S)  # another may only be looking
    try:
        while not _take(descriptor):
            holder = os.pread(descriptor, 500, 0).decode(errors="replace") or "another command"
            if time.monotonic() > deadline:
                fix = "wait for it to end, or have this command wait with --wait MINUTES"
                raise AutotuneError(device, f"this device is in use by {holder}", fix)
            if wait_s and not told:
                note(f"waiting for {device}, which is in use by {holder}")
            told = True
            time.sleep(POLL_S)
        words = f"process {os.getpid()} of user {os.getuid()}, on the study '{study}'"
        with contextlib.suppress(OSError):
            os.ftruncate(descriptor, 0)
            os.pwrite(descriptor, f"{words} since {time.strftime('%F %T')}".encode(), 0)
        yield
    finally:
        os.close(descriptor)
