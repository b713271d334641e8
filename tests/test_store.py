"""The store, on SQLite and on a real PostgreSQL."""

import math
import shutil
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

import optuna
import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from autotune.errors import AutotuneError, BadInput
from autotune.ops.home import Home
from autotune.records import Artifact, Trial
from autotune.store import connect, database, tables
from autotune.store.address import parse_url
from autotune.store.lease import WorkerLease
from autotune.store.optuna_tables import optuna_storage, study_name
from autotune.store.pruning import prune_store
from autotune.variants.cache import mark_used, sweep
from tests import records
from tests.servers import on_log
from tests.stores import Store


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def url(request, tmp_path):
    if request.param == "sqlite":
        return str(tmp_path / "50% odd?" / "store.db")
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture
def store(url):
    with Store(url, create=True) as opened:
        yield opened


def query(store, text):
    with store.database.engine.begin() as connection:
        result = connection.exec_driver_sql(text)
        return list(map(tuple, result)) if result.returns_rows else None


def test_migrations_give_the_declared_tables(store):
    with store.database.engine.connect() as raw:
        context = MigrationContext.configure(raw, opts={"version_table": tables.VERSION_TABLE})
        assert compare_metadata(context, tables.metadata) == []
        assert context.get_current_revision() == tables.REVISION
        assert all(name.startswith("autotune_") for name in sa.inspect(raw).get_table_names())


def test_a_trial_is_there_for_others_as_soon_as_it_is_saved(store, url):
    run = store.add(records.run("x'; DROP TABLE autotune_runs; --"))
    store.save(run, records.trial(0, rps=10))
    store.save(run, odd := records.trial(0, rps=20).but(reason="a\0b é"))
    with Store(url, create=False) as other:
        assert query(other, "SELECT trial, throughput_rps FROM autotune_trials") == [(0, 20)]
        assert other.trials(run) == [odd]


def test_only_the_unchanged_study_carries_a_run_on(store):
    run = store.add(records.run())
    assert store.join(records.run(), store.start("s", fresh=False)) == run
    assert store.join(records.run(fingerprint="changed"), store.start("s", False)).run == 2
    assert store.join(records.run(), late := store.start("s", fresh=True)).run == 3
    store.save(records.run(run=3, status="finished"))
    assert store.join(records.run(), late).status == "finished"
    assert store.join(records.run(), store.start("s", fresh=False)).run == 4


def test_a_front_keeps_its_order_and_outlives_the_journal(store):
    front = (records.trial(5, rps=300), records.trial(2))
    run = store.add(records.run()).but(status="finished", front=front, baseline=front[1])
    store.save(run)
    store.save(run.but(status="interrupted", front=()))  # from a late worker
    store.add(records.run())
    assert store.find("s") == run
    assert store.trial(run, 5) == front[0]
    assert query(store, "SELECT rank, trial FROM autotune_front ORDER BY rank") == [(1, 5), (2, 2)]


def test_what_is_not_there(store, tmp_path):
    with Store(str(tmp_path / "no" / "such.db"), create=False) as missing:
        assert missing.runs() == [] and not (tmp_path / "no").exists()
    run = store.add(records.run("intents"))
    with pytest.raises(BadInput, match="did you mean 'intents'"):
        store.find("intent")
    with WorkerLease(store.database, run.run), pytest.raises(BadInput, match=r"1 \(running\)"):
        store.find("intents")
    assert store.find("intents", 1).status == "interrupted"


def test_workers_that_start_together_share_one_run_and_no_trial(url):
    together = threading.Barrier(4)

    def work(_):
        together.wait()
        with Store(url, create=True) as store:
            run = store.join(records.run(), store.start("s", fresh=False))
            with WorkerLease(store.database, run.run) as lease:
                for delay in range(12):
                    if trial := lease.claim_new(
                        Trial(trial=0, config=records.config(delay=delay)), 10
                    ):
                        lease.save(run, trial)
            return run

    with Store(url, create=True), ThreadPoolExecutor(4) as pool:
        runs = list(pool.map(work, range(4)))
    with Store(url, create=False) as store:
        assert [run.run for run in runs] == [1] * 4
        found = [(trial.trial, trial.config.queue_delay_us) for trial in store.trials(runs[0])]
    assert found == [(number, number) for number in range(10)]


