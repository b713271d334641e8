"""Whole runs on the virtual bench. They are deterministic, so each decision is asserted exactly."""

import json
import re
import shutil
from contextlib import nullcontext
from itertools import groupby

import pytest

from autotune.measure import finalist
from autotune.measure.confirm import confirming_probe
from autotune.ops.home import Home
from autotune.ranking.comparison import compare_runs
from autotune.ranking.explanation import explain
from autotune.records import DEPLOYED, Gain, Quality
from autotune.report.text import gain_facts
from autotune.search.warm import warm_start
from autotune.tuning.budget import Budget
from autotune.tuning.progress import Progress
from autotune.tuning.standings import Standings
from autotune.workflows import nightly
from autotune.workflows.export import ExportOptions
from autotune.workflows.plan import Question, plan_for
from tests.models import write_study
from tests.virtual.catalogue import FAULTY, LLM, MODELS, PIPELINE, PLAIN
from tests.virtual.runs import tune, without_optuna_tables
from tests.virtual.truth import true_limit

CONFIRMED = "confirm below_limit"
PROVED = f"round round settled {CONFIRMED} soak {CONFIRMED} winner"  # the winner, then the baseline
PHASES = ("build", "search", "compare", "confirm", "finish")
pytestmark = pytest.mark.slow
UNTOLD = ("visit", "leads", "too_slow", "ruled_out")


def story(done):
    """Return a run's decision codes in order, less the UNTOLD and those of each limit's search.
    Check first that each decision prints, and that the phases came in their order."""
    assert all(str(decision) in decision.line for decision in done.decisions)
    told = [decision for decision in done.decisions if decision.code not in UNTOLD]
    order = [phase for phase, _ in groupby(d.phase.replace("limit", "search") for d in told)]
    assert order == [phase for phase in PHASES if phase in order]
    return " ".join(decision.code for decision in told if decision.phase != "limit")


def knobs(config):
    return config.max_batch_size, config.instance_count


def failures(done):
    return [(knobs(trial.config), trial.failure) for trial in done.trials if not trial.feasible]


def assert_best_and_true(done):
    """The winner is the best that there is, and its throughput holds with little to spare."""
    assert done.share_of_best(done.winner) == pytest.approx(1, abs=0.005)
    assert done.holds() and not done.holds(1.2)


@pytest.fixture(autouse=True)
def optuna_in_memory():
    with without_optuna_tables():
        yield


@pytest.fixture(scope="module")
def plain_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("plain")


@pytest.fixture(scope="module")
def plain(plain_folder):
    return tune(PLAIN, plain_folder)


def test_a_plain_model(plain):
    measured = "first_rate estimate_trusted"
    assert [(d.trial, d.code) for d in plain.decisions] == [
        (trial, code)
        for trial, codes in (
            (0, f"baseline {measured}"),
            (1, f"forecast {measured}"),
            (2, f"forecast_test {measured}"),
            (3, f"forecast_test {measured}"),
            (None, "converged"),
            (1, "leads"),
            *((None, "round"), (1, "visit"), (0, "visit")),
            *((None, "round"), (0, "visit"), (1, "visit")),
            (None, "settled"),
            (1, f"watch {CONFIRMED} soak"),
            (0, CONFIRMED),
            (None, "too_slow"),
            (1, "winner"),
        )
        for code in codes.split()
    ]
    assert story(plain).endswith("winner") and str(plain.decisions[-1]) == (
        f"it wins by throughput, at {plain.winner.throughput_rps:g} requests/s, on a front of 1"
    )
    assert [knobs(trial.config) for trial in plain.trials] == [(8, 1), (32, 2), (16, 2), (8, 2)]
    assert (plain.run.status, plain.run.warnings) == ("finished", ())
    assert_best_and_true(plain)


