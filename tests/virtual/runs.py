"""A whole run on the virtual bench, put together as `autotune.workflows.tune` does a real one."""

from dataclasses import dataclass
from functools import partial

from autotune.kinds.kind import DEPLOYED_NAME
from autotune.measure.bench import has_files
from autotune.ops.home import Home
from autotune.records import DEPLOYED, Run, Trial, digest
from autotune.records.decision import Decision
from autotune.tuning.budget import Budget
from autotune.tuning.progress import Progress
from autotune.tuning.task import Task
from autotune.tuning.worker import complete_run
from tests import records
from tests.virtual.bench import VirtualBench
from tests.virtual.space import space_of
from tests.virtual.truth import best_limit, holds, true_limit


@dataclass(frozen=True)
class VirtualRun:
    """A finished run, as it is read back from its store."""

    bench: VirtualBench
    run: Run
    trials: list[Trial]
    decisions: list[Decision]

    @property
    def winner(self):
        return self.run.front[0]

    def share_of_best(self, trial):
        """Return a trial's true limit, as a share of the best in the search space."""
        return true_limit(self.bench.model, trial.config) / best_limit(self.bench.model)

    def holds(self, factor=1.0):
        """Say whether the winner carries its throughput, times a factor, for the ten minutes after
        the run."""
        bench, rps = self.bench, self.winner.throughput_rps * factor
        return holds(bench.model, self.winner.config, rps, bench.seed, bench.clock.now())


def tune(model, folder, seed=0, deployed=None, progress=None):
    """Run a model's study, or carry it on, with the store in that folder. `deployed` is an earlier
    VirtualRun, whose winner is now being served."""
    study, space = model.study(seed), space_of(model)
    bench = VirtualBench(model, seed, deployed and deployed.bench.model)
    budget, conditions = Budget(study, bench.clock), partial(_conditions, model)
    spec = study.model_dump(mode="json")
    new = records.run(
        fingerprint=digest([spec | {"budget": None}, model.stages]),
        spec=spec,
        objectives=study.objectives,
        pick=study.pick,
        conditions=conditions("nothing is confirmed yet", study.target.headroom),
    )
    with Home(folder).store(create=True) as store:
        start, earlier = store.start(study.name, False), store.finished(study.name, 1)
        bench.score(space.baseline)
        run = store.join(new, start).but(status="running", spec=spec)
        budget.carry_on(run.search_seconds, run.build_seconds)
        task = Task(
            study,
            space,
            bench.load.pattern,
            bench.load.traits.simulated,
            conditions,
            last_front=[trial.config for last in earlier for trial in last.front],
            deployed=deployed and partial(_deployed_trial, bench, deployed.winner),
        )
        run = complete_run(task, bench, store, run, budget, progress or Progress())
        return VirtualRun(bench, run, store.trials(run), store.decisions(run))


def _conditions(model, duration, headroom):
    known = records.CONDITIONS
    return known.but(
        model=known.model | {"hash": digest(model.stages)},
        workload=known.workload | {"target": model.keys["target"]},
        measurement=known.measurement | {"duration": duration, "headroom": headroom},
    )


def _deployed_trial(bench, served, run, trials):
    """Return the trial that has the served model's very files and config, or else a new one."""
    same = (trial for trial in trials if trial.config == served.config and has_files(bench, served))
    return next(same, Trial(trial=DEPLOYED, config=served.config.but(name=DEPLOYED_NAME)))
