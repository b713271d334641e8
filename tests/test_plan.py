"""`autotune plan`, on built records whose true limits are known from queueing theory."""

import io
import json
import math
import shlex

import pytest
from rich.console import Console
from typer.testing import CliRunner

from autotune.cli.commands import app
from autotune.errors import BadInput, NothingMeetsStudy
from autotune.load.schedule import Pattern
from autotune.model.files import sha256
from autotune.records import Percentiles, Soak, Speed, Stalls, Timing
from autotune.report.sizing import sizing_page
from autotune.store.rows import write_run
from autotune.store.store import Store
from autotune.study.reader import read_study
from autotune.workflows.plan import Question, plan_for
from tests import records

MIDNIGHT = 1_772_582_400
MISSED = Percentiles(p50=30, p90=60, p95=70, p99=90)


@pytest.fixture(autouse=True)
def short_simulations(monkeypatch):
    monkeypatch.setattr("autotune.ranking.estimates.SIMULATED_REQUESTS", 4000)


def queue_limit(service_ms, p99_ms):
    """Return the rate at which one server of constant service time has that p99, by Erlang's exact
    distribution of the wait in an M/D/1 queue."""
    wait = p99_ms / service_ms - 1

    def within(load):
        terms = (load * (k - wait) for k in range(int(wait) + 1))
        return (1 - load) * sum(
            x**k / math.factorial(k) * math.exp(-x) for k, x in enumerate(terms)
        )

    return max(n for n in range(1, 1000) if within(n / 1000) >= 0.99) / service_ms


def served(number, service_ms, simulated=True, **keys):
    """Return a trial of such a server, as a run at a p99 of 50 ms would have measured it."""
    limit = queue_limit(service_ms, 50)
    latency = Percentiles(p50=1.5 * service_ms, p90=25, p95=30, p99=42)
    rate = round(0.9 * limit, 2)
    probes = [records.probe(rate, estimate=limit if simulated else None, latency_ms=latency)]
    trial = records.trial(number, rps=rate, batch=1, delay=0, threads_per_instance=number + 1)
    return trial.but(
        limit_rps=limit,
        probes=[*probes, records.probe(1.1 * limit, met=False, latency_ms=MISSED)],
        timing=Timing(batch_ms={1: (service_ms, 100)}, overhead_ms=0),
        idle_latency_ms=service_ms,
        speed=Speed(concurrency=8, requests=99, readings_rps=(1000 / service_ms,)),
        **keys,
    )


def finished(winner, baseline, **keys):
    measurement = records.CONDITIONS.measurement | {"headroom": 0.1}
    conditions = records.CONDITIONS.but(measurement=measurement)
    known = {"status": "finished", "front": [winner], "baseline": baseline, "run": 1}
    return records.run(**known | {"conditions": conditions} | keys)


BASELINE, WINNER = served(0, 15), served(1, 5)
ROUND = records.trial(1, rps=100), records.trial(0, rps=25)


def planned(winner=WINNER, baseline=BASELINE, others=(), **asked):
    return plan_for(finished(winner, baseline), [baseline, winner, *others], Question(**asked))


def rates(tmp_path, by_hour):
    rows = (
        f"{MIDNIGHT + 3600 * h + 60 * m},{r / 2 if m else r}"
        for h, r in enumerate(by_hour)
        for m in range(60)
    )
    (tmp_path / "rates.csv").write_text("\n".join(["time,rps", *rows]))
    return tmp_path / "rates.csv"


def test_at_the_runs_target_the_figures_are_the_measured_ones():
    found = planned(*ROUND, rate=301, price=2, spare=1)
    assert (found.best.throughput.rps, found.best.throughput.basis) == (100, "measured")
    assert (found.best.fleet.replicas, found.baseline.fleet.replicas) == (5, 14)
    assert (found.best.fleet.cost, found.baseline.fleet.cost) == (5 * 2 * 730, 14 * 2 * 730)
    assert not (found.confirm or found.best.largest_fleet)
    assert planned(*ROUND, rate=300).best.fleet.replicas == 3


