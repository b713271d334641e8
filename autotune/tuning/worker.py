"""One worker's part in a run.

The store is all that workers share. Each looks at it, claims the step that `next_step` chooses,
takes it and stores the outcome. The one that finds nothing left finishes the run.
"""

import contextlib
import logging
import os
import platform
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial

from autotune.errors import AutotuneError
from autotune.log import log
from autotune.measure.bench import Bench, has_files
from autotune.measure.trial import TrialRunner
from autotune.records import DEPLOYED, Caveat, Decision, Run, Trial, decided
from autotune.search.climber import Climber
from autotune.search.openings import needs_batching_check
from autotune.search.planner import Planner
from autotune.search.searcher import Searcher
from autotune.store import dashboard
from autotune.store.lease import RunSnapshot, WorkerLease
from autotune.store.store import Store
from autotune.tuning.budget import Budget
from autotune.tuning.builds import build_variants, stop_if_disk_is_full
from autotune.tuning.progress import Progress, Status
from autotune.tuning.result import with_result
from autotune.tuning.standings import Standings
from autotune.tuning.steps import SearchState, Step, next_step
from autotune.tuning.task import Task

POLL_S = 0.25


def complete_run(
    task: Task, bench: Bench, store: Store, run: Run, budget: Budget, progress: Progress
) -> Run:
    """Work on a run, beside any other workers, until it has finished."""
    with WorkerLease(store.database, run.run) as lease:
        worker = Worker(task, bench, store, lease, budget, progress, run)
        try:
            worker.work()
        except BaseException as error:
            store.database.patient = False
            with contextlib.suppress(AutotuneError):  # the store may be what failed
                status = "failed" if isinstance(error, Exception) else "interrupted"
                worker.save(status=status, front=(), finished_at=None)
            raise
    return store.find(run.study, run.run)


