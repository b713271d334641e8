"""The page in a real browser, the tables, and the Python API."""

import csv
import io
import os
import re
import sqlite3
import subprocess
import sys
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families
from pydantic import create_model

import autotune
from autotune.ranking import insights
from autotune.ranking.explanation import explain
from autotune.records import Insights, Night, decided
from autotune.report import documents
from autotune.report.metrics import metrics_text
from autotune.report.page import render
from autotune.store.rows import write_trial
from tests import records
from tests.browser import chromium, opened
from tests.conftest import Cli
from tests.models import known_model, write_study
from tests.servers import QUALITY
from tests.stores import Store

slow = pytest.mark.slow
NAME = '=1+1 </script><img src="http://127.0.0.1:9/">[red]'
LINK = '<a href="http://127.0.0.1:9/">x</a>'


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """Run by the API's example."""
    folder = tmp_path_factory.mktemp("real")
    known_model(folder / "m", base_ms=20, wrong_at=5)
    rows = np.random.default_rng(0).normal(size=(60, 4))
    np.savez(folder / "eval.npz", INPUT=rows, label=rows.argmax(axis=1), group=[LINK, "b"] * 30)
    write_study(
        folder / "s.yaml",
        name=NAME,
        model="m",
        target={"p90_ms": 60},
        quality=QUALITY | {"slice_by": "group"},
        search_space={"max_batch_size": [4, 8]},
        objectives=["throughput"],
        server={"price_per_hour": 2},
        budget={"trials": 3},
    )
    example = Path(__file__).parents[1] / "docs" / "examples" / "api.py"
    subprocess.run([sys.executable, example, "s.yaml", "models"], cwd=folder, check=True)
    return Cli(folder)


def stored(cli, query):
    with closing(sqlite3.connect(cli.folder / ".autotune" / "autotune.db")) as store:
        return store.execute(query).fetchall()


def shown(page):
    """By trial: each figure as it reads, and the standing."""
    rows = page.eval_on_selector_all(
        "#trials tbody tr", "r => r.map(t => [...t.cells].map(c => c.innerText))"
    )
    numbers = [
        [None if c == "-" else float(c.replace(",", "").strip("~+")) for c in row[2:6]]
        for row in rows
    ]
    return {int(row[0]): (*own, row[6]) for row, own in zip(rows, numbers, strict=True)}


def assert_the_stores_figures(page, cli):
    headroom = "conditions->>'$.measurement.headroom'"
    [(kept,)] = stored(cli, f"SELECT 1 - {headroom} FROM autotune_runs ORDER BY run DESC LIMIT 1")
    speed = f"coalesce(throughput_rps, (record->>'limit_rps') * {kept})"
    columns = f"{speed}, record->>'$.latency_ms.p90', quality_delta, host_memory_mb"
    query = (
        f"SELECT trial, {columns} FROM autotune_trials WHERE run = (SELECT max(run) FROM "
        "autotune_runs)"
    )
    expected, found = {row[0]: row[1:] for row in stored(cli, query)}, shown(page)
    assert found.keys() == expected.keys()
    for number, figures in expected.items():
        assert found[number][:4] == tuple(v and pytest.approx(v, 0.006, 1e-4) for v in figures)
    plotted = page.evaluate(
        """() => (document.querySelector('[data-chart=front]')?.data ?? [])
        .flatMap(trace => trace.customdata.map((n, i) => [n, trace.x[i], trace.y[i]]))"""
    )
    speeds = {(n, mb): rps or 0 for n, (rps, *_, mb) in expected.items() if mb}
    drawn = {(n, mb): rps for n, mb, rps in plotted}
    assert drawn == pytest.approx(speeds if any(speeds.values()) else {}, abs=0.01)


@slow
def test_the_page_of_a_real_run(real, browser):
    real("report", NAME, "-o", "r.html")
    result = real.json("front", NAME)
    winner = result["front"][0]
    with opened(browser, real.folder / "r.html") as page:
        assert_the_stores_figures(page, real)
        assert page.inner_text("h1") == NAME and page.locator("img, a[href^=http]").count() == 0
        for row, value in (
            ("throughput", winner["throughput_rps"]),
            ("cost", winner["cost_per_million_requests"]),
        ):
            text = page.inner_text(f"#row-{row} td span").split()[0]
            assert float(text.replace(",", "")) == pytest.approx(value, rel=0.006)
        assert LINK in page.inner_text("#row-slice")
        assert shown(page)[1][4].startswith("ruled out: in batches of up to")
        drawn = page.eval_on_selector_all(".js-plotly-plot", "all => all.map(c => c.dataset.chart)")
        assert set(drawn) >= {"front", "load", "distribution", "time"}
        assert page.locator("#evidence").bounding_box()["y"] < 500
        assert ("dynamic_batching" in page.text_content("main")) == (winner["trial"] > 0)
    with opened(browser, real.folder / "r.html", 360, color_scheme="dark") as page:
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        paper = "document.querySelector('.chart').layout.paper_bgcolor"
        assert page.evaluate(paper) == "#14181c"
        page.emulate_media(media="print")
        page.wait_for_function(f"() => {paper} == '#fff'")