def test_each_limit_is_near_the_truth_and_the_time_is_the_clocks(plain):
    for trial in plain.trials:
        assert trial.limit_rps == pytest.approx(true_limit(PLAIN, trial.config), rel=0.07)
    assert plain.run.search_seconds == round(plain.bench.clock.now(), 1)
    assert round(confirming_probe(plain.winner).seconds) == 60 and plain.winner.is_soaked
    low, high = plain.run.gains.total.interval
    limits = [true_limit(PLAIN, trial.config) for trial in plain.trials[:2]]
    assert low < limits[1] / limits[0] < high < 1.2 * low
    assert plain.winner.burst.rps == 2 * plain.winner.throughput_rps


def test_a_pipeline(tmp_path):
    done = tune(PIPELINE.with_keys(budget={"trials": 5}), tmp_path)
    assert story(done).startswith(f"baseline opening {'forecast ' * 3}trials round round ")
    assert (done.winner.bottleneck, knobs(done.winner.config.members["rank"])) == ("rank", (16, 2))
    assert (list(done.winner.stages), done.run.stopped_by) == (["encode", "rank"], "trials")
    assert_best_and_true(done)


def test_an_llm(tmp_path):
    done = tune(LLM, tmp_path, seed=1)
    assert story(done).startswith("baseline opening forecast")
    assert (len(done.trials), done.run.stopped_by) == (6, "converged")
    winner = done.winner
    assert str(winner.config) == "vllm fp8, 64 sequences"
    assert winner.ttft_ms.p90 < 500 and winner.tpot_ms.p90 < 50
    assert winner.output_tokens_per_s == pytest.approx(32 * winner.throughput_rps, rel=0.05)
    assert done.run.search_seconds < 60 * LLM.study().budget.minutes
    assert done.share_of_best(winner) == 1 and done.holds() and not done.holds(1.3)
    tighter = Question(bounds=["ttft_p90_ms=250", "tpot_p90_ms=25"])
    planned = plan_for(done.run, done.trials, tighter).best.throughput
    assert planned.basis == "simulated" and 0.2 < planned.rps / winner.throughput_rps < 0.8


def test_on_a_gpu_instances_take_turns(tmp_path):
    done = tune(MODELS["gpu"], tmp_path)
    assert [trial.timing.contention > 0.8 for trial in done.trials[:3]] == [False, True, False]
    assert knobs(done.winner.config) == (32, 1)
    assert_best_and_true(done)


def test_on_a_gpu_each_variant_opens_in_one_instance(tmp_path):
    done = tune(MODELS["gpu with precisions"], tmp_path)
    assert [knobs(trial.config) for trial in done.trials[1:3]] == [(64, 1), (64, 1)]
    assert done.share_of_best(done.winner) == 1


def test_a_soak_gives_way_to_the_runner_up_rather_than_step_far_below_it(tmp_path):
    done = tune(MODELS["padded"].but(drift=0.1), tmp_path, 10006)
    [gave_way] = [done.trials[d.trial] for d in done.decisions if d.code == "give_way"]
    assert knobs(gave_way.config) == (16, 4) and "missed the target in each soak" in gave_way.reason
    assert knobs(done.winner.config) == (8, 4) and done.winner.is_soaked and done.holds()


def test_another_variant_is_a_rival_ahead_of_faster_configs_of_the_leaders(plain):
    def like_winner(number, share, **changes):
        limit, config = share * plain.winner.limit_rps, plain.winner.config.but(**changes)
        figures = {"limit_rps": limit, "compared_limit_rps": limit, "throughput_rps": 0.9 * limit}
        return plain.winner.but(trial=number, config=config, **figures)

    trials = [plain.trials[0], like_winner(1, 1)]
    trials += [like_winner(n, 0.99, instance_count=n + 1) for n in (2, 3)]
    trials += [like_winner(4, 0.97, precision="int8", instance_count=5)]
    assert [trial.trial for trial in Standings(PLAIN.study(), trials, 600).rivals] == [4, 2]


