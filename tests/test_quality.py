import tracemalloc

import numpy as np
import pytest
from sklearn import metrics as sk

from autotune.errors import BadInput
from autotune.measure.scoring import _moved
from autotune.model.signature import Tensor
from autotune.quality.metrics import find_metric
from autotune.quality.outputs import BadOutputs, gather, joined
from autotune.quality.spool import Spool
from autotune.quality.verdict import MetricFailed, compare, score
from autotune.study.spec import MaxDrop

RANDOM = np.random.default_rng(0)
LABELS = RANDOM.integers(0, 5, 300)
SCORES = np.exp(RANDOM.normal(size=(300, 5)) + np.eye(5)[LABELS])
SCORES /= SCORES.sum(axis=1, keepdims=True)
BINARY, ONE = (LABELS == 0).astype(int), SCORES[:, :1]


def metric(name, folder=None, has_labels=True):
    return find_metric(name, folder, "quality.metric", has_labels)


@pytest.mark.parametrize(
    ("name", "outputs", "truth", "expected"),
    [
        ("accuracy", SCORES, LABELS, sk.accuracy_score(LABELS, SCORES.argmax(1))),
        ("accuracy", ONE, BINARY, sk.accuracy_score(BINARY, ONE > 0.5)),
        ("accuracy", np.array([[1], [2]]), np.array([1, 3]), 0.5),
        ("accuracy", np.array([[b"a"], [b"b"]], object), np.array(["a", "c"]), 0.5),
        ("Top-2", SCORES, LABELS, sk.top_k_accuracy_score(LABELS, SCORES, k=2)),
        ("f1", SCORES, LABELS, sk.f1_score(LABELS, SCORES.argmax(1), average="macro")),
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
        ("agreement", np.array([[1.0, 2], [3, 1]]), np.array([[0.0, 9], [0, 9]]), 0.5),
        (
            "cosine",
            np.array([[1.0, 0], [0, 0], [2, 2]]),
            np.array([[0.0, 1], [0, 0], [1, 1]]),
            2 / 3,
        ),
    ],
)
def test_metrics(name, outputs, truth, expected):
    assert score(metric(name), outputs, truth) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "labels", "words"),
    [
        ("accuracy", LABELS + 1, "the label 5 is not a class"),
        ("accuracy", LABELS.astype(str), "text"),
        ("top_5", LABELS, "every label is in the top 5"),
        ("rmse", LABELS, "5 value"),
    ],
)
def test_labels_that_do_not_fit(name, labels, words):
    with pytest.raises(MetricFailed, match=words):
        score(metric(name), SCORES, labels)


def test_the_users_own_function(tmp_path):
    (tmp_path / "own.py").write_text("def rows(outputs, labels):\n    return len(labels)\n")
    assert score(metric("own.py:rows", tmp_path), SCORES, LABELS) == 300
    assert [path.name for path in tmp_path.iterdir()] == ["own.py"]
    for name, words in (("own.py:x", "no function 'x'"), ("no.py:x", "file"), ("acuracy", "mean")):
        with pytest.raises(BadInput, match=words):
            metric(name, tmp_path)
    with pytest.raises(BadInput, match="needs the right answers"):
        metric("f1", has_labels=False)


def judged(rows, lost, gained, bar=0.01):
    """A classifier that is right in half the rows, and its variant."""
    order = np.random.default_rng(0).permutation(rows)
    reference = np.arange(rows) % 2
    outputs = reference.copy()
    outputs[np.flatnonzero(reference == 1)[:lost]] = 0
    outputs[np.flatnonzero(reference == 0)[:gained]] = 1
    truth, bar = np.ones(rows, int), MaxDrop.model_validate(bar)
    return compare(metric("accuracy"), outputs[order], reference[order], truth, bar)


