"""Nights, exports and rollbacks on the real server. Where a verdict rests on speed, one config
sleeps many times as long as the other."""

import json
import shutil
import subprocess
import threading
from contextlib import chdir, contextmanager, nullcontext
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

from autotune.cli.commands import app
from autotune.model.files import files_under, hashes
from autotune.ops.home import Home
from autotune.serving.server import ConfigFailed
from autotune.workflows import nightly
from autotune.workflows.export import ExportOptions
from autotune.workflows.rollback import hold, lift
from tests.conftest import Cli
from tests.models import known_data, known_model, write_study
from tests.servers import QUALITY, eventually, running_triton
from tests.short_runs import short_runs
from tests.stores import Store

pytestmark = pytest.mark.slow

NAME = 'a "b"\\ | *c*'
REQUEST = {"inputs": [{"name": "INPUT", "datatype": "FP32", "shape": [1, 4], "data": [1, 2, 3, 4]}]}


@contextmanager
def webhook():
    posts = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/secret", posts
        server.shutdown()


@pytest.fixture(scope="module")
def night(tmp_path_factory):
    """A study that cannot be read, one whose process dies, and one that beats what is live."""
    folder = tmp_path_factory.mktemp("night")
    known_model(folder / "m", base_ms=10)
    known_model(folder / "live" / "m", base_ms=70)
    known_data(folder / "eval.npz", rows=30)
    (folder / "dies.py").write_text("import os\nos._exit(9)")
    keys = {"model": "m", "target": {"p50_ms": 150}, "budget": {"minutes": 0.05, "trials": 1}}
    write_study(folder / "s.yaml", name=NAME, quality=QUALITY, **keys)
    write_study(folder / "dies.yaml", quality=QUALITY | {"metric": "dies.py:f"}, **keys)
    cli, before = Cli(folder), hashes(files_under(folder / "live" / "m"))
    with webhook() as (url, posts):
        studies = ["none.yaml", "dies.yaml", "s.yaml"]
        result = cli.json("nightly", *studies, "--export-to", "live", "--webhook", url, code=1)
    assert posts == [result | {"text": posts[0]["text"]}]
    return cli, result["studies"], before


def test_one_failure_does_not_stop_the_rest(night):
    cli, (missing, died, good), _ = night
    assert [(n["action"], n["exit_code"]) for n in (missing, died)] == [
        ("failed", 2),
        ("failed", 1),
    ]
    assert good["action"] == "exported" and "beats the deployed model" in good["reason"]
    deployed, winner = good["result"]["deployed"], good["result"]["front"][0]
    assert deployed["status"] == "confirmed" and deployed["idle_latency_ms"] >= 70
    manifest = json.loads((cli.folder / "live" / "m" / "autotune-manifest.json").read_text())
    assert manifest["measured"]["throughput_rps"] == winner["throughput_rps"]

    written = cli.folder / ".autotune" / "nightly"
    assert r'| a "b"\\ \| \*c\* | exported |' in (written / "summary.md").read_text()
    families = text_string_to_metric_families((written / "autotune.prom").read_text())
    found = (sample for family in families for sample in family.samples)
    samples = {(s.name, s.labels["study"], s.labels.get("config")): s.value for s in found}
    assert samples["autotune_nightly_success", "dies", None] == 0
    rate = samples["autotune_throughput_requests_per_second", NAME, "winner"]
    assert rate == winner["throughput_rps"]


