"""Runs the GPU benchmark's commands, each of which prints JSON, and stops any that is late."""

import json
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from scripts.benchmarks.gpu_deadline import STOPPING_S

NOTHING_MEETS_THE_STUDY = 3  # autotune's exit code, with which it still prints its result


class StepFailed(Exception):
    """A command that failed, was stopped at its deadline, or had no time to start."""


def stop(process: subprocess.Popen, patience_s: float) -> None:
    """Interrupt a process, and kill it if it stays. autotune's servers end when it does."""
    process.send_signal(signal.SIGINT)
    try:
        process.wait(patience_s)
    except subprocess.TimeoutExpired:
        pass
    finally:
        process.kill()
        process.wait()


def last_words(logged: str) -> str:
    """Return autotune's error and its fix, or else the last line, which ends a traceback."""
    lines = logged.strip().splitlines()
    marked = [line for line in lines if line.startswith(("error: ", "fix: "))]
    return "; ".join(line[:500] for line in marked[-2:] or lines[-1:])


@dataclass(frozen=True)
class Commands:
    """Starts commands in one environment, and keeps what they write to stderr in one log."""

    log: Path
    environment: dict[str, str]
    began: float

    def note(self, words: str, shown: bool = True) -> None:
        """Add a line to the log, with the seconds since the benchmark began."""
        line = f"[{time.monotonic() - self.began:5.0f} s] {words}"
        with self.log.open("a", encoding="utf-8") as log:
            print(line, file=log)
        if shown:
            print(line, file=sys.stderr)

    def autotune(self, stop_at: float, *arguments: object) -> dict:
        """Run an autotune command as a user does, and return what it prints with --json."""
        return self.python(stop_at, "-m", "autotune", *map(str, arguments), "--json")

    def torch(self, stop_at: float, job: str, **arguments: object) -> dict:
        """Run one of the jobs of gpu_torch.py, and return its result."""
        encoded = json.dumps(arguments, default=str)
        return self.python(stop_at, "-m", "scripts.benchmarks.gpu_torch", job, encoded)

    def python(self, stop_at: float, *arguments: str) -> dict:
        """Run this interpreter until `stop_at` at the latest, and return the JSON it prints."""
        if time.monotonic() >= stop_at:
            raise StepFailed("no time was left for it")
        command = [sys.executable, "-P", *arguments]  # -P: import nothing from the user's folder
        self.note(shlex.join(command), shown=False)
        # Files and not pipes, which a process that outlived the command would hold open.
        with self.log.open("ab") as log, tempfile.TemporaryFile() as printed:
            logged_before = log.tell()
            process = subprocess.Popen(
                command, env=self.environment, stdin=subprocess.DEVNULL, stdout=printed, stderr=log
            )
            try:
                code = process.wait(stop_at - time.monotonic())
            except subprocess.TimeoutExpired:
                raise StepFailed("it was stopped at its deadline") from None
            finally:
                stop(process, STOPPING_S)
            printed.seek(0)
            output = printed.read()
        if code not in (0, NOTHING_MEETS_THE_STUDY):
            logged = self.log.read_bytes()[logged_before:].decode(errors="replace")
            raise StepFailed(f"it exited with {code}: {last_words(logged)}")
        try:
            return json.loads(output)
        except ValueError:
            raise StepFailed(f"it printed no JSON: {output[:200]!r}") from None
