"""Runs autotune as a user does, and replays load against a config."""

import json
import math
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import psutil

from autotune.kinds import prepare
from autotune.kinds.baseline import open_bench
from autotune.measure.calibration import ramp
from autotune.measure.session import Session
from autotune.records import MAIN, Config
from autotune.study.reader import read_study

BISECTIONS = 6


@dataclass(frozen=True)
class Tuned:
    result: dict
    trials: list[dict]
    to_search_end_s: float  # from the command's start, builds apart, as are the next three
    to_winner_s: float  # until nothing but a failed soak could change it
    to_proof_s: float
    whole_s: float
    peak_mb: float  # of the tuner's own process

    @property
    def winner(self) -> dict:
        return self.result["front"][0]


def _command(*arguments: object) -> list[str]:
    return [sys.executable, "-m", "autotune", *map(str, arguments), "--json"]


def tune(study: Path, home: Path, seed: int = 0, flags: Sequence[str] = ("--fresh",)) -> Tuned:
    environment = os.environ | {"AUTOTUNE_HOME": str(home)}
    home.mkdir(parents=True, exist_ok=True)
    command = _command("run", study, *flags, "--set", f"seed={seed}")
    began, peak_kb = time.time(), 0
    with (home / "result.json").open("w") as out, (home / "log").open("w") as log:
        process = subprocess.Popen(command, env=environment, stdout=out, stderr=log)
        while process.poll() is None:
            with suppress(OSError, IndexError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak_kb = int(status.split("VmHWM:")[1].split()[0])
                time.sleep(0.25)
    ended = time.time()
    if process.returncode:
        raise RuntimeError((home / "log").read_text())
    result = json.loads((home / "result.json").read_text())
    journal = subprocess.check_output(_command("trials", result["study"]), env=environment)
    confirmed = datetime.fromisoformat(result["front"][0]["confirmed_at"]).timestamp()
    began += result["build_seconds"]
    trials, decisions = (json.loads(journal)[part] for part in ("trials", "decisions"))
    # The run's own clock leaves out the command's start-up, which is added back.
    finished = datetime.fromisoformat(result["finished_at"]).timestamp()
    start_up_s = finished - began - result["search_seconds"]
    leads = [
        start_up_s + each["figures"]["seconds"] for each in decisions if each["code"] == "leads"
    ]
    times = leads[0], leads[-1], confirmed - began, ended - began
    return Tuned(result, trials, *times, peak_kb / 1024)


def baseline(study: Path) -> Config:
    return prepare(read_study(study)).space.baseline


@contextmanager
def deployed(study: Path, home: Path, config: dict) -> Iterator[Session]:
    job, chosen = prepare(read_study(study)), Config(**config)
    bench = open_bench(job, home / "variants")
    bench.build(MAIN, chosen.variant, 600)
    with bench.open(chosen) as session:
        ramp(session)
        yield session


def replay_p99(session: Session, rate: float, requests: int, seed: int) -> float:
    """Seeds under a million are ones that no run uses."""
    return session.probe(rate, requests, seed, "measure")[0].latency_ms.p99 or math.inf


def replayed_limits(
    sessions: Sequence[Session], guesses: Sequence[float], target_ms: float, seconds: float
) -> list[float]:
    """Bisects each config's limit on one schedule, by turns, so that all meet the same machine.

    The result is the highest rate that met the target, or 0; so it is at most 1.6 times the guess.
    """
    brackets = [[guess / 2.5, guess * 1.6] for guess in guesses]
    for _ in range(BISECTIONS):
        for session, bracket in zip(sessions, brackets, strict=True):
            rate = math.sqrt(math.prod(bracket))
            bracket[replay_p99(session, rate, round(rate * seconds), seed=7) > target_ms] = rate
    return [low * (low > guess / 2.5) for (low, _), guess in zip(brackets, guesses, strict=True)]


def cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])
