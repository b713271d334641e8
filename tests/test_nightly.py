"""Nights, exports and rollbacks on the real server. Where a verdict rests on speed, one config
sleeps many times as long as the other."""

import json
import shutil
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from prometheus_client.parser import text_string_to_metric_families

from autotune.model.files import files_under, hashes
from autotune.ops.home import Home
from autotune.serving.server import ConfigFailed
from tests.conftest import Cli
from tests.models import known_data, known_model, write_study
from tests.servers import QUALITY, eventually, running_triton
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


def test_the_next_night_keeps_it_and_a_rollback_restores_the_bytes(night, tmp_path):
    cli, _, before = night
    cli = Cli(shutil.copytree(cli.folder, tmp_path / "copy"))
    inode = (cli.folder / "live" / "m").stat().st_ino
    # No machine is slower than this. test_virtual_runs.py compares nights at their own speeds.
    with Home(cli.folder / ".autotune").store() as store:
        first = store.find(NAME)
        Store.save(
            store, first.but(front=[first.front[0].but(throughput_rps=0.01, limit_rps=0.01)])
        )
    [again] = cli.json("nightly", "s.yaml", "--export-to", "live")["studies"]
    assert (again["action"], again["result"]["deployed"]["trial"]) == ("kept", 0)
    assert (
        again["comparison"]["changes"] == [] and (cli.folder / "live" / "m").stat().st_ino == inode
    )
    assert "run 2 against 1" in cli("compare", NAME).stdout
    cli("rollback", "live/m")
    assert hashes(files_under(cli.folder / "live" / "m")) == before
    assert cli.json("prune", "--keep", 0)["cache_entries"] >= 1  # the model that was deployed
    cli("export", NAME, "live", "--run", 1)


def test_what_a_night_leaves_alone(night, tmp_path):
    cli = Cli(shutil.copytree(night[0].folder, tmp_path / "copy"))
    command = ["nightly", "s.yaml", "--export-to", "live"]
    assert (
        "an export of the study"
        in cli.json(*command, "--set", "name=b", code=2)["studies"][0]["reason"]
    )
    cli("rollback", "live/m")
    with subprocess.Popen(
        cli.command(*command), cwd=cli.folder, stderr=subprocess.PIPE, text=True
    ) as run:
        assert any("measuring" in line for line in run.stderr)
        run.terminate()
        assert run.wait() == 143
    assert (
        "stopped by a signal" in (cli.folder / ".autotune" / "nightly" / "summary.md").read_text()
    )
    with subprocess.Popen(
        cli.command(*command), cwd=cli.folder, stderr=subprocess.PIPE, text=True
    ) as run:
        assert any("measuring" in line for line in run.stderr)
        (cli.folder / "live" / "m" / "hotfix").touch()
        run.communicate()
    assert (cli.folder / "live" / "m" / "hotfix").exists()
    assert "was changed while" in (cli.folder / ".autotune" / "nightly" / "summary.md").read_text()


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
    before = hashes(files_under(elsewhere))
    with running_triton(models, "--model-control-mode=explicit", "--load-model=m") as triton:
        flags = ["--reload", triton.url, "--no-verify"]
        assert "was undone" in cli("export", NAME, elsewhere, *flags, code=1).stderr
        assert hashes(files_under(elsewhere)) == before
        cli("export", NAME, models, *flags)
        assert served_ms(triton) == "10"
        cli("rollback", models / "m", "--reload", triton.url)
        assert served_ms(triton) == "1"
    assert "was undone" in cli("export", NAME, tmp_path / "new", *flags, code=1).stderr
    assert list((tmp_path / "new").iterdir()) == []
