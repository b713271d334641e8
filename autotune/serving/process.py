"""Runs child processes that end when this one does, however it ends."""

import contextlib
import json
import select
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

import psutil

from autotune.log import server_output
from autotune.serving.causes import KILLED

LOG_TAIL_BYTES, LOGGED_LINES = 65536, 100
NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1"}
NO_TELEMETRY |= {"HF_HUB_DISABLE_TELEMETRY": "1", "VLLM_NO_USAGE_STATS": "1"}


def server_environment(gpu: str | None) -> dict[str, str]:
    """Return the variables that show a server only these GPUs, so that it cannot use another."""
    return NO_TELEMETRY | {"CUDA_VISIBLE_DEVICES": gpu or ""}


def scratch_folder() -> Path:
    # Triton's Python stub cannot open a path that is not ASCII.
    parent = tempfile.gettempdir() if tempfile.gettempdir().isascii() else "/tmp"
    return Path(tempfile.mkdtemp(prefix="autotune-", dir=parent))


class Guarded:
    """A child process that is killed on exit. Then the command `cleanup` runs, and `folder` and any
    shared memory named `shm_prefix*` are removed. With `cwd`, it works in that folder."""

    def __init__(
        self,
        command: Sequence[str],
        folder: Path,
        environment: Mapping[str, str] | None = None,
        shm_prefix: str = "",
        cleanup: Sequence[str] = (),
        cwd: bool = False,
    ) -> None:
        self._log, self._farewell = folder / "output.log", b""
        self._exit_code: int | None = None
        watchdog = [sys.executable, "-P", str(Path(__file__).with_name("watchdog.py"))]
        with self._log.open("ab") as log:  # appending, so that the watchdog can empty it
            self._watchdog = subprocess.Popen(
                [*watchdog, str(folder), shm_prefix, json.dumps(cleanup), *command],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=environment,
                cwd=folder if cwd else None,
                start_new_session=True,  # a signal to our group must leave it to clean up
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._watchdog.communicate(self._farewell)

    def skip_cleanup(self) -> None:
        self._farewell = b"."

    def exit_code(self, wait_s: float = 0) -> int | None:
        reports = self._watchdog.stdout
        if self._exit_code is None and reports and select.select([reports], [], [], wait_s)[0]:
            self._exit_code = int(reports.readline() or 1)
        return self._exit_code

    def processes(self) -> list[psutil.Process]:
        return psutil.Process(self._watchdog.pid).children(recursive=True)

    def output(self, whole: bool = False) -> list[str]:
        """Return the last lines that the process wrote; or with `whole`, all that were kept."""
        data = b""
        for path in (self._log.with_name("output.log.1"), self._log):
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                file.seek(0 if whole else max(0, path.stat().st_size - LOG_TAIL_BYTES))
                data += file.read()
        return data[0 if whole else -LOG_TAIL_BYTES :].decode(errors="replace").splitlines()

    def log_output(self) -> list[str]:
        """Return the last lines that the process wrote, and copy their end into the run's log."""
        if lines := self.output():
            server_output.debug("the server's last output:\n%s", "\n".join(lines[-LOGGED_LINES:]))
        return lines


def ending(exit_code: int) -> str:
    if exit_code == -signal.SIGKILL:
        return KILLED
    return f"died: {signal.strsignal(-exit_code)}" if exit_code < 0 else f"exited with {exit_code}"


def summarize(faults: Sequence[str], exit_code: int | None) -> str:
    """Join the last faults that a server logged, and how it ended if it has, into one message."""
    words = [line[:300] for line in faults[-3:]]
    return "; ".join(words if exit_code is None else [*words, f"the server {ending(exit_code)}"])


def run_command(command: Sequence[str], timeout_s: float, folder: Path) -> str | None:
    """Run a build's command, and return what went wrong, or None on success."""
    with Guarded(command, folder) as process:
        code = process.exit_code(timeout_s)
        if code is None:
            return f"the build was stopped after {timeout_s:.0f} s: raise budget.build_minutes"
        if code > 0 and process.output():
            return process.output()[-1][:1000]
        return f"the build {ending(code)}" if code else None
