import numpy as np
import pytest

from autotune.load.schedule import Pattern
from autotune.records import Timing
from autotune.simulation.batcher import Batcher
from autotune.simulation.curve import curve_ms, pooled
from autotune.simulation.limit import fit_scale, simulated_limit
from tests.records import config

LINE = Timing(batch_ms={n: (4 + n, 50) for n in range(1, 9)}, overhead_ms=0)
PATTERN = Pattern().schedule(1, 40_000, seed=0)


def latencies(arrivals_ms, **knobs):
    return Batcher(config(**knobs), LINE).latency_ms(np.array(arrivals_ms) / 1e3).round(6).tolist()


def test_requests_that_wait_together_run_together():
    assert latencies([0, 1, 2, 3], batch=2) == [5, 10, 9, 13]
    assert latencies([0, 1, 2, 3], batch=2, instances=2) == [5, 5, 9, 8]


def test_a_batch_waits_for_the_delay_unless_it_fills():
    assert latencies([0, 1, 50], batch=4, delay=3000) == [9, 8, 8]
    assert latencies([0, 1], batch=2, delay=3000) == [7, 6]


def test_the_mean_wait_of_an_m_d_1_queue():
    latency = Batcher(config(batch=1), LINE).latency_ms(PATTERN / 120)
    assert latency.mean() == pytest.approx(5 + 0.6 * 5 / (2 * 0.4), rel=0.03)


def test_the_limit_is_where_the_target_is_just_met():
    batcher = Batcher(config(), LINE)
    limit = simulated_limit(batcher, PATTERN, {0.99: 30})
    assert np.quantile(batcher.latency_ms(PATTERN / limit), 0.99) == pytest.approx(30, rel=0.03)
    assert simulated_limit(batcher, PATTERN, {0.99: 4}) == 0
    assert simulated_limit(Batcher(config(delay=40_000), LINE), PATTERN, {0.99: 30}) == 0


def test_a_replay_finds_the_true_speed_on_lucky_and_unlucky_schedules():
    batcher = Batcher(config(batch=1), LINE)
    for seed in range(5):
        times = Pattern().schedule(130, 500, seed)
        scale, fits = fit_scale(batcher, times, batcher.latency_ms(times, 1.2), 20, {0.99: 50})
        assert fits and scale == pytest.approx(1.2, rel=0.005)


def test_a_tail_that_is_not_a_queues_does_not_fit():
    batcher, times = Batcher(config(batch=1), LINE), Pattern().schedule(20, 500, 0)
    stalled = batcher.latency_ms(times) + 80 * (np.arange(500) % 30 == 0)
    assert not fit_scale(batcher, times, stalled, 20, {0.99: 50})[1]


def test_the_curve_keeps_a_step_and_extends_its_slope():
    stepped = {n: (5.0 if n <= 4 else 9.0, 50) for n in range(1, 9)}
    assert curve_ms(stepped, 8)[4:6].tolist() == [5, 9]
    assert curve_ms(LINE.batch_ms, 16)[16] == pytest.approx(20)
    assert pooled({1: (2.0, 1)}, {1: (5.0, 2), 2: (6.0, 1)}) == {1: (4.0, 3), 2: (6.0, 1)}


def test_instances_that_contend_take_turns_on_the_device():
    shared = Batcher(config(batch=1, instances=4), LINE.but(contention=0.4))
    assert shared.latency_ms(np.array([0, 0, 0, 0.1])).round(6).tolist() == [5, 7, 9, 5]
    assert shared.capacity_rps == pytest.approx(500)


def test_jitter_gives_the_mean_wait_of_an_m_g_1_queue():
    latency = Batcher(config(batch=1), LINE.but(jitter=0.5)).latency_ms(PATTERN / 120)
    assert latency.mean() == pytest.approx(5 + 0.6 * 5 * np.exp(0.25) / (2 * 0.4), rel=0.04)


def test_a_limit_is_found_only_when_it_is_above_the_rate_asked_for():
    batcher = Batcher(config(), LINE)
    limit = simulated_limit(batcher, PATTERN, {0.99: 30})
    above = [simulated_limit(batcher, PATTERN, {0.99: 30}, limit * share) for share in (0.9, 1.03)]
    assert above == [pytest.approx(limit, rel=0.01), 0]
