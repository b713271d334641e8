"""One worker's part in a run.

The store is all that workers share. Each looks at it, claims the step that `next_step` chooses,
takes it and stores the outcome. The one that finds nothing left finishes the run.
"""

import contextlib
import logging
import math
import os
import platform
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial

from autotune.errors import AutotuneError
from autotune.log import log
from autotune.measure.bench import Bench, has_files
from autotune.measure.drift import margin_of_doubt
from autotune.measure.finalist import FinalistRunner, Proof
from autotune.measure.findings import with_limit
from autotune.ranking.gains import paired_limits
from autotune.records import DEPLOYED, MEASURE, SEARCH, Caveat, Decision, Run, Trial, decided
from autotune.search.forecast import Forecaster
from autotune.search.history import History, history
from autotune.search.joint import JointSpace
from autotune.search.openings import needs_batching_check
from autotune.search.sampler import GuidedSampler
from autotune.search.skipped import skipped
from autotune.search.warm import WarmStart, warm_start
from autotune.store.lease import RunSnapshot, WorkerLease
from autotune.store.store import Store
from autotune.tuning.budget import Budget, setup_s, visit_s
from autotune.tuning.builds import build_variants, stop_if_disk_is_full
from autotune.tuning.progress import Progress, Status
from autotune.tuning.result import with_result
from autotune.tuning.rounds import Rounds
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
    _warm: WarmStart = field(default_factory=WarmStart)

    def work(self) -> None:
        sampler, seen = self._prepare(), None
        search = SearchState(sampler, self.task.space.baseline, self.task.deployed is not None)
        with history(self.store.database, self.run, sampler) as told:
            while not (snapshot := self.lease.look()).finished:
                self._trials, self.budget.excused_s = snapshot.trials, self.store.database.waited_s
                if snapshot == seen:
                    self.budget.clock.sleep(POLL_S)
                    continue
                self.budget.take_back_room(self._trials)
                step = next_step(snapshot, self._standings, search, self.budget)
                search = self._take(step, snapshot, search, told)
                seen = snapshot if step.action == "wait" else None

    def _prepare(self) -> GuidedSampler:
        """Build the variants, and set the search up with what earlier runs have shown."""
        task = self.task
        if trials := self.lease.look().trials:
            log.info("carrying on run %d from %d trial(s)", self.run.run, len(trials))
        self._unsaved += task.decisions
        space, left_out = build_variants(task.space, self.bench, self.budget)
        self.run = self.run.but(left_out=(*task.left_out, *left_out))
        for out in self.run.left_out:
            self._record(decided("left_out", variant=out.variant.label, reason=out.reason))
        joint = JointSpace(space, task.space)
        forecaster = Forecaster(task.study.target, task.pattern) if task.simulated else None

        def is_as_built(trial: Trial) -> bool:
            return trial.config.parts.keys() == joint.parts.keys() and has_files(self.bench, trial)

        self._warm = warm_start(self.run, task.earlier, is_as_built, forecaster)
        if count := len(self._warm.measured) + len(self._warm.failed):
            self._record(decided("warm_start", trials=count, run=task.earlier[0][0].run))
        return GuidedSampler(joint, task.study, forecaster, self._warm)

    def _take(
        self, step: Step, snapshot: RunSnapshot, search: SearchState, told: History
    ) -> SearchState:
        """Take a step, unless another worker claims it first. Return the search's new state."""
        match step:
            case Step("measure", Trial() as trial, Decision() as why):
                self._measure(trial, why, search.sampler, told)
                if why.code != "taken_over":
                    self.run = self.run.but(stopped_by=None)
                    return replace(search, failures_at_stop=None)
            case Step("stop_search", None, Decision() as why):
                self._record(why)
                self.run = self.run.but(stopped_by=why.code)
                for leader in self._standings.front[:1]:
                    self._note_lead(leader)
                return replace(search, failures_at_stop=snapshot.failures)
            case Step("compare") if self.lease.claim_alone(snapshot):
                finalists = self._standings.finalists
                self._compare(finalists, search.has_deployed)
                self.save(release=True)
                return replace(search, compared=search.compared | {finalists[0].trial})
            case Step("confirm", Trial() as trial) if self.lease.claim_again(trial):
                self._confirm(trial, step.share_s)
            case Step("finish") if self.lease.claim_alone(snapshot):
                self._finish(search.sampler, told)
        return search

    def _measure(self, trial: Trial, why: Decision, sampler: GuidedSampler, told: History) -> None:
        if why.code not in ("baseline", "taken_over"):
            trial = self._warm.with_quality(trial.but(config=told.ask()))
        if not (claimed := self.lease.claim_new(trial, self.task.study.budget.trials)):
            return told.drop()
        self._record(why, claimed)
        check = needs_batching_check(claimed.config, [*self._trials, *self._warm.measured])
        to_beat = partial(sampler.rate_to_beat, trials=self._trials)
        measure = partial(self._runner(claimed).measure, claimed, check, to_beat)
        return told.tell(self._work_on(claimed, measure))

    def _compare(self, finalists: list[Trial], has_deployed: bool = False) -> None:
        """Compare trials in rounds, and rank those of the run by the limits that this gives."""
        standings = self._standings
        waiting = standings.unconfirmed
        to_prove = [*waiting, *waiting[:1] * has_deployed]
        leader, most = finalists[0], self.task.study.budget.rounds
        # The first rounds may take what the rest of the front, and a deployed model, could spare.
        least_s, kept_s = self.budget.least_proofs_s(to_prove), self.budget.proofs_s(to_prove)
        kept_s += leader.seconds + 2 * most * visit_s(leader) if has_deployed else 0

        def visit(trial: Trial, number: int) -> Trial:
            work = partial(self._runner(trial).visit, trial, number)
            return self._work_on(trial, work, release=False, comparing=True)

        def spare_s(rounds: int) -> float:
            return self.budget.left() - (least_s if rounds < SEARCH.fewest_rounds else kept_s)

        def drifted() -> float | None:
            return self._standings.drift

        rounds = Rounds(most, visit, spare_s, drifted, self._record, self._note_lead)
        first = 1 + max((each.round for trial in self._trials for each in trial.visits), default=0)
        given = self._trials[0].config.variants
        anchors = {
            t.trial
            for t in finalists
            if t.trial <= 0 or t.config.variants == given != leader.config.variants
        }
        rivals = [] if leader.trial == DEPLOYED else standings.rivals
        rounds.compare(finalists, anchors, {trial.trial for trial in rivals}, first)
        if leader.trial != DEPLOYED:
            self._watch(leader.trial, kept_s)
        visited = [trial for trial in self._trials if trial.visits and trial.status == "measured"]
        limits = paired_limits(self._trials) if visited else {}
        for trial in visited:
            self._keep(with_limit(trial, limits[trial.trial]), release=False)

    def _watch(self, number: int, kept_s: float) -> None:
        """Go on reading a trial's speed while the drift is in doubt, and more than `kept_s` is
        left. What stays in doubt is paid for in headroom."""
        for _ in range(SEARCH.most_watches):
            trial = next(each for each in self._trials if each.trial == number)
            doubt = margin_of_doubt(self._trials)
            spare_s = self.budget.left() - kept_s - setup_s(trial) - MEASURE.watch_reading_s
            if doubt < SEARCH.doubt_share or spare_s < 0 or not trial.feasible:
                return
            self._record(decided("watch", doubt=round(1 - math.exp(-doubt), 3)), trial)
            self._work_on(trial, partial(self._runner(trial).watch, trial), False, comparing=True)

    @property
    def _standings(self) -> Standings:
        return Standings(self.task.study, self._trials, self.budget.left(), self._reconfirmed)

    def _runner(self, trial: Trial) -> FinalistRunner:
        record = partial(self._record, trial=trial)
        return FinalistRunner(self.bench, self.task.study, self.budget.left, record)

    def _record(self, decision: Decision, trial: Trial | None = None) -> None:
        self._unsaved.append(decision := decision.but(trial=trial and trial.trial))
        level = logging.INFO if decision.code == "taken_over" else logging.DEBUG
        log.log(level, "%s", decision.line)

    def _note_lead(self, leader: Trial) -> None:
        self._record(decided("leads", seconds=round(self.budget.spent(), 1)), leader)

    def _confirm(self, trial: Trial, share_s: float | None = None) -> Trial:
        """Confirm a trial. At the finish there is no `share_s`: it has all the time."""
        standings = self._standings
        soak_s = standings.soak_s(trial)
        if trial.status == "confirmed":
            self._reconfirmed |= {trial.trial}
        if soak_s and any(other.soak for other in self._trials if other.trial != trial.trial):
            self._note_lead(trial)
        if soak_s and (over_s := soak_s + setup_s(trial) - self.budget.left()) > 1:
            log.info("trial %d: its soak ends about %.0f s past the budget", trial.trial, over_s)
        probe_s = share_s or self.budget.confirm_share([trial])
        self._record(decided("confirm", share_s=round(probe_s, 1), hold_s=round(soak_s, 1)), trial)

        def headroom(latest: Trial) -> float:
            trials = [latest, *(other for other in self._trials if other.trial != latest.trial)]
            return replace(standings, trials=trials).headroom

        proof = Proof(headroom, probe_s, soak_s, standings.drift or 0)
        confirm = partial(self._runner(trial).confirm, trial, proof)
        return self._work_on(trial, confirm, release=share_s is not None)

    def _work_on(
        self, trial: Trial, work: Callable[[], Trial], release: bool = True, comparing: bool = False
    ) -> Trial:
        began = self.budget.clock.now()
        self.progress.began(self._status(trial, comparing))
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
        if done.trial == DEPLOYED:
            self.run = self.run.but(deployed=done)
        else:
            self._keep(done, release)
        self.progress.ended(self._status(done, comparing))
        return done

    def _keep(self, trial: Trial, release: bool) -> None:
        others = (other for other in self._trials if other.trial != trial.trial)
        self._trials = sorted((*others, trial), key=lambda each: each.trial)
        if trial.artifact:
            self.bench.retain(trial.artifact, self.store.id)
        self.save(trial, release, baseline=next((t for t in self._trials if t.is_baseline), None))

    def _measure_deployed(self, find: Callable[[Run, Sequence[Trial]], Trial]) -> None:
        """Measure the deployed model, in turns with the trials that might replace it."""
        with self.budget.building():
            deployed = find(self.run, self._trials)
        if deployed.trial == DEPLOYED and deployed.feasible:
            twins = (t for t in self._standings.front if t.config.sizes == deployed.config.sizes)
            deployed = deployed.but(speed=next((twin.speed for twin in twins), None))
            measure = partial(self._runner(deployed).measure, deployed, True)
            deployed = self._work_on(deployed, measure, release=False)
        self.run, front = self.run.but(deployed=deployed), self._standings.confirmed_front
        passing = [trial for trial in front if trial.quality.verdict == "pass"]
        rivals = {t.trial: t for t in (*front[:1], *passing[:1]) if t.trial != deployed.trial}
        if rivals and deployed.feasible and self.task.study.budget.rounds:
            self._compare([deployed, *rivals.values()])
        latest = (t for t in (*self._trials, self.run.deployed) if t and t.trial == deployed.trial)
        deployed = next(latest)
        if deployed.status == "measured":
            deployed = self._confirm(deployed)
        self.run = self.run.but(deployed=deployed)

    def _finish(self, sampler: GuidedSampler, told: History) -> None:
        if self.task.deployed:
            self._measure_deployed(self.task.deployed)
        if winner := next(iter(self._standings.confirmed_front), None):
            # The worker that ends the run must have the winner's very files.
            if not has_files(self.bench, winner) and self.bench.artifact(winner.config):
                winner = self._confirm(winner)
            if winner.feasible and has_files(self.bench, winner):
                self.progress.began(self._status(winner))
                self._keep(self._runner(winner).stress(winner), release=False)
        run = with_result(self.run, self.task, self._standings, sampler)
        for decision in skipped(sampler, self._trials, run.objectives):
            self._record(decision)
        told.reconcile(self._trials)
        if told.fault:
            words = f"optuna-dashboard will not show this run: {told.fault}"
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

    def _status(self, trial: Trial, comparing: bool = False) -> Status:
        best = next(iter(self._standings.front), None)
        return Status(trial, best, self.budget.left(), comparing)
