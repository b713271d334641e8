"""The real Triton server, with models that behave, crash and hang."""

import signal
import socket
import subprocess
import time
from dataclasses import replace

import numpy as np
import psutil
import pytest
from onnx import TensorProto, helper

from autotune.load.http import HttpTransport
from autotune.load.kserve import GRPC, HTTP
from autotune.load.processes import Senders
from autotune.measure import calibration
from autotune.measure.session import Session
from autotune.records import Clock, Trial
from autotune.serving import launched
from autotune.serving.server import ConfigFailed, RequestRefused
from tests.models import known_model, save_graph, write_study
from tests.servers import (
    QUALITY,
    bench_for,
    children,
    eventually,
    measure_on,
    nothing_left,
    orphaned_memory,
)

pytestmark = pytest.mark.slow


@pytest.fixture(params=[HTTP, GRPC], ids=["http", "grpc"])
def wire(request):
    return request.param


def test_it_listens_on_loopback_and_forms_real_batches(tmp_path, wire):
    known_model(tmp_path / "m", base_ms=20)
    bench, baseline = bench_for(tmp_path, server={"protocol": wire.name})
    with nothing_left(), bench.open(baseline.but(dynamic_batching=True)) as session:
        sockets = [c for p in children() for c in p.net_connections()]
        assert {c.laddr.ip.removeprefix("::ffff:") for c in sockets if c.status == "LISTEN"} == {
            "127.0.0.1"
        }
        session.answers(
            session.load.mix.payloads,
            [session.saturating_concurrency] * len(session.load.mix.payloads),
        )
        batches = session.batches()
    assert max(batches) == 8
    assert batches[8][0] >= 20


def test_memory_is_of_one_config_alone(tmp_path):
    known_model(tmp_path / "m")
    bench, baseline = bench_for(tmp_path)

    def memory(instances):
        with bench.open(baseline.but(instance_count=instances)) as session:
            return session.deployment.memory_mb()

    before, large, after = memory(1), memory(4), memory(1)
    assert large > 1.3 * before
    assert after == pytest.approx(before, rel=0.1)


def test_what_is_loaded_already_is_not_loaded_again(tmp_path):
    known_model(tmp_path / "m")
    bench, baseline = bench_for(tmp_path)

    def processes(config):
        with bench.open(config):
            return {process.pid for process in children()}

    with nothing_left(), bench.deployer.keeping():
        first = processes(baseline)
        assert processes(baseline) == first
        grown = processes(baseline.but(instance_count=3))
        assert grown > first and len(grown - first) == 2
        assert not processes(baseline.but(max_batch_size=2)) & grown


def test_a_variant_that_is_plainly_bad_is_failed_on_its_first_rows(tmp_path):
    known_model(tmp_path / "m", negated_at_instances=2)
    bench, baseline = bench_for(tmp_path, quality=QUALITY)
    bench.score(baseline)
    for instances, verdict, rows in ((2, "fail", 128), (1, "pass", 400)):
        with bench.open(baseline.but(instance_count=instances)) as session:
            quality = bench.scorer.alone(session)
        assert (quality.verdict, quality.rows) == (verdict, rows)


@pytest.mark.parametrize("shares_device", [0, 1])
def test_calibration_tells_whether_instances_contend(tmp_path, shares_device):
    device = {"device": tmp_path / "device.lock"} if shares_device else {}
    known_model(tmp_path / "m", max_batch_size=2, base_ms=250, **device)
    bench, baseline = bench_for(tmp_path, target={"p99_ms": 5000})
    with bench.open(baseline.but(instance_count=3, dynamic_batching=True)) as session:
        timing, _ = calibration.loaded(session, calibration.idle(session).timing)
    assert timing.contention == pytest.approx(shares_device, abs=0.25)


def test_a_generator_that_cannot_keep_up_gets_more_processes(tmp_path):
    known_model(tmp_path / "m")
    bench, baseline = bench_for(tmp_path, target={"p99_ms": 20})

    class Laborious(HttpTransport):
        def send(self, index, payload):
            end = time.process_time() + 0.004
            while time.process_time() < end:
                pass
            super().send(index, payload)

    load = bench.deployer.load
    with nothing_left(), bench.open(baseline) as session, pytest.MonkeyPatch.context() as patch:
        patch.setattr("autotune.load.processes.BUSY", 0.01)
        session.deployment.wire = replace(HTTP, connect=Laborious)
        growing = Session(
            session.deployment, baseline, replace(load, senders=Senders(1, 4)), Clock()
        )
        probe, times = growing.probe(5000, 200, 0, "search")
        later = Session(session.deployment, baseline, growing.load, Clock())
        assert later.send(load.mix.traffic(load.pattern, 5000, 20, 0), None).processes == 4
    assert (probe.client_processes, probe.requests, probe.errors) == (4, 200, 0)
    assert probe.client_limited and (times.scheduled <= times.sent).all()


