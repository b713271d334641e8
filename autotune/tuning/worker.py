"""One worker's part in a run: the builds, the search, and confirmation of the front.

The store is all that workers share. Each looks at it, claims the next thing to do, does it and
stores it. The one that finds nothing left finishes the run.
"""

import contextlib
import os
import platform
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from autotune.errors import AutotuneError
from autotune.export.folder import Package
from autotune.kinds.baseline import build
from autotune.kinds.conditions import conditions
from autotune.kinds.deployed import deployed_trial
from autotune.kinds.prepared import Prepared
from autotune.measure.bench import Lab
from autotune.measure.confirm import confirming_probe, lacks_margin
from autotune.measure.drift import beyond_drift, drift, widened
from autotune.ops.home import Home
from autotune.ops.progress import Progress, Status
from autotune.ranking.nearest_miss import nearest_miss
from autotune.ranking.pareto import front_trials
from autotune.records.config import Config, Variant
from autotune.records.run import LeftOut, Run
from autotune.records.trial import Trial
from autotune.search.climber import Climber
from autotune.search.openings import needs_batching_check
from autotune.search.planner import Planner
from autotune.search.space import Space
from autotune.store import dashboard
from autotune.store.lease import RunSnapshot, WorkerLease
from autotune.store.store import Store
from autotune.tuning.budget import Budget
from autotune.tuning.caveats import caveats, confirmed_durations, of_note
from autotune.variants.backend import Unbuildable
from autotune.variants.cache import Built, mark_used
from autotune.variants.catalogue import build_order

POLL_S = 0.25
UNBUILT = "its variant could not be built again"


