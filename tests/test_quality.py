"""The metrics of classes and quantities, how labels are read, and what a baseline must show."""

import numpy as np
import pytest
from sklearn import metrics as sk

from autotune.errors import BadInput
from autotune.quality.metrics import find_metric
from tests.judging import answers, assessed, judge_of, scored

RANDOM = np.random.default_rng(0)
LABELS = RANDOM.integers(0, 5, 300)
SCORES = np.exp(RANDOM.normal(size=(300, 5)) + 2 * np.eye(5)[LABELS])
SCORES /= SCORES.sum(axis=1, keepdims=True)
BINARY, ONE = (LABELS == 0).astype(int), SCORES[:, :1]
EVEN = RANDOM.integers(0, 2, 400)
LOGITS = ((2 * EVEN - 1) * 6 + RANDOM.normal(0, 3, 400))[:, None]
RIGHT = sk.accuracy_score(EVEN, LOGITS > 0)


def words(condition, yes, no):
    return np.where(condition, yes, no).astype(object)


@pytest.mark.parametrize(
    ("name", "outputs", "truth", "expected"),
    [
        ("accuracy", SCORES, LABELS, sk.accuracy_score(LABELS, SCORES.argmax(1))),
        ("accuracy", ONE, BINARY, sk.accuracy_score(BINARY, ONE > 0.5)),
        ("accuracy", np.array([[1], [2], [4]]), np.array([1, 4, 4]), 2 / 3),
        ("accuracy", np.array([[b"a"], [b"b"]], object), np.array(["a", "c"]), 0.5),
        ("accuracy", np.array([[0, 1], [1, 1]]), np.array([[0, 1], [1, 0]]), 0.75),
        ("Top-2", SCORES, LABELS, sk.top_k_accuracy_score(LABELS, SCORES, k=2)),
        ("f1", SCORES, LABELS, sk.f1_score(LABELS, SCORES.argmax(1), average="macro")),
        ("f1", SCORES, LABELS % 4, sk.f1_score(LABELS % 4, SCORES.argmax(1), average="macro")),
        ("f1", ONE, BINARY, sk.f1_score(BINARY, ONE > 0.5)),
        ("roc_auc", SCORES, LABELS, sk.roc_auc_score(LABELS, SCORES, multi_class="ovr")),
        (
            "roc_auc",
            np.log(SCORES) + RANDOM.normal(size=(300, 1)),
            LABELS,
            sk.roc_auc_score(LABELS, SCORES, multi_class="ovr"),
        ),
        ("roc_auc", ONE, BINARY, sk.roc_auc_score(BINARY, ONE)),
        ("mae", np.array([[1.0], [5.0]]), np.array([2, 2]), 2),
        ("rmse", np.array([[1.0], [9.0]]), np.array([2, 2]), 5),
    ],
)
def test_metrics(name, outputs, truth, expected):
    assert scored(name, outputs, truth) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "ours", "baseline", "expected"),
    [
        ("agreement", np.array([[1.0, 2], [3, 1]]), np.array([[0.0, 9], [0, 9]]), 0.5),
        ("agreement", [np.array([1, 2]), np.array([3])], [np.array([1, 2]), np.array([3, 4])], 0.5),
        (
            "cosine",
            np.array([[1.0, 0], [0, 0], [2, 2]]),
            np.array([[0.0, 1], [0, 0], [1, 1]]),
            2 / 3,
        ),
        ("cosine", [np.eye(2), np.eye(2)[:1]], [np.eye(2), np.eye(2)[1:]], 2 / 3),
        ("cosine", [np.eye(2), np.eye(2)], [np.eye(2), np.eye(2)[1:]], 2 / 3),
    ],
)
def test_metrics_against_the_baseline(name, ours, baseline, expected):
    assert assessed(name, ours, baseline).score == pytest.approx(expected)


@pytest.mark.parametrize("name", ["accuracy", "f1", "roc_auc", "top_2"])
def test_one_hot_labels_are_classes(name):
    one_hot = np.eye(SCORES.shape[1])[LABELS]
    assert scored(name, SCORES, one_hot) == scored(name, SCORES, LABELS)


@pytest.mark.parametrize(
    ("outputs", "labels", "note"),
    [
        (LOGITS, EVEN.astype(float), None),
        (LOGITS, EVEN.astype(bool), None),
        (LOGITS, 2 * EVEN - 1, "the labels -1, 1 are read as the model's 0, 1"),
        (np.hstack([-LOGITS, LOGITS]), EVEN + 1, "the labels 1, 2 are read as the model's 0, 1"),
        ((LOGITS > 0).astype(int), 2 * EVEN - 1, "-1, 1 are read as the model's 0, 1"),
        (np.sign(LOGITS), EVEN, "0, 1 are read as the model's -1, 1"),
        (np.sign(LOGITS), 2 * EVEN - 1, None),
        (words(LOGITS > 0, b"spam", b"not_spam"), np.where(EVEN, "Spam", "Not spam"), "'spam'"),
        (words(LOGITS > 0, b"1", b"0"), EVEN.astype(float), None),
    ],
)
def test_labels_with_one_reading_are_mapped_and_a_constant_model_fails(outputs, labels, note):
    judge = judge_of("accuracy", outputs, labels)
    assert [note in each for each in judge.notes] == [True] * bool(note)
    assert judge.assess(answers(outputs), answers(outputs)).score == RIGHT
    constant = answers(outputs[np.zeros(len(outputs), int)])
    assert judge.assess(constant, answers(outputs)).verdict == "fail"


