"""Defines the built-in metrics, and loads the user's own. Each compares outputs with the truth.

The truth is the labels, or the baseline's outputs. A metric raises ValueError when they do not fit.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from autotune.errors import BadInput, suggest
from autotune.quality.texts import chosen, exactly
from autotune.study.arrays import Array
from autotune.study.functions import load_function


@dataclass(frozen=True)
class Metric:
    name: str
    function: Callable[[Array, Array], Any]
    # `function` gives a few numbers for each row, and `total` makes the score of them, so outputs
    # of any size can be read a block at a time. Without `total`, `function` gives the score itself.
    total: Callable[[Array], float] | None = np.mean
    higher_is_better: bool = True
    against_baseline: bool = False
    file: Path | None = None


def _flat(rows: Array) -> Array:
    return rows.reshape(len(rows), -1)


def _predicted(outputs: Array) -> Array:
    """Return each row's class: the output itself, its highest score, or one score thresholded."""
    if outputs.dtype.kind != "f":
        return _flat(outputs)
    if outputs.ndim > 1 and outputs.shape[-1] > 1:
        return _flat(outputs.argmax(axis=-1))
    if (outputs % 1 == 0).all():
        return _flat(outputs)
    is_probability = outputs.min() >= 0 and outputs.max() <= 1
    return _flat(outputs > (0.5 if is_probability else 0)).astype(int)


def is_one_hot(labels: Array) -> bool:
    numbers = labels.ndim > 1 and labels.shape[-1] > 1 and labels.dtype.kind in "biuf"
    return bool(numbers and np.isin(labels, (0, 1)).all() and (labels.sum(axis=-1) == 1).all())


def _class_labels(outputs: Array, labels: Array) -> Array:
    scored = outputs.dtype.kind == "f" and labels.shape == outputs.shape
    return _flat(labels.argmax(axis=-1) if scored and is_one_hot(labels) else labels)


def _paired_classes(outputs: Array, labels: Array) -> tuple[Array, Array]:
    predicted, truth = _predicted(outputs), _class_labels(outputs, labels)
    if predicted.shape != truth.shape:
        given, needed = predicted.shape[1], truth.shape[1]
        raise ValueError(f"each row gives {given} prediction(s) and has {needed} label(s)")
    if (predicted.dtype.kind in "OSU") != (truth.dtype.kind in "OSU"):
        raise ValueError("one of the output and the labels is text, and the other is numbers")
    if truth.dtype.kind in "OSU":
        return _text(predicted), _text(truth)
    if outputs.dtype.kind == "f":
        width = outputs.shape[-1] if outputs.ndim > 1 else 1
        is_class_number = predicted.dtype.kind == "f"  # and so not a thresholded score
        _check_class_ids(truth, np.inf if is_class_number else max(2, width))
    return predicted.ravel(), truth.ravel()


def _text(values: Array) -> Array:
    texts = [v.decode(errors="replace") if isinstance(v, bytes) else v for v in values.flat]
    return np.array(texts)


def _check_class_ids(labels: Array, count: float) -> None:
    if labels.dtype.kind not in "biuf":
        raise ValueError("the labels are text, and the model gives scores by class number")
    wrong = (labels < 0) | (labels >= count) | (labels % 1 != 0)
    if wrong.any():
        known = f"from 0 to {count - 1:g}" if np.isfinite(count) else "a whole number"
        raise ValueError(f"the label {labels[wrong][0]} is not a class of the model, {known}")


def _row_means(values: Array, rows: int) -> Array:
    return np.asarray(values.reshape(rows, -1).mean(axis=1))


def _row_accuracy(outputs: Array, labels: Array) -> Array:
    predicted, truth = _paired_classes(outputs, labels)
    return _row_means(predicted == truth, len(outputs))


def _pairs(outputs: Array, labels: Array) -> Array:
    return np.stack(_paired_classes(outputs, labels), axis=-1).reshape(len(outputs), -1, 2)


def _f1(pairs: Array) -> float:
    """Return the F1 score of class 1 if the classes are 0 and 1, or else the mean over classes."""
    from sklearn import metrics  # slow to import

    predicted, truth = pairs.reshape(-1, 2).T
    average = "binary" if set(predicted) | set(truth) <= {0, 1} else "macro"
    return float(metrics.f1_score(truth, predicted, average=average, zero_division=0))


