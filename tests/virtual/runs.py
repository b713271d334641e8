"""A whole run on the virtual bench, put together as `autotune.workflows.tune` does a real one."""

from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from unittest import mock

import optuna

from autotune.kinds.kind import DEPLOYED_NAME
from autotune.measure.bench import has_files
from autotune.ops.home import Home
from autotune.records import DEPLOYED, SEARCH, Run, Trial, digest
from autotune.records.decision import Decision
from autotune.search.forecast import forecaster_for
from autotune.tuning.budget import Budget
from autotune.tuning.progress import Progress
from autotune.tuning.start import score_baseline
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
    proved_s: dict  # by trial, the seconds into the run at which it was last measured

    @property
    def winner(self):
        return self.run.front[0]

    def leads_s(self):
        """List the seconds into the run at which a leader was named: first at the search's end,
        and last when the winner was settled."""
        named = [each.figures["seconds"] for each in self.decisions if each.code == "leads"]
        return named or [self.run.search_seconds]

    def share_of_best(self, trial):
        """Return a trial's true limit, as a share of the best in the search space."""
        return true_limit(self.bench.model, trial.config) / best_limit(self.bench.model)

    def holds(self, factor=1.0):
        """Say whether the winner carries its throughput, times a factor, for the ten minutes after
        the run."""
        bench, rps = self.bench, self.winner.throughput_rps * factor
        return holds(bench.model, self.winner.config, rps, bench.seed, bench.clock.now())


class Stopwatch(Progress):
    def __init__(self, budget):
        self._budget, self.proved_s = budget, {}

    def ended(self, status):
        if not status.comparing:
            self.proved_s[status.trial.trial] = self._budget.spent()


def without_optuna_tables():
    """Keep the Optuna study in memory, since making its tables takes a third of a run's time."""
    storage = optuna.storages.InMemoryStorage
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    return mock.patch("autotune.search.history.optuna_storage", lambda _: nullcontext(storage()))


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
        start = store.start(study.name, False)
        earlier = store.finished(study.name, SEARCH.remembered_runs)
        overruns = score_baseline(bench, space, budget)
        run = store.join(new, start).but(status="running", spec=spec)
        budget.carry_on(run.search_seconds, run.build_seconds)
        task = Task(
            study,
            space,
            bench.load.pattern,
            forecaster_for(bench.load),
            conditions,
            earlier=[(last, store.trials(last)) for last in earlier],
            deployed_from=deployed and (deployed.run.run, deployed.winner.trial),
            decisions=overruns,
            deployed=deployed and partial(_deployed_trial, bench, deployed.winner),
        )
        watch = Stopwatch(budget)
        run = complete_run(task, bench, store, run, budget, progress or watch)
        return VirtualRun(bench, run, store.trials(run), store.decisions(run), watch.proved_s)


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
