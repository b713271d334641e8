"""Reads and writes runs. Each call is one transaction, committed when it returns."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

import sqlalchemy as sa

from autotune.errors import BadInput, suggest
from autotune.records import Decision, Run, Trial, digest
from autotune.store.address import parse_url, shown, sqlite_file
from autotune.store.database import Database
from autotune.store.lease import attended
from autotune.store.rows import read_runs, read_trials, run_row
from autotune.store.tables import decisions, exports, runs


@dataclass(frozen=True)
class Start:
    """The runs that a command found at its start. Any that begins later is a fellow worker's."""

    last_run: int
    unfinished: tuple[int, ...]  # the runs that the command may carry on


class Store:
    def __init__(self, url: str, create: bool, patient: bool = False) -> None:
        """Open a store. Without `create`, a missing SQLite file reads as empty and is not made."""
        self.url = parse_url(url)
        file = sqlite_file(self.url)
        if file and create:
            file.parent.mkdir(parents=True, exist_ok=True)
        absent = file is not None and not file.exists() and not create
        opened = sa.URL.create("sqlite") if absent else self.url
        self.database = Database(self.url, opened, patient, to_tune=create)
        self._transact = self.database.transact

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.database.engine.dispose()

    @property
    def id(self) -> str:
        file = sqlite_file(self.url)
        return digest(file.resolve() if file else shown(self.url))[:16]

    def start(self, study: str, fresh: bool) -> Start:
        def read(connection: sa.Connection) -> Start:
            unfinished = (runs.c.study == study) & (runs.c.status != "finished")
            query = sa.select(runs.c.run).where(unfinished)
            numbers = () if fresh else tuple(connection.scalars(query))
            return Start(connection.scalar(sa.select(sa.func.max(runs.c.run))) or 0, numbers)

        return self._transact(read, alone=True)

    def join(self, new: Run, start: Start) -> Run:
        """Return the run to work on: the last with the same fingerprint, if it was unfinished at
        `start` or has begun since; or else `new`, which is added."""

        def find_or_add(connection: sa.Connection) -> Run:
            alike = (runs.c.study == new.study) & (runs.c.fingerprint == new.fingerprint)
            last = next(iter(read_runs(connection, alike, 1)), None)
            if last and (last.run > start.last_run or last.run in start.unfinished):
                return last
            insert = runs.insert().values(run_row(new)).returning(runs.c.run)
            return new.but(run=connection.execute(insert).scalar_one())

        return self._transact(find_or_add, alone=True)

    def runs(self, study: str | None = None, since: int = 0) -> list[Run]:
        """List the runs, oldest first."""
        named = sa.true() if study is None else runs.c.study == study
        return self._select(named & (runs.c.run >= since))[::-1]

    def finished(self, study: str, most: int, before: int | None = None) -> list[Run]:
        """List a study's finished runs, newest first."""
        earlier = sa.true() if before is None else runs.c.run < before
        return self._select((runs.c.study == study) & (runs.c.status == "finished") & earlier, most)

    def find(self, study: str, number: int | None = None) -> Run:
        """Return a study's run by its number, or else its latest finished run."""
        named = runs.c.study == study
        which = runs.c.status == "finished" if number is None else runs.c.run == number
        if found := self._select(named & which, 1):
            return found[0]
        if others := self._select(named, 10):
            cause = "no run of it has finished" if number is None else f"it has no run {number}"
            listed = ", ".join(f"{run.run} ({run.status})" for run in others)
            raise BadInput(study, cause, f"run the study, or name one of these runs: {listed}")
        names = self.studies()
        fix = "run the study, go to the folder where it ran, or name its store with --store"
        fix = suggest(study, names) if names else fix
        raise BadInput(study, f"there is no study of this name in {shown(self.url)}", fix)

    def studies(self) -> list[str]:
        names = self._transact(lambda c: list(c.scalars(sa.select(runs.c.study).distinct())))
        if not all(names):  # a page of zeros reads as rows of nulls
            raise self.database.damaged("one of its runs has no name")
        return sorted(names)

    def trials(self, run: Run) -> list[Trial]:
        """List a run's trials. After a prune, only its baseline and its front are left."""
        kept = {trial.trial: trial for trial in (run.baseline, *run.front) if trial}
        journal = self._transact(lambda connection: read_trials(connection, run.run))
        every = kept | {trial.trial: trial for trial in journal}
        return [every[number] for number in sorted(every)]

    def decisions(self, run: Run) -> list[Decision]:
        if not self._transact(lambda c: sa.inspect(c).has_table(decisions.name)):
            return []  # a read-only store of format 0001
        query = sa.select(decisions).filter_by(run=run.run).order_by(decisions.c.decision)
        rows = self._transact(lambda connection: connection.execute(query).mappings().all())
        return [Decision.model_validate(dict(row)) for row in rows]

    def trial(self, run: Run, number: int) -> Trial:
        for trial in self.trials(run):
            if trial.trial == number:
                return trial
        fix = "'autotune trials' lists those that it has. A prune leaves the front and baseline"
        raise BadInput(f"--trial {number}", f"run {run.run} has no such trial", fix)

    def note_export(self, run: Run, trial: Trial, path: Path, canary: bool) -> int:
        """Record an export that is about to be made, and return its row's number."""
        row = {"run": run.run, "trial": trial.trial, "path": str(path), "canary": canary}
        insert = exports.insert().values(exported_at=datetime.now(UTC), **row)
        numbered = insert.returning(exports.c.export)
        return int(self._transact(lambda connection: connection.execute(numbered).scalar_one()))

    def forget_export(self, number: int) -> None:
        self._transact(
            lambda connection: connection.execute(exports.delete().filter_by(export=number))
        )

    def last_export(
        self, study: str, was_made: Callable[[Path, int, int], bool] = lambda *_: True
    ) -> Path | None:
        """Return the folder of a study's latest export, canaries apart. A killed export leaves a
        row too, so `was_made` is asked of each one's folder, run and trial."""
        query = sa.select(exports.c.path, exports.c.run, exports.c.trial).join(runs)
        query = query.where(runs.c.study == study, ~exports.c.canary)
        rows = self._transact(lambda c: c.execute(query.order_by(exports.c.export.desc())).all())
        return next((Path(path) for path, *source in rows if was_made(Path(path), *source)), None)

    def _select(self, condition: sa.ColumnElement[bool], most: int | None = None) -> list[Run]:
        """Read runs, and mark as interrupted any whose workers were all killed."""

        def read(connection: sa.Connection) -> list[Run]:
            found = read_runs(connection, condition, most)
            running = {run.run for run in found if run.status == "running"}
            left = running - attended(connection) if running else running
            return [run.but(status="interrupted") if run.run in left else run for run in found]

        return self._transact(read)