@pytest.mark.parametrize(
    ("name", "outputs", "labels", "message"),
    [
        ("accuracy", SCORES, LABELS % 4 + 2, "5 is not a class.* 2, 3, 4, 5; .* 0, 1, 2, 3, 4"),
        ("accuracy", SCORES, LABELS + 0.5, "not whole numbers"),
        ("accuracy", SCORES, LABELS.astype(str), "text"),
        (
            "f1",
            words(LOGITS > 0, b"yes", b"no"),
            np.where(EVEN, "Y", "N"),
            "'N', 'Y';.*'no', 'yes'",
        ),
        ("top_5", SCORES, LABELS, "every label is in the top 5"),
        ("rmse", SCORES, LABELS, "5 value"),
        (
            "accuracy",
            LOGITS,
            (np.arange(400) % 5 == 0) * 1,
            "no better than a constant answer's 0.8",
        ),
        ("accuracy", LOGITS, 1 - EVEN, "not in the model's order: where they say ., it answers ."),
        ("accuracy", np.eye(5)[LABELS], np.array([0, 1, 2, 4, 3])[LABELS], "would be far higher"),
        ("rmse", LOGITS, EVEN.astype(float), "no better than a constant"),
        ("roc_auc", -LOGITS, EVEN, "no better than a constant answer's 0.5"),
    ],
)
def test_labels_that_are_not_the_models_are_refused(name, outputs, labels, message):
    with pytest.raises(BadInput, match=message):
        judge_of(name, outputs, labels)


@pytest.mark.parametrize("name", ["accuracy", "f1", "roc_auc", "spearman"])
def test_unrelated_labels_are_refused_also_where_chance_beats_a_constant(name):
    refused = 0
    for seed in range(20):
        try:
            judge_of(name, LOGITS, np.random.default_rng(seed).permutation(400) % 2)
        except BadInput:
            refused += 1
    assert refused >= 19


def test_min_score_says_that_a_low_score_is_meant_and_bounds_all_scores():
    assert judge_of("accuracy", LOGITS, 1 - EVEN, min_score=0).scorings
    with pytest.raises(BadInput, match=r"min_score: the baseline's accuracy is 0.9\d+, worse than"):
        judge_of("accuracy", LOGITS, EVEN, min_score=0.999)
    worse = np.where(np.arange(400)[:, None] < 40, -LOGITS, LOGITS)
    found = assessed("accuracy", worse, LOGITS, EVEN, max_drop=0.3, min_score=0.95)
    assert found.verdict == "fail" and "quality.min_score" in found.cause
    assert assessed("accuracy", worse, LOGITS, EVEN, max_drop=0.3).verdict == "pass"


@pytest.mark.parametrize("drop", [1, 5, "100%", 0.999])
def test_a_bar_that_allows_any_loss_gets_a_question(drop):
    with pytest.raises(BadInput, match=r"allows any loss of accuracy.*\n.*did you mean"):
        judge_of("accuracy", LOGITS, EVEN, max_drop=drop)
    assert judge_of("accuracy", LOGITS, EVEN, max_drop=drop, min_score=0).scorings


def test_a_bar_that_a_constant_answer_meets_is_noted():
    assert (
        "a constant answer would score" in judge_of("accuracy", LOGITS, EVEN, max_drop=0.5).notes[0]
    )
    assert (
        "a constant answer would score 1 " in judge_of("agreement", np.ones((9, 1), int)).notes[0]
    )


@pytest.mark.parametrize("name", ["accuracy", "f1", "agreement"])
@pytest.mark.parametrize("overshoots", ["variant", "baseline"])
def test_a_probability_over_1_does_not_move_the_cut(name, overshoots):
    sides = [shares := 1 / (1 + np.exp(-2 * LOGITS)), shares * 1.0001]
    assert sides[1].max() > 1
    found = assessed(name, *(sides[::-1] if overshoots == "variant" else sides), EVEN)
    assert (found.delta, found.flipped_share) == (0, 0) and found.score > 0.95


def test_names_of_metrics(tmp_path):
    spellings = ["NDCG@10", "ndcg_at_10", "Recall-5", "mrr", "MRR@10", "span-f1", "mAP"]
    names = [find_metric(name, tmp_path, "", True).name for name in spellings]
    assert names == ["ndcg@10", "ndcg@10", "recall@5", "mrr", "mrr@10", "span_f1", "map"]
    with pytest.raises(BadInput, match="did you mean 'accuracy'"):
        find_metric("acuracy", tmp_path, "", True)
    with pytest.raises(BadInput, match="needs the right answers"):
        find_metric("f1", tmp_path, "", False)
