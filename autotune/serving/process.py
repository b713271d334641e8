"""Child processes that end when this one does, however it ends."""

import select
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

import psutil

LOG_TAIL_BYTES = 65536


class Guarded:
    """Owns `folder`, and shared memory named `shm_prefix*`: both go when the process does."""

    def __init__(
        self,
        command: Sequence[str],
        folder: Path,
        environment: Mapping[str, str] | None = None,
        shm_prefix: str = "",
    ) -> None:
        self._log = folder / "output.log"
        self._exit_code: int | None = None
        watchdog = [sys.executable, "-P", str(Path(__file__).with_name("watchdog.py"))]
        with self._log.open("wb") as log:
            self._watchdog = subprocess.Popen(
                [*watchdog, str(folder), shm_prefix, *command],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=environment,
                start_new_session=True,  # a signal to our group must leave it to clean up
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._watchdog.communicate()

    def exit_code(self, wait_s: float = 0) -> int | None:
        reports = self._watchdog.stdout
        if self._exit_code is None and reports and select.select([reports], [], [], wait_s)[0]:
            self._exit_code = int(reports.readline() or 1)
        return self._exit_code

    def processes(self) -> list[psutil.Process]:
        return psutil.Process(self._watchdog.pid).children(recursive=True)

    def output(self) -> list[str]:
        """The last lines that it wrote."""
        try:
            with self._log.open("rb") as log:
                log.seek(max(0, self._log.stat().st_size - LOG_TAIL_BYTES))
                return log.read().decode(errors="replace").splitlines()
        except FileNotFoundError:
            return []


def ending(exit_code: int) -> str:
    if exit_code == -signal.SIGKILL:
        return "was killed, as happens when memory runs out"
    return f"died: {signal.strsignal(-exit_code)}" if exit_code < 0 else f"exited with {exit_code}"


def run_command(command: Sequence[str], timeout_s: float, folder: Path) -> str | None:
    """None on success, and otherwise what went wrong."""
    with Guarded(command, folder) as process:
        code = process.exit_code(timeout_s)
        if code is None:
            return f"the build was stopped after {timeout_s:.0f} s, by budget.build_minutes"
        if code > 0 and process.output():
            return process.output()[-1][:1000]
        return f"the build {ending(code)}" if code else None
