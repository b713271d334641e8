"""Calls a function in a process of its own, which cannot outlive this one."""

import ctypes
import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from autotune.errors import AutotuneError, described
from autotune.serving.process import ending

T = TypeVar("T")
PR_SET_PDEATHSIG = 1
GRACE_S = 60


def in_own_process(function: Callable[[], T], start_method: str, most_s: float | None = None) -> T:
    """Call a function in a child process, and return its result. Any failure of the child, or its
    running for over `most_s` seconds, is raised here as an AutotuneError."""
    context: Any = multiprocessing.get_context(start_method)
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_call, args=(function, theirs, os.getpid()))
    with theirs:
        process.start()
    fix = "the same command carries on"
    try:
        if not ours.poll(most_s):
            cause = f"it was stopped after {most_s:.0f} s, far past its budget"
            raise AutotuneError("the run", cause, fix)
        failed, result = ours.recv()
    except EOFError:
        process.join()
        raise AutotuneError("the run", f"its process {ending(process.exitcode)}", fix) from None
    finally:
        process.terminate()
        process.join(GRACE_S)
        process.kill()
        process.join()
    if failed:
        raise result
    return result  # type: ignore[no-any-return]


def _call(function: Callable[[], Any], pipe: Connection, parent: int) -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent passes it on
    if os.getppid() != parent:
        return
    try:
        outcome = False, function()
    except AutotuneError as error:
        outcome = True, error
    except OSError as error:
        outcome = True, AutotuneError.of(error)
    except Exception as error:
        traceback.print_exc()
        outcome = True, AutotuneError("autotune", described(error), "report this, with the log")
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    pipe.send(outcome)
