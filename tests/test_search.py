"""The sampler against made-up servers, whose trials cost nothing."""

import pytest

from autotune.kinds.defaults import default_search_space
from autotune.load.schedule import Pattern
from autotune.ranking.nearest_miss import nearest_miss
from autotune.records import Clock, Timing, Trial
from autotune.search.choices import VariantLimits, make_choices
from autotune.search.forecast import Forecaster
from autotune.search.joint import JointSpace
from autotune.search.sampler import GuidedSampler
from autotune.search.space import Space
from autotune.search.warm import WarmStart
from autotune.simulation.batcher import Batcher
from autotune.simulation.limit import simulated_limit
from autotune.study.space import SearchSpace
from autotune.tuning.budget import Budget
from tests import records

BASELINE = records.config(batch=1, threads_per_instance=2)
INT8 = BASELINE.variant.but(precision="int8", quantization="dynamic")
STUDY = records.study(objectives=["throughput"])
PATTERN = Pattern().schedule(1, 4000, seed=1)


def space(baseline=BASELINE, variants=None, can_batch=True, **asked):
    limits = VariantLimits(None if can_batch else "no", threaded=True, cores=2)
    choices = {
        variant: make_choices(baseline.but(**dict(variant)), SearchSpace(**asked), limits)[0]
        for variant in variants or [baseline.variant]
    }
    return Space(baseline, choices, cores=2)


def measured(trial, time_ms=lambda size: 6 + size / 2):
    speed = 2 if trial.config.precision == "int8" else 1
    sizes = range(1, trial.config.largest_batch + 1)
    timing = Timing(batch_ms={n: (time_ms(n) / speed, 50) for n in sizes}, overhead_ms=0.3)
    limit = simulated_limit(Batcher(trial.config, timing), PATTERN, {0.99: 50})
    return trial.but(
        timing=timing,
        limit_rps=limit,
        host_memory_mb=100,
        idle_latency_ms=7 + trial.config.queue_delay_us / 1e3,
    )


def search(space, measure, last_front=()):
    forecaster = Forecaster(STUDY.target, Pattern())
    sampler = GuidedSampler(JointSpace(space), STUDY, forecaster, WarmStart(last_front))
    trials = [measure(Trial(trial=0, config=space.baseline))]
    while proposal := sampler.propose(trials):
        trial = proposal.trial
        trials.append(measure(trial))
    assert len({trial.config_id for trial in trials}) == len(trials)
    return trials


def best(trials):
    return max((trial for trial in trials if trial.feasible), key=lambda t: t.limit_rps)


def test_a_knob_left_out_stays_as_the_model_has_it():
    given = records.config(batch=8, dynamic_batching=False, instances=2)
    assert set(space(given, instance_count=[2]).configs()) == {given}
    assert {c.dynamic_batching for c in space(given, max_batch_size=[4, 8]).configs()} == {True}


def test_choices_that_serve_alike_are_one_config():
    assert set(space(max_batch_size=[1], queue_delay_us=[0, 500]).configs()) == {BASELINE}


def test_instances_share_the_cores():
    configs = space(instance_count=[1, 2, 4]).configs()
    assert [config.threads_per_instance for config in configs] == [2, 1, 1]


def test_a_model_that_cannot_batch_is_not_made_to():
    given = records.config(batch=0, threads_per_instance=2)
    assert set(space(given, can_batch=False, max_batch_size=[8]).configs()) == {given}


def test_by_default_precision_is_lowered_only_with_evaluation_data():
    assert default_search_space(BASELINE, STUDY, 2, has_evaluation=False).precision is None
    assert "int8" in default_search_space(BASELINE, STUDY, 2, has_evaluation=True).precision


@pytest.mark.parametrize("time_ms", [lambda n: 6 + n / 2, lambda n: 4 + n / 4 + 12 * (n > 4)])
def test_the_best_of_a_large_space_in_a_few_trials(time_ms):
    knobs = {"max_batch_size": [1, 2, 4, 8, 16, 32], "instance_count": [1, 2]}
    large = space(variants=(BASELINE.variant, INT8), queue_delay_us=[0, 1000, 9000], **knobs)
    trials = search(large, lambda trial: measured(trial, time_ms))
    everything = [measured(Trial(trial=0, config=c), time_ms) for c in set(large.configs())]
    assert len(trials) <= 10 < len(everything) / 5
    assert best(trials).limit_rps >= 0.95 * best(everything).limit_rps


def test_where_forecasts_keep_missing_measurements_correct_them():
    def perverse(trial):
        limit = {2: 900, 32: 300}.get(trial.config.max_batch_size, 100)
        return measured(trial).but(limit_rps=limit * (1 - trial.config.queue_delay_us / 1000))

    trials = search(space(max_batch_size=[1, 2, 4, 8, 16, 32], queue_delay_us=[0, 500]), perverse)
    assert best(trials).limit_rps == 900


def test_a_model_that_pads_each_batch_to_the_largest():
    def padded(trial):
        return measured(trial, lambda _: 3 + 1.2 * trial.config.max_batch_size)

    wide = space(max_batch_size={"min": 1, "max": 32}, instance_count=[1, 2])
    everything = [padded(Trial(trial=0, config=config)) for config in set(wide.configs())]
    trials = search(wide, padded)
    assert best(trials).limit_rps >= 0.95 * best(everything).limit_rps
    assert len(trials) < len(everything) / 2