def test_a_replica_of_several_devices_pays_for_each():
    keys = {"continuous_batching": True, "device": "gpu", "tensor_parallel": 4}
    fleet = planned(records.trial(1, rps=100, **keys), ROUND[1], rate=150, price=1).best.fleet
    assert (fleet.replicas, fleet.devices, fleet.cost) == (2, 8, 8 * 730)


def test_each_hour_is_sized_for_its_busiest_minute(tmp_path):
    trace = rates(tmp_path, [50, 250, 400, 0])
    fleet = planned(*ROUND, trace=trace, price=1).best.fleet
    assert (fleet.replicas, fleet.by_hour) == (4, (1, 3, 4, 1))
    assert (fleet.cost, fleet.scaled_cost) == (4 * 730, 9 / 4 * 730)
    assert planned(*ROUND, trace=trace, rate=800).best.fleet.by_hour == (1, 5, 8, 1)


def test_a_rate_for_a_day_holds_in_each_of_its_hours(tmp_path):
    (tmp_path / "t.csv").write_text("date,rps\n2026-03-01,150\n2026-03-02,50\n")
    assert planned(*ROUND, trace=tmp_path / "t.csv").best.fleet.by_hour == (2,) * 24 + (1,) * 24


@pytest.mark.parametrize("p99_ms", [25, 100])
@pytest.mark.parametrize(("simulated", "error"), [(True, 0.1), (False, 0.1)])
def test_an_estimate_is_near_the_true_limit(p99_ms, simulated, error):
    found = planned(served(1, 5, simulated), ROUND[1], p99=str(p99_ms), rate=2000).best
    low, high = found.throughput.range_rps
    truth = 0.9 * queue_limit(5, p99_ms)
    assert found.throughput.basis == ("simulated" if simulated else "interpolated")
    assert found.throughput.rps == pytest.approx(truth, rel=error) and low < truth < high
    assert found.smallest_fleet.replicas <= found.fleet.replicas <= found.largest_fleet.replicas


def test_a_bound_on_the_gaps_between_tokens_is_read_from_the_probes():
    def probe(rate):  # each step takes 10 ms, and longer as the load nears 20 requests/s
        gap = 10 / (1 - rate / 20)
        tpot = Percentiles(p50=gap, p90=gap, p95=gap, p99=gap)
        tokens = {"prompt": 9, "output": 50, "per_chunk": 1, "cached_share": None}
        return records.probe(rate, met=gap <= 40, tpot_ms=tpot, tokens=tokens, estimate=15)

    trial = served(0, 5).but(throughput_rps=15, limit_rps=15, idle_latency_ms=500)
    trial = trial.but(probes=[probe(13), probe(16)])
    run = finished(trial, trial)
    workload = run.conditions.workload | {"target": {"tpot_p99_ms": 40}}
    run = run.but(conditions=run.conditions.but(workload=workload))
    found = plan_for(run, [trial], Question(bounds=["tpot_p99=20ms"]))
    assert found.best.throughput.rps == pytest.approx(10, rel=0.01)


def test_a_config_that_failed_on_quality_or_leads_by_luck_is_not_chosen():
    searched = {"status": "measured", "throughput_rps": None}
    wrong, lucky = served(2, 2.5).failed("quality", "worse"), served(3, 4.8, **searched)
    assert planned(baseline=ROUND[1], others=[wrong, lucky], p99="100").best.trial == 1
    found = planned(baseline=ROUND[1], others=[served(3, 2.5, **searched)], p99="100")
    assert found.best.trial == 3 and "neither compared nor soaked" in found.warnings[-2]