def test_variants_are_left_out_dropped_or_tuned_and_builds_are_timed_apart(tmp_path):
    done = tune(MODELS["variants"], tmp_path)
    search = "baseline opening opening dropped reference forecast_test converged"
    assert story(done) == f"left_out {search} {PROVED}"
    gains = done.run.gains
    assert (gains.serving.ratio, gains.precision.ratio) == pytest.approx((3.5, 1.6), rel=0.06)
    assert [out.variant.precision for out in done.run.left_out] == ["fp8"]
    assert [(t.config.precision, t.failure) for t in done.trials if t.failure] == [
        ("int8", "quality")
    ]
    assert (done.winner.config.precision, done.run.build_seconds) == ("fp16", 100)
    assert done.run.search_seconds == pytest.approx(done.bench.clock.now() - 100, abs=0.05)
    assert_best_and_true(done)


def test_configs_that_do_not_load_or_that_crash_are_dropped(tmp_path):
    done = tune(MODELS["crashes"], tmp_path)
    assert story(done).endswith(f"converged {PROVED}")
    assert failures(done)[:3] == [((32, 2), "load"), ((16, 2), "load"), ((32, 1), "crash")]
    assert (done.trials[3].cause, done.winner.trial) == ("dead", 4)
    assert_best_and_true(done)


@pytest.mark.parametrize(
    ("fault", "failure"),
    [
        ({"wrong_at_batch": 17}, "batching"),
        ({"error_share": 0.05, "errors_from_batch": 17}, "crash"),
    ],
)
def test_large_batches_that_answer_wrongly_or_often_fail_are_dropped(tmp_path, fault, failure):
    done = tune(PLAIN.but(**fault).with_keys(budget={"trials": 3}), tmp_path)
    assert story(done) == f"baseline forecast dropped forecast trials {PROVED}"
    assert (failures(done), knobs(done.winner.config)) == ([((32, 2), failure)], (16, 2))
    assert done.holds() and done.run.warnings[0].endswith("Do not deploy a config like it")


def test_drift_widens_the_headroom(plain, tmp_path):
    done = tune(PLAIN.but(drift=0.1), tmp_path)
    headrooms = [each.run.conditions.measurement["headroom"] for each in (plain, done)]
    assert headrooms == pytest.approx([0.11, 0.35], abs=0.005)
    [warning] = done.run.warnings
    assert f"safety margin on each throughput was widened to {headrooms[1]:.0%}" in warning
    assert done.winner.config == plain.winner.config and done.holds()


@pytest.mark.parametrize(("minutes", "is_watched"), [(10, True), (3, False)])
def test_drift_that_is_in_doubt_costs_time_or_else_headroom(tmp_path, minutes, is_watched):
    """The machine is steady, and each reading of this model's speed is noisy."""
    done = tune(PLAIN.but(noise=0.1).with_keys(budget={"trials": 2, "minutes": minutes}), tmp_path)
    headroom, warnings = done.run.conditions.measurement["headroom"], " ".join(done.run.warnings)
    assert ("watch" in story(done), headroom < 0.15) == (is_watched, is_watched)
    assert ("too few readings of speed" in warnings) != is_watched and "drifted" not in warnings


def test_a_config_that_suffers_from_its_batch_size_does_not_discredit_its_instances(tmp_path):
    done = tune(MODELS["padded"].but(drift=0.1), tmp_path, seed=10002)
    assert done.trials[2].limit_rps < 50 and knobs(done.trials[2].config) == (16, 4)
    assert knobs(done.winner.config) == (8, 4)


def test_settings_that_gain_only_together_are_found(tmp_path):
    done = tune(MODELS["together"], tmp_path)
    assert list(done.winner.config.settings.values()) == ["1", "1"]
    assert_best_and_true(done)


