"""The run's Optuna study, which all its workers share and optuna-dashboard shows as it goes.

The journal of trials is the truth, and this study follows it. So where Optuna's tables fail, the
run goes on with a study in memory, and what they missed is added at its end.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import optuna
from optuna.trial import TrialState

from autotune.log import log
from autotune.ranking.pareto import point_of
from autotune.records import Config, Run, Trial
from autotune.records.objectives import OBJECTIVES
from autotune.search.sampler import GuidedSampler
from autotune.store.database import Database
from autotune.store.optuna_tables import optuna_storage, study_name

T = TypeVar("T")
CONSTRAINTS = ("target", "quality", "memory", "serving")
VIOLATES = {"target": "target", "quality": "quality", "batching": "quality", "constraint": "memory"}


class History:
    def __init__(
        self, database: Database, run: Run, sampler: GuidedSampler, stack: ExitStack
    ) -> None:
        self._database, self._run, self._sampler, self._stack = database, run, sampler, stack
        self._stored: optuna.Study | None = None
        self._asked: optuna.Trial | None = None
        self.fault: str | None = None  # why the stored study could not be used, the last time

    def ask(self) -> Config:
        """Begin a trial of the sampler's latest proposal, and return its config."""
        space = self._sampler.space
        self._asked = self._attempt(lambda study: study.ask(space.distributions))
        return space.config(self._asked.params)

    def drop(self) -> None:
        """Fail the trial that was asked for, since another worker has its config."""
        if asked := self._asked:
            self._asked = None
            self._attempt(
                lambda study: study is asked.study and study.tell(asked, state=TrialState.FAIL)
            )

    def tell(self, trial: Trial) -> None:
        """Record a trial's result: as the one that was asked for, or else as a new one."""
        asked, self._asked = self._asked, None

        def tell(study: optuna.Study) -> None:
            if asked is None or asked.study is not study:
                study.add_trial(self._finished(trial))
                return
            for name, excess in _excesses(trial).items():
                asked.set_constraint(name, excess)
            for name, value in _attributes(trial).items():
                asked.set_user_attr(name, value)
            study.tell(asked, self._values(trial), skip_if_finished=True)

        self._attempt(tell)

    def reconcile(self, trials: Sequence[Trial]) -> None:
        """Add the trials that a dead worker or an outage left untold, and fail those only begun."""

        def reconcile(study: optuna.Study) -> None:
            told = {
                each.user_attrs.get("trial")
                for each in study.get_trials(states=[TrialState.COMPLETE])
            }
            for begun in study.get_trials(states=[TrialState.RUNNING]):
                study.tell(begun.number, state=TrialState.FAIL, skip_if_finished=True)
            study.add_trials(self._finished(trial) for trial in trials if trial.trial not in told)

        self._attempt(reconcile)

    def _attempt(self, work: Callable[[optuna.Study], T]) -> T:
        try:
            if self._stored is None:
                self._stored = self._open(self._stack.enter_context(optuna_storage(self._database)))
            found, self.fault = work(self._stored), None
        except Exception as error:  # such as tables of another Optuna's. The run must go on
            self.fault = str(error)[:200]
            log.debug("Optuna's tables failed: %s", self.fault)
            return work(self._open(None))
        return found

    def _open(self, storage: Any) -> optuna.Study:
        run = self._run
        study = optuna.create_study(
            storage=storage,
            study_name=study_name(run.study, run.run),
            sampler=self._sampler,
            directions=[
                "maximize" if _is_maximized(name) else "minimize" for name in run.objectives
            ],
            load_if_exists=True,
        )
        with warnings.catch_warnings(action="ignore"):  # Optuna calls this experimental
            study.set_metric_names(list(run.objectives))
        study.set_user_attr("objectives", run.objectives)
        study.set_user_attr("conditions", run.conditions.model_dump(mode="json"))
        return study

    def _values(self, trial: Trial) -> list[float]:
        """Return a trial's objectives as its search found them: finite, also when infeasible."""
        values = point_of(trial.but(throughput_rps=None), 0).values
        return [values[name] * (1 if _is_maximized(name) else -1) for name in self._run.objectives]

    def _finished(self, trial: Trial) -> optuna.trial.FrozenTrial:
        """Return a trial for Optuna. The baseline may lie outside the space, and has no params."""
        space = self._sampler.space
        params = space.params(trial.config) if space.holds(trial.config) else {}
        distributions = (
            space.distributions if params and space.config(params) == trial.config else {}
        )
        return optuna.trial.create_trial(
            values=self._values(trial),
            params={key: params[key] for key in distributions},
            distributions=distributions,
            user_attrs=_attributes(trial),
            constraints=_excesses(trial),
        )


@contextmanager
def history(database: Database, run: Run, sampler: GuidedSampler) -> Iterator[History]:
    with ExitStack() as stack:
        yield History(database, run, sampler, stack)


def _is_maximized(objective: str) -> bool:
    return OBJECTIVES[objective].by_rate or objective == "quality"


def _excesses(trial: Trial) -> dict[str, float]:
    """Return 1 for the constraint that a trial broke, and 0 for the others."""
    broken = trial.failure and VIOLATES.get(trial.failure, "serving")
    return {name: float(name == broken) for name in CONSTRAINTS}


def _attributes(trial: Trial) -> dict[str, Any]:
    return {"trial": trial.trial, "config": str(trial.config), "reason": trial.reason}
