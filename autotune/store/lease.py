"""A worker's place in a run that several may share. Each has a row, with the trial in its hands.

A worker is dead when its row has not been touched for a lease, by the database's clock; or at once,
when it was a process of this machine that has gone.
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

from autotune.records.decision import Decision
from autotune.records.run import Run
from autotune.records.trial import Trial
from autotune.store.database import Database
from autotune.store.rows import read_trials, write_run, write_trial
from autotune.store.tables import decisions, runs, trials, workers

BEAT_S, LEASE_S = 5, 30
FINISHING = -1  # in the place of a trial's number


@dataclass(frozen=True)
class RunSnapshot:
    """A run, as one worker sees it."""

    finished: bool
    trials: list[Trial]
    in_hand: list[Trial]  # of the other workers
    orphans: list[Trial]  # that dead workers began, and did not end
    finishing: bool  # another worker is finishing the run

    @property
    def failures(self) -> int:
        return sum(not trial.feasible for trial in self.trials)

    @property
    def unmeasured(self) -> list[Trial]:
        known = {trial.trial for trial in self.trials}
        return [trial for trial in self.in_hand if trial.trial not in known]


@cache
def _machine() -> str:
    """Return a name that is equal wherever process ids mean the same."""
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
        self._own = workers.c.worker == self._id
        self._leaving = threading.Event()
        self._heart = threading.Thread(target=self._beat, daemon=True)

    def __enter__(self) -> Self:
        self._database.transact(lambda connection: self._hold(connection, None, None))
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
        """Claim a trial and give it its number. Return None if another worker has that config, or
        the run has no more room."""

        def claim(connection: sa.Connection) -> Trial | None:
            snapshot = self._snapshot(connection)
            begun = {
                t.trial: t.config for t in (*snapshot.trials, *snapshot.in_hand, *snapshot.orphans)
            }
            if snapshot.finished or snapshot.finishing:
                return None
            if trial in snapshot.orphans:
                connection.execute(
                    workers.delete().where(self._of_run, workers.c.trial == trial.trial)
                )
                return self._hold(connection, trial.trial, trial)
            if trial.config in begun.values() or len(begun) >= most:
                return None
            numbered = trial.but(trial=max(begun, default=-1) + 1)
            return self._hold(connection, numbered.trial, numbered)

        return self._database.transact(claim, alone=True)

    def claim_again(self, trial: Trial) -> bool:
        """Claim a stored trial, unless another worker has it in hand or has changed it."""

        def claim(connection: sa.Connection) -> bool:
            snapshot = self._snapshot(connection)
            taken = snapshot.finishing or any(t.trial == trial.trial for t in snapshot.in_hand)
            free = trial in snapshot.trials and not taken and not snapshot.finished
            return free and self._hold(connection, trial.trial, trial) is not None

        return self._database.transact(claim, alone=True)

    def claim_finish(self, seen: RunSnapshot) -> bool:
        def claim(connection: sa.Connection) -> bool:
            if unchanged := self._snapshot(connection) == seen:
                self._hold(connection, FINISHING, None)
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
        worker that was taken for dead may still give a trial that nobody else has."""
        write = {"run": self._run, "write": uuid.uuid4().hex}

        def save(connection: sa.Connection) -> None:
            held = connection.scalar(sa.select(workers.c.trial).where(self._own))
            if trial:
                key = (trials.c.run == self._run) & (trials.c.trial == trial.trial)
                stored = connection.scalar(sa.select(trials.c.trial).where(key))
                if held in (trial.trial, FINISHING) or stored is None:
                    write_trial(connection, self._run, trial)
            write_run(connection, run)
            if made:  # a commit may be tried twice
                connection.execute(decisions.delete().filter_by(**write))
                connection.execute(decisions.insert(), [each.model_dump() | write for each in made])
            if run.status == "finished":
                connection.execute(workers.delete().where(self._of_run))
            elif release:
                self._hold(connection, None, None)

        self._database.transact(save, alone=True)

    @property
    def _of_run(self) -> sa.ColumnElement[bool]:
        return workers.c.run == self._run

    def _snapshot(self, connection: sa.Connection) -> RunSnapshot:
        # While the store was down, nobody could be heard from.
        excused = time.monotonic() < self._database.failed_at + LEASE_S
        status = connection.scalar(sa.select(runs.c.status).where(runs.c.run == self._run))
        done, rows = (
            read_trials(connection, self._run),
            _rows(connection, self._of_run & ~self._own),
        )
        held = [
            (_is_alive(row, excused), row.record and Trial.model_validate(row.record), row)
            for row in rows
        ]
        held.sort(key=lambda each: each[2].trial or 0)
        in_hand = [trial for alive, trial, _ in held if alive and trial]
        known = {trial.trial for trial in (*done, *in_hand)}
        return RunSnapshot(
            finished=status == "finished",
            trials=done,
            in_hand=in_hand,
            orphans=[trial for _, trial, _ in held if trial and trial.trial not in known],
            finishing=any(alive and row.trial == FINISHING for alive, _, row in held),
        )

    def _hold(
        self, connection: sa.Connection, number: int | None, trial: Trial | None
    ) -> Trial | None:
        connection.execute(workers.delete().where(self._own))
        row = {"worker": self._id, "run": self._run, "machine": _machine(), "pid": os.getpid()}
        record = trial and trial.model_dump(mode="json")
        insert = workers.insert().values(beat_at=sa.func.now(), trial=number, record=record, **row)
        connection.execute(insert)
        return trial

    def _beat(self) -> None:
        beat = workers.update().where(self._own).values(beat_at=sa.func.now())
        while not self._leaving.wait(BEAT_S):
            try:
                with self._database.engine.begin() as connection:
                    connection.execute(beat)
            except sa.exc.DBAPIError:
                self._database.failed_at = time.monotonic()
