"""The virtual bench itself: its sums are right, and each fault is there when it is switched on."""

import ast
import math
from pathlib import Path

import numpy as np
import pytest

from autotune.measure.burst import recovery
from autotune.measure.warmup import warm_up
from autotune.records import MAIN
from autotune.serving.server import ConfigFailed
from tests.virtual.bench import VirtualBench
from tests.virtual.catalogue import LLM, MODELS, PIPELINE
from tests.virtual.model import Stage, VirtualModel
from tests.virtual.server import VirtualServer, slowness
from tests.virtual.space import baseline_of, every_config
from tests.virtual.truth import holds, true_limit

KEYS = {"target": {"p90_ms": 200}, "workload": {"arrivals": "constant"}}
STEADY = VirtualModel({MAIN: Stage(base_ms=40, row_ms=10)}, KEYS)
LONE = baseline_of(STEADY)
BATCHING = LONE.but(max_batch_size=4, dynamic_batching=True)


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (module + alias.name for alias in node.names)


def test_it_shares_no_code_with_the_simulation():
    files = {path.stem: set(imports(path)) for path in Path(__file__).parent.glob("virtual/*.py")}
    assert not [name for names in files.values() for name in names if "simulation" in name]
    # Nor at one remove: the server and its client use only layers that cannot import it.
    served = set().union(*(files[stem] for stem in ("model", "queues", "server", "client")))
    layers = {name.split(".")[1] for name in served if name.startswith(("autotune", "tests"))}
    assert layers == {"records", "study", "load", "virtual"}


def latency_ms(model, config, arrivals, seed=0):
    """Return each request's time in the server, without the transport's."""
    arrivals = np.array(arrivals, float)
    return (VirtualServer(model, config, seed).play(arrivals).ended - arrivals) * 1e3 - 0.4


@pytest.mark.parametrize(
    ("lanes", "config", "ends_ms"),
    [
        (4, LONE, [50, 100, 150]),
        (4, BATCHING, [50, 110, 110]),
        (4, BATCHING.but(queue_delay_us=30_000), [100, 100, 100]),
        (4, BATCHING.but(queue_delay_us=30_000, max_batch_size=3), [72, 72, 72]),
        (4, LONE.but(instance_count=2), [50, 51, 100]),
        (1, LONE.but(instance_count=2), [50, 100, 150]),
    ],
)
def test_batches_by_hand(lanes, config, ends_ms):
    model = STEADY.but(stages={MAIN: Stage(40, 10, lanes=lanes)})
    assert latency_ms(model, config, [0, 0.001, 0.002]) + np.arange(3) == pytest.approx(ends_ms)


def test_a_pipeline_has_totals_for_each_model():
    model = PIPELINE.but(noise=0, first_calls=0)
    with VirtualBench(model).open(baseline_of(model)) as session:
        probe, _ = session.probe(0.01, 20, 0, "search")
    assert probe.latency_ms.p50 == pytest.approx(15 + 66 + 0.4)
    assert {name: s.compute_ms for name, s in probe.stages.items()} == {"encode": 15, "rank": 66}


@pytest.mark.parametrize(
    ("sequences", "second_ms"), [(2, [41.5 + 43, 41.5 + 43 + 23]), (1, [84.5 + 41.5, 147.5])]
)
def test_a_sequence_joins_between_steps_if_there_is_room(sequences, second_ms):
    model = LLM.but(noise=0)  # a step takes 20 ms, 1.5 a sequence, and 0.2 a token of new prompts
    server = VirtualServer(model, baseline_of(model).but(max_batch_size=sequences))
    first, second = server.play(np.array([0, 0.01]), [(100, 3), (100, 2)]).token_times
    assert first[0] * 1e3 - 0.4 == pytest.approx(41.5)
    assert np.multiply(second, 1e3) - 0.4 == pytest.approx(second_ms)


