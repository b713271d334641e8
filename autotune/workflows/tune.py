"""autotune run: the baseline, the builds, the search, and confirmation of the front."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

from autotune.errors import AutotuneError
from autotune.measure.confirm import confirming_probe, lacks_margin
from autotune.measure.deployer import Deployer
from autotune.measure.drift import beyond_drift, drift, widened
from autotune.measure.lab import Lab
from autotune.search.budget import Budget
from autotune.search.climber import Climber
from autotune.search.nearest_miss import nearest_miss
from autotune.search.openings import needs_batching_check
from autotune.search.pareto import front_trials
from autotune.search.planner import Planner
from autotune.search.space import Space
from autotune.store.store import Store
from autotune.study.spec import StudyFile
from autotune.study.words import Config, LeftOut, Run, Trial, digest
from autotune.variants.backend import Unbuildable
from autotune.workflows.baseline import baseline_must_work, build, open_lab
from autotune.workflows.caveats import caveats, confirmed_durations
from autotune.workflows.conditions import conditions
from autotune.workflows.home import Home
from autotune.workflows.prepare import Prepared, prepare
from autotune.workflows.progress import Progress, Status


def tune(file: StudyFile, home: Home, progress: Progress, fresh: bool = False) -> Run:
    job = prepare(file)
    progress.note(f"server: {job.launch}")
    with home.measuring(job.study.name), home.store(create=True) as store:
        run = _new_run(job)
        if not fresh and (earlier := store.unfinished(run.study, run.fingerprint)):
            run = earlier.but(status="running", spec=run.spec, model_path=run.model_path)
        last_front = [] if fresh else [trial.config for trial in store.last_front(run.study)]
        return Tuning(job, home, store, progress, run).complete(last_front)


def _new_run(job: Prepared) -> Run:
    study, found = job.study, conditions(job, "nothing is confirmed yet")
    spec = study.model_dump(mode="json")
    # A larger budget may carry a run on. Any other change would make its trials stale.
    kept = {key: value for key, value in spec.items() if key != "budget"}
    return Run(
        study=study.name,
        fingerprint=digest([kept, found.model_dump(mode="json")]),
        model_path=str(job.model.path.absolute()),
        spec=spec,
        started_at=datetime.now(UTC),
        objectives=study.objectives,
        pick=study.pick,
        warnings=job.notes,
        conditions=found,
    )


class Tuning:
    def __init__(
        self, job: Prepared, home: Home, store: Store, progress: Progress, run: Run
    ) -> None:
        self._job, self._home, self._store, self._progress = job, home, store, progress
        self._study, self._run = job.study, run
        self._trials = store.trials(run) if run.run else []
        self._budget = Budget(job.study, run.search_seconds, run.build_seconds)
        self._in_hand: Trial | None = None
        self._redone: set[int] = set()

    def complete(self, last_front: Sequence[Config]) -> Run:
        job = self._job
        if self._run.run:
            self._progress.note(
                f"carrying on run {self._run.run} from {len(self._trials)} trial(s)"
            )
        self._in_hand = baseline = Trial(trial=0, config=job.space.baseline)
        with self._budget.building():
            lab = open_lab(job, self._home.variants)
        lab.announce, lab.seconds_left = self._announce, self._budget.left
        with lab.deployer.keeping():
            # First of all, since this is where data that does not fit the model shows.
            with baseline_must_work(job, lab):
                lab.quality(baseline.config)
            if not self._run.run:
                self._run = self._store.add(self._run)
            with self._marking_an_early_end():
                space = self._build_variants(lab.deployer)
                planner = (
                    Planner(space, self._study, job.pattern, last_front)
                    if job.simulated
                    else Climber(space, self._study, last_front)
                )
                if not self._trials:
                    self._measure(lab, planner, baseline)
                self._search(lab, planner)
                # A config that fails its confirmation leaves a gap that another may fill.
                while not self._confirm_front(lab) and self._search(lab, planner):
                    pass
                self._stress_winner(lab)
                return self._finish(planner)

    def _build_variants(self, deployer: Deployer) -> Space:
        job, left_out, self._in_hand = self._job, list(self._job.left_out), None
        spaces, built = {"": job.space} | job.space.members, {"": deployer.built} | deployer.members
        for name, variant in ((name, v) for name, space in spaces.items() for v in space.variants):
            if variant in built[name]:
                continue
            self._announce(" ".join(filter(None, ("building", name, variant.label))))
            try:
                with self._budget.building() as seconds:
                    built[name][variant] = build(job, variant, self._home.variants, seconds, name)
            except Unbuildable as error:
                left_out.append(LeftOut(variant=variant, reason=str(error), member=name or None))
        self._run = self._run.but(left_out=left_out)
        for number, trial in enumerate(self._trials):
            intact = all(part.variant in built[name] for name, part in trial.config.parts.items())
            if trial.artifact and not (
                intact and deployer.artifact(trial.config) == trial.artifact
            ):
                cause = f"the variant that trial {number} measured cannot be built again as it was"
                raise AutotuneError(f"run {self._run.run}", cause, "start anew with --fresh")
        members = {name: space.only(built[name]) for name, space in job.space.members.items()}
        return replace(job.space.only(deployer.built), members=members)

    def _search(self, lab: Lab, planner: Planner | Climber) -> bool:
        """Whether it measured anything."""
        before = len(self._trials)
        while True:
            trial = planner.next_trial(self._trials)
            stop = self._budget.stop(self._trials, self._unconfirmed()) if trial else "converged"
            if trial is None or stop:
                self._run = self._run.but(stopped_by=stop)
                return len(self._trials) > before
            self._measure(lab, planner, trial)

    def _measure(self, lab: Lab, planner: Planner | Climber, trial: Trial) -> None:
        check = needs_batching_check(trial.config, self._trials)
        bar = partial(planner.bar_rps, trials=self._trials)
        self._work_on(trial, lambda: lab.measure(trial, check, bar))

    def _confirm_front(self, lab: Lab) -> bool:
        """Whether each config stayed feasible. The winner and the baseline are always confirmed."""
        intact = True
        while waiting := self._unconfirmed():
            if self._budget.left() <= 0 and any(t.status == "confirmed" for t in self._trials[1:]):
                waiting = [trial for trial in waiting if trial.trial == 0]
                if not waiting:
                    break
            trial, share_s = waiting[0], self._budget.confirm_share(waiting)
            others = [other for other in self._trials if other is not trial]
            intact &= self._work_on(trial, partial(lab.confirm, trial, others, share_s)).feasible
            if trial.status == "confirmed":
                self._redone.add(trial.trial)
        return intact

    def _stress_winner(self, lab: Lab) -> None:
        for winner in self._front([t for t in self._trials if t.status == "confirmed"])[:1]:
            self._in_hand = winner
            done = self._trials[winner.trial] = lab.stress(winner)
            self._save(done, baseline=self._trials[0])

    def _unconfirmed(self) -> list[Trial]:
        """The front to be, and then the baseline. Measuring that again may show a drift which
        calls for a wider margin than a config was confirmed with, and then it is due again."""
        ordered = {t.trial: t for t in (*self._front(self._trials), *self._trials[:1])}
        return [t for t in ordered.values() if t.status == "measured" or self._is_due_again(t)]

    def _is_due_again(self, trial: Trial) -> bool:
        probe = confirming_probe(trial)
        in_time = probe and self._budget.left() > 2 * probe.seconds
        return bool(
            in_time and trial.trial not in self._redone and lacks_margin(trial, self._headroom())
        )

    def _headroom(self) -> float:
        return widened(self._study.target.headroom, drift(t.probes for t in self._trials))

    def _front(self, trials: list[Trial]) -> list[Trial]:
        # Confirming one after another on a drifting machine would only find the luckiest.
        kept = (1 - self._headroom()) / beyond_drift(drift(t.probes for t in self._trials))
        return front_trials(trials, self._study.objectives, self._study.pick, 1 - kept)

    def _work_on(self, trial: Trial, work: Callable[[], Trial]) -> Trial:
        self._in_hand, began = trial, time.monotonic()
        done = work()
        done = self._in_hand = done.but(seconds=round(trial.seconds + time.monotonic() - began, 2))
        self._trials[done.trial : done.trial + 1] = [done]
        self._save(done, baseline=self._trials[0])
        self._progress.ended(self._status(done.status))
        return done

    def _finish(self, planner: Planner | Climber) -> Run:
        trials, run = self._trials, self._run
        front = self._front([trial for trial in trials if trial.status == "confirmed"])
        duration = confirmed_durations([*front, trials[0]])
        run = run.but(
            front=front,
            drift=drift(trial.probes for trial in trials),
            untried=() if run.stopped_by == "converged" else planner.untried(trials),
            nearest_miss=None if front else nearest_miss(trials, self._study),
            conditions=conditions(self._job, duration, self._headroom()),
        )
        doubtful = [trial for trial in self._unconfirmed() if trial.status == "measured"]
        cycle = self._job.pattern.cycle
        warnings = (*self._job.notes, *caveats(run, trials, doubtful, self._study, cycle))
        self._run = run
        self._save(status="finished", finished_at=datetime.now(UTC), warnings=warnings)
        return self._run

    def _save(self, trial: Trial | None = None, **changes: object) -> None:
        self._run = self._run.but(
            search_seconds=round(self._budget.spent(), 1),
            build_seconds=round(self._budget.build_seconds, 1),
            **changes,
        )
        self._store.save(self._run, trial)

    @contextlib.contextmanager
    def _marking_an_early_end(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            with contextlib.suppress(AutotuneError):  # the store may be what failed
                self._save(status="failed" if isinstance(error, Exception) else "interrupted")
            raise

    def _status(self, activity: str) -> Status:
        best = next(iter(self._front(self._trials)), None)
        return Status(activity, self._in_hand, best, max(0.0, self._budget.left()))

    def _announce(self, activity: str) -> None:
        self._progress.show(self._status(activity))
