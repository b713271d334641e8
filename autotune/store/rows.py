"""Converts records to the rows of the tables, and back."""

from collections import defaultdict
from typing import Any

import sqlalchemy as sa

from autotune.records import Run, Trial
from autotune.store.tables import front, runs, trials

COLUMNS_ONLY = {"run", "conditions", "front"}


def run_row(run: Run) -> dict[str, Any]:
    plain = ("study", "fingerprint", "status", "started_at", "finished_at")
    return {name: getattr(run, name) for name in plain} | {
        "conditions": run.conditions.model_dump(mode="json"),
        "record": run.model_dump(mode="json", exclude=COLUMNS_ONLY),
    }


def _trial_row(run: int, trial: Trial) -> dict[str, Any]:
    knobs = trial.config.model_dump(include=set(front.columns.keys()))
    plain = ("trial", "config_id", "throughput_rps", "gpu_memory_mb", "host_memory_mb")
    copied = knobs | {name: getattr(trial, name) for name in plain}
    return copied | {
        "run": run,
        "p99_ms": trial.latency_ms and trial.latency_ms.p99,
        "quality_delta": trial.quality.delta,
        "quality_verdict": trial.quality.verdict,
        "record": trial.model_dump(mode="json"),
    }


def write_run(connection: sa.Connection, run: Run) -> None:
    """Store a run and its front. A finished run stays as it is, whatever a late worker says."""
    unfinished = (runs.c.run == run.run) & (runs.c.status != "finished")
    if connection.execute(runs.update().where(unfinished).values(run_row(run))).rowcount:
        connection.execute(front.delete().where(front.c.run == run.run))
        for rank, entry in enumerate(run.front, 1):
            connection.execute(front.insert().values(_trial_row(run.run, entry) | {"rank": rank}))


def write_trial(connection: sa.Connection, run: int, trial: Trial) -> None:
    reason = trial.reason and trial.reason.replace("\0", "")  # which PostgreSQL's text cannot hold
    row = _trial_row(run, trial) | {"status": trial.status, "reason": reason}
    connection.execute(trials.delete().filter_by(run=run, trial=trial.trial))
    connection.execute(trials.insert().values(row))


def read_trials(connection: sa.Connection, run: int) -> list[Trial]:
    query = sa.select(trials.c.record).where(trials.c.run == run).order_by(trials.c.trial)
    return [Trial.model_validate(record) for record in connection.scalars(query)]


def read_runs(
    connection: sa.Connection, condition: sa.ColumnElement[bool], most: int | None = None
) -> list[Run]:
    """Read the runs that meet a condition, newest first, each with its front."""
    chosen = sa.select(runs).where(condition).order_by(runs.c.run.desc()).limit(most)
    rows = connection.execute(chosen).all()
    fronts: defaultdict[int, Any] = defaultdict(list)
    within = front.c.run.in_(chosen.with_only_columns(runs.c.run))
    entries = sa.select(front.c.run, front.c.record).where(within).order_by(front.c.rank)
    for number, record in connection.execute(entries):
        fronts[number].append(record)
    return [Run(**r.record, run=r.run, conditions=r.conditions, front=fronts[r.run]) for r in rows]
