import numpy as np
import pytest

from autotune.measure.confirm import confirm
from autotune.measure.drift import drift, widened
from autotune.measure.limit import estimate_limit, next_rate
from autotune.measure.sizing import confirm_looks, confirm_rule, search_requests
from autotune.measure.soak import soak
from autotune.records import Speed
from autotune.study.target import Target
from tests.records import probe, trial

TARGET = Target(p99_ms=50)


def search(start, true_limit, fits):
    probes, rate = [], start
    while rate:
        probes.append(probe(rate, rate <= true_limit, true_limit if fits else None))
        rate = next_rate(probes).rps
    return probes


def test_one_probe_near_the_limit_is_enough():
    probes = search(95, 100, fits=True)
    limit = estimate_limit(probes)
    assert (len(probes), limit.rps, limit.limited_by) == (1, 100, "target")
    assert 94 < limit.interval[0] < 100 < limit.interval[1] < 106


@pytest.mark.parametrize("start", [45, 99, 300])
def test_without_the_simulation_the_limit_is_bracketed(start):
    limit = estimate_limit(search(start, 100, fits=False))
    assert 92 <= limit.interval[0] == limit.rps <= 100 < limit.interval[1] <= 108


def test_a_target_met_at_no_rate():
    assert estimate_limit(search(100, 0, fits=False)).rps == 0


def test_a_lucky_pass_alone_gives_a_finite_interval():
    limit = estimate_limit([probe(100, True, 50)])
    assert (limit.rps, limit.interval, limit.limited_by) == (50, (0, 100), "budget")


def test_a_probe_cut_short_never_settles_the_limit():
    assert next_rate([probe(105, False, 100, cut_short=True)]).rps == pytest.approx(96)


def test_a_lagging_generator_makes_it_a_lower_bound():
    assert estimate_limit([probe(95, True, 100, client_limited=True)]).limited_by == "client"


class FakeProber:
    cycle = 0

    def __init__(self, limit):
        self.limit = limit

    def probe(self, rate, requests, seed, purpose, rule):
        keys = {"requests": requests, "seed": seed, "purpose": purpose}
        return probe(rate, rate <= self.limit, missed_share=max(0, 1 - self.limit / rate), **keys)


def confirmed(true_limit):
    return confirm(FakeProber(true_limit), 92, TARGET, 7, 60, lambda: 600)


def test_one_pass_confirms_a_rate():
    made, passed = confirmed(100)
    assert (made, passed.offered_rps) == ([passed], pytest.approx(92))


def test_a_failed_confirmation_steps_down_on_new_schedules():
    made, passed = confirmed(80)
    assert passed is made[-1] and 72 < passed.offered_rps <= 80
    assert len({p.seed for p in made}) == len(made) > 1
    assert confirmed(0)[1] is None


def test_a_slow_proof_does_not_run_far_past_the_budget():
    def requests(left_s):
        made, _ = confirm(FakeProber(3), 3, TARGET, 7, 55, lambda: left_s)
        return made[0].requests

    assert (requests(600), requests(5)) == (459, 3 * 60)


def test_a_short_share_still_proves_the_percentile_when_the_budget_allows():
    assert confirm_looks(10, TARGET, share_s=5, most_s=600) == [459]
    assert confirm_looks(10, TARGET, share_s=5, most_s=10) == [100]


def test_a_confirmation_ends_at_the_first_look_that_decides():
    looks = confirm_looks(200, TARGET, share_s=60, most_s=600)
    assert looks == [1000, 2000, 4000]
    assert confirm_rule(looks, TARGET).decide(999, 0) is None
    assert confirm_rule(looks, TARGET).decide(1000, 2) == "enough"
    unlucky = confirm_rule(looks, TARGET)
    seen = [(1000, 3), (1500, 3), (2000, 9)]
    assert [unlucky.decide(*counts) for counts in seen] == [None, None, "enough"]
    assert confirm_rule(looks, TARGET).decide(100, 26) == "hopeless"


def test_a_confirmation_covers_the_whole_of_a_trace():
    assert confirm_looks(200, TARGET, share_s=60, most_s=600, least=9000) == [9000]


@pytest.mark.parametrize("rate", [200, 20_000, 50_000])
def test_a_probe_lasts_its_seconds_at_any_rate(rate):
    assert confirm_looks(rate, TARGET, share_s=60, most_s=600)[0] == 5 * rate
    assert search_requests(rate, TARGET, most_s=20) >= 2 * rate


def test_each_soak_is_of_the_full_length_and_on_a_new_schedule():
    made, passed = soak(FakeProber(80), 100, TARGET, 7, 60, 5, lambda: 600)
    assert [p.offered_rps for p in made] == pytest.approx([100, 93, 74.4])
    assert [p.requests for p in made] == [6000, 5580, 4464]
    assert passed is made[-1] and len({p.seed for p in made}) == 3


