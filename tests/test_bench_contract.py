"""What every `Bench` promises, on the virtual one and on the real server. On both, a batch takes
at least 10 ms, one of 8 requests kills the model, and three instances do not fit."""

import numpy as np
import pytest

from autotune.load.evidence import Sequential
from autotune.load.mix import Traffic
from autotune.measure.bench import has_files
from autotune.records import MAIN, Trial
from autotune.serving.server import ConfigFailed
from tests.models import known_data, known_model
from tests.servers import QUALITY, bench_for
from tests.virtual.bench import VirtualBench
from tests.virtual.model import Stage, VirtualModel
from tests.virtual.space import baseline_of

BATCH_MS, TARGET = 10, {"p50_ms": 5000}


@pytest.fixture(scope="module", params=["virtual", pytest.param("real", marks=pytest.mark.slow)])
def bench_and_baseline(request, tmp_path_factory):
    if request.param == "virtual":
        faults = {"crash_at_batch": 8, "no_memory_at_instances": 3}
        model = VirtualModel({MAIN: Stage(BATCH_MS, 0)}, {"target": TARGET}, **faults)
        yield VirtualBench(model), baseline_of(model)
        return
    folder = tmp_path_factory.mktemp("bench")
    known_model(folder / "m", base_ms=BATCH_MS, die_at=8, no_memory_at_instances=3)
    known_data(folder / "eval.npz", rows=40)
    bench, baseline = bench_for(folder, target=TARGET, quality=QUALITY)
    with bench.deployer.keeping():
        yield bench, baseline


@pytest.fixture
def bench(bench_and_baseline):
    bench, baseline = bench_and_baseline
    bench.score(baseline)
    return bench


@pytest.fixture
def baseline(bench_and_baseline):
    return bench_and_baseline[1]


@pytest.fixture
def batching(baseline):
    return baseline.but(max_batch_size=4, dynamic_batching=True, queue_delay_us=20_000)


@pytest.fixture
def session(bench, batching):
    with bench.open(batching) as session:
        session.batches()
        yield session


def test_the_baseline_is_scored_once_and_stands_for_its_variant(bench, baseline, batching):
    quality = bench.score(baseline)
    assert (quality.metric, quality.delta, quality.verdict) == ("accuracy", 0, "pass")
    assert bench.score(batching) is quality


def test_only_what_is_built_has_files(bench, baseline, batching):
    assert bench.build(MAIN, baseline.variant, 60) is None
    assert bench.artifact(baseline.but(precision="int8")) is None
    measured = Trial(trial=1, config=batching, artifact=bench.artifact(batching))
    bench.retain(measured.artifact, "a store")
    assert has_files(bench, measured) and not has_files(bench, measured.but(config=baseline))


def test_a_deployment_tells_its_cost_and_is_kept_for_its_next_use(bench, batching):
    with bench.open(batching, cold=True) as first:
        assert first.config == batching and first.load_s > 0
        assert first.deployment.cold_start_s > 0 and first.deployment.memory_mb() > 0
    with bench.open(batching) as second:
        assert second is first


def test_lone_requests_wait_out_the_delay_and_never_merge(session):
    began, times = session.clock.now(), session.closed([1] * 5)
    assert (times.sent[1:] >= times.ended[:-1]).all() and times.latency_ms.min() >= 20 + BATCH_MS
    assert session.clock.now() - began >= times.ended[-1] - 1e-9
    [(size, (ms, count))] = session.batches().items()
    assert (size, count) == (1, 5) and ms >= BATCH_MS - 1e-6


def test_a_closed_loop_keeps_to_its_concurrency_and_fills_batches(session):
    times = session.closed([12] * 48)
    assert max(((times.sent <= at) & (times.ended > at)).sum() for at in times.sent) == 12
    ran = session.batches()
    assert max(ran) == 4 and sum(size * count for size, (_, count) in ran.items()) == 48
    assert len(session.answers(session.load.mix.own(3)[:1], [1])) == 1


def test_a_probe_sends_its_schedule_and_the_server_counts_it(session):
    probe, times = session.probe(100, 60, 1, "search")
    sent = 60 + probe.warmup_requests
    assert times.scheduled == pytest.approx(session.load.pattern.schedule(100, sent, 1))
    assert (probe.requests, probe.errors, probe.met_target, probe.proven) == (60, 0, True, True)
    assert sum(size * count for size, count in probe.batch_sizes.items()) == sent
    assert probe.latency_split_ms.compute >= BATCH_MS and probe.latency_ms.p50 >= BATCH_MS


@pytest.mark.parametrize(
    ("rule", "decision"),
    [(Sequential(0.001, 5, []), "hopeless"), (Sequential(0.1, 10**6, [(10, 10)]), "enough")],
)
def test_a_rule_ends_a_probe_early(session, rule, decision):
    probe, times = session.probe(100, 1000, 1, "search", rule)
    assert (times.decision, probe.cut_short) == (decision, decision == "hopeless")
    assert 5 < probe.requests < 1000 and len(times.ended) == probe.warmup_requests + probe.requests


def test_an_answer_that_comes_too_late_is_an_error(session):
    traffic = Traffic(np.array([0.0, 0.1]), session.load.mix.own(2))
    times = session.deployment.client.open_loop(traffic, 0.002, None, 0, 1, 2)
    assert times.ledger.errors == dict.fromkeys((0, 1), "no answer within 2 ms")
    assert np.isinf(times.latency_ms).all() and not times.ledger.refused
    session.closed([1])  # waits out the backlog


def test_quality_is_checked_in_the_largest_batches(bench, session):
    checked = bench.score_batched(session)
    assert (checked.largest_batch, checked.delta, checked.verdict) == (4, 0, "pass")


def test_a_config_that_does_not_load_fails_in_the_servers_words(bench, baseline):
    with (
        pytest.raises(ConfigFailed, match="cannot allocate the weights") as caught,
        bench.open(baseline.but(instance_count=3)),
    ):
        pass
    assert caught.value.failure == "load"


def test_a_crash_fails_its_config_and_the_next_load_is_sound(bench, batching):
    fatal = batching.but(max_batch_size=8)
    with pytest.raises(ConfigFailed) as caught, bench.open(fatal) as session:
        session.closed([32] * 64)
    assert (caught.value.failure, "dead" in caught.value.causes) == ("crash", True)
    with bench.open(fatal) as session:
        assert not session.closed([1]).ledger.errors