@pytest.mark.parametrize(
    ("name", "finding"),
    [
        ("stalls", "every 20 s, answering nothing for up to"),
        ("decays", "the model slows with age, by 10% a minute"),
        ("leaks", "its memory grows by 40 MB a minute"),
        ("rare errors", "%), against 0.00% of the baseline's"),
    ],
)
def test_a_soak_names_each_fault_and_no_other(tmp_path, name, finding):
    warnings = " ".join(tune(FAULTY[name].with_keys(budget={"trials": 2}), tmp_path).run.warnings)
    named = [words in warnings for words in ("stalled", "slows", "grows", "requests failed")]
    assert finding in warnings and sum(named) == 1 and "drifted" not in warnings


def test_memory_that_stops_growing_is_no_leak(tmp_path):
    model = FAULTY["leaks"].but(leak_minutes=1).with_keys(budget={"trials": 2})
    done = tune(model, tmp_path)
    assert done.winner.host_memory_mb == 240 and done.run.warnings == ()


def test_a_large_growth_in_memory_is_named_even_if_it_stops(tmp_path):
    model = PLAIN.but(leak_mb_per_minute=400, leak_minutes=1).with_keys(budget={"trials": 2})
    done = tune(model, tmp_path)
    [warning] = done.run.warnings
    assert f"grew by {done.winner.soak.grown_once_mb:.0f} MB in its soak, though not" in warning
    assert 300 < done.winner.soak.grown_once_mb <= 400


def test_one_slow_reading_after_a_soak_is_no_decay(tmp_path, monkeypatch):
    read_speed, halved = finalist.read_speed, []

    def with_a_hiccup(session, speed, pairs=1):
        read = read_speed(session, speed, pairs)
        if halved or session.clock.now() - session.deployment._server.loaded_at < 60:
            return read
        halved.append(read.readings_rps[-1] / 2)
        return read.but(readings_rps=(*speed.readings_rps, *halved))

    monkeypatch.setattr(finalist, "read_speed", with_a_hiccup)
    done = tune(PLAIN.with_keys(budget={"trials": 2}), tmp_path)
    assert halved and done.winner.soak.decay_per_minute is None


@pytest.mark.parametrize(("share", "soak_s"), [(1.02, 0), (1.5, 60)])
def test_past_the_budget_the_baseline_is_soaked_only_if_it_clearly_leads(plain, share, soak_s):
    unproven = {"status": "measured", "soak": None, "throughput_rps": None}
    limit = share * plain.winner.limit_rps
    baseline = plain.winner.but(trial=0, limit_rps=limit, compared_limit_rps=limit, **unproven)
    baseline = baseline.but(config=plain.trials[0].config, host_memory_mb=1)
    standings = Standings(PLAIN.study(), [baseline, plain.winner], seconds_left=-5)
    assert standings.front[0].is_baseline and standings.soak_s(baseline) == soak_s


def test_configs_that_err_more_than_the_target_allows_give_way_to_one_that_does_not(tmp_path):
    target = {"p99_ms": 500, "max_error_rate": 0.001}
    done = tune(FAULTY["rare errors"].with_keys(target=target), tmp_path)
    assert failures(done) == [((32, 2), "errors"), ((16, 2), "errors")]
    assert (knobs(done.winner.config), done.winner.error_rate) == ((8, 2), 0)


def test_nightly_exports_no_winner_that_errs_more_than_the_baseline(tmp_path):
    run = tune(FAULTY["rare errors"].with_keys(budget={"trials": 2}), tmp_path).run
    challenger, reason = nightly.challenge(run, is_deployed=False)
    assert challenger is None and "set target.max_error_rate" in reason


def test_errors_within_the_stated_rate_are_no_crash(tmp_path):
    keys = {"target": {"p90_ms": 500, "max_error_rate": 0.06}, "budget": {"trials": 2}}
    done = tune(PLAIN.but(error_share=0.04).with_keys(**keys), tmp_path)
    assert not failures(done) and done.winner.error_rate == pytest.approx(0.04, abs=0.01)


