"""The real Triton server, with models that behave, crash and hang."""

import signal
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest
from onnx import TensorProto, helper

from autotune.load.kserve import decode_answer, encode_request
from autotune.serving import embedded
from autotune.serving.server import ConfigFailed, RequestRefused
from autotune.study.reader import read_study
from autotune.study.words import Trial
from autotune.workflows.baseline import open_lab
from autotune.workflows.prepare import prepare
from tests.models import known_data, known_model, save_graph, write_study

pytestmark = pytest.mark.slow
QUALITY = {"data": "eval.npz", "labels": "label"}


def lab_for(folder, model="m", **keys):
    known_data(folder / "eval.npz")
    keys = {"target": {"p99_ms": 1000}, "budget": {"minutes": 0.5}} | keys
    job = prepare(read_study(write_study(folder / "s.yaml", model=model, **keys)))
    return open_lab(job, folder / "cache"), job.space.baseline


@contextmanager
def nothing_left():
    before = set(Path("/dev/shm").glob("autotune_*"))
    yield
    assert psutil.Process().children(recursive=True) == []
    assert set(Path("/dev/shm").glob("autotune_*")) <= before


def test_it_listens_on_loopback_and_forms_real_batches(tmp_path):
    known_model(tmp_path / "m", base_ms=20)
    lab, baseline = lab_for(tmp_path)
    with nothing_left(), lab.deployed(baseline.but(dynamic_batching=True)) as rig:
        sockets = [c for p in psutil.Process().children(True) for c in p.net_connections()]
        assert {c.laddr.ip for c in sockets if c.status == "LISTEN"} == {"127.0.0.1"}
        rig.answers(lab.load.payloads, [rig.saturating_concurrency] * len(lab.load.payloads))
        batches = rig.batches()
    assert max(batches) == 8
    assert batches[8][0] >= 20


def test_memory_is_of_one_config_alone(tmp_path):
    known_model(tmp_path / "m")
    lab, baseline = lab_for(tmp_path)

    def memory(instances):
        with lab.deployed(baseline.but(instance_count=instances)) as rig:
            return rig.deployment.memory_mb()

    before, large, after = memory(1), memory(4), memory(1)
    assert large > 1.5 * before
    assert after == pytest.approx(before, rel=0.1)