def test_verdicts():
    assert judged(5000, lost=20, gained=10).verdict == "pass"
    assert judged(5000, lost=70, gained=10).verdict == "fail"
    assert judged(5000, lost=40, gained=10, bar="1%").verdict == "fail"
    assert judged(20, lost=0, gained=0).interval == (0, 0)
    doubtful = judged(1000, lost=15, gained=10)
    assert (doubtful.verdict, doubtful.delta) == ("inconclusive", pytest.approx(-0.005))
    times = 2 * doubtful.rows_to_decide // 1000
    assert judged(1000 * times, lost=15 * times, gained=10 * times).verdict == "pass"


def test_a_few_rows_that_agree_prove_nothing():
    few = compare(
        metric("accuracy"),
        SCORES[:10] * 1.1,
        SCORES[:10],
        LABELS[:10],
        MaxDrop.model_validate(0.01),
    )
    assert (few.delta, few.verdict) == (0, "inconclusive")


def test_an_error_that_grows_is_a_drop():
    truth = RANDOM.normal(size=(500, 1))
    bar = MaxDrop.model_validate(0.1)
    assert compare(metric("rmse"), truth + 0.5, truth + 0.2, truth, bar).verdict == "fail"
    assert compare(metric("rmse"), truth + 0.2, truth + 0.5, truth, bar).verdict == "pass"


def test_the_interval_covers_the_true_delta_95_times_in_100():
    random, covered = np.random.default_rng(1), 0
    for _ in range(200):
        reference = (random.random(1000) < 0.8).astype(int)
        outputs = np.where(random.random(1000) < 0.03, 1 - reference, reference)
        bar = MaxDrop.model_validate(1)
        low, high = compare(metric("accuracy"), outputs, reference, np.ones(1000), bar).interval
        covered += low <= 0.03 * (0.2 - 0.8) <= high
    assert 182 <= covered <= 198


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
        gather([answer], [Tensor("y", "FP32", (1, -1))], {"y": np.ones((1, 2))})


@pytest.mark.parametrize("name", ["accuracy", "f1", "roc_auc", "top_2"])
def test_one_hot_labels_are_classes(name):
    one_hot = np.eye(SCORES.shape[1])[LABELS]
    assert score(metric(name), SCORES, one_hot) == score(metric(name), SCORES, LABELS)


def test_stretches_of_answers_join_whether_or_not_their_shapes_agree():
    short, long = {"y": np.ones((2, 3))}, {"y": np.ones((1, 5))}
    assert joined([short, short])["y"].shape == (4, 3)
    assert [row.shape for row in joined([short, long])["y"]] == [(3,), (3,), (5,)]


def test_outputs_far_larger_than_a_block_are_scored_in_the_memory_of_a_few(tmp_path, monkeypatch):
    monkeypatch.setattr("autotune.quality.spool.BLOCK_BYTES", 2**19)
    random, spools = np.random.default_rng(0), (Spool(), Spool())
    metric, labels = find_metric("accuracy", tmp_path, "", True), np.zeros(20_000, int)
    tracemalloc.start()
    for _ in range(100):
        scores = random.random((200, 500), np.float32)
        for spool, right in zip(spools, (180, 200), strict=True):
            scores[:, 0] = np.where(np.arange(200) < right, 2, -1)
            spool.add({"y": scores})
    ours, theirs = (spool.outputs["y"] for spool in spools)
    found = compare(metric, ours, theirs, labels, MaxDrop.model_validate(0.01))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (found.score, found.verdict) == (0.9, "fail") and peak < ours.nbytes / 8


def test_outputs_that_come_to_differ_in_shape_are_all_kept():
    spool = Spool()
    for shape in ((2, 3), (1, 3), (1, 5), (1, 3)):
        spool.add({"y": np.ones(shape)})
    assert list(map(len, spool.outputs["y"])) == [3, 3, 3, 5, 3]


def test_large_fp16_answers_that_move_are_seen_to():
    before = {"y": np.full((4, 1000), 100, np.float16)}
    assert (_moved({"y": -before["y"]}, before), _moved(before, before)) == (1, 0)
