"""A worker's copy of its run, and how it does one piece of work on a trial and stores that."""

import logging
import os
import platform
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from autotune.log import log
from autotune.measure.bench import Bench
from autotune.measure.finalist import FinalistRunner, Proof
from autotune.records import DEPLOYED, Config, Decision, LeftOut, Run, Trial, Variant, decided
from autotune.store.lease import WorkerLease
from autotune.store.store import Store
from autotune.tuning.budget import Budget, before_proof_s
from autotune.tuning.builds import stop_if_disk_is_full
from autotune.tuning.progress import Progress, Status
from autotune.tuning.standings import Standings
from autotune.tuning.task import Task
from autotune.variants.backend import Unbuildable


@dataclass
class RunState:
    task: Task
    bench: Bench
    store: Store
    lease: WorkerLease
    budget: Budget
    progress: Progress
    run: Run
    trials: list[Trial] = field(default_factory=list)
    _reconfirmed: frozenset[int] = frozenset()
    _unsaved: list[Decision] = field(default_factory=list)

    @property
    def standings(self) -> Standings:
        return Standings(self.task.study, self.trials, self.budget.left(), self._reconfirmed)

    def runner(self, trial: Trial) -> FinalistRunner:
        record = partial(self.record, trial=trial)
        return FinalistRunner(self.bench, self.task.study, self.budget.left, record)

    def record(self, decision: Decision, trial: Trial | None = None) -> None:
        self._unsaved.append(decision := decision.but(trial=trial and trial.trial))
        level = logging.INFO if decision.code == "taken_over" else logging.DEBUG
        log.log(level, "%s", decision.line)

    def note_lead(self, leader: Trial) -> None:
        self.record(decided("leads", seconds=round(self.budget.spent(), 1)), leader)

    def confirm(self, trial: Trial, share_s: float | None = None) -> Trial:
        """Confirm a trial. At the finish there is no `share_s`: it has all the time."""
        standings = self.standings
        soak_s = standings.soak_s(trial)
        if trial.status == "confirmed":
            self._reconfirmed |= {trial.trial}
        if soak_s and any(other.soak for other in self.trials if other.trial != trial.trial):
            self.note_lead(trial)
        if soak_s and (over_s := soak_s + before_proof_s(trial) - self.budget.left()) > 1:
            log.info("trial %d: its soak ends about %.0f s past the budget", trial.trial, over_s)
        probe_s = share_s or self.budget.confirm_share([trial])
        self.record(decided("confirm", share_s=round(probe_s, 1), hold_s=round(soak_s, 1)), trial)

        def headroom(latest: Trial) -> float:
            trials = [latest, *(other for other in self.trials if other.trial != latest.trial)]
            return replace(standings, trials=trials).headroom

        proof = Proof(headroom, probe_s, soak_s, standings.drift or 0, standings.floor_rps(trial))
        confirm = partial(self.runner(trial).confirm, trial, proof)
        return self.work_on(trial, confirm, release=share_s is not None)

    def build_on_demand(self, config: Config) -> Variant | None:
        """Build a config's mixes or rebuilt engines. Return one that cannot be, now left out."""
        for name, part in config.parts.items():
            if part.is_built_on_demand and not self.bench.artifact(config):
                try:
                    with self.budget.building() as seconds:
                        self.bench.build(name, part.variant, seconds)
                except Unbuildable as error:
                    stop_if_disk_is_full(reason := str(error))
                    out = LeftOut(variant=part.variant, reason=reason, member=name or None)
                    self.run = self.run.but(left_out=(*self.run.left_out, out))
                    self.record(decided("left_out", variant=part.label, reason=reason))
                    return part.variant
        return None

    def work_on(
        self, trial: Trial, work: Callable[[], Trial], release: bool = True, comparing: bool = False
    ) -> Trial:
        self.build_on_demand(trial.config)
        began = self.budget.clock.now()
        self.progress.began(self.status(trial, comparing))
        is_built = self.bench.artifact(trial.config) is not None
        done = work() if is_built else trial.failed("load", "its variant could not be built again")
        if (done.failure, done.cause) == ("crash", "killed"):  # perhaps not by its own fault
            done = work()
        if done.reason:
            stop_if_disk_is_full(done.reason)
            first_line = done.reason.partition("\n")[0]
            self.record(decided("dropped", failure=done.failure, reason=first_line), done)
        on_gpu = f" on {self.task.gpu}" if self.task.gpu else ""
        seconds = round(trial.seconds + self.budget.clock.now() - began, 2)
        done = done.but(seconds=seconds, worker=f"{platform.node()}:{os.getpid()}{on_gpu}")
        if done.trial == DEPLOYED:
            self.run = self.run.but(deployed=done)
        else:
            self.keep(done, release)
        self.progress.ended(self.status(done, comparing))
        return done

    def keep(self, trial: Trial, release: bool) -> None:
        others = (other for other in self.trials if other.trial != trial.trial)
        self.trials = sorted((*others, trial), key=lambda each: each.trial)
        if trial.artifact:
            self.bench.retain(trial.artifact, self.store.id)
        self.save(trial, release, baseline=next((t for t in self.trials if t.is_baseline), None))

    def save(self, trial: Trial | None = None, release: bool = False, **changes: object) -> None:
        spent_s, build_s = round(self.budget.spent(), 1), round(self.budget.build_seconds, 1)
        self.run = self.run.but(search_seconds=spent_s, build_seconds=build_s, **changes)
        self.lease.save(self.run, trial, release, self._unsaved)
        self._unsaved = []

    def status(self, trial: Trial, comparing: bool = False) -> Status:
        best = next(iter(self.standings.front), None)
        return Status(trial, best, self.budget.left(), comparing)
