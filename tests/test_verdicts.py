"""Intervals, and all else that keeps a worse variant from passing."""

import tracemalloc

import numpy as np
import pytest
from scipy.stats import binomtest

from autotune.errors import BadInput
from autotune.model.signature import Tensor
from autotune.quality.movement import movement, verdict_of
from autotune.quality.outputs import BadOutputs, gather
from autotune.quality.spool import Spool
from autotune.quality.verdict import more_rows_may_decide
from scripts.benchmarks import verdicts
from tests.judging import answers, assessed, judge_of, rows_of

RANDOM = np.random.default_rng(0)


def classified(rows, lost, gained=0, **more):
    """A classifier that is right in nine rows of ten, and its variant."""
    truth, wrong = np.arange(rows) // 10 % 2, np.arange(rows) % 10 == 9
    baseline = truth ^ wrong
    ours, random = baseline.copy(), np.random.default_rng(0)
    ours[random.permutation(np.flatnonzero(~wrong))[:lost]] ^= 1
    ours[random.permutation(np.flatnonzero(wrong))[:gained]] ^= 1
    return assessed("accuracy", ours, baseline, truth, **{"max_drop": 0.01} | more)


def test_verdicts():
    assert classified(5000, lost=20, gained=10).verdict == "pass"
    assert classified(5000, lost=70, gained=10).verdict == "fail"
    assert classified(5000, lost=58, gained=10, max_drop="1%").verdict == "fail"
    doubtful = classified(1000, lost=15, gained=10)
    assert (doubtful.verdict, doubtful.delta) == ("inconclusive", pytest.approx(-0.005))
    times = doubtful.rows_to_decide // 1000 + 1
    assert classified(1000 * times, lost=15 * times, gained=10 * times).verdict == "pass"
    assert classified(1000 * (times - 2), 15 * (times - 2), 10 * (times - 2)).verdict != "pass"


@pytest.mark.parametrize(("rows", "lost"), [(20, 0), (100, 0), (100, 3), (3000, 40)])
def test_where_answers_are_only_lost_the_interval_is_wilsons(rows, lost):
    baseline = np.arange(rows) % 7
    found = assessed("agreement", baseline + (np.arange(rows) < lost), baseline)
    wilson = binomtest(lost, rows).proportion_ci(method="wilson")
    assert found.interval == pytest.approx((-wilson.high, -wilson.low), abs=1e-9)


def test_equal_answers_on_a_few_rows_prove_nothing_unless_the_variant_is_the_baselines():
    few = classified(100, lost=0)
    assert (few.delta, few.verdict, few.independent_rows) == (0, "inconclusive", 100)
    assert few.missable_share == pytest.approx(1 / 31.6, rel=0.01) and more_rows_may_decide(few)
    baseline = answers(np.arange(20) % 3)
    exact = judge_of("agreement", baseline).assess(baseline, baseline, is_exact=True)
    assert (exact.verdict, exact.interval, exact.missable_share) == ("pass", (0, 0), None)


