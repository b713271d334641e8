"""Slow loads and slow first calls, on the real server; and the time that each is allowed."""

import threading
import time
from collections import defaultdict
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest

from autotune.data.rows import Rows
from autotune.load.stacking import make_stacker
from autotune.load.transport import Wire
from autotune.measure import calibration
from autotune.measure.prober import Prober
from autotune.measure.sizing import search_rule
from autotune.measure.warmup import warm_up
from autotune.model import pbtxt
from autotune.records import MEASURE
from autotune.serving.server import ConfigFailed
from autotune.serving.timeouts import LoadTimeouts
from autotune.serving.triton import Endpoint
from autotune.variants.backends import python
from tests.models import gpu_model, known_model
from tests.servers import QUALITY, bench_for
from tests.stand_ins.nvml import Device, Nvml


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    Nvml(monkeypatch, tmp_path / "gpu", [Device()])


def instances(count):
    return [pbtxt.parse(f"instance_group {{ count: {count} }}")]


def batches_run(log):
    """Return the rows of each batch in order, by the instance that ran it."""
    found = defaultdict(list)
    for line in log.read_text().splitlines():
        instance, rows = line.split()
        found[instance].append(int(rows))
    return list(found.values())


@pytest.mark.parametrize(
    ("took_s", "count", "on_gpu", "allowed_s"),
    [
        (None, 4, True, 300),
        (0.3, 1, False, 20),
        (0.3, 8, False, 48),
        (0.3, 1, True, 120),
        (25, 1, False, 300),
        (25, 16, False, 1200),
    ],
)
def test_a_load_is_allowed_what_its_variant_and_its_instances_call_for(
    took_s, count, on_gpu, allowed_s
):
    fitted, asked = LoadTimeouts(300), LoadTimeouts(77)
    for timeouts in (fitted, asked) if took_s else ():
        timeouts.record("variant", instances(2), 2 * took_s)
    assert fitted.seconds("variant", instances(count), on_gpu) == allowed_s
    assert asked.seconds("variant", instances(count), on_gpu) == 77


def test_a_provider_that_builds_engines_is_allowed_a_builds_time():
    config = pbtxt.empty()
    config.optimization.execution_accelerators.gpu_execution_accelerator.add(name="tensorrt")
    timeouts = LoadTimeouts(300)
    timeouts.record("variant", [config], 1)
    assert timeouts.seconds("variant", [config], True) == 1800


def test_a_call_waits_as_long_as_its_message_says(monkeypatch):
    class Slow(BaseHTTPRequestHandler):
        def do_POST(self):
            time.sleep(0.4)
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.end_headers()

    monkeypatch.setattr("autotune.serving.triton.CONNECT_TIMEOUT_S", 0.2)
    with HTTPServer(("127.0.0.1", 0), Slow) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = Endpoint(server.server_address)
        assert endpoint.call("/", {}, "load", timeout_s=60) == b""
        assert endpoint.call("/", {"file": "x" * 2**24}, "load", timeout_s=60) == b""
        with pytest.raises(ConfigFailed, match=r"did not load it in 0\.1 s"):
            endpoint.call("/", {}, "load", timeout_s=0.1)
        server.shutdown()


def test_a_stacked_request_repeats_the_usual_row_or_the_longest():
    rows = Rows.of("rows", {"x": np.ones((3, 1, 5))})
    for length in (9, 2):
        rows.columns["x"].extend(np.ones((1, 1, length)))
    shapes = Wire("shapes", lambda _, tensors: tensors["x"].shape, None, None)
    stacker = make_stacker(shapes, "m", replace(rows, positions=np.arange(5)))
    assert (stacker.batch(4), stacker.batch(8, longest=True)) == ((4, 5), (8, 9))
    assert stacker.extremes() == [(1, 9), (1, 2)]
    assert make_stacker(shapes, "m", rows).extremes() == []


@pytest.mark.slow
def test_a_slow_load_and_a_build_at_a_new_size_are_waited_for(tmp_path):
    known_model(tmp_path / "m", load_s=11, grow_ms=3000, base_ms=1)
    bench, baseline = bench_for(tmp_path, workload={"timeout_ms": 2000})
    with bench.open(baseline.but(dynamic_batching=True)) as session:
        timing, _ = calibration.loaded(session, calibration.idle(session).timing)
    assert session.load_s > 11 and session.warmup_s > 3
    assert max(ms for ms, _ in timing.batch_ms.values()) < 500


