"""Lets several workers share a run. Each has a row in the store, with the trial that it holds.

A worker counts as dead when its row has not been touched for LEASE_S, by the database's clock; or
at once, when it was a process of this machine that has gone.
"""

import contextlib
import os
import threading
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any, Self

import psutil
import sqlalchemy as sa

from autotune.records import Decision, Run, Trial
from autotune.store.database import Database
from autotune.store.rows import read_trials, write_run, write_trial
from autotune.store.tables import decisions, runs, trials, workers

BEAT_S, LEASE_S = 5, 30
ALONE = -1  # held in the place of a trial's number by a worker that compares, or finishes the run


@dataclass(frozen=True)
class RunSnapshot:
    """The stored state of a run at one moment, as one worker sees it."""

    finished: bool
    trials: list[Trial]
    in_hand: list[Trial]  # held by the other workers
    orphans: list[Trial]  # begun by workers that have died
    reserved: bool  # another worker has the run to itself, to compare trials or to finish it

    @property
    def failures(self) -> int:
        return sum(not trial.feasible for trial in self.trials)

    @property
    def unmeasured(self) -> list[Trial]:
        known = {trial.trial for trial in self.trials}
        return [trial for trial in self.in_hand if trial.trial not in known]


@cache
def _machine() -> str:
    """Return an id for this boot and PID namespace, within which process ids are comparable."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {Path('/proc/self/ns/pid').stat().st_ino}"
    except OSError:
        return uuid.uuid4().hex


def _is_alive(row: Any, excused: bool = False) -> bool:
    if row.machine == _machine():
        try:
            if psutil.Process(row.pid).status() == psutil.STATUS_ZOMBIE:
                return False
        except psutil.NoSuchProcess:
            return False
        except psutil.AccessDenied:
            pass
    return excused or bool(row.now - row.beat_at < timedelta(seconds=LEASE_S))


def _rows(connection: sa.Connection, condition: sa.ColumnElement[bool]) -> Sequence[Any]:
    query = sa.select(workers, sa.func.now().label("now")).where(condition)
    return connection.execute(query).all()


def attended(connection: sa.Connection) -> set[int]:
    """Return the numbers of the runs that some living worker is on."""
    return {row.run for row in _rows(connection, sa.true()) if _is_alive(row)}


class WorkerLease:
    """One worker's row in a run, which it keeps fresh and through which it claims work."""

    def __init__(self, database: Database, run: int) -> None:
        self._database, self._run, self._id = database, run, uuid.uuid4().hex
        self._own, self._of_run = workers.c.worker == self._id, workers.c.run == run
        self._leaving = threading.Event()
        self._heart = threading.Thread(target=self._beat, daemon=True)

    def __enter__(self) -> Self:
        self._database.transact(self._hold)
        self._heart.start()
        return self

    def __exit__(self, *_: object) -> None:
        """Give up the lease. A trial that is still in hand is left for the next worker."""
        self._leaving.set()
        self._heart.join(BEAT_S)
        long_ago = sa.select(runs.c.started_at).where(runs.c.run == self._run)
        with contextlib.suppress(sa.exc.DBAPIError), self._database.engine.begin() as connection:
            connection.execute(workers.delete().where(self._own & workers.c.record.is_(None)))
            began = connection.execute(long_ago).scalar_one() - timedelta(days=1)
            connection.execute(workers.update().where(self._own).values(beat_at=began))

    def look(self) -> RunSnapshot:
        return self._database.transact(self._snapshot, alone=True)

    def claim_new(self, trial: Trial, most: int) -> Trial | None:
        """Claim a new or orphaned trial and return it numbered, or None if another worker has that
        config or the run has no more room."""

        def claim(connection: sa.Connection) -> Trial | None:
            snapshot = self._snapshot(connection)
            if snapshot.finished or snapshot.reserved:
                return None
            if trial in snapshot.orphans:
                connection.execute(workers.delete().filter_by(run=self._run, trial=trial.trial))
                self._hold(connection, trial)
                return trial
            every = (*snapshot.trials, *snapshot.in_hand, *snapshot.orphans)
            begun = {each.trial: each.config for each in every}
            if trial.config in begun.values() or len(begun) >= most:
                return None
            numbered = trial.but(trial=max(begun, default=-1) + 1)
            self._hold(connection, numbered)
            return numbered

        return self._database.transact(claim, alone=True)

    def claim_again(self, trial: Trial) -> bool:
        """Claim a stored trial, and say whether that worked: nobody may hold or have changed it."""

        def claim(connection: sa.Connection) -> bool:
            snapshot = self._snapshot(connection)
            taken = snapshot.reserved or any(t.trial == trial.trial for t in snapshot.in_hand)
            if free := trial in snapshot.trials and not taken and not snapshot.finished:
                self._hold(connection, trial)
            return free

        return self._database.transact(claim, alone=True)

    def claim_alone(self, seen: RunSnapshot) -> bool:
        """Claim the whole run, and say whether that worked: nothing may have changed since."""

        def claim(connection: sa.Connection) -> bool:
            if unchanged := self._snapshot(connection) == seen:
                self._hold(connection)
                connection.execute(workers.update().where(self._own).values(trial=ALONE))
            return unchanged

        return self._database.transact(claim, alone=True)

    def save(
        self,
        run: Run,
        trial: Trial | None = None,
        release: bool = True,
        made: Sequence[Decision] = (),
    ) -> None:
        """Store the run, a trial and the decisions since the last save, in one transaction. A
        worker that was taken for dead may still store a trial that nobody else has stored."""
        write = {"run": self._run, "write": uuid.uuid4().hex}

        def save(connection: sa.Connection) -> None:
            held = connection.scalar(sa.select(workers.c.trial).where(self._own))
            if trial:
                stored = sa.select(trials.c.trial).filter_by(run=self._run, trial=trial.trial)
                if held in (trial.trial, ALONE) or connection.scalar(stored) is None:
                    write_trial(connection, self._run, trial)
            write_run(connection, run)
            if made:  # a commit may be tried twice
                connection.execute(decisions.delete().filter_by(**write))
                connection.execute(decisions.insert(), [each.model_dump() | write for each in made])
            if run.status == "finished":
                connection.execute(workers.delete().where(self._of_run))
            elif release:
                self._hold(connection)

        self._database.transact(save, alone=True)

    def _snapshot(self, connection: sa.Connection) -> RunSnapshot:
        # While the store was down, nobody could be heard from.
        excused = time.monotonic() < self._database.failed_at + LEASE_S
        status = connection.scalar(sa.select(runs.c.status).where(runs.c.run == self._run))
        done = read_trials(connection, self._run)
        others = sorted(_rows(connection, self._of_run & ~self._own), key=lambda r: r.trial or 0)
        living = [row for row in others if _is_alive(row, excused)]
        in_hand = [Trial.model_validate(row.record) for row in living if row.record]
        known = {trial.trial for trial in (*done, *in_hand)}
        left = [row.record for row in others if row.record and row.trial not in known]
        orphans = [Trial.model_validate(record) for record in left]
        reserved = any(row.trial == ALONE for row in living)
        return RunSnapshot(status == "finished", done, in_hand, orphans, reserved)

    def _hold(self, connection: sa.Connection, trial: Trial | None = None) -> None:
        """Rewrite this worker's row to say that it holds this trial, or none."""
        connection.execute(workers.delete().where(self._own))
        row = {"worker": self._id, "run": self._run, "machine": _machine(), "pid": os.getpid()}
        held = {"trial": trial.trial, "record": trial.model_dump(mode="json")} if trial else {}
        connection.execute(workers.insert().values(beat_at=sa.func.now(), **row, **held))

    def _beat(self) -> None:
        beat = workers.update().where(self._own).values(beat_at=sa.func.now())
        while not self._leaving.wait(BEAT_S):
            try:
                with self._database.engine.begin() as connection:
                    connection.execute(beat)
            except sa.exc.DBAPIError:
                self._database.failed_at = time.monotonic()
