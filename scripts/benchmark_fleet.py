"""Four workers against one on a fixed set of trials; and `front` on a year of nightly runs.

`python scripts/benchmark_fleet.py [--only workers|year]`. It needs PostgreSQL's programs.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import sqlalchemy as sa

from autotune.store import tables
from autotune.store.rows import run_row, write_run, write_trial
from tests.models import known_model, write_full_study
from tests.postgres import Postgres, running_postgres
from tests.stores import Store

AUTOTUNE = [sys.executable, "-m", "autotune"]
TRIALS, STUDIES, NIGHTS, TRIALS_A_NIGHT = 32, 20, 365, 8


def write(folder: Path, trials: int) -> None:
    """Each value of a field that the model ignores is one more trial of the same length."""
    known_model(folder / "m", max_batch_size=0, base_ms=40)
    space = {"config": {"parameters.unused": list(range(trials - 1))}}
    keys = {"target": {"p90_ms": 200}, "objectives": ["throughput"], "search_space": space}
    write_full_study(folder / "s.yaml", model="m", budget={"minutes": 30, "trials": trials}, **keys)


def timed(folder: Path, url: str, workers: int) -> tuple[float, float]:
    """From the commands' start until the last trial is stored, and until they end."""
    with Store(url, create=True) as store:
        began, measured = time.monotonic(), None
        processes = [
            subprocess.Popen(
                [*AUTOTUNE, "run", "s.yaml", "--store", url],
                cwd=folder,
                env=os.environ | {"AUTOTUNE_LOCKS": str(folder / f"machine{number}")},
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
            for number in range(workers)
        ]
        count = sa.select(sa.func.count()).select_from(tables.trials)
        while any(process.poll() is None for process in processes):
            if not measured and store.database.transact(lambda c: c.scalar(count)) == TRIALS:
                measured = time.monotonic() - began
            time.sleep(0.25)
        assert measured and len(store.runs()) == 1 and not any(p.returncode for p in processes)
        return measured, time.monotonic() - began


def workers(folder: Path, postgres: Postgres) -> None:
    write(folder, TRIALS)
    one, four = (timed(folder, postgres.new_database(), count) for count in (1, 4))
    for what, alone, together in zip((f"{TRIALS} trials", "the whole run"), one, four, strict=True):
        print(
            f"{what}: 1 worker {alone:.0f} s, 4 workers {together:.0f} s: {alone / together:.2f}x"
        )


def year(folder: Path, postgres: Postgres) -> None:
    """A real run's records, stored again for each night of each study, with no prune."""
    write(folder, 3)
    subprocess.run([*AUTOTUNE, "run", "s.yaml"], cwd=folder, check=True, capture_output=True)
    with Store(str(folder / ".autotune" / "autotune.db"), create=False) as store:
        real = store.find("s")
        measured = store.trials(real)
    journal = [
        measured[n % 3].but(trial=n, config=measured[n % 3].config.but(instance_count=n + 1))
        for n in range(TRIALS_A_NIGHT)
    ]
    for kind, url in (("SQLite", str(folder / "year.db")), ("PostgreSQL", postgres.new_database())):
        with Store(url, create=True) as store, store.database.engine.begin() as connection:
            for night in range(NIGHTS):
                for study in range(STUDIES):
                    run = real.but(study=f"s{study}", started_at=real.started_at + timedelta(night))
                    row = run_row(run) | {"status": "running"}
                    number = connection.scalar(
                        tables.runs.insert().values(row).returning(tables.runs.c.run)
                    )
                    write_run(connection, run.but(run=number))
                    for trial in journal:
                        write_trial(connection, number, trial)
        times = []
        for _ in range(9):
            began = time.monotonic()
            subprocess.run(
                [*AUTOTUNE, "front", "s7", "--store", url], check=True, capture_output=True
            )
            times.append(time.monotonic() - began)
        median = statistics.median(times)
        print(
            f"front, {kind}, {NIGHTS * STUDIES:,} runs: median {median:.2f} s, "
            f"slowest {max(times):.2f} s"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("workers", "year"))
    only = parser.parse_args().only
    with running_postgres() as server:
        for part in (part for part in (workers, year) if only in (None, part.__name__)):
            with tempfile.TemporaryDirectory() as scratch:
                part(Path(scratch), server)
