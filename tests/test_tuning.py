"""Whole runs on the real server, through the command line. Targets are loose, and no verdict
rests on which config was faster."""

import hashlib
import json
import shutil
import sqlite3
import subprocess
from contextlib import closing

import numpy as np
import pytest
from tritonclient import http

from autotune.load.kserve import HTTP
from autotune.model import pbtxt
from autotune.model.files import files_under, hashes
from autotune.serving.embedded import EmbeddedServer
from autotune.serving.server import Folder, Servable
from autotune.study.server import ServerSpec
from tests.conftest import Cli
from tests.models import classifier, classifier_data, known_data, known_model, write_study
from tests.servers import install_triton

pytestmark = pytest.mark.slow
TARGET = {"p90_ms": 200}
QUALITY = {"data": "eval.npz", "labels": "label"}
NAME = "[bold]it's $odd"


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """An ONNX folder with fields of its own, over both backends and precisions."""
    folder = tmp_path_factory.mktemp("tuned") / "données"
    classifier(folder / "source" / "net" / "1" / "model.onnx")
    (folder / "source" / "net" / "labels.txt").write_text("a\nb\nc\nd\n")
    (folder / "source" / "net" / "config.pbtxt").write_text(
        'platform: "onnxruntime_onnx" instance_group { count: 1 } response_cache { enable: true }\n'
        'input { name: "x" data_type: TYPE_FP32 dims: [-1, 32] }\n'
        'output { name: "scores" data_type: TYPE_FP32 dims: [-1, 4] '
        'label_filename: "labels.txt" }\n'
        'parameters { key: "owner" value { string_value: "search team" } }\n'
    )
    classifier_data(folder / "eval.npz")
    write_study(
        folder / "s.yaml",
        name=NAME,
        model="source/net",
        target={"p90_ms": 100},
        workload={"expected_rps": 50},
        quality=QUALITY | {"report": ["f1", "roc_auc"], "max_drop": 0.03},
        search_space={
            "backend": ["onnxruntime", "openvino"],
            "precision": ["fp32", "int8"],
            "max_batch_size": [8],
        },
        objectives=["throughput", "quality"],
        budget={"trials": 6},
    )
    before = hashes(files_under(folder / "source")), set((folder / "source").rglob("*"))
    cli = Cli(folder)
    result = cli.json("run", "s.yaml")
    assert (hashes(files_under(folder / "source")), set((folder / "source").rglob("*"))) == before
    return cli, result


def test_the_result(tuned):
    cli, result = tuned
    assert (result["schema_version"], result["study"], result["run"]) == (1, NAME, 1)
    assert all(result["conditions"].values()) and len(result["conditions"]) == 6
    assert result["conditions"]["evaluation"]["rows"] == 480
    assert result["baseline"].keys() == result["front"][0].keys()
    assert result["baseline"]["quality"]["delta"] == 0
    for entry in result["front"]:
        assert entry["status"] == "confirmed"
        assert 0 < entry["throughput_rps"] <= entry["limit_interval_rps"][1]
        assert entry["latency_ms"]["p90"] <= 100
        assert entry["gpu_memory_mb"] is None and entry["host_memory_mb"] > 10
        assert entry["expected_load"]["latency_ms"]["p50"] > 0
    assert cli.json("front", NAME) == result


def test_each_variant_is_measured_or_left_out_with_a_reason(tuned):
    cli, result = tuned
    trials = cli.json("trials", NAME)["trials"]
    keys = ("backend", "precision", "quantization")
    assert {tuple(trial["config"][key] for key in keys) for trial in trials} == {
        ("onnxruntime", "fp32", None),
        ("onnxruntime", "int8", "dynamic"),
        ("onnxruntime", "int8", "static"),
        ("openvino", "fp32", None),
        ("openvino", "int8", "static"),
    }
    assert [out["variant"]["quantization"] for out in result["left_out"]] == ["dynamic"]
    assert all(trial["quality"]["score"] > 0.95 and trial["probes"] for trial in trials)
    int8 = [trial["quality"] for trial in trials if trial["config"]["precision"] == "int8"]
    assert {quality["batched"]["verdict"] for quality in int8 if quality["batched"]} == {"pass"}


def test_the_front_is_in_sql(tuned):
    cli, result = tuned
    with closing(sqlite3.connect(cli.folder / ".autotune" / "autotune.db")) as store:
        rows = store.execute("SELECT trial, throughput_rps FROM autotune_front ORDER BY rank")
        assert list(rows) == [(e["trial"], e["throughput_rps"]) for e in result["front"]]