def test_settings_are_varied_on_the_front_and_a_gain_is_followed_up():
    def timed(trial):
        if trial.config.settings["parameters.mode"] == "broken":
            return trial.failed("load", "no")
        launch = 1 if trial.config.cuda_graphs else 6
        return measured(trial, lambda n: launch + n / 2)

    engine = BASELINE.variant.but(backend="tensorrt", runtime="native")
    fields = {"parameters.mode": ["broken", "a", "b"]}
    wide = space(variants=[engine], max_batch_size=[4, 8], cuda_graphs=[False, True], config=fields)
    trials = search(wide, lambda trial: timed(trial) if trial.trial else measured(trial))
    assert best(trials).config.cuda_graphs and best(trials).config.max_batch_size == 8
    assert {t.config.settings.get("parameters.mode") for t in trials} == {None, "broken", "a", "b"}


def test_settings_that_gain_only_together_are_found():
    def timed(trial):
        on = sum(value == "1" for value in trial.config.settings.values())
        return measured(trial, lambda n: (6 + n / 2) * (1, 1.1, 0.7)[on])

    switches = {"parameters.a": [0, 1], "parameters.b": [0, 1]}
    trials = search(space(max_batch_size=[4, 8], config=switches), timed)
    assert best(trials).config.settings == dict.fromkeys(switches, "1")
    assert best(trials).config.max_batch_size == 8


def test_the_last_front_is_measured_first():
    last = records.config(batch=4, threads_per_instance=2)
    trials = search(space(max_batch_size=[1, 4, 16]), measured, [last, last.but(backend="gone")])
    assert trials[1].config == last
    assert best(trials).config.max_batch_size == 16


@pytest.mark.parametrize("failure", ["crash", "batching"])
def test_the_search_backs_away_from_sizes_that_fail(failure):
    def fragile(trial):
        return trial.failed(failure, "no") if trial.config.largest_batch > 4 else measured(trial)

    trials = search(space(max_batch_size=[1, 2, 4, 8, 16, 32], queue_delay_us=[0, 500]), fragile)
    assert best(trials).config.max_batch_size == 4
    assert sum(not trial.feasible for trial in trials) == 3


def test_a_variant_that_fails_on_quality_is_tried_once():
    def lossy(trial):
        return trial.failed("quality", "no") if trial.config.variant == INT8 else measured(trial)

    trials = search(space(variants=(BASELINE.variant, INT8), max_batch_size=[1, 4, 8]), lossy)
    assert [trial.config.variant for trial in trials].count(INT8) == 1


@pytest.mark.parametrize("failure", ["target", "batching"])
def test_the_search_goes_on_past_a_baseline_that_fails(failure):
    def measure(trial):
        if failure == "batching" and trial.config.largest_batch > 1:
            return trial.failed(failure, "its rows mix")
        if trial.trial == 0:
            stalled = measured(trial, lambda size: 500)
            return stalled.failed(failure, "it meets the target at no rate")
        return measured(trial)

    given = records.config(batch=4, instances=2, threads_per_instance=2)
    trials = search(space(given, max_batch_size=[1, 4, 8], instance_count=[1, 2]), measure)
    assert best(trials).config.largest_batch == (1 if failure == "batching" else 8)


class Stopped(Clock):
    seconds = 0.0

    def now(self):
        return self.seconds


def test_the_budget_times_builds_apart_and_reserves_confirmation():
    clock = Stopped()
    budget = Budget(
        records.study(budget={"minutes": 2, "trials": 3, "soak_seconds": 0, "rounds": 0}), clock
    )
    with budget.building():
        clock.seconds += 500
    assert (budget.left(), budget.build_seconds) == (120, 500)
    trials = [records.trial(0, rps=200).but(seconds=5)] * 2
    clock.seconds += 105
    assert budget.stop(trials, to_confirm=[]) is None
    assert budget.stop(trials, to_confirm=trials) == "minutes"
    assert [budget.stop(trials, trials[:1], 0, new) for new in (False, True)] == ["minutes", None]
    assert budget.stop(trials * 3, to_confirm=[]) == "trials"


def test_the_budget_reserves_the_time_that_deployments_took_and_the_soak():
    def stop(trials, **budget):
        clock = Stopped()
        kept = Budget(records.study(budget={"minutes": 10} | budget), clock)
        clock.seconds = 520
        return kept.stop(trials, trials)

    quick = [records.trial(0, rps=2000).but(seconds=5)] * 2
    slow = [trial.but(setup_s=40) for trial in quick]
    assert [stop(each, soak_seconds=0) for each in (quick, slow)] == [None, "minutes"]
    assert stop(quick) == "minutes"


@pytest.mark.parametrize(
    ("budget", "soak_s"), [({}, 60), ({"minutes": 1}, 15), ({"minutes": 1, "soak_seconds": 90}, 90)]
)
def test_a_soak_takes_a_minute_or_a_quarter_of_the_budget_unless_it_is_set(budget, soak_s):
    assert records.study(budget=budget).budget.soak_s == soak_s


def test_the_nearest_miss_and_what_to_relax():
    slow = records.trial(0).but(missed_ms={"p99_ms": 200}).failed("target", "slow")
    large = records.trial(1, memory=110).failed("constraint", "large")
    study = records.study(constraints={"host_memory_mb": 100})
    assert nearest_miss([slow, large], study).relax == "raise constraints.host_memory_mb to 116"
    assert "raise target.p99_ms above 200" in nearest_miss([slow], study).relax