@slow
def test_the_page_when_nothing_meets_the_target(cli, tmp_path, browser):
    known_model(tmp_path / "m", base_ms=30)
    write_study(tmp_path / "s.yaml", model="m", target={"p99_ms": 10}, budget={"trials": 2})
    assert "reports/s.html" in cli("run", "s.yaml", code=3).stderr
    with opened(browser, tmp_path / ".autotune" / "reports" / "s.html") as page:
        assert_the_stores_figures(page, cli)
        assert "raise target.p99_ms" in page.inner_text("#relax")
        assert page.locator("#command").count() == 0
        assert page.evaluate("document.querySelector('[data-chart=lone]').data[0].y[0]") >= 30


def many_trials(real, folder, count=2000):
    """Made-up trials around a real run's, after runs whose conditions change."""
    with Store(str(real.folder / ".autotune" / "autotune.db"), False) as store:
        run = store.find(NAME)
        trials, random = store.trials(run), np.random.default_rng(0)
    for number in range(len(trials), count):
        knobs = {"queue_delay_us": number, "instance_count": number % 4 + 1}
        like = run.front[0].but(trial=number, config=run.front[0].config.but(**knobs), probes=())
        like = like.but(status="measured", throughput_rps=None, latency_ms=None)
        like = like.but(
            limit_rps=like.limit_rps * random.random(), host_memory_mb=random.uniform(70, 400)
        )
        trials.append(like if number % 9 else like.failed("crash", f"{LINK} \x1b[2J"))
    with Store(str(folder / ".autotune" / "autotune.db"), True) as store:
        for night in range(6):
            changed = run.conditions.but(software={"triton": "old" if night < 3 else LINK})
            each = run.but(conditions=changed, started_at=run.started_at + timedelta(night))
            each = each.but(run=store.add(records.run(NAME)).run)
            store.save(each)
        store.database.transact(lambda c: [write_trial(c, each.run, trial) for trial in trials])


@slow
def test_the_page_of_2000_trials_and_several_runs(real, cli, browser):
    many_trials(real, cli.folder)
    cli("report", NAME)
    with opened(browser, cli.folder / "report.html") as page:
        assert_the_stores_figures(page, cli)
        assert all(row[4] for row in shown(page).values()) and "\x1b" not in page.inner_text("main")
        for _ in "ab":
            page.click("#trials th >> text=Requests/s")
        speeds = [row[0] for row in shown(page).values() if row[0] is not None]
        assert speeds == sorted(speeds, reverse=True)
        assert page.inner_text("#changes").split("\n") == [
            "Run 4",
            f"software.triton: old to {LINK}",
        ]
        page.evaluate(
            "Plotly.Fx.hover(document.querySelector('.chart'), [{curveNumber: 0, pointNumber: 0}])"
        )
        assert "</a>" in page.text_content(".hovertext") and page.locator("svg a").count() == 0
        page.select_option("#axis", "Quality delta")
        assert "Quality delta" in page.text_content("[data-chart=front] .xtitle")


@slow
def test_tables_and_frames(real, monkeypatch):
    monkeypatch.chdir(real.folder)
    result, [(rate,)] = (
        autotune.load_result(NAME),
        stored(real, "SELECT throughput_rps FROM autotune_front WHERE rank = 1"),
    )
    rows = list(csv.DictReader(io.StringIO(real("front", NAME, "--csv").stdout)))
    assert float(rows[0]["throughput_rps"]) == result.front().throughput_rps[0] == rate
    assert (rows[0]["study"], rows[0]["target"]) == (f"'{NAME}", "p90 <= 60 ms")
    assert list(rows[0]) == list(result.front().columns) and rows[0]["gpu_memory_mb"] == ""
    assert len(real("trials", NAME, "--csv").stdout.splitlines()) == len(result.trials()) + 1 == 4
    text = real("trials", NAME, "--markdown").stdout
    assert (
        "| winner |" in text
        and "**hardware:**" in text
        and "</script" not in text.replace("\\<", "")
    )
    assert (real.folder / "models" / "m" / "config.pbtxt").exists()
    with pytest.raises(autotune.BadInput, match="no study"):
        autotune.load_result("other")