def test_a_trial_is_taken_over_once_its_worker_is_silent(store):
    run, new = store.add(records.run()), Trial(trial=7, config=records.config())
    with (
        WorkerLease(store.database, run.run) as first,
        WorkerLease(store.database, run.run) as second,
    ):
        trial = first.claim_new(new, 9)
        assert (trial.trial, second.claim_new(new, 9)) == (0, None)
        assert second.look().in_hand == [trial] and not second.look().orphans
        long_ago = "2001-01-01 00:00:00"
        query(store, f"UPDATE autotune_workers SET machine = 'far', beat_at = '{long_ago}'")
        store.database.failed_at = math.inf
        assert not second.look().orphans
        store.database.failed_at = -math.inf
        assert second.claim_new(second.look().orphans[0], 9) == trial
        second.save(run, trial.but(limit_rps=2))
        first.save(run, trial.but(limit_rps=1))  # it was only slow
        assert [each.limit_rps for each in store.trials(run)] == [2]
        assert not first.claim_again(trial) and first.claim_again(store.trials(run)[0])
        assert not second.claim_again(store.trials(run)[0])


@pytest.mark.slow
def test_a_database_that_drops_out_is_waited_for(postgres, monkeypatch):
    with Store(postgres.new_database(), create=True) as store:
        run = store.add(records.run())
        postgres.stop()
        with pytest.raises(AutotuneError, match="the store failed"):
            store.save(run, records.trial(0))
        monkeypatch.setattr(database, "RETRY_S", 0)
        store.database.patient = True
        with on_log(postgres.start):
            store.save(run, records.trial(0))
        assert len(store.trials(run)) == 1 and store.database.waited_s > 0
        postgres.stop()
        with on_log(postgres.start), Store(store.url.render_as_string(), False, True) as again:
            assert len(again.runs()) == 1


def test_a_newer_store_is_refused(store, url):
    query(store, f"UPDATE {tables.VERSION_TABLE} SET version_num = '9999'")
    with pytest.raises(BadInput, match="a newer autotune"):
        Store(url, create=True)


def test_an_older_store_is_backed_up_and_then_migrated(store, url, tmp_path, monkeypatch):
    run, old = store.add(records.run(status="finished")), tables.REVISION
    scripts = shutil.copytree(connect.SCRIPTS, tmp_path / "migrations")
    (scripts / "versions" / "next.py").write_text(
        f"from alembic import op\nrevision, down_revision = '9000', '{old}'\n"
        "def upgrade(): op.execute(\"UPDATE autotune_runs SET fingerprint = 'new'\")"
    )
    monkeypatch.setattr(connect, "SCRIPTS", scripts)
    monkeypatch.setattr(connect, "REVISION", "9000")
    with Store(url, create=False) as migrated:
        assert migrated.find("s") == run
        assert query(migrated, "SELECT fingerprint FROM autotune_runs") == [("new",)]
    if "://" in url:
        assert query(store, f"SELECT fingerprint FROM autotune_backup_{old}_runs") == [("f",)]
    else:
        with closing(sqlite3.connect(f"{url}.{old}.backup")) as backup:
            assert backup.execute("SELECT fingerprint FROM autotune_runs").fetchall() == [("f",)]


def test_a_file_that_is_no_store_is_left_alone(tmp_path):
    (tmp_path / "notes").write_text("my notes " * 100)
    with pytest.raises(BadInput, match="not a database"):
        Store(str(tmp_path / "notes"), create=True)
    assert (tmp_path / "notes").read_text() == "my notes " * 100


