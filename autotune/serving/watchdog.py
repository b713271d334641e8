"""Runs a command that cannot outlive its owner: `watchdog.py FOLDER SHM_PREFIX CLEANUP COMMAND...`.

The owner holds this process's standard input. When that closes, as it does even if the owner is
killed, the command and all its descendants are killed, and the folder and shared memory removed.
CLEANUP, a command as a JSON list, runs then too, unless the owner has written a byte.
The command's exit code goes to standard output. Its output goes to standard error, which is
FOLDER/output.log. Past a size, the end of that file is moved to output.log.1.
"""

import contextlib
import ctypes
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from threading import Thread

import psutil

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
CLEANUP_TIMEOUT_S = 600
MOST_LOG_BYTES, LOG_CHECK_S = 8 * 2**20, 0.1
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def watch(folder: str, shm_prefix: str, cleanup: list[str], command: list[str]) -> None:
    prctl = ctypes.CDLL(None).prctl
    prctl(PR_SET_CHILD_SUBREAPER, 1)  # orphans come here, so none can slip away
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: sys.exit())
    try:
        if command:
            child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=sys.stderr,
                preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGKILL),
            )
            Thread(target=_report_exit, args=(child,), daemon=True).start()
            Thread(target=_rotate, args=(Path(folder, "output.log"),), daemon=True).start()
        if os.read(0, 1):
            cleanup = []
    except OSError as error:  # there is no such program. Its owner reads the log before it goes
        print(f"error: cannot start {command[0]}: {error.strerror}", file=sys.stderr, flush=True)
        os.write(1, b"127\n")
        os.read(0, 1)
    finally:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        _kill_descendants()
        if cleanup:
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                subprocess.run(cleanup, capture_output=True, timeout=CLEANUP_TIMEOUT_S)
        for region in Path("/dev/shm").glob(f"{shm_prefix}*") if shm_prefix else ():
            region.unlink(missing_ok=True)
        shutil.rmtree(folder, ignore_errors=True)


def _report_exit(child: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(OSError):
        os.write(1, f"{child.wait()}\n".encode())


def _rotate(log: Path) -> None:
    """Cap the log's size. It is a file, since a pipe would stall the server if we stalled."""
    while True:
        time.sleep(LOG_CHECK_S)
        with contextlib.suppress(OSError):
            if log.stat().st_size > MOST_LOG_BYTES:
                with log.open("r+b") as file:
                    file.seek(-MOST_LOG_BYTES, os.SEEK_END)
                    last = file.read(MOST_LOG_BYTES), file.read(MOST_LOG_BYTES)  # and any since
                    file.truncate(0)
                log.with_name("output.log.1").write_bytes(b"".join(last)[-MOST_LOG_BYTES:])


def _kill_descendants() -> None:
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        with contextlib.suppress(ChildProcessError):
            os.wait()


if __name__ == "__main__":
    watch(sys.argv[1], sys.argv[2], json.loads(sys.argv[3]), sys.argv[4:])
