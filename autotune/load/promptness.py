"""Asks Linux to wake the generator on time, in ways that need no privilege."""

import ctypes
import gc
import os
import platform
import struct
from collections.abc import Iterator
from contextlib import contextmanager

PR_SET_TIMERSLACK = 29
SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}
SHORTEST_SLICE_NS = 100_000


def _set_slice(libc: ctypes.CDLL, nanoseconds: int) -> None:
    """Set this thread's time slice; 0 restores the default. From Linux 6.12, a thread with a short
    slice preempts busy ones as it wakes, but gets no more CPU. Earlier kernels ignore it."""
    number = SCHED_SETATTR.get(platform.machine())
    if number and os.sched_getscheduler(0) == os.SCHED_OTHER:
        nice = os.getpriority(os.PRIO_PROCESS, 0)
        attributes = struct.pack("IIQiIQQQ", 48, os.SCHED_OTHER, 0, nice, 0, nanoseconds, 0, 0)
        libc.syscall(number, 0, attributes, 0)


@contextmanager
def punctual_wakeups() -> Iterator[None]:
    collecting, libc = gc.isenabled(), ctypes.CDLL(None)
    gc.disable()
    libc.prctl(PR_SET_TIMERSLACK, ctypes.c_ulong(1))  # or each wait ends 50 us late
    _set_slice(libc, SHORTEST_SLICE_NS)
    try:
        yield
    finally:
        _set_slice(libc, 0)
        libc.prctl(PR_SET_TIMERSLACK, ctypes.c_ulong(0))
        if collecting:
            gc.enable()