def test_the_ports_of_one_start_differ():
    assert len(set(launched.free_ports(400))) == 400


def test_a_port_that_is_taken_is_passed_over(tmp_path, monkeypatch):
    known_model(tmp_path / "m")
    bench, baseline = bench_for(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        ports = [launched.free_ports(2), [taken.getsockname()[1], 0]]
        monkeypatch.setattr(launched, "free_ports", lambda count: ports.pop())
        with bench.open(baseline) as session:
            assert session.deployment.address != taken.getsockname()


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
    bench, baseline = bench_for(
        tmp_path, quality=QUALITY, workload={"timeout_ms": 6000}, **patience
    )
    assert bench.score(baseline).score == 1
    config = baseline.but(dynamic_batching=True, instance_count=2)
    with nothing_left():
        trial = measure_on(bench, Trial(trial=1, config=config), check_batching=True)
    assert (trial.status, trial.failure, trial.throughput_rps) == ("infeasible", failure, None)
    assert words in trial.reason


def test_wrong_batches_are_caught_without_evaluation_data(tmp_path):
    known_model(tmp_path / "m", base_ms=3, wrong_at=2)
    bench, baseline = bench_for(tmp_path)
    trial = measure_on(bench, Trial(trial=1, config=baseline.but(dynamic_batching=True)), True)
    assert (trial.failure, trial.quality.verdict) == ("batching", "unchecked")


def test_ready_means_that_an_inference_succeeded(tmp_path, wire):
    known_model(tmp_path / "m", raise_at=1)
    bench, baseline = bench_for(tmp_path, server={"protocol": wire.name})
    with nothing_left(), pytest.raises(RequestRefused, match="layer 3"), bench.open(baseline):
        pytest.fail("it was taken for ready")


def test_requests_that_a_full_queue_sheds_are_misses_and_still_get_scored(tmp_path, wire):
    policy = "dynamic_batching { default_queue_policy { max_queue_size: 2 } }"
    known_model(tmp_path / "m", base_ms=4, extra=policy)
    bench, baseline = bench_for(tmp_path, quality=QUALITY, server={"protocol": wire.name})
    bench.score(baseline)
    with bench.open(baseline) as session:
        probe, _ = session.probe(5000, 200, 0, "search")
        assert bench.scorer.batched(session).score == 1
    assert probe.errors and not probe.met_target
    assert "queue size" in probe.first_error


def test_a_server_killed_under_load(tmp_path, wire):
    known_model(tmp_path / "m")
    bench, baseline = bench_for(tmp_path, server={"protocol": wire.name})
    with nothing_left(), bench.open(baseline) as session:
        children()[0].children()[0].kill()
        with pytest.raises(ConfigFailed, match="killed, as happens when memory runs out"):
            session.probe(100, 50, 0, "search")


def test_the_runner_returns_each_request_its_own_tensors(tmp_path, wire):
    """Large and mixed types, and an output with no axis but the batch."""
    kinds = {"f": TensorProto.FLOAT, "h": TensorProto.FLOAT16, "i": TensorProto.INT64}
    kinds["b"] = TensorProto.BOOL
    shapes = {"f": ["batch", 500_000], "h": ["batch", 3], "i": ["n"], "b": ["batch", 2]}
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
    bench, baseline = bench_for(
        tmp_path, "m.onnx", workload={"inputs": "r.npz"}, server={"protocol": wire.name}
    )
    config = baseline.but(max_batch_size=6, dynamic_batching=True, queue_delay_us=500_000)
    with bench.open(config) as session:
        answers = session.answers([wire.encode("m", request) for request in requests], [8] * 8)
        assert max(session.batches()) > 3
    for request, answer in zip(requests, map(wire.decode, answers), strict=True):
        for name, array in request.items():
            assert answer[f"{name}_out"].dtype == array.dtype
            assert np.array_equal(answer[f"{name}_out"], array)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_the_command(tmp_path, cli, ending, monkeypatch):
    known_model(tmp_path / "m", hang_at_instances=1)
    write_study(tmp_path / "s.yaml", model="m", target={"p99_ms": 100})
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    before = orphaned_memory()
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
    assert command.returncode == (-ending if ending == signal.SIGKILL else 128 + ending)

    def gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    eventually(lambda: all(map(gone, family)))
    assert orphaned_memory() <= before
    assert list((tmp_path / "tmp").iterdir()) == []
