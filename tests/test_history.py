"""The run's Optuna study, on SQLite and on a real PostgreSQL."""

import json
from contextlib import contextmanager
from wsgiref.util import setup_testing_defaults

import optuna
import pytest

from autotune.records import Trial
from autotune.search.history import history
from autotune.search.joint import JointSpace
from autotune.search.sampler import GuidedSampler
from autotune.search.warm import WarmStart
from autotune.store.optuna_tables import optuna_storage
from tests import records
from tests.stores import Store
from tests.virtual.catalogue import MODELS
from tests.virtual.space import space_of

MODEL = MODELS["pipeline together"]
SPACE = JointSpace(space_of(MODEL))
BASELINE = records.trial(0, rps=92).but(config=SPACE.baseline)


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def store(request, tmp_path):
    url = str(tmp_path / "store.db")
    if request.param == "postgres":
        url = request.getfixturevalue("postgres").new_database()
    with Store(url, create=True) as opened:
        opened.add(records.run(objectives=("throughput", "memory")))
        yield opened


@contextmanager
def worker(store):
    """Give a worker's hold on the study, and the config that its sampler has proposed."""
    sampler = GuidedSampler(SPACE, MODEL.study(), None, WarmStart())
    proposed = sampler.propose([BASELINE]).trial.config
    with history(store.database, store.runs()[0], sampler) as told:
        yield told, proposed


def stored_trials(store):
    with optuna_storage(store.database) as storage:
        return optuna.load_study(study_name="s, run 1", storage=storage).trials


def test_workers_share_one_study_with_every_knob_and_the_studys_own_objectives(store):
    with worker(store) as (first, proposed), worker(store) as (second, _):
        first.tell(BASELINE)
        assert second.ask() == proposed
        assert [trial.state.name for trial in stored_trials(store)] == ["COMPLETE", "RUNNING"]
        second.tell(Trial(trial=1, config=proposed).failed("quality", "it is worse"))
    baseline, failed = stored_trials(store)
    assert (baseline.values, failed.values) == (pytest.approx([100, 100]), [0, 0])
    assert failed.constraints == {"target": 0, "quality": 1, "memory": 0, "serving": 0}
    knobs = {"encode: instance_count", "rank: max_batch_size", "rank: parameters.fused"}
    assert failed.params.keys() >= knobs and SPACE.config(failed.params) == proposed


def test_what_a_dead_worker_stored_is_told_and_what_it_began_is_failed(store):
    with worker(store) as (dead, proposed):
        dead.ask()
    with worker(store) as (last, _):
        for _ in range(2):
            last.reconcile([BASELINE, records.trial(1).but(config=proposed)])
    found = [(trial.state.name, trial.user_attrs.get("trial")) for trial in stored_trials(store)]
    assert found == [("FAIL", None), ("COMPLETE", 0), ("COMPLETE", 1)]


def test_the_search_goes_on_where_optunas_tables_cannot_be_used(store):
    with store.database.engine.begin() as connection:
        connection.exec_driver_sql("CREATE TABLE studies (other INTEGER)")
    with worker(store) as (told, proposed):
        assert told.ask() == proposed and told.fault


@pytest.mark.slow
def test_optuna_dashboard_shows_a_trial_as_it_runs(store):
    import optuna_dashboard

    with worker(store) as (told, _):
        told.tell(BASELINE)
        told.ask()
        request = {"PATH_INFO": "/api/studies/1"}
        setup_testing_defaults(request)
        application = optuna_dashboard.wsgi(store.url.render_as_string(hide_password=False))
        study = json.loads(b"".join(application(request, lambda *_: None)))
    assert (study["name"], study["directions"]) == ("s, run 1", ["maximize", "minimize"])
    assert [trial["state"] for trial in study["trials"]] == ["Complete", "Running"]
