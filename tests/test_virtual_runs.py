"""Whole runs on the virtual bench. They are deterministic, so each decision is asserted exactly."""

import shutil
from contextlib import nullcontext
from itertools import groupby

import pytest

from autotune.measure.confirm import confirming_probe
from autotune.measure.drift import widened
from autotune.ops.home import Home
from autotune.records import DEPLOYED
from autotune.tuning.progress import Progress
from autotune.workflows import nightly
from autotune.workflows.export import ExportOptions
from tests.models import write_study
from tests.virtual.catalogue import LLM, MODELS, PIPELINE, PLAIN
from tests.virtual.runs import tune
from tests.virtual.truth import true_limit

CONFIRMED = "confirm below_limit"


def story(done):
    """Return a run's decision codes in order, less those of each limit's search. Check first that
    each decision prints, and that the phases came in their order."""
    assert all(str(decision) in decision.line for decision in done.decisions)
    phases = (decision.phase.replace("limit", "search") for decision in done.decisions)
    order = [phase for phase, _ in groupby(phases)]
    assert order == [phase for phase in ("build", "search", "confirm", "finish") if phase in order]
    return " ".join(decision.code for decision in done.decisions if decision.phase != "limit")


def knobs(config):
    return config.max_batch_size, config.instance_count


def failures(done):
    return [(knobs(trial.config), trial.failure) for trial in done.trials if not trial.feasible]


def assert_best_and_true(done):
    """The winner is the best that there is, and its throughput holds with little to spare."""
    assert done.share_of_best(done.winner) == pytest.approx(1, abs=0.005)
    assert done.holds() and not done.holds(1.2)


@pytest.fixture(autouse=True)
def no_dashboard(monkeypatch):
    """Skip the copy for optuna-dashboard, which is a third of a run's time. `plain` makes it."""
    monkeypatch.setattr("autotune.store.dashboard.mirror", lambda *_: None)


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
            (1, CONFIRMED),
            (0, CONFIRMED),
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
        assert trial.limit_rps == pytest.approx(true_limit(PLAIN, trial.config), rel=0.05)
    assert plain.run.search_seconds == round(plain.bench.clock.now(), 1)
    assert plain.winner.burst.rps == 2 * plain.winner.throughput_rps


def test_a_pipeline(tmp_path):
    done = tune(PIPELINE.with_keys(budget={"trials": 5}), tmp_path)
    confirmations = f"{CONFIRMED} {CONFIRMED} step_down {CONFIRMED}"
    assert story(done) == f"baseline {'climb ' * 4}trials {confirmations} winner"
    assert (done.winner.bottleneck, knobs(done.winner.config.members["rank"])) == ("rank", (16, 2))
    assert (list(done.winner.stages), done.run.stopped_by) == (["encode", "rank"], "trials")
    assert_best_and_true(done)


def test_an_llm(tmp_path):
    done = tune(LLM, tmp_path)
    confirmations = f"{CONFIRMED} {CONFIRMED} step_down step_down {CONFIRMED} step_down {CONFIRMED}"
    assert story(done) == f"baseline {'climb ' * 6}converged {confirmations} winner"
    winner = done.winner
    assert str(winner.config) == "vllm fp8, 64 sequences"
    assert winner.ttft_ms.p90 < 500 and winner.tpot_ms.p90 < 50
    assert winner.output_tokens_per_s == pytest.approx(32 * winner.throughput_rps, rel=0.05)
    assert done.run.search_seconds < 60 * LLM.study().budget.minutes
    assert_best_and_true(done)


def test_on_a_gpu_instances_take_turns_and_the_winner_holds_its_rate_for_a_minute(tmp_path):
    done = tune(MODELS["gpu"], tmp_path)
    assert [trial.timing.contention > 0.8 for trial in done.trials[:3]] == [False, True, False]
    assert knobs(done.winner.config) == (32, 1) and confirming_probe(done.winner).seconds >= 60
    assert_best_and_true(done)