def test_tables_fit_a_terminal_and_carry_their_conditions(tuned):
    cli, _ = tuned
    for command in ("front", "trials"):
        brief, text = (cli(command, NAME, *flags).stdout for flags in ([], ["--details"]))
        assert NAME in text and "open loop" in text and "480 rows" in text
        assert "Measured on" in brief and "open loop" not in brief
        lines = (brief + text).splitlines()
        assert max(len(line) for line in lines if not line.startswith("  autotune ")) <= 80
    assert NAME in cli("list").stdout
    typed = cli("front", NAME).stdout.splitlines()[-1].replace("autotune", "printf '%s\\n'")
    assert subprocess.check_output(["sh", "-c", typed], text=True).split("\n")[1] == NAME


@pytest.mark.parametrize("trial", [None, 1, 3])
def test_an_export_gives_its_stored_score_in_a_fresh_server(tuned, tmp_path, trial):
    cli, result = tuned
    exported = cli.json("export", NAME, tmp_path, *(["--trial", trial] if trial else []))
    assert exported["trial"] == (trial or result["front"][0]["trial"])
    folder = tmp_path / "net"
    manifest = json.loads((folder / "autotune-manifest.json").read_text())
    for name, digest in manifest["files"].items():
        assert hashlib.sha256((folder / name).read_bytes()).hexdigest() == digest
    assert not any(path.is_symlink() for path in folder.rglob("*"))
    assert f"{exported['config']['backend']}==" in (folder / "requirements.txt").read_text()
    assert manifest["conditions"] == result["conditions"] and manifest["as_measured"]
    config = (folder / "config.pbtxt").read_text()
    assert pbtxt.parse(config).parameters["owner"].string_value == "search team"

    data = np.load(cli.folder / "eval.npz")
    scored = np.random.default_rng(0).permutation(600)[120:]
    rows, labels = data["x"].astype(np.float32)[scored, None], data["label"][scored]
    first = HTTP.encode("net", {"x": rows[0]})
    servable = Servable(Folder("net", files_under(folder), config), first)
    with EmbeddedServer(ServerSpec()).deploy(servable) as deployment:
        client, right = http.InferenceServerClient("{}:{}".format(*deployment.address)), []
        for row, label in zip(rows, labels, strict=True):
            tensor = http.InferInput("x", [1, 32], "FP32").set_data_from_numpy(row)
            right.append(client.infer("net", [tensor]).as_numpy("scores").argmax() == label)
        client.close()
    assert np.mean(right) == manifest["measured"]["quality"]["score"]


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_a_native_export_says_that_it_was_not_measured(tuned, tmp_path, backend):
    cli, _ = tuned
    trial = next(
        t for t in cli.json("trials", NAME)["trials"][1:] if t["config"]["backend"] == backend
    )
    assert (
        f"it has no {backend}"
        in cli("export", NAME, tmp_path, "--native", "--trial", trial["trial"], code=2).stderr
    )
    exported = cli.json(
        "export", NAME, tmp_path, "--native", "--trial", trial["trial"], "--no-verify"
    )
    folder = tmp_path / "net"
    manifest, config = (
        json.loads((folder / "autotune-manifest.json").read_text()),
        pbtxt.read(folder / "config.pbtxt"),
    )
    assert (manifest["as_measured"], exported["as_measured"], manifest["runtime"]) == (
        False,
        False,
        "native",
    )
    assert "was not measured" in manifest["warnings"][-1 - (backend == "openvino")]
    own = ["1/model.onnx"] if backend == "onnxruntime" else ["1/model.bin", "1/model.xml"]
    served = [name for name in manifest["files"] if not name.startswith("autotune-")]
    assert served == [*own, "config.pbtxt", "labels.txt"]
    assert (config.backend, config.max_batch_size) == (backend, 8)
    assert not any(key.startswith("runner") for key in config.parameters)
    if backend == "onnxruntime":
        triton = install_triton(tmp_path / "triton", onnxruntime="stand_ins/onnxruntime_backend.py")
        checked = ["--native", "--trial", trial["trial"], "--set", f"server.binary={triton}"]
        cli("export", NAME, tmp_path, *checked)
        keys = {"model": str(folder), "target": TARGET, "server": {"binary": str(triton)}}
        write_study(tmp_path / "s.yaml", **keys)
        assert Cli(tmp_path).json("check", "s.yaml")["baseline"] == trial["config"] | {
            "runtime": "native"
        }


def test_exports_that_are_refused(tuned, tmp_path, monkeypatch):
    cli, _ = tuned
    assert "the study's own model" in cli("export", NAME, "source", code=2).stderr
    assert "no such trial" in cli("export", NAME, tmp_path, "--trial", 99, code=2).stderr
    shutil.copytree(cli.folder / ".autotune", tmp_path / "home")
    for path in (tmp_path / "home").rglob("model.py"):
        path.write_text("changed")
    monkeypatch.setenv("AUTOTUNE_HOME", str(tmp_path / "home"))
    assert "have changed" in cli("export", NAME, tmp_path / "models", code=1).stderr
    assert list((tmp_path / "models").iterdir()) == []