@pytest.mark.slow
@pytest.mark.parametrize("delay_us", [0, 5000])
def test_slow_first_calls_on_each_instance_are_not_timed(tmp_path, delay_us):
    known_model(tmp_path / "m", base_ms=1.5, first_calls=3, first_ms=300)
    bench, baseline = bench_for(tmp_path, target={"p99_ms": 250})
    config = baseline.but(dynamic_batching=True, instance_count=4, queue_delay_us=delay_us)
    with bench.open(config) as session:
        idle = calibration.idle(session)
    assert idle.missed is None and idle.timing.batch_ms[1][0] < 30


@pytest.mark.slow
def test_on_a_gpu_each_instance_runs_each_size_from_the_largest_down(tmp_path, gpu):
    gpu_model(tmp_path, gpu_mb=700, base_ms=60, max_batch_size=12, batch_log=tmp_path / "log")
    bench, baseline = bench_for(tmp_path)
    with bench.open(baseline.but(dynamic_batching=True, instance_count=3)) as session:
        (tmp_path / "log").write_text("")
        warm_up(session)
    runs = batches_run(tmp_path / "log")
    assert len(runs) == 3
    # Triton may pass over an instance on a starved machine, so sizes are counted over all three.
    assert all(rows[0] == 12 for rows in runs)
    assert all(sum(rows.count(size) for rows in runs) == 3 for size in range(2, 12))
    assert all((own := [n for n in rows if n > 1]) == sorted(own, reverse=True) for rows in runs)


@pytest.mark.slow
def test_on_a_gpu_a_variant_is_scored_row_by_row_where_it_will_be_measured(tmp_path, gpu):
    gpu_model(tmp_path, gpu_mb=700, wrong_at=2)
    bench, baseline = bench_for(tmp_path, quality=QUALITY)
    config = baseline.but(dynamic_batching=True)
    with bench.deployer.keeping():
        assert bench.score(config).score == 1
        with bench.open(config) as session:
            assert session.deployment.totals().requests >= 400


@pytest.mark.slow
def test_a_model_that_takes_one_row_at_a_time_is_warmed_by_bursts(tmp_path, gpu):
    gpu_model(tmp_path, gpu_mb=700, base_ms=30, one_row=1, batch_log=tmp_path / "log")
    bench, baseline = bench_for(tmp_path)
    with bench.open(baseline.but(dynamic_batching=True)) as session:
        warm_up(session)
    assert len({rows for runs in batches_run(tmp_path / "log") for rows in runs}) >= 6


@pytest.mark.slow
def test_sizes_that_there_was_no_time_for_are_warmed_once_a_probe_misses_on_them(
    tmp_path, gpu, monkeypatch
):
    monkeypatch.setattr("autotune.measure.warmup.MEASURE", MEASURE.but(batch_sizes_s=1e-9))
    gpu_model(tmp_path, gpu_mb=700, base_ms=20)
    bench, baseline = bench_for(tmp_path, target={"p99_ms": 10})
    with bench.open(baseline.but(dynamic_batching=True)) as session:
        warm_up(session)
        assert session.cold_sizes == set(range(2, 8))
        session.probe(200, 100, 0, "search")
        assert session.cold_sizes < set(range(2, 8))


@pytest.mark.slow
def test_a_backend_that_overlaps_batches_is_timed_on_lone_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(python, "BACKEND", replace(python.BACKEND, overlaps_batches=True))
    known_model(tmp_path / "m", base_ms=4, row_ms=1)
    bench, baseline = bench_for(tmp_path)
    with bench.open(baseline.but(dynamic_batching=True)) as session:
        timing, _ = calibration.loaded(session, calibration.idle(session).timing)
        prober = Prober(session, timing)
        prober.probe(400, 200, 0, "search", search_rule(200, session.load.target))
    assert {size: runs for size, (_, runs) in timing.batch_ms.items() if size > 1} == dict.fromkeys(
        (2, 3, 4, 6, 8), 6
    )
    assert prober.timing.batch_ms == timing.batch_ms


@pytest.mark.slow
def test_sends_that_are_slower_than_the_model_are_not_taken_for_contention(tmp_path):
    known_model(tmp_path / "m", max_batch_size=0, base_ms=2)
    bench, baseline = bench_for(tmp_path)
    with bench.open(baseline.but(instance_count=4)) as session:
        lone, timed = calibration.idle(session).timing, session.timed
        session.timed = lambda schedule_ms: timed(np.arange(len(schedule_ms)) * 20.0)
        assert calibration._contention(session, np.zeros(4), lone.batch_ms[1][0]) == 0
