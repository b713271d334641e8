"""Reads and writes runs. Each call is one transaction, committed when it returns."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import sqlalchemy as sa

from autotune.errors import AutotuneError, BadInput, suggest
from autotune.store.connect import connect, parse_url, sqlite_file
from autotune.store.tables import front, runs, trials
from autotune.study.words import Run, Trial

COLUMNS_ONLY = {"run", "conditions", "front"}


class Store:
    def __init__(self, url: str, create: bool) -> None:
        """Without `create`, a missing SQLite file reads as empty, and stays missing."""
        self.url = parse_url(url)
        file = sqlite_file(self.url)
        if file and create:
            file.parent.mkdir(parents=True, exist_ok=True)
        absent = file is not None and not file.exists() and not create
        self._engine = connect(sa.URL.create("sqlite") if absent else self.url)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._engine.dispose()

    def add(self, run: Run) -> Run:
        with self._transaction() as connection:
            insert = runs.insert().values(_run_row(run)).returning(runs.c.run)
            return run.but(run=connection.execute(insert).scalar_one())

    def save(self, run: Run, trial: Trial | None = None) -> None:
        """The run and its front, with a trial that has just ended or been confirmed."""
        with self._transaction() as connection:
            connection.execute(runs.update().where(runs.c.run == run.run).values(_run_row(run)))
            connection.execute(front.delete().where(front.c.run == run.run))
            for rank, entry in enumerate(run.front, 1):
                connection.execute(front.insert().values(_trial_row(run, entry) | {"rank": rank}))
            if trial:
                key = (trials.c.run == run.run) & (trials.c.trial == trial.trial)
                row = _trial_row(run, trial) | {"status": trial.status, "reason": trial.reason}
                connection.execute(trials.delete().where(key))
                connection.execute(trials.insert().values(row))

    def runs(self, study: str | None = None) -> list[Run]:
        """Oldest first."""
        return self._select(sa.true() if study is None else runs.c.study == study)[::-1]

    def unfinished(self, study: str, fingerprint: str) -> Run | None:
        """The unchanged study's last run, if that did not finish."""
        last = self._select((runs.c.study == study) & (runs.c.fingerprint == fingerprint), 1)
        return last[0] if last and last[0].status != "finished" else None

    def last_front(self, study: str) -> tuple[Trial, ...]:
        last = self._select((runs.c.study == study) & (runs.c.status == "finished"), 1)
        return last[0].front if last else ()

    def find(self, study: str, number: int | None = None) -> Run:
        """By default the latest finished run."""
        named = runs.c.study == study
        which = runs.c.status == "finished" if number is None else runs.c.run == number
        if found := self._select(named & which, 1):
            return found[0]
        if others := self._select(named, 10):
            cause = "no run of it has finished" if number is None else f"it has no run {number}"
            listed = ", ".join(f"{run.run} ({run.status})" for run in others)
            raise BadInput(study, cause, f"run the study, or give --run one of: {listed}")
        with self._transaction() as connection:
            names = list(connection.scalars(sa.select(runs.c.study).distinct()))
        fix = (
            suggest(study, names)
            if names
            else "run the study, go to the folder where it ran, or name its store with --store"
        )
        raise BadInput(study, f"there is no study of this name in {self.url}", fix)

    def trials(self, run: Run) -> list[Trial]:
        query = sa.select(trials.c.record).where(trials.c.run == run.run).order_by(trials.c.trial)
        with self._transaction() as connection:
            return [Trial.model_validate(record) for record in connection.scalars(query)]

    def trial(self, run: Run, number: int) -> Trial:
        known = {trial.trial: trial for trial in (*self.trials(run), *run.front)}
        if number not in known:
            fix = "'autotune trials' lists the ones that it has"
            raise BadInput(f"--trial {number}", f"run {run.run} has no such trial", fix)
        return known[number]

    def _select(self, condition: sa.ColumnElement[bool], most: int | None = None) -> list[Run]:
        """Newest first."""
        chosen = sa.select(runs).where(condition).order_by(runs.c.run.desc()).limit(most)
        with self._transaction() as connection:
            rows = connection.execute(chosen).all()
            fronts: dict[int, list[Any]] = {row.run: [] for row in rows}
            within = front.c.run.in_(chosen.with_only_columns(runs.c.run))
            entries = sa.select(front.c.run, front.c.record).where(within).order_by(front.c.rank)
            for number, record in connection.execute(entries):
                fronts.setdefault(number, []).append(record)
        return [
            Run.model_validate(
                row.record
                | {"run": row.run, "conditions": row.conditions, "front": fronts[row.run]}
            )
            for row in rows
        ]

    @contextmanager
    def _transaction(self) -> Iterator[sa.Connection]:
        try:
            with self._engine.begin() as connection:
                yield connection
        except sa.exc.DBAPIError as error:
            fix = "check the database and the free disk space; the same command then carries on"
            raise AutotuneError(self.url, f"the store failed: {error.orig}", fix) from None


def _run_row(run: Run) -> dict[str, Any]:
    plain = ("study", "fingerprint", "status", "started_at", "finished_at")
    return {name: getattr(run, name) for name in plain} | {
        "conditions": run.conditions.model_dump(mode="json"),
        "record": run.model_dump(mode="json", exclude=COLUMNS_ONLY),
    }


def _trial_row(run: Run, trial: Trial) -> dict[str, Any]:
    knobs = trial.config.model_dump(include=set(front.columns.keys()))
    return knobs | {
        "run": run.run,
        "trial": trial.trial,
        "config_id": trial.config_id,
        "throughput_rps": trial.throughput_rps,
        "p99_ms": trial.latency_ms and trial.latency_ms.p99,
        "quality_delta": trial.quality.delta,
        "quality_verdict": trial.quality.verdict,
        "gpu_memory_mb": trial.gpu_memory_mb,
        "host_memory_mb": trial.host_memory_mb,
        "record": trial.model_dump(mode="json"),
    }
