"""One worker's part in a run.

The store is all that workers share. Each looks at it, claims the step that `next_step` chooses,
takes it and stores the outcome. The one that finds nothing left finishes the run.
"""

import contextlib
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial

from autotune.errors import AutotuneError
from autotune.log import log
from autotune.measure.bench import Bench, has_files
from autotune.ranking.concerns import concerns
from autotune.records import Caveat, Decision, Run, Trial, decided
from autotune.search.history import History, history
from autotune.search.joint import JointSpace
from autotune.search.openings import needs_batching_check
from autotune.search.sampler import GuidedSampler
from autotune.search.skipped import skipped
from autotune.search.warm import WarmStart, warm_start
from autotune.store.lease import RunSnapshot, WorkerLease
from autotune.store.store import Store
from autotune.tuning.budget import Budget
from autotune.tuning.builds import build_variants
from autotune.tuning.comparing import compare, measure_deployed
from autotune.tuning.progress import Progress
from autotune.tuning.result import with_result
from autotune.tuning.state import RunState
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
class Worker(RunState):
    """Takes the steps of a run, from its builds to its finish."""

    _warm: WarmStart = field(default_factory=WarmStart)

    def work(self) -> None:
        sampler, seen = self._prepare(), None
        search = SearchState(sampler, self.task.space.baseline, self.task.deployed is not None)
        with history(self.store.database, self.run, sampler) as told:
            while not (snapshot := self.lease.look()).finished:
                self.trials, self.budget.excused_s = snapshot.trials, self.store.database.waited_s
                if snapshot == seen:
                    self.budget.clock.sleep(POLL_S)
                    continue
                self.budget.take_back_room(self.trials)
                step = next_step(snapshot, self.standings, search, self.budget)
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
            self.record(decided("left_out", variant=out.variant.label, reason=out.reason))
        joint = JointSpace(space, task.space)
        for last in task.earlier[0][0].front if task.earlier else ():
            if joint.holds(last.config):  # its mix is in the cache, and worth starting from
                self.build_on_demand(last.config)

        def is_as_built(trial: Trial) -> bool:
            return trial.config.parts.keys() == joint.parts.keys() and has_files(self.bench, trial)

        self._warm = warm_start(self.run, task.earlier, is_as_built, task.forecaster)
        if count := len(self._warm.measured) + len(self._warm.failed):
            self.record(decided("warm_start", trials=count, run=task.earlier[0][0].run))
        return GuidedSampler(joint, task.study, task.forecaster, self._warm)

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
                self.record(why)
                self.run = self.run.but(stopped_by=why.code)
                for leader in self.standings.front[:1]:
                    self.note_lead(leader)
                return replace(search, failures_at_stop=snapshot.failures)
            case Step("compare") if self.lease.claim_alone(snapshot):
                finalists = self.standings.finalists
                compare(self, finalists, search.has_deployed)
                self.save(release=True)
                return replace(search, compared=search.compared | {finalists[0].trial})
            case Step("confirm", Trial() as trial) if self.lease.claim_again(trial):
                self.confirm(trial, step.share_s)
            case Step("finish") if self.lease.claim_alone(snapshot):
                self._finish(search.sampler, told)
        return search

    def _measure(self, trial: Trial, why: Decision, sampler: GuidedSampler, told: History) -> None:
        if why.code != "taken_over" and (variant := self.build_on_demand(trial.config)):
            return sampler.unbuildable.add(variant)
        if why.code not in ("baseline", "taken_over", "rebuilt"):
            trial = self._warm.with_quality(trial.but(config=told.ask()))
        if not (claimed := self.lease.claim_new(trial, self.task.study.budget.trials)):
            return told.drop()
        self.record(why, claimed)
        check = needs_batching_check(claimed.config, [*self.trials, *self._warm.measured])
        to_beat = partial(sampler.rate_to_beat, trials=self.trials)
        measure = partial(self.runner(claimed).measure, claimed, check, to_beat)
        return told.tell(self.work_on(claimed, measure))

    def _finish(self, sampler: GuidedSampler, told: History) -> None:
        if self.task.deployed:
            measure_deployed(self, self.task.deployed)
        if winner := next(iter(self.standings.confirmed_front), None):
            # The worker that ends the run must have the winner's very files.
            if not has_files(self.bench, winner) and self.bench.artifact(winner.config):
                winner = self.confirm(winner)
            if winner.feasible and has_files(self.bench, winner):
                self.progress.began(self.status(winner))
                self.keep(self.runner(winner).stress(winner), release=False)
        run = with_result(self.run, self.task, self.standings, sampler)
        for decision in skipped(sampler, self.trials):
            self.record(decision)
        told.reconcile(self.trials)
        if told.fault:
            words = f"optuna-dashboard will not show this run: {told.fault}"
            run = run.but(caveats=(*run.caveats, Caveat(words=words)))
        if run.front:
            best, size = run.front[0], len(run.front)
            won = decided("winner", pick=run.pick, rps=best.throughput_rps, front_size=size)
            self.record(won, best)
        else:
            self.record(decided("no_winner"))
        self.run = run.but(warnings=list(map(str, concerns(run))))
        self.save(status="finished", finished_at=datetime.now(UTC))