@dataclass
class Tuning:
    job: Prepared
    lab: Lab
    home: Home
    store: Store
    lease: WorkerLease
    progress: Progress
    run: Run
    budget: Budget
    deployed: Path | None
    _trials: list[Trial] = field(default_factory=list)
    _in_hand: Trial | None = None
    _redone: set[int] = field(default_factory=set)
    _failed_at_stop: int | None = None  # how many were infeasible when the search last stopped

    def complete(self, last_front: Sequence[Config]) -> Run:
        job, seen = self.job, None
        self.lab.announce, self.lab.seconds_left = self._announce, self.budget.left
        self._trials = self.lease.look().trials
        if self._trials:
            self.progress.note(f"carrying on run {self.run.run} from {len(self._trials)} trial(s)")
        with self._marking_an_early_end():
            space = self._build_variants()
            planner = (
                Planner(space, job.study, job.pattern, last_front)
                if job.simulated
                else Climber(space, job.study, last_front)
            )
            while not (snapshot := self._look()).finished:
                if snapshot == seen:
                    time.sleep(POLL_S)
                else:
                    seen = None if self._step(snapshot, planner) else snapshot
        return self.store.find(self.run.study, self.run.run)

    def _look(self) -> RunSnapshot:
        snapshot = self.lease.look()
        self._trials, self.budget.excused_s = snapshot.trials, self.store.database.waited_s
        return snapshot

    def _step(self, snapshot: RunSnapshot, planner: Planner | Climber) -> bool:
        """False when there is nothing to do until another worker has done something."""
        if snapshot.finishing:
            return False
        failed, taken = (
            sum(not t.feasible for t in snapshot.trials),
            {t.trial for t in snapshot.in_hand},
        )
        # A config that fails its confirmation leaves a gap that another may fill.
        if self._failed_at_stop not in (None, failed) and not self._waiting():
            self._failed_at_stop = None
        if self._failed_at_stop is None or snapshot.orphans:
            if trial := self._next_trial(snapshot, planner):
                if claimed := self.lease.claim_new(trial, self.job.study.budget.trials):
                    check = needs_batching_check(claimed.config, self._trials)
                    bar = partial(planner.rate_to_beat, trials=self._trials)
                    self._work_on(claimed, partial(self.lab.measure, claimed, check, bar))
                return True
            self._failed_at_stop = None if snapshot.unmeasured else failed
        if snapshot.unmeasured:
            return False
        if waiting := [trial for trial in self._waiting() if trial.trial not in taken]:
            if self.lease.claim_again(waiting[0]):
                self._confirm(waiting[0], self.budget.confirm_share([*waiting, *self._reserved()]))
            return True
        if not snapshot.in_hand and self.lease.claim_finish(snapshot):
            self._finish(planner)
        return not snapshot.in_hand

    def _next_trial(self, snapshot: RunSnapshot, planner: Planner | Climber) -> Trial | None:
        if snapshot.orphans:
            self.progress.note(
                f"taking over trial {snapshot.orphans[0].trial}, whose worker has gone"
            )
            return snapshot.orphans[0]
        if not (snapshot.trials or snapshot.in_hand):
            return Trial(trial=0, config=self.job.space.baseline)
        pending = [trial.config for trial in snapshot.unmeasured]
        trial = planner.next_trial(snapshot.trials, pending)
        to_confirm = [*self._unconfirmed(), *self._reserved()]
        new = trial is not None and all(
            t.config.variant != trial.config.variant for t in snapshot.trials
        )
        stop = (
            self.budget.stop(snapshot.trials, to_confirm, len(pending), new)
            if trial
            else "converged"
        )
        self.run = self.run.but(stopped_by=stop)
        return None if stop else trial

    def _reserved(self) -> list[Trial]:
        """Stand-ins for the time that the deployed model will take."""
        return self._front(self._trials)[:1] * 2 if self.deployed else []

    def _build_variants(self) -> Space:
        job, deployer, left_out = self.job, self.lab.deployer, list(self.job.left_out)
        spaces, built = {"": job.space} | job.space.members, {"": deployer.built} | deployer.members
        wanted = [(name, variant) for name, space in spaces.items() for variant in space.variants]
        for name, variant in sorted(wanted, key=lambda pair: build_order(pair[1])):
            if variant in built[name]:
                continue
            self._announce(" ".join(filter(None, ("building", name, variant.label))))
            try:
                with self.budget.building() as seconds:
                    built[name][variant] = build(job, variant, self.home.variants, seconds, name)
            except Unbuildable as error:
                _unless_the_disk_is_full(str(error))
                left_out.append(LeftOut(variant=variant, reason=str(error), member=name or None))
                continue
            if most := built[name][variant].most_batch:
                reason = f"for batches above {most}, its build ran out of the GPU's memory"
                left_out.append(LeftOut(variant=variant, reason=reason, member=name or None))
        self.run = self.run.but(left_out=left_out)
        members = {name: _as_built(space, built[name]) for name, space in job.space.members.items()}
        return replace(_as_built(job.space, deployer.built), members=members)

    def _waiting(self) -> list[Trial]:
        """The winner and the baseline are confirmed even past the time."""
        waiting = self._unconfirmed()
        if self.budget.left() <= 0 and any(
            t.status == "confirmed" for t in self._trials if t.trial
        ):
            return [trial for trial in waiting if trial.trial == 0]
        return waiting

    def _confirm(self, trial: Trial, share_s: float, release: bool = True) -> Trial:
        others = [other for other in self._trials if other.trial != trial.trial]
        if trial.status == "confirmed":
            self._redone.add(trial.trial)
        hold_s = self._hold_s(trial)
        confirm = partial(self.lab.confirm, trial, others, max(share_s, hold_s), hold_s)
        return self._work_on(trial, confirm, release)

    def _hold_s(self, trial: Trial) -> float:
        """Return how long a confirmation must last: only the leader's is held, and in time."""
        leads = [leader.trial for leader in self._front(self._trials)[:1]] == [trial.trial]
        return min(self.budget.hold_s(trial), max(0.0, self.budget.left())) if leads else 0.0

    def _unconfirmed(self) -> list[Trial]:
        """The front to be, and then the baseline. Measuring that again may show a drift which
        calls for a wider margin than a config was confirmed with, and then it is due again."""
        ordered = {t.trial: t for t in (*self._front(self._trials), *self._trials[:1])}
        return [t for t in ordered.values() if t.status == "measured" or self._is_due_again(t)]

    def _is_due_again(self, trial: Trial) -> bool:
        probe = confirming_probe(trial)
        if probe is None or trial.trial in self._redone or self.budget.left() <= 2 * probe.seconds:
            return False
        # It may have come to lead only after a brief confirmation.
        return lacks_margin(trial, self._headroom()) or probe.seconds < self._hold_s(trial) / 2

    def _headroom(self) -> float:
        return widened(self.job.study.target.headroom, drift(t.probes for t in self._trials))

    def _front(self, trials: Sequence[Trial]) -> list[Trial]:
        # Confirming one after another on a drifting machine would only find the luckiest.
        kept = (1 - self._headroom()) / beyond_drift(drift(t.probes for t in self._trials))
        return front_trials(trials, self.job.study.objectives, self.job.study.pick, 1 - kept)

    def _confirmed_front(self) -> list[Trial]:
        return self._front([trial for trial in self._trials if trial.status == "confirmed"])

    def _work_on(self, trial: Trial, work: Callable[[], Trial], release: bool = True) -> Trial:
        self._in_hand, began = trial, time.monotonic()
        done = (
            work() if self.lab.deployer.can_serve(trial.config) else trial.failed("load", UNBUILT)
        )
        if done.failure == "crash" and "was killed" in str(done.reason):  # perhaps not by its fault
            done = work()
        _unless_the_disk_is_full(done.reason or "")
        gpu = self.job.server.site.gpu
        done = self._in_hand = done.but(
            seconds=round(trial.seconds + time.monotonic() - began, 2),
            worker=f"{platform.node()}:{os.getpid()}" + (f" on {gpu.uuid}" if gpu else ""),
        )
        if done.trial >= 0:
            self._keep(done, release)
        self.progress.ended(self._status(done.status))
        return done

    def _keep(self, trial: Trial, release: bool) -> None:
        others = (other for other in self._trials if other.trial != trial.trial)
        self._trials = sorted((*others, trial), key=lambda each: each.trial)
        mark_used(
            self.home.variants, self.store.id, trial.artifact.cache_keys if trial.artifact else ()
        )
        self._save(trial, release, baseline=next((t for t in self._trials if not t.trial), None))

    def _measure_deployed(self, folder: Path) -> Trial:
        """As one of the run's own trials, if it has the very same files and config."""
        for trial in (trial for trial in self._trials if trial.artifact):
            if Package(self.run, trial, self.home.variants).is_in(folder):
                break
        else:
            with self.budget.building():
                trial = deployed_trial(self.job, self.lab, folder, self.home.variants)
            if trial.feasible:
                trial = self._work_on(trial, partial(self.lab.measure, trial, True), release=False)
        if trial.status == "measured":
            trial = self._confirm(trial, self.budget.confirm_share([trial]), release=False)
        return trial

    def _finish(self, planner: Planner | Climber) -> None:
        deployed = self._measure_deployed(self.deployed) if self.deployed else None
        for winner in self._confirmed_front()[:1]:
            # So that the worker that ends the run has the winner's very files.
            if not self.lab.deployer.has(winner) and self.lab.deployer.can_serve(winner.config):
                winner = self._confirm(winner, self.budget.confirm_share([winner]), release=False)
            if winner.feasible and self.lab.deployer.has(winner):
                self._in_hand = winner
                self._keep(self.lab.stress(winner), release=False)
        job, trials, front = self.job, self._trials, self._confirmed_front()
        stopped_by = self.run.stopped_by or "converged"
        self.run = run = self.run.but(
            front=front,
            baseline=trials[0],
            deployed=deployed,
            stopped_by=stopped_by,
            drift=drift(trial.probes for trial in trials),
            untried=() if stopped_by == "converged" else planner.untried(trials),
            nearest_miss=None if front else nearest_miss(trials, job.study),
            conditions=conditions(job, confirmed_durations([*front, trials[0]]), self._headroom()),
        )
        doubtful = [trial for trial in self._unconfirmed() if trial.status == "measured"]
        found = [
            *map(of_note, job.notes),
            *caveats(run, trials, doubtful, job.study, job.pattern.cycle),
        ]
        try:
            dashboard.mirror(self.store.database, run, trials)
        except Exception as error:  # such as tables of another Optuna's. The run must still end
            found.append(of_note(f"optuna-dashboard will not show this run: {str(error)[:200]}"))
        self._save(
            status="finished",
            finished_at=datetime.now(UTC),
            warnings=list(map(str, found)),
            caveats=found,
        )

    def _save(self, trial: Trial | None = None, release: bool = False, **changes: object) -> None:
        self.run = self.run.but(
            search_seconds=round(self.budget.spent(), 1),
            build_seconds=round(self.budget.build_seconds, 1),
            **changes,
        )
        self.lease.save(self.run, trial, release)

    @contextlib.contextmanager
    def _marking_an_early_end(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.store.database.on_outage = None
            with contextlib.suppress(AutotuneError):  # the store may be what failed
                status = "failed" if isinstance(error, Exception) else "interrupted"
                self._save(status=status, front=(), finished_at=None)
            raise

    def _status(self, activity: str) -> Status:
        best = next(iter(self._front(self._trials)), None)
        return Status(activity, self._in_hand, best, max(0.0, self.budget.left()))

    def _announce(self, activity: str) -> None:
        self.progress.show(self._status(activity))


def _as_built(space: Space, built: dict[Variant, Built]) -> Space:
    """Keep only the variants that were built, at the batch sizes that they take."""
    by_variant = {
        v: choices.up_to(built[v].most_batch)
        for v, choices in space.by_variant.items()
        if v in built
    }
    return replace(space, by_variant=by_variant)


def _unless_the_disk_is_full(reason: str) -> None:
    """That is no fault of a config's, and must not be recorded as one."""
    if "No space left on device" in reason or "Disk quota exceeded" in reason:
        raise AutotuneError(
            "the disk", f"it is full: {reason}", "free some; the same command carries on"
        )