def test_variants_are_left_out_dropped_or_tuned_and_builds_are_timed_apart(tmp_path):
    done = tune(MODELS["variants"], tmp_path)
    search = "baseline opening opening dropped forecast_test forecast_test converged"
    assert story(done) == f"left_out {search} {CONFIRMED} {CONFIRMED} winner"
    assert [out.variant.precision for out in done.run.left_out] == ["fp8"]
    assert [(t.config.precision, t.failure) for t in done.trials if t.failure] == [
        ("int8", "quality")
    ]
    assert (done.winner.config.precision, done.run.build_seconds) == ("fp16", 100)
    assert done.run.search_seconds == pytest.approx(done.bench.clock.now() - 100, abs=0.05)
    assert_best_and_true(done)


def test_configs_that_do_not_load_or_that_crash_are_dropped(tmp_path):
    done = tune(MODELS["crashes"], tmp_path)
    search = f"baseline {'forecast dropped ' * 4}forecast forecast_test converged"
    assert story(done) == f"{search} {CONFIRMED} {CONFIRMED} winner"
    loads = [((batch, 2), "load") for batch in (32, 16, 8)]
    assert failures(done) == [*loads, ((32, 1), "crash")]
    assert (done.trials[4].cause, knobs(done.winner.config)) == ("dead", (16, 1))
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
    assert (
        story(done) == f"baseline forecast dropped forecast trials {CONFIRMED} {CONFIRMED} winner"
    )
    assert (failures(done), knobs(done.winner.config)) == ([((32, 2), failure)], (16, 2))
    assert done.holds() and done.run.warnings[0].endswith("Do not deploy its like")


def test_drift_widens_the_headroom(plain, tmp_path):
    done = tune(MODELS["drifting"], tmp_path)
    headrooms = [each.run.conditions.measurement["headroom"] for each in (plain, done)]
    assert headrooms == pytest.approx([0.08, widened(0.08, done.run.drift)])
    [warning] = done.run.warnings
    assert "by about 5% between probes, so headroom was widened to about 11%" in warning
    assert done.winner.config == plain.winner.config


def test_frequent_stalls_make_it_step_down_to_a_rate_that_holds(tmp_path):
    model = PLAIN.but(stall_every_s=3, stall_ms=250).with_keys(budget={"trials": 2})
    done = tune(model, tmp_path)
    confirmations = f"{CONFIRMED} {'step_down ' * 3}{CONFIRMED} revised {CONFIRMED}"
    assert story(done) == f"baseline forecast trials {confirmations} winner"
    assert done.holds() and done.winner.throughput_rps < 0.7 * true_limit(PLAIN, done.winner.config)


def test_a_short_budget_ends_the_search_in_time_to_confirm(tmp_path):
    done = tune(PLAIN.with_keys(budget={"minutes": 2}), tmp_path)
    assert story(done) == f"baseline forecast forecast_test minutes {CONFIRMED} {CONFIRMED} winner"
    assert (done.run.stopped_by, round(done.bench.clock.now())) == ("minutes", 110)
    assert done.winner.burst is None and done.holds()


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
    assert story(done) == f"{search} {CONFIRMED} revised {CONFIRMED} winner"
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
    assert night.run.deployed == night.run.front[0].but(burst=None)


def test_a_slowed_model_is_a_regression_and_loses_to_the_deployed_one(next_night, plain):
    night = next_night(PLAIN.slowed(1.15))
    assert night.comparison.outcome == "worse"
    assert [change.key for change in night.comparison.changes] == ["model.hash"]
    assert (night.action, night.exit_code, night.challenger) == ("kept", 4, None)
    assert night.reason.startswith("trial 1 loses to the deployed model on throughput")
    deployed = night.run.deployed
    assert (deployed.trial, deployed.status) == (DEPLOYED, "confirmed")
    assert deployed.limit_rps == pytest.approx(true_limit(PLAIN, plain.winner.config), rel=0.05)