@pytest.fixture(scope="module")
def stalling(plain, tmp_path_factory):
    """Give a run of new weights that are quicker than the deployed ones, but stall."""
    model = FAULTY["stalls"].slowed(0.7).with_keys(budget={"trials": 2})
    return tune(model, tmp_path_factory.mktemp("stalling"), deployed=plain)


def test_a_limit_that_does_not_last_gives_no_gain(stalling):
    run = stalling.run
    assert (stalling.winner.gain, run.gains.total, run.gains.over_deployed) == (None, None, None)
    assert gain_facts(run)["gain"].endswith("the winner did not keep up its speed in a long test")
    found = explain(run, stalling.trials, stalling.decisions)
    assert found.limited_by == "soak" and "every 20 s" in found.limit


def test_a_challenger_that_proved_less_is_not_exported_and_is_a_regression(stalling, plain):
    run = stalling.run
    assert stalling.winner.limit_rps > run.deployed.limit_rps
    assert stalling.winner.throughput_rps < 0.9 * run.deployed.throughput_rps
    assert nightly.challenge(run, is_deployed=True)[0] is None
    assert compare_runs(run, plain.run).outcome == "worse"


def test_soaks_that_miss_past_the_budget_are_named(tmp_path):
    run = tune(FAULTY["stalls"].with_keys(budget={"minutes": 3}), tmp_path).run
    [over_s] = re.findall(r"it ran (\d+) s past its budget", " ".join(run.warnings))
    assert int(over_s) == pytest.approx(run.search_seconds - 180, abs=15)


@pytest.mark.parametrize("has_worked", [False, True])
def test_a_remembered_crash_is_named_unless_the_config_has_also_worked(tmp_path, has_worked):
    model = PLAIN.with_keys(budget={"trials": 2, "rounds": 0, "soak_seconds": 0})
    if has_worked:
        tune(model, tmp_path)
    assert failures(tune(model.but(crash_at_batch=17), tmp_path)) == [((32, 2), "crash")]
    done = tune(model, tmp_path)
    assert (knobs(done.winner.config) == (32, 2)) == has_worked
    assert any("pass --fresh" in words for words in done.run.warnings) != has_worked


def test_a_short_budget_ends_the_search_in_time_for_the_proof(tmp_path):
    done = tune(PLAIN.with_keys(budget={"minutes": 3}), tmp_path)
    assert (done.run.stopped_by, done.run.untried) == ("minutes", ())
    assert done.run.search_seconds <= 180 and done.winner.is_soaked and done.holds()


@pytest.mark.parametrize("rows", [200, 4000])
def test_a_budget_that_is_too_short_says_first_what_the_run_will_take(tmp_path, rows):
    done = tune(PLAIN.but(scored_rows=rows).with_keys(budget={"minutes": 1}), tmp_path)
    first = done.decisions[0]
    assert first.code == "over_budget"
    assert done.run.search_seconds == pytest.approx(first.figures["least_s"], rel=0.25)


def test_time_is_kept_for_the_checks_under_batching(tmp_path):
    done = tune(MODELS["wide"].but(scored_rows=3000).with_keys(budget={"minutes": 10}), tmp_path)
    assert done.run.search_seconds <= 600 and done.winner.quality.batched.rows == 3000


def test_time_that_was_added_to_a_budget_is_taken_back_if_it_is_not_needed(plain):
    budget = Budget(PLAIN.with_keys(budget={"minutes": 0.1}).study(0), plain.bench.clock)
    assert budget.make_room(scoring_s=1, load_s=100, row_s=0, has_variants=False)
    assert budget.left() > 600
    budget.take_back_room(plain.trials)
    assert 6 < budget.left() < 60


