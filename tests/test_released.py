"""What each release stored, as scripts/keep_store.py kept it, opens whole."""

import json
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic import command, config

from autotune.export.folder import MANIFEST
from autotune.kinds import prepare
from autotune.model.files import files_under, hashes
from autotune.model.source import ALERTS, EXAMPLES
from autotune.store import connect, tables
from autotune.store.address import parse_url
from autotune.store.store import Store
from autotune.study.reader import read_study
from autotune.workflows.tune import _new_run

KEPT = sorted((Path(__file__).parent / "fixtures").glob("*.tar.xz"))
STORE = ".autotune/autotune.db"


@pytest.fixture(params=KEPT, ids=lambda path: path.name)
def kept(request, tmp_path):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def within(new, old):
    """`new` without the fields that have been added since."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: within(new[key], old[key]) for key in old if key in new}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(within, new, old))
    return new


def rows_of(folder):
    """Each of our tables, as that release declared and filled it."""
    engine, old = sa.create_engine(f"sqlite:///{folder / STORE}"), sa.MetaData()
    old.reflect(engine, only=lambda name, _: name.startswith("autotune_"))
    with engine.connect() as connection:
        rows = {t: connection.execute(t.select()).mappings().all() for t in old.sorted_tables}
    engine.dispose()
    return rows


def assert_whole(url, rows):
    stored = {table.name: found for table, found in rows.items()}
    with Store(url, create=False) as store:
        runs = {run.run: run for run in store.runs()}
        assert len(runs) == len(stored["autotune_runs"]) >= 5
        pairs = [
            *((runs[row.run], row.record) for row in stored["autotune_runs"]),
            *((runs[row.run].conditions, row.conditions) for row in stored["autotune_runs"]),
            *((runs[row.run].front[row.rank - 1], row.record) for row in stored["autotune_front"]),
            *((store.trial(runs[r.run], r.trial), r.record) for r in stored["autotune_trials"]),
        ]
        assert store.last_export("plain") == Path("/project/live/m")
        made = [each.code for run in runs.values() for each in store.decisions(run)]
        assert made == [row.code for row in stored.get("autotune_decisions", ())]
    for now, then in pairs:
        assert within(now.model_dump(mode="json"), then) == then


def test_the_store_of_this_format_is_kept():
    assert any(path.name.startswith(tables.REVISION) for path in KEPT)


def test_every_record_and_study_is_read(kept):
    assert_whole(str(kept / STORE), rows_of(kept))
    names = {read_study(path).study.name for path in kept.glob("*.yaml")}
    assert names >= {"plain", "unmet", "pipe", "llm"}


@pytest.mark.slow
def test_the_same_rows_in_postgresql(kept, postgres):
    rows, url = rows_of(kept), postgres.new_database()
    [version] = rows.pop(next(table for table in rows if table.name == tables.VERSION_TABLE))
    engine = sa.create_engine(parse_url(url))
    with engine.begin() as connection:
        settings = config.Config(attributes={"connection": connection})
        settings.set_main_option("script_location", str(connect.SCRIPTS))
        command.upgrade(settings, version.version_num)
        for table, found in rows.items():
            for row in found:
                connection.execute(table.insert().values(dict(row)))
    engine.dispose()
    assert_whole(url, rows)


@pytest.mark.slow
def test_commands_print_what_they_did_and_exports_give_the_same_bytes(kept, cli):
    for arguments, then in json.loads((kept / "printed.json").read_text()):
        now = cli.json(*arguments)
        for decision in then.get("decisions", ()):
            del decision["words"]  # they are made from the code and the figures, and may be mended
        assert within(now, then) == then
        assert all(decision["words"] for decision in now.get("decisions", ()))
    for name in ("plain", "unmet", "pipe", "llm"):
        assert "workload" in cli("front", name, code=3 if name == "unmet" else 0).stdout
        cli("report", name, "-o", "page.html")
        assert f"<title>{name}" in (kept / "page.html").read_text()

    cli("export", "plain", "again", "--run", 1)
    again, live = (hashes(files_under(kept / folder / "m")) for folder in ("again", "live"))
    added = dict.fromkeys((MANIFEST, EXAMPLES, ALERTS), "")
    assert again | added == live | added
    assert len(cli.json("export", "pipe", "pipeline")["members"]) == 1
    cli("rollback", "live/m")
    assert '"70"' in (kept / "live" / "m" / "config.pbtxt").read_text()


@pytest.mark.slow
def test_an_unfinished_run_is_carried_on_and_exported(kept, cli):
    """The kept run is made to look as if it had been cut off on this machine, before confirming."""
    study = ["plain.yaml", "--set", "budget.minutes=0.05"]
    fingerprint = _new_run(prepare(read_study(kept / "plain.yaml")), None).fingerprint
    with closing(sqlite3.connect(kept / STORE)) as store, store:
        store.execute("UPDATE autotune_runs SET fingerprint = 'of another machine'")
        store.execute(
            "UPDATE autotune_runs SET status = 'interrupted', fingerprint = :f, record = json_set("
            "record, '$.status', 'interrupted', '$.fingerprint', :f) WHERE run = 1",
            {"f": fingerprint},
        )
        store.execute("DELETE FROM autotune_front WHERE run = 1")
        before = store.execute("SELECT config_id FROM autotune_trials WHERE run = 1").fetchall()
    done = cli("run", *study, "--verbose")
    assert f"carrying on run 1 from {len(before)} trial(s)" in done.stderr
    assert "it wins by throughput" in done.stderr
    journal = cli.json("trials", "plain", "--run", 1)
    assert journal["status"] == "finished" and journal["decisions"][-1]["code"] == "winner"
    assert {(trial["config_id"],) for trial in journal["trials"]} == set(before)
    assert cli.json("export", "plain", "again", "--run", 1)["as_measured"]


def test_a_store_that_cannot_be_written_is_still_read(kept):
    rows = rows_of(kept)
    (kept / f"{STORE}.0001.backup").mkdir()  # so that not even root can back it up, and migrate it
    assert_whole(str(kept / STORE), rows)
    assert len(rows_of(kept)) == len(rows)
