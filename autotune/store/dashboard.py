"""Copies each run into Optuna's own tables in the same database, for optuna-dashboard."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import sqlalchemy as sa

from autotune.records import Run, Trial
from autotune.store.database import Database

KNOBS = ("max_batch_size", "queue_delay_us", "instance_count")


def study_name(study: str, run: int) -> str:
    return f"{study}, run {run}"


@contextmanager
def _storage(database: Database) -> Iterator[Any]:
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    url = database.url.render_as_string(hide_password=False)
    storage = optuna.storages.RDBStorage(url, {"poolclass": sa.NullPool})
    try:
        yield storage
    finally:
        storage.remove_session()
        storage.engine.dispose()


def _parameters(trial: Trial) -> dict[str, Any]:
    found, parts = dict[str, Any](), trial.config.parts
    for name, part in parts.items():
        if part.executes or len(parts) == 1:
            own = {"variant": part.label} | {knob: getattr(part, knob) for knob in KNOBS}
            own |= {setting: str(chosen) for setting, chosen in part.settings.items()}
            found |= {f"{name}.{key}".lstrip("."): value for key, value in own.items()}
    return found


def mirror(database: Database, run: Run, trials: Sequence[Trial]) -> None:
    import optuna
    from optuna.distributions import CategoricalDistribution, IntDistribution

    seen: dict[str, set[Any]] = {}
    for key, value in (pair for trial in trials for pair in _parameters(trial).items()):
        seen.setdefault(key, set()).add(value)
    distributions = {
        key: IntDistribution(min(values), max(values))
        if isinstance(min(values), int)
        else CategoricalDistribution(sorted(values))
        for key, values in seen.items()
    }
    name = study_name(run.study, run.run)
    with _storage(database) as storage:
        with suppress(KeyError):
            optuna.delete_study(study_name=name, storage=storage)
        directions: Any = ["maximize", "maximize", "minimize"]
        study = optuna.create_study(storage=storage, study_name=name, directions=directions)
        study.set_user_attr("objectives", ["limit_rps", "quality gain", "memory_mb"])
        study.set_user_attr("conditions", run.conditions.model_dump(mode="json"))
        for trial in trials:
            parameters, values = _parameters(trial), None
            if trial.feasible:
                values = [trial.limit_rps or 0, trial.quality.gain, trial.memory_mb or 0]
            copy = optuna.trial.create_trial(
                state=optuna.trial.TrialState["COMPLETE" if values else "FAIL"],
                values=values,
                params=parameters,
                distributions={key: distributions[key] for key in parameters},
                user_attrs=trial.model_dump(include={"trial", "throughput_rps", "reason"}),
            )
            study.add_trial(copy)


def forget(database: Database, names: Sequence[str]) -> None:
    if not names or not sa.inspect(database.engine).has_table("studies"):
        return
    with _storage(database) as storage:
        for name in names:
            with suppress(KeyError):
                storage.delete_study(storage.get_study_id_from_name(name))