def test_the_true_limit_is_that_of_queueing_theory():
    assert true_limit(STEADY, LONE) == pytest.approx(20, rel=0.006)
    # In M/D/1 at half load, Erlang's formula has this share wait for one service time at most.
    share = 0.5 * math.exp(0.5)
    waits = latency_ms(STEADY, LONE, np.random.default_rng(0).exponential(0.1, 50_000).cumsum())
    assert (waits <= 100).mean() == pytest.approx(share, abs=0.01)
    assert true_limit(STEADY.slowed(5), LONE) == 0


def test_noise_and_drift_are_seeded_and_as_large_as_stated():
    noisy, seconds = STEADY.but(noise=0.2), np.arange(4000)
    first, again, other = (latency_ms(noisy, LONE, seconds, seed) for seed in (0, 0, 1))
    assert (first == again).all() and (first != other).all()
    assert (first.mean(), np.log(first).std()) == pytest.approx((50, 0.2), rel=0.03)
    drifting = latency_ms(STEADY.but(drift=0.1), LONE, seconds)
    assert drifting == pytest.approx(np.multiply(slowness(0.1, 0)[:4000], 50))
    assert np.log(drifting).std() == pytest.approx(0.1, rel=0.2)
    assert np.corrcoef(drifting[10:], drifting[:-10])[0, 1] > 0.75


def test_stalls_come_with_their_period():
    model = STEADY.but(stall_every_s=20, stall_ms=500)
    found = latency_ms(model, LONE, [0, 19.9, 20.1, 21, 40.4, 59])
    assert found == pytest.approx([50, 50, 450, 50, 150, 50])
    assert holds(model, LONE, 10) and not holds(model.but(stall_ms=2000), LONE, 10)


def test_decay_and_leaks_grow_with_age_and_a_fresh_load_ends_them():
    model = STEADY.but(decay_per_minute=0.1, leak_mb_per_minute=20)
    bench = VirtualBench(model)
    for config in (LONE, BATCHING):
        with bench.open(config) as session:
            young = session.deployment.memory_mb(), session.closed([1]).latency_ms[0]
            bench.clock.sleep(600)
            old = session.deployment.memory_mb(), session.closed([1]).latency_ms[0]
        assert (*young, *old) == pytest.approx((100, 50.4, 300, 100.4), abs=0.1)
    assert true_limit(model, LONE) < 0.6 * true_limit(STEADY, LONE)


def test_rare_errors_may_need_a_batch():
    model = STEADY.but(error_share=0.003, errors_from_batch=2)
    lone, batched = (VirtualServer(model, c).play(np.zeros(20_000)) for c in (LONE, BATCHING))
    assert (len(lone.errors), len(batched.errors)) == (0, pytest.approx(60, abs=20))
    with (
        pytest.raises(ConfigFailed, match="requests failed: a rare fault"),
        VirtualBench(model.but(error_share=0.1)).open(BATCHING) as session,
    ):
        session.probe(40, 500, 0, "search")


def test_two_settings_gain_only_together():
    model = MODELS["together"]
    speeds = {tuple(c.settings.values()): model.stages[MAIN].speed(c) for c in every_config(model)}
    expected = {("0", "0"): 1, ("0", "1"): 0.9, ("1", "0"): 0.9, ("1", "1"): 1.458}
    assert speeds == pytest.approx(expected)


def test_a_load_takes_time_and_the_warm_up_absorbs_the_first_calls():
    model, two = STEADY.but(load_s=7, first_calls=3, first_call_ms=900), LONE.but(instance_count=2)
    assert latency_ms(model, two, range(8)) == pytest.approx([950] * 6 + [50] * 2)
    bench = VirtualBench(model)
    with bench.open(two) as session:
        assert bench.clock.now() == session.load_s == 7
        warm_up(session)
        assert session.closed([1] * 4).latency_ms == pytest.approx(50.4)


@pytest.mark.parametrize(("rps", "recovery_s"), [(9, 0), (15, 2.02), (19.9, None)])
def test_a_backlog_takes_time_to_clear(rps, recovery_s):
    # 1.3 s at 30 a second leaves 13 waiting. With 5 a second spare, 3 are left after 2 s.
    with VirtualBench(STEADY).open(LONE) as session:
        assert recovery(session, rps, 0, most_s=8).recovery_s == recovery_s