def test_a_soak_gives_up_where_misses_do_not_fall_with_the_rate():
    class Stalling(FakeProber):
        def probe(self, rate, requests, seed, purpose, rule):
            return probe(rate, False, requests=requests, missed_share=0.02)

    decisions = []
    made, passed = soak(Stalling(0), 100, TARGET, 7, 60, 5, lambda: 600, decisions.append)
    assert (len(made), passed, decisions[-1].code) == (3, None, "misses_stay")


def test_a_close_race_gets_a_second_probe_and_a_lost_one_no_precision():
    first = [probe(95, True, 100)]
    assert [next_rate(first, bar).rps for bar in (50, 99, 150)] == [None, 96, None]
    assert next_rate(first * 2, 99).rps is None
    loose = [probe(100, False), probe(75, True)]
    assert next_rate(loose, rate_to_beat=120).rps is None
    assert 75 < next_rate(loose, rate_to_beat=80).rps < 100
    unsettled = [probe(50, True)]
    rate = round(next_rate(unsettled, rate_to_beat=123.4567).rps, 3)
    assert next_rate([*unsettled, probe(rate, False)], rate_to_beat=123.4567).rps is None


def read(*readings_rps, gap=0.0):
    gaps = [gap] * len(readings_rps)
    return trial(0).but(
        speed=Speed(concurrency=8, requests=80, readings_rps=readings_rps, gaps=gaps)
    )


def test_drift_is_the_spread_of_each_configs_own_speed_and_widens_the_headroom():
    assert drift([read(100), read(200)]) is None
    steady, moving = drift([read(100, 100.5), read(200, 201)]), drift([read(110, 90)])
    assert steady < 0.005 and moving == pytest.approx(0.14, abs=0.02)
    assert widened(0.08, [read(100, 100.5), read(200, 201)]) == pytest.approx(0.08)
    assert widened(0.08, [read(110, 90)]) > 0.25


@pytest.mark.parametrize(
    ("true", "chance", "least"), [(0.02, 0.005, 0.8), (0.1, 0.02, 0.8), (0.05, 0.05, 0.7)]
)
def test_the_drifts_upper_bound_is_mostly_above_the_truth(true, chance, least):
    """It is less often so where chance hides the drift, since the belief then leans to little."""
    random, bounds = np.random.default_rng(0), []
    for _ in range(100):
        halves = random.normal(0, true, 30) + random.normal(0, chance * 2**0.5, (2, 30))
        readings = np.exp(halves.mean(axis=0)).tolist()
        gaps = np.subtract(*halves).tolist()
        speed = Speed(concurrency=8, requests=80, readings_rps=readings, gaps=gaps)
        bounds.append(drift([trial(0).but(speed=speed)], 0.9))
    assert least <= np.mean(np.greater(bounds, true)) <= 0.97


def test_readings_that_differ_by_chance_are_no_drift():
    assert drift([read(110, 90, 110, 90, gap=0.3)]) < 0.02 < 0.1 < drift([read(110, 90, 110, 90)])


def test_a_race_is_not_settled_at_a_rate_that_has_passed():
    probes = [probe(200, False), probe(99, True)]
    assert next_rate(probes, rate_to_beat=100).code == "bisect"


def test_execution_times_show_drift_before_anything_is_confirmed():
    probes = [probe(100, False, 80), probe(78, True, 105, pace=0.7)]
    assert drift([trial(0).but(probes=probes)]) == pytest.approx(0.25, abs=0.005)
    assert estimate_limit(probes).limited_by == "target"
    assert 80 < estimate_limit(probes).rps < 105


def test_a_pass_that_its_replay_calls_lucky_is_no_floor():
    assert next_rate([probe(130, True, 90)]).rps == pytest.approx(90 * 0.96)


def test_a_config_that_meets_the_target_without_a_proof_is_kept_and_barely_stepped_down():
    class Stalling(FakeProber):
        def probe(self, rate, requests, seed, purpose, rule):
            return probe(rate, rate < 90, proven=False, cut_short=True, purpose=purpose)

    made, kept = confirm(Stalling(0), 92, TARGET, 0, 60, lambda: 600)
    assert kept is made[1] and not kept.proven
    assert made[-1].offered_rps > 70


class Timed(FakeProber):
    left_s = 60.0

    def probe(self, rate, requests, seed, purpose, rule):
        self.left_s -= requests / rate
        return super().probe(rate, requests, seed, purpose, rule)


def test_steps_down_overrun_the_budget_by_a_bounded_time():
    prober = Timed(6)
    made, passed = confirm(prober, 10, TARGET, 7, 5, lambda: prober.left_s)
    assert len(made) >= 4 and passed.offered_rps <= 6
    assert prober.left_s > -60 - 10 * len(made)


@pytest.mark.parametrize(("true_limit", "passes"), [(6000, True), (10, False)])
def test_past_the_budget_a_soak_takes_larger_steps_and_few(true_limit, passes):
    prober = Timed(true_limit)
    _, passed = soak(prober, 10_000, TARGET, 7, 60, 5, lambda: prober.left_s)
    assert bool(passed) == passes and prober.left_s >= -3 * 60