@pytest.mark.parametrize(
    "url",
    [
        "nosuchdatabase://me:secret@localhost/db",
        "postgresql://me@/db?host=/nowhere&password=secret",
        "postgresql://me:p@secret@/db?host=/nowhere",
        "nosuchdatabase://me:p@ss/secret@localhost/db",
        "nosuchdatabase:///?odbc_connect=DRIVER%3Dx%3BPWD%3Dsecret",
        "host=/nowhere user=me password=secret",
        "connect_timeout=5 host=/nowhere password=secret",
        "me:secret@127.0.0.1:9",
        "host=/nowhere password='secret",
        "postgresql:/me:secret@localhost/db",
        "postgresql//me:secret@localhost/db",
        "jdbc:postgresql://localhost/db?password=secret",
        "Server=localhost;Database=db;Password=secret",
        "Host=localhost;Username=me;Password=secret",
    ],
)
def test_a_password_stays_out_of_errors_and_no_file_is_made(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(BadInput) as error:
        Store(url, create=True)
    assert "secret" not in str(error.value) and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("address", "password"),
    [
        ("postgres://me:p@s/s@db.example:5433/runs", "p@s/s"),
        ("postgresql://me:p%40ss@db.example:5433/runs", "p@ss"),
        (r"host=db.example port=5433 dbname = runs user=me password='it\'s @ b'", "it's @ b"),
    ],
)
def test_an_address_as_people_write_it(address, password, tmp_path):
    assert parse_url(address).password == password
    printed = "postgresql+psycopg://me@db.example:5433/runs"
    assert Home(tmp_path, address).flags == ["--store", printed]


def test_a_store_that_is_cut_short_or_damaged_is_refused_and_left_alone(tmp_path):
    path = tmp_path / "runs.db"
    with Store(str(path), create=True) as store:
        store.join(records.run(), store.start("s", False))
    whole = path.read_bytes()
    spoilt = whole.replace(b'"model_path"', b"\0" * 12)
    for data in (whole[:-100], whole[:-4096], whole[:50], spoilt):
        path.write_bytes(data)
        with pytest.raises(BadInput, match="restore it"), Store(str(path), create=True) as store:
            store.runs()
        assert path.read_bytes() == data


def test_a_prune_spares_what_fronts_exports_and_other_stores_refer_to(store, tmp_path):
    def trial(night, number):
        (tmp_path / "cache" / f"{night}-{number}").mkdir(parents=True)
        built = Artifact(
            variant_key=f"{night}-{number}", files={}, requirements=(), config_pbtxt=""
        )
        return records.trial(number).but(artifact=built)

    for night, days in enumerate((400, 300, 2, 1), 1):
        run = store.add(records.run(started_at=datetime.now(UTC) - timedelta(days)))
        trials = [trial(night, number) for number in range(4)]
        for each in trials:
            store.save(run, each)
        store.save(run := run.but(status="finished", baseline=trials[0], front=trials[1:2]))
        with optuna_storage(store.database) as storage:
            optuna.create_study(storage=storage, study_name=study_name(run.study, run.run))
    store.note_export(store.find("s", 2), records.trial(2), Path("/models/m"), canary=False)
    mark_used(tmp_path / "cache", "another", ["3-3"])
    assert prune_store(store, 1, 100, dry_run=True).trials == 11 and len(store.runs()) == 4

    pruned = prune_store(store, 1, 100, dry_run=False)
    assert sweep(tmp_path / "cache", store.id, pruned.wanted, False)[0] == 6
    kept = {run.run: [trial.trial for trial in store.trials(run)] for run in store.runs()}
    assert kept == {2: [0, 1, 2], 3: [0, 1], 4: [0, 1, 2, 3]}
    left = {path.name for path in (tmp_path / "cache").iterdir()}
    assert left == {"3-3", *(f"{run}-{n}" for run, numbers in kept.items() for n in numbers)}
    assert query(store, "SELECT study_name FROM studies") == [("s, run 4",)]
