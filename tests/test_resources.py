"""What a config uses of a GPU: the real server, with a stand-in for NVML."""

import numpy as np
import pynvml
import pytest

from autotune.errors import AutotuneError, BadInput
from autotune.hardware.meter import Meter, Reading
from autotune.hardware.nvml import choose_card
from autotune.hardware.prometheus import RemoteCard, parse
from autotune.measure.burst import first_sound, recovery
from autotune.measure.confirm import confirming_probe
from autotune.records import MAIN, GpuUse, Soak, Trial
from autotune.tuning.caveats import caveats
from tests import records
from tests.models import classifier, gpu_model, known_model
from tests.servers import bench_for, job_for, measure_on, tuned
from tests.stand_ins.nvml import Device, Nvml

FIRST, SECOND = "GPU-aaaa-1", "GPU-bbbb-2"


@pytest.fixture
def nvml(monkeypatch, tmp_path):
    return lambda *devices, **keys: Nvml(monkeypatch, tmp_path / "gpu", devices, **keys)


def chosen(asked=None):
    card, _ = choose_card(asked, "server.gpus")
    return card and card.gpu.uuid


def test_which_gpu_is_used(nvml, monkeypatch):
    lost = Device("GPU-cccc", errors={"HandleByIndex": pynvml.NVML_ERROR_GPU_IS_LOST})
    nvml(Device(FIRST, strangers={7: 100}), Device(SECOND), lost)
    assert (chosen(), chosen(["0"]), chosen(["GPU-aaaa"]), chosen([])) == (
        SECOND,
        FIRST,
        FIRST,
        None,
    )
    with pytest.raises(BadInput, match=rf"no GPU 2\nfix: use one of: 0 \({FIRST}\), 1"):
        chosen(["2"])
    for visible, uuid in (("0", FIRST), (FIRST, FIRST), ("", None), ("-1", None)):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert chosen() == uuid


@pytest.mark.parametrize(("code", "warned"), [(9, False), (12, False), (18, True), (4, True)])
def test_without_a_working_driver(nvml, code, warned):
    nvml(init_error=code)
    card, warning = choose_card(None, "server.gpus")
    assert card is None and bool(warning) == warned
    with pytest.raises(BadInput, match="no GPU can be reached"):
        chosen(["0"])


def use_of(card):
    meter = Meter(card.read, card.read())
    return meter.use([card.read() for _ in range(3)], rps=100)


def test_mig_and_unsupported_counters_are_null(nvml):
    nvml(Device(instances=[Device("MIG-1", is_instance=True)]))
    card, _ = choose_card(None, "")
    use = use_of(card)
    assert (card.gpu.uuid, card.gpu.mig, card.gpu.compute_capability) == ("MIG-1", True, (9, 0))
    assert (use.utilization, use.power_w, use.joules_per_request) == (None, None, None)

    names = ["MemoryInfo", "PowerUsage", "TotalEnergyConsumption", "UtilizationRates"]
    names += [
        "ClockInfo",
        "ComputeRunningProcesses",
        "CurrentClocksEventReasons",
        "CurrentClocksThrottleReasons",
    ]
    nvml(Device(capability=(6, 1), errors=dict.fromkeys(names, pynvml.NVML_ERROR_NOT_SUPPORTED)))
    assert set(dict(use_of(choose_card(None, "")[0])).values()) == {None}


def test_an_old_driver_tells_of_throttling_by_the_former_name(nvml):
    missing = {"CurrentClocksEventReasons": pynvml.NVML_ERROR_FUNCTION_NOT_FOUND}
    nvml(Device(reasons=0x1 | 0x4 | 0x20, errors=missing))
    assert use_of(choose_card(None, "")[0]).throttling == ("power cap", "thermal")