def test_measure(tuned):
    cli, _ = tuned
    for flags, batch in (([], 0), (["--trial", 1], 8)):
        probe = cli.json("measure", "s.yaml", "--rate", 100, "--seconds", 1, *flags)
        assert (probe["offered_rps"], probe["requests"], probe["errors"]) == (100, 100, 0)
        assert probe["latency_ms"]["p50"] > probe["send_lag_ms"]["p50"] >= 0
        assert probe["config"]["max_batch_size"] == batch and probe["conditions"]["hardware"]


def test_a_model_wrong_in_large_batches_reaches_the_front_only_in_small_ones(cli, tmp_path):
    known_model(tmp_path / "m", base_ms=20, wrong_at=5)
    known_data(tmp_path / "eval.npz", rows=150)
    space = {"max_batch_size": [4, 8, 16]}
    write_study(tmp_path / "s.yaml", model="m", target=TARGET, quality=QUALITY, search_space=space)
    result = cli.json("run", "s.yaml", "--set", "budget.minutes=3")
    failures = {
        t["config"]["max_batch_size"]: t["failure"] for t in cli.json("trials", "s")["trials"]
    }
    assert failures == {16: "batching", 8: "batching", 4: None}
    assert result["front"][0]["config"]["max_batch_size"] == 4
    assert result["front"][0]["quality"]["batched"]["largest_batch"] == 4


def test_int8_that_is_wrong_only_when_batched_does_not_reach_the_front(cli, tmp_path):
    classifier(tmp_path / "m" / "1" / "model.onnx", mixes_rows=True)
    (tmp_path / "m" / "config.pbtxt").write_text("max_batch_size: 1 instance_group { count: 1 }")
    classifier_data(tmp_path / "eval.npz")
    space = {"precision": "int8", "quantization": "dynamic", "max_batch_size": 8}
    write_study(tmp_path / "s.yaml", model="m", target=TARGET, quality=QUALITY, search_space=space)
    assert [entry["trial"] for entry in cli.json("run", "s.yaml")["front"]] == [0]
    int8 = cli.json("trials", "s")["trials"][1]
    assert (int8["quality"]["verdict"], int8["failure"]) == ("pass", "batching")


def test_when_nothing_meets_the_study(cli, tmp_path):
    known_model(tmp_path / "m", base_ms=30)
    write_study(tmp_path / "s.yaml", model="m", target={"p99_ms": 10})
    done = cli("run", "s.yaml", code=3)
    assert "nearest miss" in done.stdout and "raise target.p99_ms" in done.stdout
    assert "\x1b" not in done.stderr
    result = cli.json("front", "s", code=3)
    assert (result["front"], result["baseline"]["throughput_rps"]) == ([], 0)
    assert "at no rate" in result["baseline"]["reason"]
    assert "raise target.p99_ms" in cli("export", "s", "models", code=3).stderr


def test_a_run_says_what_its_budget_cannot_prove(cli, tmp_path):
    known_model(tmp_path / "m", max_batch_size=0, base_ms=100)
    write_study(tmp_path / "s.yaml", model="m", target={"p99_ms": 2000}, budget={"minutes": 0.2})
    result = cli.json("run", "s.yaml")
    assert result["front"][0]["limited_by"] == "budget"
    assert any("cannot prove p99" in warning for warning in result["warnings"])


def test_grpc_a_trace_and_two_processes_and_then_a_start_from_that_front(cli, tmp_path):
    known_model(tmp_path / "m", base_ms=10)
    known_data(tmp_path / "eval.npz", rows=100)
    times = np.random.default_rng(0).gamma(0.5, 2, 500).cumsum()
    (tmp_path / "trace.csv").write_text("time\n" + "\n".join(map(str, times)))
    write_study(
        tmp_path / "s.yaml",
        model="m",
        target={"p90_ms": 100},
        workload={"arrivals": {"trace": "trace.csv"}, "client_processes": 2},
        quality=QUALITY,
        server={"protocol": "grpc"},
        search_space={"max_batch_size": [4]},
        objectives=["throughput"],
    )
    result = cli.json("run", "s.yaml")
    assert result["conditions"]["measurement"]["protocol"] == "grpc"
    assert result["conditions"]["workload"]["arrivals"] == "trace trace.csv"
    assert result["front"][0]["quality"]["batched"]["score"] == 1
    trials = cli.json("trials", "s")["trials"]
    assert all(trial["calibrated_limit_rps"] and trial["limit_rps"] for trial in trials)
    assert {probe["client_processes"] for trial in trials for probe in trial["probes"]} == {2}

    wider = ["--set", "search_space.max_batch_size=[2, 4, 8]", "--set", "budget.trials=2"]
    cli("run", "s.yaml", *wider)
    assert cli.json("trials", "s")["trials"][1]["config"]["max_batch_size"] == 4