def test_a_changed_target_starts_from_what_the_store_knows(tmp_path):
    first = tune(MODELS["variants"], tmp_path)
    again = tune(MODELS["variants"].with_keys(target={"p99_ms": 400}), tmp_path, seed=1)
    assert story(again).startswith("left_out warm_start baseline forecast")
    assert len(again.trials) < len(first.trials) and not failures(again)  # int8 is not tried again
    assert again.winner.quality.from_run is None and again.winner.is_soaked
    assert_best_and_true(again)


@pytest.mark.parametrize("failure", ["crash", "quality", "batching"])
def test_other_requests_of_the_same_shapes_keep_the_timings_and_not_the_failures(plain, failure):
    workload = plain.run.conditions.workload | {"hash": "another", "rows": 7}
    now = plain.run.but(conditions=plain.run.conditions.but(workload=workload))
    trials = [*plain.trials[:2], plain.trials[2].but(quality=Quality()).failed(failure, "no")]
    for run, crashes in ((plain.run, 1), (now, 0)):
        warm = warm_start(run, [(plain.run, trials)], lambda _: True, None)
        assert (len(warm.measured), len(warm.failed)) == (2, crashes)


def test_other_weights_start_cold(tmp_path):
    tune(PLAIN.with_keys(budget={"trials": 2}), tmp_path)
    assert "warm_start" not in story(
        tune(PLAIN.slowed(2).with_keys(budget={"trials": 2}), tmp_path)
    )


def test_the_explanation(plain):
    found = explain(plain.run, plain.trials, plain.decisions)
    assert "took turns with its rivals for 2 rounds" in " ".join(found.winner)
    assert (found.limited_by, list(found.rivals)) == ("compute", [0, 2, 3])
    assert "of the winner's rate" in found.rivals[2] and "in a brief test" in found.rivals[2]
    [skipped] = found.skipped
    assert "the best (onnxruntime fp32, batch" in skipped and "% of the speed needed" in skipped


def test_under_a_tight_target_the_limit_is_put_down_to_queueing(tmp_path):
    done = tune(PLAIN.with_keys(target={"p99_ms": 170}, budget={"trials": 2}), tmp_path)
    assert explain(done.run, done.trials, done.decisions).limited_by == "queueing"


def test_nothing_meets_the_target(tmp_path):
    done = tune(PLAIN.with_keys(target={"p99_ms": 20}), tmp_path)
    assert story(done) == "baseline dropped opening dropped converged no_winner"
    assert failures(done) == [((8, 1), "target"), ((4, 2), "target")]
    assert done.run.front == () and "raise target.p99_ms" in done.run.nearest_miss.relax


class Interrupting(Progress):
    def began(self, status):
        if status.trial.trial == 2:
            raise KeyboardInterrupt