@pytest.mark.parametrize(
    ("reasons", "words"),
    [
        (0x8, "under hardware slowdown"),
        (0x20, "under thermal slowdown"),
        (0x8 | 0x40, "under thermal slowdown"),
        (0x8 | 0x80, "under a power brake"),
        (0x1 | 0x2 | 0x4, None),
    ],
)
def test_each_slowdown_disturbs_a_probe(nvml, reasons, words):
    nvml(Device(reasons=reasons))
    assert use_of(choose_card(None, "")[0]).disturbance == words


def test_means_leave_out_the_readings_that_still_hold_the_quiet_before_a_probe():
    readings = [
        Reading(t / 4, power_w=min(400, 100 + 75 * t), sm_clock_mhz=mhz)
        for t, mhz in enumerate([345, 345, 1980, 1980, 1980, 1900, 1700, 345])
    ]
    use = Meter(lambda: readings[0], readings[0]).use(readings, rps=100)
    assert (use.power_w, use.sm_clock_mhz, use.lowest_sm_clock_mhz) == (400, 1860, 1700)


def warnings_of(trial):
    found = caveats(records.run(), [trial], [], records.study(), 0, 0.08)
    return " ".join(map(str, found))


@pytest.mark.parametrize(("busy", "warned"), [(0.2, True), (0.8, False), (None, False)])
def test_a_gpu_that_is_mostly_idle_at_the_limit_is_not_what_was_measured(busy, warned):
    probes = [
        records.probe(50, gpu=GpuUse(utilization=busy and 0.1)),
        records.probe(100, gpu=GpuUse(utilization=busy)),
    ]
    words = warnings_of(records.trial(0, device="gpu").but(probes=probes))
    assert ("only 20% busy at its limit" in words, "front end" in words) == (warned, warned)


@pytest.mark.parametrize(("lag_ms", "warned"), [(2, False), (8, True)])
def test_lag_that_is_too_small_to_limit_the_rate_is_still_told(lag_ms, warned):
    probe = records.probe(100, purpose="confirm")
    probe = probe.but(send_lag_ms=probe.send_lag_ms.but(p99=lag_ms))
    trial = records.trial(0).but(probes=[probe], latency_ms=probe.latency_ms)
    assert ("8 ms of its tail latency" in warnings_of(trial)) == warned


@pytest.mark.parametrize("warned", [True, False])
def test_a_winner_that_had_no_soak(warned):
    probe = records.probe(100, purpose="confirm", seconds=5)
    trial = records.trial(0, device="gpu").but(probes=[probe], latency_ms=probe.latency_ms)
    trial = trial.but(soak=None if warned else Soak(seconds=5, attempts=1, passed=True))
    found = caveats(records.run(front=[trial]), [trial], [], records.study(), 0, 0.08)
    assert any("held its rate for only 5 s" in caveat.words for caveat in found) == warned


def test_an_engine_over_the_memory_constraint_is_put_down_to_its_profile():
    engine = records.trial(0, backend="tensorrt", device="gpu").failed("constraint", "large")
    assert "lower search_space.max_batch_size" in warnings_of(engine)
    assert "max_batch_size" not in warnings_of(records.trial(0).failed("constraint", "large"))


