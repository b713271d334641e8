import sqlite3
from contextlib import closing

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from autotune.errors import BadInput
from autotune.store import tables
from autotune.store.store import Store
from tests import records


@pytest.fixture
def path(tmp_path):
    return tmp_path / "50% odd?" / "store.db"


def query(path, text):
    with closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(text).fetchall()


def test_migrations_give_the_declared_tables(path):
    with Store(str(path), create=True) as store, sa.create_engine(store.url).connect() as raw:
        context = MigrationContext.configure(raw, opts={"version_table": tables.VERSION_TABLE})
        assert compare_metadata(context, tables.metadata) == []
        assert context.get_current_revision() == tables.REVISION
        assert all(name.startswith("autotune_") for name in sa.inspect(raw).get_table_names())


def test_a_trial_is_there_for_others_as_soon_as_it_is_saved(path):
    with Store(str(path), create=True) as store:
        run = store.add(records.run("x'; DROP TABLE autotune_runs; --"))
        store.save(run, records.trial(0, rps=10))
        store.save(run, records.trial(0, rps=20))
        assert query(path, "SELECT trial, throughput_rps FROM autotune_trials") == [(0, 20)]
        assert store.unfinished(run.study, "f") == run
        assert store.unfinished(run.study, "changed") is None


def test_a_front_keeps_its_order_and_outlives_the_journal(path):
    with Store(str(path), create=True) as store:
        front = (records.trial(5, rps=300), records.trial(2))
        run = store.add(records.run()).but(status="finished", front=front, baseline=front[1])
        store.save(run)
        store.add(records.run())
        assert store.find("s") == run
        assert store.trial(run, 5) == front[0]
    assert query(path, "SELECT rank, trial FROM autotune_front ORDER BY rank") == [(1, 5), (2, 2)]


def test_what_is_not_there(path):
    with Store(str(path), create=False) as store:
        assert store.runs() == []
    assert not path.parent.exists()
    with Store(str(path), create=True) as store:
        store.add(records.run("intents"))
        with pytest.raises(BadInput, match="did you mean 'intents'"):
            store.find("intent")
        with pytest.raises(BadInput, match=r"1 \(running\)"):
            store.find("intents")


def test_stores_that_cannot_be_opened_are_left_alone(path):
    with Store(str(path), create=True):
        query(path, f"UPDATE {tables.VERSION_TABLE} SET version_num = '9999'")
    with pytest.raises(BadInput, match="a newer autotune"):
        Store(str(path), create=True)
    path.write_text("my notes " * 100)
    with pytest.raises(BadInput, match="not a database"):
        Store(str(path), create=True)
    assert path.read_text() == "my notes " * 100


def test_a_password_stays_out_of_errors():
    with pytest.raises(BadInput) as error:
        Store("nosuchdatabase://me:secret@localhost/db", create=True)
    assert "secret" not in str(error.value)