def _scores(outputs: Array, labels: Array) -> tuple[Array, Array]:
    scores, truth = _flat(outputs), _class_labels(outputs, labels)
    if outputs.dtype.kind != "f" or truth.shape[1] != 1:
        raise ValueError("it needs one score per class, and one label per row")
    _check_class_ids(truth, max(2, scores.shape[1]))
    return scores, truth.astype(int)


def _in_top_k(outputs: Array, labels: Array, k: int) -> Array:
    scores, truth = _scores(outputs, labels)
    if scores.shape[1] <= k:
        raise ValueError(f"with {scores.shape[1]} score(s) a row, every label is in the top {k}")
    return np.asarray((np.argsort(-scores, axis=1, kind="stable")[:, :k] == truth).any(axis=1))


def _roc_auc(outputs: Array, labels: Array) -> float:
    """Return the area under the ROC curve, averaged over each class against the rest."""
    from sklearn import metrics

    scores, truth = _scores(outputs, labels)
    present = np.unique(truth)
    if len(present) < 2:
        raise ValueError("the labels hold only one class")
    if scores.shape[1] == 1:
        return float(metrics.roc_auc_score(truth, scores))
    if scores.min() < 0 or scores.max() > 1:  # logits rank rows only once normalised
        scores = scores - np.logaddexp.reduce(scores.astype(float), axis=1, keepdims=True)
    return float(metrics.roc_auc_score(truth == present, scores[:, present]))


def _errors(outputs: Array, labels: Array) -> Array:
    values, truth = _flat(outputs), _flat(labels)
    if values.shape != truth.shape:
        given, needed = values.shape[1], truth.shape[1]
        raise ValueError(f"each row gives {given} value(s) and has {needed} label(s)")
    return np.asarray(values.astype(float) - truth.astype(float))


def _absolute_errors(outputs: Array, labels: Array) -> Array:
    return _row_means(np.abs(_errors(outputs, labels)), len(outputs))


def _squared_errors(outputs: Array, labels: Array) -> Array:
    return _row_means(np.square(_errors(outputs, labels)), len(outputs))


def _agreeing(outputs: Array, reference: Array) -> Array:
    return _row_means(_predicted(outputs) == _predicted(reference), len(outputs))


def _cosines(outputs: Array, reference: Array) -> Array:
    ours, theirs = _flat(outputs).astype(float), _flat(reference).astype(float)
    lengths = np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1)
    with np.errstate(invalid="ignore"):
        similarity = (ours * theirs).sum(axis=1) / np.maximum(lengths, 1e-300)
    return np.where((ours == theirs).all(axis=1), 1, similarity)


METRICS = (
    Metric("accuracy", _row_accuracy),
    Metric("f1", _pairs, _f1),
    Metric("exact_match", exactly),
    Metric("multiple_choice", chosen),
    Metric("roc_auc", _roc_auc, total=None),
    Metric("mae", _absolute_errors, higher_is_better=False),
    Metric("rmse", _squared_errors, lambda rows: np.sqrt(rows.mean()), higher_is_better=False),
    Metric("agreement", _agreeing, against_baseline=True),
    Metric("cosine", _cosines, against_baseline=True),
)
BUILT_IN = {metric.name: metric for metric in METRICS}


def find_metric(name: str, folder: Path, place: str, has_labels: bool) -> Metric:
    if ".py" in name:
        function, path = load_function(name, folder, place, "(outputs, labels), returning a number")
        return Metric(name, function, total=None, against_baseline=not has_labels, file=path)
    word = re.sub(r"[- ]", "_", name.strip().lower())
    if match := re.fullmatch(r"top_?([1-9]\d*)(_accuracy)?", word):
        metric = Metric(f"top_{match[1]}", partial(_in_top_k, k=int(match[1])))
    elif word in BUILT_IN:
        metric = BUILT_IN[word]
    else:
        fix = suggest(word, [*BUILT_IN, "top_5", "FILE.py:FUNCTION"])
        raise BadInput(place, f"'{name}' is not a metric", fix)
    if not metric.against_baseline and not has_labels:
        fix = "set quality.labels, or use agreement or cosine, which compare with the baseline"
        raise BadInput(place, f"{metric.name} needs the right answers", fix)
    return metric