def test_a_port_that_is_taken_is_passed_over(tmp_path, monkeypatch):
    known_model(tmp_path / "m")
    lab, baseline = lab_for(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        ports = [embedded.free_port(), taken.getsockname()[1]]
        monkeypatch.setattr(embedded, "free_port", ports.pop)
        with lab.deployed(baseline) as rig:
            assert rig.deployment.address != taken.getsockname()


@pytest.mark.parametrize(
    ("fault", "failure", "words"),
    [
        ({"no_memory_at_instances": 2}, "load", "MemoryError: cannot allocate the weights"),
        ({"hang_at_instances": 2}, "hang", "did not load it in 8 s"),
        ({"raise_at": 3}, "crash", "out of memory in layer 3"),
        ({"die_at": 3}, "crash", "not healthy"),
        ({"hang_at": 3}, "hang", "nothing was answered"),
        ({"nan_at": 3}, "batching", "holds NaN"),
        ({"misshapen_at": 3}, "batching", "has the shape [1, 2]"),
        ({"wrong_at": 3}, "batching", "accuracy changes by -0."),
    ],
)
def test_a_config_that_fails_is_infeasible_in_the_servers_words(tmp_path, fault, failure, words):
    known_model(tmp_path / "m", base_ms=3, **fault)
    patience = {"server": {"load_timeout_s": 8}} if failure == "hang" else {}
    lab, baseline = lab_for(tmp_path, quality=QUALITY, workload={"timeout_ms": 6000}, **patience)
    assert lab.quality(baseline).score == 1
    config = baseline.but(dynamic_batching=True, instance_count=2)
    with nothing_left():
        trial = lab.measure(Trial(trial=1, config=config), check_batching=True)
    assert (trial.status, trial.failure, trial.throughput_rps) == ("infeasible", failure, None)
    assert words in trial.reason


def test_wrong_batches_are_caught_without_evaluation_data(tmp_path):
    known_model(tmp_path / "m", base_ms=3, wrong_at=2)
    lab, baseline = lab_for(tmp_path)
    trial = lab.measure(Trial(trial=1, config=baseline.but(dynamic_batching=True)), True)
    assert (trial.failure, trial.quality.verdict) == ("batching", "unchecked")


def test_ready_means_that_an_inference_succeeded(tmp_path):
    known_model(tmp_path / "m", raise_at=1)
    lab, baseline = lab_for(tmp_path)
    with nothing_left(), pytest.raises(RequestRefused, match="layer 3"), lab.deployed(baseline):
        pytest.fail("it was taken for ready")


def test_requests_that_a_full_queue_sheds_are_misses_and_still_get_scored(tmp_path):
    policy = "dynamic_batching { default_queue_policy { max_queue_size: 2 } }"
    known_model(tmp_path / "m", base_ms=10, extra=policy)
    lab, baseline = lab_for(tmp_path, quality=QUALITY)
    lab.quality(baseline)
    with lab.deployed(baseline) as rig:
        probe, _ = rig.probe(5000, 200, 0, "search")
        assert lab.scorer.batched(rig).score == 1
    assert probe.errors and not probe.met_target
    assert "503" in probe.first_error


def test_a_server_killed_under_load(tmp_path):
    known_model(tmp_path / "m")
    lab, baseline = lab_for(tmp_path)
    with nothing_left(), lab.deployed(baseline) as rig:
        psutil.Process().children()[0].children()[0].kill()
        with pytest.raises(ConfigFailed, match="killed, as happens when memory runs out"):
            rig.probe(100, 50, 0, "search")


def test_the_runner_returns_each_request_its_own_tensors(tmp_path):
    """Large and mixed types, and an output with no axis but the batch."""
    kinds = {"f": TensorProto.FLOAT, "h": TensorProto.FLOAT16, "i": TensorProto.INT64}
    kinds["b"] = TensorProto.BOOL
    shapes = {"f": ["n", 500_000], "h": ["n", 3], "i": ["n"], "b": ["n", 2]}
    save_graph(
        tmp_path / "m.onnx",
        [helper.make_node("Identity", [name], [f"{name}_out"]) for name in kinds],
        [(name, kind, shapes[name]) for name, kind in kinds.items()],
        [(f"{name}_out", kind, shapes[name]) for name, kind in kinds.items()],
    )
    random = np.random.default_rng(0)
    requests = [
        {
            "f": random.random((rows, 500_000), np.float32),
            "h": random.random((rows, 3)).astype(np.float16),
            "i": random.integers(0, 2**60, (rows, 1)),
            "b": random.random((rows, 2)) > 0.5,
        }
        for rows in (1, 2, 1, 3, 1, 1, 2, 1)
    ]
    np.savez(tmp_path / "r.npz", **requests[0])
    lab, baseline = lab_for(tmp_path, "m.onnx", workload={"inputs": "r.npz"})
    config = baseline.but(max_batch_size=6, dynamic_batching=True, queue_delay_us=500_000)
    with lab.deployed(config) as rig:
        answers = rig.answers([encode_request("m", request) for request in requests], [8] * 8)
        assert max(rig.batches()) > 3
    for request, answer in zip(requests, map(decode_answer, answers), strict=True):
        for name, array in request.items():
            assert answer[f"{name}_out"].dtype == array.dtype
            assert np.array_equal(answer[f"{name}_out"], array)


def eventually(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_the_command(tmp_path, cli, ending, monkeypatch):
    known_model(tmp_path / "m", hang_at_instances=1)
    write_study(tmp_path / "s.yaml", model="m", target={"p99_ms": 100})
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    before = set(Path("/dev/shm").glob("autotune_*"))
    command = subprocess.Popen(
        cli.command("run", "s.yaml"),
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )

    def watchdog_server_and_stub():
        family = psutil.Process(command.pid).children(recursive=True)
        return family if len(family) == 3 else None

    family = eventually(watchdog_server_and_stub)
    command.send_signal(ending)
    assert b"Traceback" not in command.communicate()[1]
    assert command.returncode == (130 if ending == signal.SIGINT else -ending)

    def gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    eventually(lambda: all(map(gone, family)))
    assert set(Path("/dev/shm").glob("autotune_*")) <= before
    assert list((tmp_path / "tmp").iterdir()) == []