@slow
def test_completion_knows_commands_and_studies(real):
    def completed(words):
        asked = {
            "_AUTOTUNE_COMPLETE": "complete_bash",
            "COMP_WORDS": words,
            "COMP_CWORD": str(words.count(" ")),
        }
        program = Path(sys.executable).with_name("autotune")
        return subprocess.check_output(
            [program], env=os.environ | asked, cwd=real.folder, text=True
        )

    assert (completed("autotune rep").strip(), completed("autotune front =").strip()) == (
        "report",
        NAME,
    )


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "autotune", "--help"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "typer" in imported and not imported & {"numpy", "pandas", "pydantic", "sqlalchemy"}


def test_findings_rest_on_trials_that_differ_in_one_knob():
    trials = [
        records.trial(0, rps=50, batch=1, delay=0),
        records.trial(1, rps=200, delay=0),
        records.trial(2, rps=202, delay=0, instances=2, memory=200),
        records.trial(3, rps=100, delay=500, batch=4),
    ]
    run = records.run(
        status="finished",
        front=[trials[1].but(limited_by="client")],
        objectives=("throughput", "memory"),
    )
    effects = insights.effects(trials)
    found = [(e.knob, round(e.factor, 2), e.alone) for e in effects]
    assert found == [
        ("batch size", 4, True),
        ("instances", 1.01, True),
    ]
    words = " ".join(insights.findings(run, trials, effects))
    assert "A second instance gained nothing" in words and "generator was the limit" in words
    assert "delay" not in words
    threaded = records.trial(4, rps=200, delay=0, threads_per_instance=2)
    assert [e.knob for e in insights.effects([trials[0], threaded])] == ["batch size, threads"]
    [together] = insights.effects([trials[0], trials[3]])
    assert (together.knob, together.factor, together.alone) == ("batch size, queue delay", 2, False)
    assert insights.reasons(run, trials)[2] == "not clearly better than trial 1"


def test_the_journal_has_the_decisions_and_the_policy():
    run = records.run(policy={"most_probes": 8})
    decision = decided("back_off", rps=80.0, missed_rps=100.0).but(trial=3)
    printed = documents.journal(run, [], [decision])
    assert printed["decisions"] == [
        {
            "phase": "limit",
            "trial": 3,
            "code": "back_off",
            "figures": {"rps": 80, "missed_rps": 100},
            "words": "probe 80 requests/s, since 100 missed the target",
        }
    ]
    assert printed["policy"] == run.policy and "policy" not in documents.result(run)
    assert documents.journal(run, [])["decisions"] == []


def test_a_field_added_to_a_record_is_not_published():
    def extended(record):
        return create_model("Extended", __base__=type(record), private=(int, 1))(**dict(record))

    run, trial, probe = map(extended, (records.run(), records.trial(0), records.probe(100)))
    [entry] = documents.journal(run, [trial.but(probes=[probe])])["trials"]
    measured = documents.measurement(probe, trial, run.conditions, [])
    assert "cause" in entry
    assert "private" not in {*entry, *entry["probes"][0], *measured, *documents.result(run)}


def decisions_on_the_page(decisions):
    """Return the cells of each row of the Decisions table, or None if the page has none."""
    why = explain(run := records.run(), [], decisions)
    text = render.page(Insights(run, [], {}, [], [], [], why, decisions))
    table = re.search(r'<details id="decisions" class="screen">.*?</details>', text, re.DOTALL)
    return table and [re.findall(r"<td.*?>(.*?)</td>", row) for row in table[0].split("<tr>")[2:]]


def test_the_page_lists_decisions_as_text():
    dropped = decided("dropped", failure="crash", reason="<b>\x1b").but(trial=0)
    assert decisions_on_the_page([]) is None
    assert decisions_on_the_page([dropped, decided("no_winner")]) == [
        ["search", "0", r"drop it, for its crash: &lt;b&gt;\x1b"],
        ["finish", "-", "no config meets the study"],
    ]


def test_a_long_run_shows_its_first_and_last_decisions():
    many = [decided("hopeless").but(trial=number) for number in range(2000)]
    rows = decisions_on_the_page(many)
    assert rows.pop(250)[0].startswith("1,500 more left out")
    assert [int(row[1]) for row in rows] == [*range(250), *range(1750, 2000)]
    assert len(decisions_on_the_page(many[:500])) == 500


def test_gauges_keep_any_name_and_leave_out_what_was_not_measured():
    name = 'a "b"\\\nc'
    text = metrics_text([Night(study=name, action="failed", reason="", exit_code=1)], 1.8e9)
    found = {family.name: family.samples for family in text_string_to_metric_families(text)}
    assert len(found) == 7 and all(each.startswith("autotune_nightly_") for each in found)
    [written] = found["autotune_nightly_timestamp_seconds"]
    assert (written.labels, written.value) == ({"study": name}, 1.8e9)
