"""Deletes old runs' trials, or whole runs on request, and says which variants are still used."""

from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import sqlalchemy as sa

from autotune.records import Trial
from autotune.store import optuna_tables
from autotune.store.address import sqlite_file
from autotune.store.lease import attended
from autotune.store.rows import read_runs
from autotune.store.store import Store
from autotune.store.tables import decisions, exports, front, runs, trials, workers


@dataclass(frozen=True)
class Pruned:
    trials: int
    runs: int
    wanted: set[str]  # the cache keys that the remaining trials refer to


def prune_store(store: Store, keep: int, forget_days: float | None, dry_run: bool) -> Pruned:
    """Delete old runs' trials, sparing exported trials and each study's last `keep`, live and last
    finished runs. An old run with no export goes whole if unfinished or over `forget_days` old."""
    studies: list[str] = []

    def work(connection: sa.Connection) -> Pruned:
        exported = set(map(tuple, connection.execute(sa.select(exports.c.run, exports.c.trial))))
        live, dropped, forgotten, wanted = attended(connection), 0, 0, set[str]()
        for study in connection.scalars(sa.select(runs.c.study).distinct()).all():
            every = read_runs(connection, runs.c.study == study)
            last = next((run.run for run in every if run.status == "finished"), None)
            for age, run in enumerate(every):
                own = [number for of, number in exported if of == run.run]
                left, journal = [run.baseline, *run.front], trials.c.run == run.run
                if age >= keep and run.run not in (last, *live):
                    studies.append(optuna_tables.study_name(study, run.run))
                    connection.execute(decisions.delete().filter_by(run=run.run))
                    spared = trials.c.trial.in_(own)
                    dropped += connection.execute(trials.delete().where(journal & ~spared)).rowcount
                    days = (datetime.now(UTC) - run.started_at) / timedelta(days=1)
                    expired = forget_days is not None and days > forget_days
                    if not own and (expired or run.status != "finished"):
                        for table in (workers, front, runs):
                            connection.execute(table.delete().where(table.c.run == run.run))
                        forgotten += 1
                        continue
                wanted |= {run.conditions.model.get("conversion", {}).get("key", "")}
                records = connection.scalars(sa.select(trials.c.record).where(journal))
                for trial in (*left, *map(Trial.model_validate, records)):
                    wanted |= trial.artifact.cache_keys if trial and trial.artifact else set()
        if dry_run:
            connection.rollback()
        return Pruned(dropped, forgotten, wanted)

    pruned = store.database.transact(work, alone=True)
    if not dry_run and (pruned.trials or pruned.runs):
        optuna_tables.forget(store.database, studies)
        if sqlite_file(store.url):  # or the file would keep its size
            with closing(store.database.engine.raw_connection()) as raw:
                raw.cursor().execute("VACUUM")
    return pruned