def gauge(cli, name):
    text = (cli.folder / ".autotune" / "nightly" / "autotune.prom").read_text()
    found = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    labelled = {(sample.name, sample.labels["study"]): sample.value for sample in found}
    return labelled[f"autotune_nightly_{name}", NAME]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_five_nights(night, tmp_path, monkeypatch):
    """Export, keep, bad weights, a rollback that holds, and the hold lifted."""
    first, (*_, exported), original = night
    assert (exported["action"], gauge(first, "needs_attention")) == ("exported", 0)
    cli = Cli(shutil.copytree(first.folder, tmp_path / "copy"))
    live, weights = cli.folder / "live" / "m", cli.folder / "m" / "1" / "model.py"
    inode, good = live.stat().st_ino, weights.read_text()

    # No machine is slower than this. test_virtual_runs.py compares nights at their own speeds.
    def slowed(*arguments, finished=Store.finished):
        slow = {"throughput_rps": 0.01, "limit_rps": 0.01, "limit_interval_rps": None}
        return [run.but(front=[run.front[0].but(**slow)]) for run in finished(*arguments)]

    monkeypatch.setattr(Store, "finished", slowed)

    def next_night(code=0):
        with chdir(cli.folder), short_runs():
            done = CliRunner().invoke(app, ["nightly", "s.yaml", "--export-to", "live", "--json"])
        assert done.exit_code == code, done.output
        return json.loads(done.stdout)["studies"][0]

    kept = next_night()
    assert (kept["action"], kept["result"]["deployed"]["trial"]) == ("kept", 0)
    assert (kept["comparison"]["changes"], kept["attention"]) == ([], [])
    assert gauge(cli, "needs_attention") == 0
    assert "run 2 against 1" in cli.run("compare", NAME).stdout

    spoiled = "np.where(row[..., :1] > 0, -row, row)"  # about half of the answers
    weights.write_text(good.replace('make("OUTPUT", row)', f'make("OUTPUT", {spoiled})'))
    bad = next_night(code=4)
    assert "worse than the deployed model on quality" in bad["reason"]
    assert (gauge(cli, "success"), gauge(cli, "needs_attention")) == (1, 1)
    assert live.stat().st_ino == inode
    weights.write_text(good)

    [model] = cli.json("status", "live")["models"]
    assert (model["deployed"]["run"], model["rollback"]["run"], model["edits"]) == (1, None, [])
    assert "autotune hold" in cli("rollback", "live/m", "--reason", "ticket 5").stdout
    held = next_night()
    assert (held["action"], held["hold"]["reason"]) == ("kept", "ticket 5")
    assert "beats the deployed model" in held["reason"] and "on hold" in held["reason"]
    assert (gauge(cli, "held"), gauge(cli, "needs_attention")) == (1, 1)
    assert hashes(files_under(live)) == original

    cli("hold", "live/m", "--lift")
    assert next_night()["action"] == "exported"
    assert (gauge(cli, "held"), gauge(cli, "needs_attention")) == (0, 0)
    assert ", run 5, trial 0" in cli("status", "live").stdout
    assert cli.json("prune", "--keep", 0)["cache_entries"] >= 1  # the model that was deployed
    cli("export", NAME, "live", "--run", 1, "--no-verify")


@pytest.fixture
def replay(night, tmp_path, monkeypatch):
    """Give the first night's folder as it was before the export, and a function that plays that
    night again from its stored run. `meanwhile` is called in the place of the measuring."""
    cli = Cli(shutil.copytree(night[0].folder, tmp_path / "copy"))
    home = Home(cli.folder / ".autotune")
    cli("rollback", "live/m", "--no-hold")
    with home.store() as store:
        run = store.find(NAME)

    def play(meanwhile=lambda: None, **options):
        monkeypatch.setattr(nightly, "tune", lambda *_: (meanwhile(), run)[1])
        monkeypatch.setattr(nightly, "report", lambda *_: None)
        exporting, watching = ExportOptions(verify=False, **options), lambda: nullcontext(None)
        given = nightly.NightlyOptions(
            home, watching, (), cli.folder / "live", exporting, None, print
        )
        return next(nightly.nightly([cli.folder / "s.yaml"], given))

    return cli, play


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_what_a_night_leaves_alone(replay, night):
    cli, play = replay
    live = cli.folder / "live" / "m"
    dry = play(dry_run=True)
    assert (dry.action, dry.would_export, dry.attention) == ("kept", True, ())
    assert '-    string_value: "70"' in dry.diff
    assert "was put on hold" in play(lambda: hold(live, None)).attention[0]
    assert hashes(files_under(live)) == night[2]
    lift(live)
    assert "was changed while" in play((live / "hotfix").touch).attention[0]
    assert (live / "hotfix").exists()

    hold(live, None)
    assert "nightly stays stopped" in cli("export", NAME, "live", "--no-verify").stderr
    command, written = (
        ["nightly", "s.yaml", "--export-to", "live"],
        cli.folder / ".autotune/nightly",
    )
    before = hashes(files_under(written))
    with webhook() as (url, posts):
        flags = ["--set", "name=b", "--dry-run", "--webhook", url]
        [other] = cli.json(*command, *flags, code=2)["studies"]
    assert "an export of the study" in other["reason"] and other["needs_attention"]
    assert posts == [] and hashes(files_under(written)) == before
    with subprocess.Popen(
        cli.command(*command), cwd=cli.folder, stderr=subprocess.PIPE, text=True
    ) as run:
        assert any("server: " in line for line in run.stderr)
        run.terminate()
        assert run.wait() == 143
    assert "stopped by a signal" in (written / "summary.md").read_text()