def test_an_estimate_is_no_less_than_a_rate_that_was_seen_to_meet_the_target():
    calm = WINNER.but(latency_ms=Percentiles(p50=6, p90=9, p95=12, p99=15))
    found = planned(calm, ROUND[1], p99="25").best.throughput
    assert (found.rps, found.range_rps[0], found.basis) == (
        *[WINNER.throughput_rps] * 2,
        "observed",
    )


def test_a_lower_bound_on_the_baseline_is_an_upper_bound_on_the_saving():
    found = planned(ROUND[0], ROUND[1].but(limited_by="budget"), rate=100, price=1)
    (console := Console(width=200, file=io.StringIO())).print(*sizing_page(found))
    page = console.file.getvalue()
    assert "the baseline needs at most 4" in page and "up to 2,190 (75%) less" in page


def test_bursts_in_a_trace_lower_the_throughput(tmp_path):
    times = Pattern(burstiness=2).schedule(50, 2000, seed=0)
    (tmp_path / "log.csv").write_text("\n".join(map(str, times)))
    found = planned(baseline=ROUND[1], trace=tmp_path / "log.csv")
    assert 0 < found.best.throughput.rps < 0.7 * WINNER.throughput_rps
    found = planned(served(1, 5, simulated=False), ROUND[1], trace=tmp_path / "log.csv")
    assert any("so this is too few replicas" in warning for warning in found.warnings)


def test_stalls_rule_out_a_target_that_they_would_break():
    stalls = Stalls(count=9, longest_ms=45, period_s=1)
    stalling = WINNER.but(soak=Soak(seconds=9, attempts=1, passed=True, stalls=stalls))
    with pytest.raises(NothingMeetsStudy, match="lone request in 5 ms"):
        planned(stalling, ROUND[1], p99="25")


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        ({"p99": "soon"}, "--p99: 'soon' is not a latency"),
        ({"p99": "0"}, "not a latency"),
        ({"bounds": ["p98_ms=5"]}, "did you mean 'p9"),
        ({"bounds": ["p99_ms="]}, "no bound is left"),
        ({"bounds": ["ttft_p99_ms=5"]}, "only a streamed answer has"),
        ({"rate": math.nan}, "not a rate"),
        ({"price": -1}, "not a price"),
        ({"column": "rps"}, "add --trace"),
    ],
)
def test_a_question_that_cannot_be_answered(asked, words):
    with pytest.raises(BadInput, match=words):
        planned(**asked)


def test_the_command_marks_estimates_and_says_how_to_confirm_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trace, path = rates(tmp_path, [100, 900]), tmp_path / "my study.yaml"
    path.write_text("name: s\nmodel: m\ntarget: {p99_ms: 50}")
    keys = ["server.launch=embedded", f"workload.arrivals={{trace: {trace.name}}}"]
    ran = read_study(path, keys).study
    run = finished(WINNER, ROUND[1], spec=ran.model_dump(mode="json"))
    workload = run.conditions.workload | {"trace_hash": sha256(trace)}
    run = run.but(conditions=run.conditions.but(workload=workload))
    with Store("runs.db", create=True) as store:
        store.join(run.but(status="running"), store.start("s", False))
        store.database.transact(lambda connection: write_run(connection, run))
    arguments = ["plan", "s", "--p99", "25", "--price", "1", "--store", "runs.db"]
    found = json.loads(CliRunner().invoke(app, [*arguments, "--json"]).stdout)
    best, page = found["best"], CliRunner().invoke(app, arguments).stdout
    assert best["estimated"] and [hour["peak_rps"] for hour in found["load"]["hours"]] == [100, 900]
    assert f"~{best['fleet']['replicas']} (" in page and found["commands"]["confirm"] in page

    words = shlex.split(found["commands"]["confirm"])
    assert words[1:3] == ["measure", "my study.yaml"] and f"{best['throughput_rps']:g}" in words
    overrides = [words[at + 1] for at, word in enumerate(words) if word == "--set"]
    assert read_study(path, overrides).study == read_study(path, [*keys, "target.p99_ms=25"]).study