def test_an_interrupted_run_carries_on_with_its_trials_and_its_time(plain, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        tune(PLAIN, tmp_path, progress=Interrupting())
    with Home(tmp_path).store() as store:
        [stopped] = store.runs()
        before = store.trials(stopped)
    assert stopped.status == "interrupted"
    # The same seed gives the very same probes.
    assert [t.probes for t in before] == [t.probes[:1] for t in plain.trials[:2]]

    done = tune(PLAIN, tmp_path)
    search = "baseline forecast forecast_test taken_over forecast_test converged"
    assert story(done) == f"{search} {PROVED}"
    assert [t.config for t in done.trials] == [t.config for t in plain.trials]
    assert (done.run.run, done.winner.probes[0]) == (1, before[1].probes[0])
    spent = stopped.search_seconds + done.bench.clock.now()
    assert done.run.search_seconds == pytest.approx(spent, abs=0.1)


@pytest.fixture
def next_night(plain, plain_folder, tmp_path, monkeypatch):
    """Give a function that runs a night after the plain run, whose winner has been exported."""
    home = Home(shutil.copytree(plain_folder, tmp_path / "home"))
    with home.store() as store:
        store.note_export(plain.run, plain.winner, tmp_path / "m", canary=False)
    (tmp_path / "m").mkdir()
    measured = plain.winner.model_dump(mode="json", exclude={"artifact", "timing"})
    manifest = {"study": plain.run.study, "run": plain.run.run, "measured": measured}
    (tmp_path / "m" / "autotune-manifest.json").write_text(json.dumps(manifest))
    study = write_study(tmp_path / "s.yaml", model="m", **PLAIN.keys)

    def night_of(model):
        model = model.with_keys(budget={"trials": 2})
        monkeypatch.setattr(nightly, "tune", lambda *_: tune(model, home.folder, 1, plain).run)
        monkeypatch.setattr(nightly, "report", lambda *_: None)
        [night] = nightly.nightly(
            [study],
            nightly.NightlyOptions(
                home, lambda: nullcontext(Progress()), (), None, ExportOptions(), None, print
            ),
        )
        return night

    return night_of


def test_an_unchanged_model_is_the_same_and_is_kept(next_night):
    night = next_night(PLAIN)
    assert (night.comparison.outcome, night.comparison.changes) == ("same", ())
    assert (night.action, night.exit_code, night.challenger) == ("kept", 0, None)
    assert night.reason == "the deployed config is still the best"
    assert night.run.deployed == night.run.front[0].but(burst=None, gain=None)


def test_a_slowed_model_is_a_regression_and_loses_to_the_deployed_one(next_night, plain):
    night = next_night(PLAIN.slowed(1.15))
    assert night.comparison.outcome == "worse"
    assert [change.key for change in night.comparison.changes] == ["model.hash"]
    assert (night.action, night.exit_code, night.challenger) == ("kept", 4, None)
    assert night.reason.startswith("trial 1 loses to the deployed model on throughput, at 0.8")
    [throughput] = [each for each in night.comparison.differences if each.gain]
    measured = night.run.gains.over_deployed
    assert throughput.gain.ratio == measured.ratio and throughput.gain.interval[1] < 1
    assert throughput.gain.interval == pytest.approx(measured.interval, abs=0.002)
    deployed = night.run.deployed
    assert (deployed.trial, deployed.status) == (DEPLOYED, "confirmed")
    assert deployed.limit_rps == pytest.approx(true_limit(PLAIN, plain.winner.config), rel=0.05)


@pytest.mark.parametrize(
    ("winners", "twins", "outcome"),
    [
        ((0.7, 0.9, 1.15), (0.8, 0.85, 0.9), "worse"),
        ((0.7, 0.9, 1.15), (0.8, 0.9, 1.01), "same"),
        ((0.95, 1.0, 1.05), (0.8, 0.85, 0.9), "same"),  # other knobs make up for the fall
    ],
)
def test_a_fall_at_the_deployed_knobs_settles_a_doubtful_night(plain, winners, twins, outcome):
    ours, twin = (Gain(ratio=r, interval=(a, b), rounds=2) for a, r, b in (winners, twins))
    tonight = plain.run.but(
        run=2,
        deployed=plain.winner.but(trial=DEPLOYED),
        deployed_from=(1, plain.winner.trial),
        gains=plain.run.gains.but(over_deployed=ours, twin_over_deployed=twin),
    )
    assert compare_runs(tonight, plain.run).outcome == outcome


def test_a_twin_is_set_against_last_nights_twin_and_not_its_winner(plain):
    def night(number, *winner):
        ours, twin = (
            Gain(ratio=r, interval=(a, b), rounds=2) for a, r, b in (winner, (0.97, 1, 1.03))
        )
        gains = plain.run.gains.but(over_deployed=ours, twin_over_deployed=twin)
        deployed = plain.winner.but(trial=DEPLOYED)
        return plain.run.but(run=number, deployed=deployed, deployed_from=(1, 1), gains=gains)

    assert compare_runs(night(3, 0.99, 1.1, 1.22), night(2, 1.04, 1.12, 1.2)).outcome == "same"