def test_a_dry_run_and_a_canary(night, tmp_path):
    cli, _, _ = night
    known_model(tmp_path / "m", base_ms=70)
    before = hashes(files_under(tmp_path))
    diff = cli("export", NAME, tmp_path, "--dry-run").stdout
    assert '-    string_value: "70"\n+    string_value: "10"' in diff
    assert hashes(files_under(tmp_path)) == before
    cli("export", NAME, tmp_path, "--as", "m_canary", "--pick", "memory")
    assert 'name: "m_canary"' in (tmp_path / "m_canary" / "config.pbtxt").read_text()
    assert before.items() <= hashes(files_under(tmp_path)).items()


def test_an_export_that_answers_wrongly_is_not_swapped_in(night, tmp_path):
    cli = Cli(shutil.copytree(night[0].folder, tmp_path / "copy"))
    for path in (cli.folder / ".autotune").rglob("examples.json"):
        examples = json.loads(path.read_text())
        examples[0]["answers"].reverse()
        path.write_text(json.dumps(examples))
    assert "is not what it was" in cli("export", NAME, "out", code=1).stderr
    assert list((cli.folder / "out").iterdir()) == []


def served_ms(triton):
    return triton.http.json("/v2/models/m/config")["parameters"]["base_ms"]["string_value"]


def test_a_triton_that_polls_fails_no_request(night, tmp_path):
    cli, models, outcomes, done = night[0], tmp_path / "models", [], threading.Event()
    known_model(models / "m", base_ms=1)
    flags = ["--model-control-mode=poll", "--repository-poll-secs=1"]

    def call(triton):
        while not done.is_set():
            try:
                outcomes.append(
                    triton.http.json("/v2/models/m/infer", REQUEST)["outputs"][0]["data"]
                )
            except ConfigFailed as error:
                outcomes.append(str(error))

    with running_triton(models, *flags) as triton:
        callers = [threading.Thread(target=call, args=(triton,)) for _ in range(2)]
        try:
            for caller in callers:
                caller.start()
            cli("export", NAME, models)
            eventually(lambda: served_ms(triton) == "10")
            cli("rollback", models / "m")
            eventually(lambda: served_ms(triton) == "1")
        finally:
            done.set()
            for caller in callers:
                caller.join()
    assert outcomes and [o for o in outcomes if o != [1, 2, 3, 4]] == []


def test_a_reload_that_fails_is_undone(night, tmp_path):
    cli, models, elsewhere = night[0], tmp_path / "models", tmp_path / "elsewhere"
    for repository in (models, elsewhere):
        known_model(repository / "m", base_ms=1)
    before = hashes(files_under(elsewhere / "m"))
    with running_triton(models, "--model-control-mode=explicit", "--load-model=m") as triton:
        flags = ["--reload", triton.url, "--no-verify"]
        assert "was undone" in cli("export", NAME, elsewhere, *flags, code=1).stderr
        assert hashes(files_under(elsewhere / "m")) == before
        cli("export", NAME, models, *flags)
        assert served_ms(triton) == "10"
        cli("rollback", models / "m", "--reload", triton.url)
        assert served_ms(triton) == "1"
    assert "was undone" in cli("export", NAME, tmp_path / "new", *flags, code=1).stderr
    assert list((tmp_path / "new").iterdir()) == []
    with Home(cli.folder / ".autotune").store() as store:
        assert store.last_export(NAME) == models / "m"