@pytest.mark.parametrize(
    ("fields", "independent"),
    [
        ({"inputs": np.arange(1000) % 50}, 50),
        ({"groups": np.arange(1000) // 10}, 100),
        ({"sequences": np.arange(1000) // 10, "inputs": np.arange(1000) // 2}, 100),
        ({"groups": np.arange(1000) // 10, "inputs": np.arange(1000) % 200}, 20),
        ({"inputs": np.minimum(np.arange(1000), 500)}, 4),  # one row is half of the score
    ],
)
def test_rows_that_stand_or_fall_together_count_once(fields, independent):
    assert classified(1000, lost=0).verdict == "pass"
    classes = np.arange(1000) % 7
    found = assessed("agreement", classes, classes, rows=rows_of(1000, **fields))
    assert (found.verdict, found.independent_rows) == ("inconclusive", independent)


def test_a_close_cosine_passes_once_a_ruined_row_would_have_shown():
    baseline = RANDOM.normal(size=(160, 64))
    ours = baseline + RANDOM.normal(0, 0.02, baseline.shape)
    found = assessed("cosine", ours, baseline)
    assert found.verdict == "pass" and found.score == pytest.approx(0.9998, abs=2e-5)
    assert -3e-4 < found.interval[0] < found.interval[1] <= 0
    assert found.outputs["y"].drift == pytest.approx(0.02, rel=0.05)
    assert found.flipped_share == np.mean(ours.argmax(1) != baseline.argmax(1)) > 0
    few = assessed("cosine", ours[:100], baseline[:100])
    assert (few.verdict, few.rows_to_decide) == ("inconclusive", 160)


@pytest.mark.parametrize("name", ["mae", "rmse"])
def test_an_unbounded_error_needs_the_rows_that_would_show_a_rare_fault(name):
    truth = RANDOM.normal(size=(3000, 1))
    baseline = truth + RANDOM.normal(0, 0.1, truth.shape)
    few, many = (assessed(name, baseline[:n], baseline[:n], truth[:n]) for n in (300, 3000))
    assert (few.verdict, few.rows_to_decide, many.verdict) == ("inconclusive", 1608, "pass")
    assert many.missable_share == pytest.approx(1 / 932, rel=0.01)
    assert assessed(name, baseline + 0.1, baseline, truth).verdict == "fail"


def test_the_interval_covers_the_true_delta_95_times_in_100():
    random, covered, truth = np.random.default_rng(1), 0, np.arange(1000) % 2
    judge = judge_of("accuracy", truth, truth)
    for _ in range(200):
        baseline = truth ^ (random.random(1000) < 0.2)
        ours = baseline ^ (random.random(1000) < 0.03)
        low, high = judge.assess(answers(ours), answers(baseline)).interval
        covered += low <= 0.03 * (0.2 - 0.8) <= high
    assert 186 <= covered <= 199


@pytest.mark.slow
@pytest.mark.parametrize("name", verdicts.TASKS)
def test_at_twice_the_bar_a_variant_does_not_pass_and_a_sound_one_does(name):
    simulation = verdicts.Simulation(name, population=4000)
    passed = [simulation.pass_rate(kind, rows, 8) for kind in verdicts.FAULTS for rows in (50, 500)]
    assert max(passed) == 0 and simulation.pass_rate("sound", 3000, 3) == 1


@pytest.mark.parametrize(("positives", "verdict"), [(10, "fail"), (2, "inconclusive")])
@pytest.mark.parametrize("name", ["accuracy", "agreement"])
def test_a_class_that_collapses_does_not_pass(name, positives, verdict):
    truth = (np.arange(4000) < positives).astype(int)
    baseline = np.where(truth, 0.9, 0.1)[:, None]
    found = assessed(name, 0 * baseline + 0.01, baseline, truth, classes=["fine", "fraud"])
    assert found.interval[0] > -found.max_drop and found.verdict == verdict
    assert found.cause == f"it finds 0 of the class 'fraud', where the baseline finds {positives}"


def test_chance_losses_among_many_small_classes_are_no_collapse():
    truth, named = np.arange(5000) % 1000, 0
    judge = judge_of("accuracy", truth, truth)
    for seed in range(20):
        random = np.random.default_rng(seed)
        sure = random.random(5000) < 0.75
        ours, baseline = (truth + ~(sure ^ (random.random(5000) < 0.015)) for _ in range(2))
        named += bool(judge.assess(answers(ours), answers(baseline)).collapsed)
    assert named <= 2


@pytest.mark.parametrize(("share", "verdict"), [(1, "fail"), (0.05, "inconclusive"), (0, "pass")])
def test_an_output_that_the_metric_does_not_read_is_checked(share, verdict):
    baseline = {"y": RANDOM.normal(size=(500, 4)), "boxes": RANDOM.normal(size=(500, 4))}
    ours = baseline | {"boxes": baseline["boxes"] * 1.01 * (np.arange(500) >= 500 * share)[:, None]}
    found = assessed("cosine", ours, baseline)
    assert (found.verdict, found.outputs["boxes"].verdict) == (verdict, verdict)
    assert verdict == "pass" or ("'boxes'" in found.cause and not more_rows_may_decide(found))
    assert assessed("cosine", ours, baseline, ignore_outputs="boxes").verdict == "pass"


def masks(*sizes):
    return (np.arange(100) < np.array(sizes)[:, None]).astype(np.uint8)


@pytest.mark.parametrize(
    ("baseline", "ours", "verdict"),
    [
        (np.full((4, 1000), 100, np.float16), lambda rows: -rows, "fail"),
        (np.full((4, 1000), 100, np.float16), lambda rows: rows + 1, "pass"),
        (500 + RANDOM.normal(0, 20, (50, 4)), lambda rows: np.roll(rows, 1, 0), "fail"),
        (np.where(np.arange(900) < 4, 0.9, 0.001)[:, None], lambda rows: 0 * rows, "fail"),
        (np.where(np.arange(900) < 90, 0.9, 0.001)[:, None], lambda rows: rows + 0.002, "pass"),
        (masks(8, 16, 4), lambda rows: masks(16, 4, 8), "fail"),
        (masks(8, 16, 4), lambda rows: masks(9, 15, 4), "pass"),
        (np.array([[b"a"], [b"b"]], object), lambda rows: rows[::-1], "fail"),
        (answers([np.ones(2), np.ones(3)]).outputs["y"], lambda rows: rows[::-1], "fail"),
    ],
)
def test_what_counts_as_an_output_that_moved(baseline, ours, verdict):
    assert verdict_of(movement(ours(baseline), baseline)) == verdict
    assert movement(baseline, baseline).moved_share == 0


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        ({"y": np.array([[np.nan, 1]])}, "NaN in 1 of 1"),
        ({"y": np.array([[np.inf, 1]])}, "infinity"),
        ({"y": np.ones((1, 3))}, "baseline's shape"),
        ({"y": np.ones((2, 2))}, r"shape \[2, 2\]"),
        ({}, "missing"),
    ],
)
def test_malformed_outputs(answer, words):
    with pytest.raises(BadOutputs, match=words):
        gather([answer], [Tensor("y", "FP32", (1, -1))], {"y": np.ones((1, 1, 2))})


def test_outputs_far_larger_than_a_block_are_scored_in_the_memory_of_a_few(monkeypatch):
    monkeypatch.setattr("autotune.quality.spool.BLOCK_BYTES", 2**18)
    random, spools, labels = np.random.default_rng(0), (Spool(), Spool()), np.arange(5000) % 2
    for _ in range(50):
        scores = random.random((100, 2000), np.float32)
        for spool, right in zip(spools, (90, 100), strict=True):
            scores[range(100), labels[:100]] = np.where(np.arange(100) < right, 2, -1)
            spool.add({"y": scores})
    ours, theirs = (spool.outputs["y"] for spool in spools)
    tracemalloc.start()
    found = assessed("accuracy", ours, theirs, labels)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (found.score, found.verdict) == (0.9, "fail") and peak < ours.nbytes / 8


@pytest.mark.parametrize("value", [1.5, b"text"])
def test_outputs_that_come_to_differ_in_shape_are_all_kept(value):
    spool = Spool()
    for shape in ((2, 3), (1, 3), (1, 0), (1, 5)):
        spool.add({"y": np.full(shape, value, object if value == b"text" else float)})
        assert len(spool.outputs["y"]) == spool.count
    assert [row.tolist() for row in spool.outputs["y"]] == [[value] * n for n in (3, 3, 3, 0, 5)]


@pytest.mark.parametrize(("kept", "verdict"), [(0, "fail"), (4, "inconclusive")])
def test_a_class_whose_rows_are_repeats_still_collapses(kept, verdict):
    truth = (np.arange(2000) < 16).astype(int)
    inputs = np.where(truth, np.arange(2000) < 4, np.arange(2000))  # two rows, of 4 and 12 copies
    baseline = np.where(truth, 0.9, 0.1)[:, None]
    ours = np.where(np.arange(2000)[:, None] < kept, baseline, 0.01)
    [lost] = assessed("accuracy", ours, baseline, truth, rows=rows_of(2000, inputs)).collapsed
    assert (lost.label, lost.verdict) == ("1", verdict)


BOXES = np.c_[RANDOM.uniform(200, 400, (500, 4)), RANDOM.random(500)]
FLAGS = (np.arange(500) < 9).astype(int)[:, None]
IDS = RANDOM.integers(10, 1000, (500, 10))


@pytest.mark.parametrize(
    ("baseline", "ours", "verdict"),
    [
        (BOXES, BOXES * [1, 1, 1, 1, 0], "fail"),
        (BOXES, np.c_[BOXES[:, :4], np.roll(BOXES[:, 4], 1)], "fail"),
        (BOXES.reshape(100, 5, 5), BOXES.reshape(100, 5, 5) * [1, 1, 1, 1, 0], "fail"),
        (BOXES, BOXES * RANDOM.normal(1, 0.01, BOXES.shape), "pass"),
        (FLAGS, 0 * FLAGS, "fail"),
        (FLAGS, np.roll(FLAGS, 1), "pass"),
        (IDS, np.where(np.arange(10) < 2, 7, IDS), "inconclusive"),
    ],
)
def test_a_small_part_of_an_output_is_not_hidden_by_the_rest(baseline, ours, verdict):
    assert verdict_of(movement(ours, baseline)) == verdict


def test_a_constant_fails_where_the_bar_would_admit_it():
    rare = np.where(np.arange(2000)[:, None] % 200, [0.9, 0.1], [0.1, 0.9])
    for baseline in (rare, RANDOM.normal(1, 0.1, (500, 32))):
        found = assessed("cosine", 0 * baseline + baseline.mean(axis=0), baseline)
        assert found.delta > -0.01 and found.verdict == "fail" and "constant" in found.cause
        rounded = baseline + RANDOM.normal(0, 0.005, baseline.shape)
        assert assessed("cosine", rounded, baseline).verdict == "pass"


@pytest.mark.parametrize("name", ["cosine", "roc_auc"])
def test_a_change_of_scale_that_the_metric_cannot_see_is_a_doubt(name):
    truth = np.arange(2000) % 2
    scores = (0.3 + 0.4 * truth + RANDOM.uniform(-0.25, 0.25, 2000))[:, None]
    baseline, labels = (np.c_[1 - scores, scores], None) if name == "cosine" else (scores, truth)
    found = assessed(name, baseline / 100, baseline, labels)
    assert found.verdict == "inconclusive" and f"{name} cannot see" in found.cause
    assert assessed(name, baseline / 100, baseline, labels, ignore_outputs="y").verdict == "pass"


def test_boxes_that_all_fall_below_the_threshold_are_lost():
    baseline = np.zeros((600, 1, 6)) + np.array([0, 0, 40, 40, 0, 0])
    baseline[..., 4] = RANDOM.uniform(0.26, 0.48, (600, 1))
    assert assessed("matched_boxes", baseline * [1, 1, 1, 1, 0.5, 1], baseline).score == 0


@pytest.mark.parametrize(
    ("code", "labelled", "words"),
    [
        ("def f(ours, theirs): return abs(ours - theirs).mean()", False, "higher_is_better"),
        ("def f(all_outputs): return (all_outputs['y'].argmax(1) == 0).mean()", True, "constant"),
    ],
)
def test_a_function_that_a_constant_would_win_is_refused(tmp_path, code, labelled, words):
    (tmp_path / "m.py").write_text(code)
    with pytest.raises(BadInput, match=words):
        judge_of(
            "m.py:f",
            np.eye(4)[np.arange(200) % 4],
            np.zeros(200) if labelled else None,
            folder=tmp_path,
        )