@dataclass
class Worker:
    task: Task
    bench: Bench
    store: Store
    lease: WorkerLease
    budget: Budget
    progress: Progress
    run: Run
    _trials: list[Trial] = field(default_factory=list)
    _reconfirmed: frozenset[int] = frozenset()
    _unsaved: list[Decision] = field(default_factory=list)

    def work(self) -> None:
        task, seen = self.task, None
        if trials := self.lease.look().trials:
            log.info("carrying on run %d from %d trial(s)", self.run.run, len(trials))
        space, left_out = build_variants(task.space, self.bench, self.budget)
        self.run = self.run.but(left_out=(*task.left_out, *left_out))
        for out in self.run.left_out:
            self._record(decided("left_out", variant=out.variant.label, reason=out.reason))
        if task.simulated:
            searcher: Searcher = Planner(space, task.study, task.pattern, task.last_front)
        else:
            searcher = Climber(space, task.study, task.last_front)
        search = SearchState(searcher, space.baseline, task.deployed is not None)
        while not (snapshot := self.lease.look()).finished:
            self._trials, self.budget.excused_s = snapshot.trials, self.store.database.waited_s
            if snapshot == seen:
                self.budget.clock.sleep(POLL_S)
                continue
            step = next_step(snapshot, self._standings, search, self.budget)
            search = self._take(step, snapshot, search)
            seen = snapshot if step.action == "wait" else None

    def _take(self, step: Step, snapshot: RunSnapshot, search: SearchState) -> SearchState:
        """Take a step, unless another worker claims it first. Return the search's new state."""
        match step:
            case Step("measure", Trial() as trial, Decision() as why):
                if claimed := self.lease.claim_new(trial, self.task.study.budget.trials):
                    self._record(why, claimed)
                    check = needs_batching_check(claimed.config, self._trials)
                    to_beat = partial(search.searcher.rate_to_beat, trials=self._trials)
                    measure = partial(self._runner(claimed).measure, claimed, check, to_beat)
                    self._work_on(claimed, measure)
                if why.code != "taken_over":
                    self.run = self.run.but(stopped_by=None)
                    return replace(search, failures_at_stop=None)
            case Step("stop_search", None, Decision() as why):
                self._record(why)
                self.run = self.run.but(stopped_by=why.code)
                return replace(search, failures_at_stop=snapshot.failures)
            case Step("confirm", Trial() as trial) if self.lease.claim_again(trial):
                self._confirm(trial, step.share_s)
            case Step("finish") if self.lease.claim_finish(snapshot):
                self._finish(search.searcher)
        return search

    @property
    def _standings(self) -> Standings:
        return Standings(self.task.study, self._trials, self.budget.left(), self._reconfirmed)

    def _runner(self, trial: Trial) -> TrialRunner:
        record = partial(self._record, trial=trial)
        return TrialRunner(self.bench, self.task.study, self.budget.left, record)

    def _record(self, decision: Decision, trial: Trial | None = None) -> None:
        self._unsaved.append(decision := decision.but(trial=trial and trial.trial))
        level = logging.INFO if decision.code == "taken_over" else logging.DEBUG
        log.log(level, "%s", decision.line)

    def _confirm(self, trial: Trial, share_s: float | None = None) -> Trial:
        """Confirm a trial. At the finish there is no `share_s`: it has all the time."""
        others = [other for other in self._trials if other.trial != trial.trial]
        if trial.status == "confirmed":
            self._reconfirmed |= {trial.trial}
        held_s = self._standings.hold_s(trial)
        probe_s = max(held_s, share_s or self.budget.confirm_share([trial]))
        self._record(decided("confirm", share_s=round(probe_s, 1), hold_s=round(held_s, 1)), trial)
        confirm = partial(self._runner(trial).confirm, trial, others, probe_s, held_s)
        return self._work_on(trial, confirm, release=share_s is not None)

    def _work_on(self, trial: Trial, work: Callable[[], Trial], release: bool = True) -> Trial:
        began = self.budget.clock.now()
        self.progress.began(self._status(trial))
        is_built = self.bench.artifact(trial.config) is not None
        done = work() if is_built else trial.failed("load", "its variant could not be built again")
        if (done.failure, done.cause) == ("crash", "killed"):  # perhaps not by its own fault
            done = work()
        if done.reason:
            stop_if_disk_is_full(done.reason)
            first_line = done.reason.partition("\n")[0]
            self._record(decided("dropped", failure=done.failure, reason=first_line), done)
        on_gpu = f" on {self.task.gpu}" if self.task.gpu else ""
        seconds = round(trial.seconds + self.budget.clock.now() - began, 2)
        done = done.but(seconds=seconds, worker=f"{platform.node()}:{os.getpid()}{on_gpu}")
        if done.trial != DEPLOYED:
            self._keep(done, release)
        self.progress.ended(self._status(done))
        return done

    def _keep(self, trial: Trial, release: bool) -> None:
        others = (other for other in self._trials if other.trial != trial.trial)
        self._trials = sorted((*others, trial), key=lambda each: each.trial)
        if trial.artifact:
            self.bench.retain(trial.artifact, self.store.id)
        self.save(trial, release, baseline=next((t for t in self._trials if t.is_baseline), None))

    def _finish(self, searcher: Searcher) -> None:
        deployed = None
        if self.task.deployed:
            with self.budget.building():
                deployed = self.task.deployed(self.run, self._trials)
            if deployed.trial == DEPLOYED and deployed.feasible:
                measure = partial(self._runner(deployed).measure, deployed, True)
                deployed = self._work_on(deployed, measure, release=False)
            deployed = self._confirm(deployed) if deployed.status == "measured" else deployed
        if winner := next(iter(self._standings.confirmed_front), None):
            # The worker that ends the run must have the winner's very files.
            if not has_files(self.bench, winner) and self.bench.artifact(winner.config):
                winner = self._confirm(winner)
            if winner.feasible and has_files(self.bench, winner):
                self.progress.began(self._status(winner))
                self._keep(self._runner(winner).stress(winner), release=False)
        run = with_result(self.run.but(deployed=deployed), self.task, self._standings, searcher)
        try:
            dashboard.mirror(self.store.database, run, self._trials)
        except Exception as error:  # such as tables of another Optuna's. The run must still end
            words = f"optuna-dashboard will not show this run: {str(error)[:200]}"
            run = run.but(caveats=(*run.caveats, Caveat(words=words)))
        if run.front:
            best, size = run.front[0], len(run.front)
            won = decided("winner", pick=run.pick, rps=best.throughput_rps, front_size=size)
            self._record(won, best)
        else:
            self._record(decided("no_winner"))
        self.run = run.but(warnings=list(map(str, run.caveats)))
        self.save(status="finished", finished_at=datetime.now(UTC))

    def save(self, trial: Trial | None = None, release: bool = False, **changes: object) -> None:
        spent_s, build_s = round(self.budget.spent(), 1), round(self.budget.build_seconds, 1)
        self.run = self.run.but(search_seconds=spent_s, build_seconds=build_s, **changes)
        self.lease.save(self.run, trial, release, self._unsaved)
        self._unsaved = []

    def _status(self, trial: Trial) -> Status:
        return Status(trial, next(iter(self._standings.front), None), max(0.0, self.budget.left()))