def test_energy_is_timed_between_the_counters_steps():
    readings = [Reading(t / 4, energy_j=300.0 * 2 * ((t + 5) // 8)) for t in range(21)]
    meter = Meter(lambda: readings[0], readings[0])
    assert meter.use(readings, rps=600).joules_per_request == 0.5
    assert meter.use(readings[:9], rps=600).joules_per_request is None


def test_an_attached_servers_gpu_is_the_one_whose_memory_grew():
    def metrics(used):
        return "".join(
            f'# TYPE nv_gpu_utilization gauge\nnv_gpu_utilization{{gpu_uuid="{uuid}"}} {busy}\n'
            f'nv_gpu_memory_used_bytes{{gpu_uuid="{uuid}"}} {mb * 2**20:.9e}\n'
            f'nv_gpu_power_usage{{gpu_uuid="{uuid}"}} {watts}\n'
            for uuid, busy, mb, watts in ((FIRST, 0.9, 9000, 300), (SECOND, 0.4, used, "NaN"))
        )

    card = RemoteCard([metrics(1300), metrics(500)].pop)
    reading = card.read()
    assert (reading.used_mb, reading.utilization, reading.power_w) == (800, 0.4, None)


METRICS_PAGE = """# TYPE nv_energy_consumption counter
nv_energy_consumption{gpu_uuid="A"} 1234.5
nv_gpu_power_usage{note="a } b",gpu_uuid="A"} 70 1700000000000
"""
COUNTERS = {"energy_consumption": 1234.5, "gpu_power_usage": 70}


@pytest.mark.parametrize(
    "line",
    [
        "<html>502 Bad Gateway</html>",
        "# TYPE nv_gpu_utilization",
        "nv_gpu_utilization 0.5",
        'nv_gpu_utilization{gpu_uuid="A"} busy',
        'nv_gpu_utilization{gpu_uuid="A", ="b"} 1',
        'nv_gpu_utilization{gpu_uuid="A"} ' + "9" * 400,
    ],
    ids=lambda line: line[:40],
)
def test_a_bad_line_of_metrics_costs_no_other(line):
    assert parse(f"{line}\n{METRICS_PAGE}") == {"A": COUNTERS}


def test_metrics_that_are_cut_short_give_no_wrong_value():
    for end in range(len(METRICS_PAGE)):
        assert parse(METRICS_PAGE[:end]).get("A", {}).items() < COUNTERS.items()


def test_recovery_is_at_the_first_window_that_meets_the_target():
    late = np.zeros(100, bool)
    assert first_sound(late, 20, 30, 1) == 20
    late[10:50] = late[70] = True
    assert (first_sound(late, 20, 30, 1), first_sound(late, 20, 30, 0)) == (50, None)
    assert first_sound(late[:10], 5, 30, 0) is None


@pytest.mark.slow
def test_a_backlog_takes_time_to_clear(tmp_path):
    known_model(tmp_path / "m", max_batch_size=0, base_ms=50)
    bench, baseline = bench_for(tmp_path, target={"p90_ms": 200}, workload={"arrivals": "constant"})
    with bench.open(baseline) as session:
        burst = recovery(session, 15, 0, most_s=8)
    # 1.3 s at 30 a second leaves 13 waiting, and at most 5 a second are spare.
    assert (burst.rps, burst.seconds, burst.failure) == (30, 1.3, None)
    assert burst.watched_s > 1.5  # test_virtual.py has the time that it takes to recover


@pytest.mark.slow
def test_a_run_on_a_gpu(tmp_path, nvml, cli):
    nvml(Device(reasons=0x4))
    gpu_model(tmp_path, gpu_mb=700, base_ms=20, max_batch_size=1)
    run = tuned(
        tmp_path,
        target={"p90_ms": 150},
        search_space={"instance_count": [2, 3]},
        objectives=["cost", "energy", "memory"],
        constraints={"gpu_memory_mb": 1500},
        server={"price_per_hour": 3.6},
        budget={"minutes": 5, "soak_seconds": 6},
    )
    result = cli.json("front", "s")
    trials = {t["config"]["instance_count"]: t for t in cli.json("trials", "s")["trials"]}
    assert {n: t["gpu_memory_mb"] for n, t in trials.items()} == {1: 700, 2: 1400, 3: 2100}
    assert "over the 1500 of constraints.gpu_memory_mb" in trials[3]["reason"]
    assert not any(probe["repeated"] for trial in trials.values() for probe in trial["probes"])
    winner, rps = result["front"][0], run.front[0].throughput_rps
    assert (winner["config"]["device"], winner["gpu"]["throttling"]) == ("gpu", ["power cap"])
    assert (winner["gpu"]["utilization"], winner["gpu"]["power_w"]) == (0.75, 200)
    assert (winner["gpu"]["sm_clock_mhz"], winner["gpu"]["memory_clock_mhz"]) == (1980, 2619)
    held = confirming_probe(run.front[0])
    assert held.requests >= 5.9 * held.offered_rps and winner["setup_s"] > 0
    assert winner["gpu"]["joules_per_request"] == pytest.approx(200 / rps, rel=0.2)
    assert winner["cost_per_million_requests"] == pytest.approx(1000 / rps, rel=0.01)
    assert winner["latency_split_ms"]["compute"] >= 20 and winner["cold_start_s"] > 0
    assert winner["burst"]["rps"] == pytest.approx(2 * rps)
    assert result["conditions"]["hardware"]["gpu"]["uuid"] == Device.uuid
    page = cli("front", "s", "--details").stdout
    assert all(words in page for words in ("Stand-in GPU", "J per request", "cold start", "burst"))


@pytest.mark.slow
@pytest.mark.parametrize("host_ids", [False, True])
def test_a_disturbed_probe_is_repeated_once_and_then_flagged(tmp_path, nvml, host_ids):
    [device] = nvml(Device(host_ids=host_ids)).devices
    gpu_model(tmp_path, gpu_mb=700)
    bench, baseline = bench_for(tmp_path)
    with bench.open(baseline) as session:

        def probe():
            found, _ = session.probe(200, 20, 0, "search")
            return found

        calm = probe()
        assert (calm.repeated, calm.gpu.other_processes, calm.gpu.peak_memory_mb) == (False, 0, 700)
        device.strangers = {7: 50}
        beside = probe()
        assert (beside.repeated, beside.disturbed) == (True, "beside another process on the GPU")
        device.strangers, device.reasons, send = {}, 0x40, session.send
        assert probe().disturbed == "under thermal slowdown"

        def cooling(*arguments, **keys):
            device.reasons = 0
            return send(*arguments, **keys)

        session.send = cooling
        cooled = probe()
        assert (cooled.repeated, cooled.disturbed) == (True, None)
    trial = records.trial(0).but(probes=[beside])
    warnings = caveats(records.run(), [trial], [], records.study(), 0, 0.08)
    assert any("beside another process" in warning.words for warning in warnings)


@pytest.mark.slow
def test_what_falls_back_to_the_cpu_is_no_gpu_result(tmp_path, nvml):
    nvml(Device())
    gpu_model(tmp_path)  # it takes no memory there
    job = job_for(tmp_path)
    assert job.space.baseline.device == "cpu"
    assert any("puts nothing on the GPU" in note.words for note in job.notes)
    bench, baseline = bench_for(tmp_path, server={"gpus": 0}, search_space={"device": "cpu"})
    on_gpu = baseline.but(device="gpu")
    bench.deployer.built[MAIN][on_gpu.variant] = bench.deployer.built[MAIN][baseline.variant]
    trial = measure_on(bench, Trial(trial=1, config=on_gpu), False)
    assert (trial.failure, trial.reason) == (
        "load",
        "it was to run on the GPU, and put nothing there",
    )


@pytest.mark.slow
def test_the_real_server_refuses_a_gpu_that_it_cannot_see(tmp_path, nvml, monkeypatch):
    nvml(Device())
    classifier(tmp_path / "m.onnx")
    monkeypatch.setattr(
        "autotune.variants.backends.onnxruntime.distribution", lambda name: (name, "1")
    )
    assert any("has no CUDA support" in note.words for note in job_for(tmp_path, "m.onnx").notes)
    monkeypatch.setattr(
        "autotune.variants.backends.onnxruntime.distribution", lambda name: (f"{name}-gpu", "1")
    )
    with pytest.raises(AutotuneError, match="KIND_GPU but no GPUs are available"):
        tuned(tmp_path, "m.onnx")
