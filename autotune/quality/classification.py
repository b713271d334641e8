"""The metrics of a classifier: accuracy, F1, top-k accuracy, ROC AUC, and agreement."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.stats import rankdata

from autotune.data.cells import as_objects
from autotune.data.relevance import id_text
from autotune.quality.evaluation import Evaluation, Scoring, no_labels
from autotune.quality.labels import both_sets, matched, misordered
from autotune.quality.outputs import Answers, is_ragged
from autotune.quality.spool import blocks
from autotune.quality.tally import Counts, Tally, TooFewRows, shares
from autotune.study.arrays import Array

OVERSHOOT = 0.05  # rounding may carry a probability this far outside 0 to 1


@dataclass(frozen=True)
class Decoder:
    """Turns an output into classes. It is chosen once, so that all variants are read alike."""

    count: int | None = None  # of the classes, unless the output is itself a class
    cut: float | None = None  # a single score over this is class 1

    def __call__(self, outputs: Array) -> Array:
        """Return each row's classes, as a row of a table; or as an array, if rows differ."""
        if is_ragged(outputs):
            return as_objects(self._classes(row).ravel() for row in outputs)
        parts = (self._classes(outputs[at]) for at in blocks(outputs))
        return np.concatenate(list(parts)).reshape(len(outputs), -1)

    def _classes(self, values: Array) -> Array:
        if values.dtype.kind in "OSU":
            return np.array(list(map(id_text, values.flat)), str).reshape(values.shape)
        if self.cut is not None:
            return (values > self.cut).astype(np.int32)
        if self.count:
            return np.asarray(values.argmax(axis=-1), np.int32)
        return np.rint(values).astype(int) if values.dtype.kind == "f" else values.astype(int)


def decoder_for(baseline: Array) -> Decoder:
    """Choose how to read an output: by its highest score, by a cut, or as a class itself."""
    first = baseline[0] if is_ragged(baseline) else baseline
    if first.dtype.kind != "f":
        return Decoder()
    if first.ndim > 1 and first.shape[-1] > 1:
        return Decoder(first.shape[-1])
    scores = _flat(baseline)
    if np.isfinite(scores).all() and (scores % 1 == 0).all():
        return Decoder()
    is_probability = scores.min() >= -OVERSHOOT and scores.max() <= 1 + OVERSHOOT
    return Decoder(2, 0.5 if is_probability else 0.0)


def _flat(rows: Array) -> Array:
    return np.concatenate([row.ravel() for row in rows]) if is_ragged(rows) else rows.ravel()


def is_one_hot(labels: Array) -> bool:
    numbers = labels.ndim > 1 and labels.shape[-1] > 1 and labels.dtype.kind in "biuf"
    return bool(numbers and np.isin(labels, (0, 1)).all() and (labels.sum(axis=-1) == 1).all())


def _counted(predicted: Array, truth: Array) -> Counts:
    """Count classes by row. A row that has too many or too few has none right."""
    classes = np.union1d(np.unique(_flat(predicted)), np.unique(_flat(truth)))

    def things(rows: Array) -> tuple[Array, Array]:
        return np.repeat(np.arange(len(rows)), [np.size(row) for row in rows]), _flat(rows)

    def parts() -> Iterator[Counts]:
        for ours, right in ((predicted[at], truth[at]) for at in blocks(truth)):
            if is_ragged(ours) or is_ragged(right) or ours.shape != right.shape:
                pairs = zip(ours, right, strict=True)
                hits = things(
                    as_objects(b[a == b] if len(a) == len(b) else b[:0] for a, b in pairs)
                )
            else:
                hits = np.nonzero(ours == right)[0], right[ours == right]
            yield Counts.of(classes, len(right), [things(right), things(ours), hits])

    return Counts.joined(parts())


def _right_share(predicted: Array, truth: Array) -> Tally:
    counts = _counted(predicted, truth)
    right, true = (np.asarray(side.sum(axis=1)) for side in (counts.right, counts.true))
    return shares(right / np.maximum(true, 1), true, counts=counts, answers=predicted)


def _commonest_share(classes: Array, most: int = 1) -> float:
    counts = np.sort(np.unique(_flat(classes), return_counts=True)[1])
    return float(counts[-most:].sum() / counts.sum())


def _by_labels(
    evaluation: Evaluation, baseline: Answers, tally: Callable[[Decoder, Array, Array], Tally]
) -> Scoring:
    """Settle how the output and the labels are read as classes, for any metric of those."""
    name, labels = evaluation.output, evaluation.labels
    outputs = baseline.outputs[name]
    if is_ragged(outputs):
        raise ValueError("its rows differ in length: for tags, set quality.metric to span_f1")
    decoder = decoder_for(outputs)
    is_scored = outputs.dtype.kind == "f" and labels.shape[1:] == outputs.shape[1:]
    labels = labels.argmax(axis=-1) if is_scored and is_one_hot(labels) else labels
    labels, predicted = labels.reshape(len(labels), -1), decoder(outputs)
    if (given := predicted.shape[1]) != (needed := labels.shape[1]):
        more = ": several labels to a row take a function of your own" if given < needed else ""
        raise ValueError(f"each row gives {given} prediction(s) and has {needed} label(s){more}")
    truth, notes = matched(labels, predicted, decoder.count, evaluation.classes)
    classes = np.arange(decoder.count) if decoder.count else np.unique(predicted)
    return Scoring(
        lambda answers, _, right: tally(decoder, answers.outputs[name], right),
        truth,
        doubt=misordered(predicted, truth[: len(predicted)], evaluation.classes),
        both_sets=both_sets(labels, classes),
        notes=notes,
    )


def accuracy(evaluation: Evaluation, baseline: Answers) -> Scoring:
    found = _by_labels(
        evaluation, baseline, lambda read, rows, right: _right_share(read(rows), right)
    )
    return replace(found, constant=_commonest_share(found.labels[: len(baseline)]))


def agreement(evaluation: Evaluation, baseline: Answers) -> Scoring:
    name = evaluation.output
    decoder = decoder_for(baseline.outputs[name])

    def tally(answers: Answers, reference: Answers, _: Array) -> Tally:
        found = _right_share(decoder(answers.outputs[name]), decoder(reference.outputs[name]))
        return replace(found, counts=None) if evaluation.of_texts else found

    constant = _commonest_share(decoder(baseline.outputs[name]))
    return Scoring(tally, no_labels(evaluation), constant)


def f1(evaluation: Evaluation, baseline: Answers) -> Scoring:
    """Score by the F1 of class 1 if the classes are 0 and 1, or else by the mean over classes."""

    def tally(decoder: Decoder, outputs: Array, truth: Array) -> Tally:
        counts = _counted(predicted := decoder(outputs), truth)

        def score(items: Array) -> float:
            true, said, right = counts.totals(items)
            counted = (counts.classes == 1) & (true > 0) if is_binary else true + said > 0
            if not counted.any():
                raise TooFewRows("no label is of class 1")
            return float(np.mean(2 * right[counted] / (true + said)[counted]))

        def stakes(items: Array) -> Array:
            if not is_binary:
                return counts.class_stakes(items)
            return np.full(len(items), truth.shape[1] / 2 / (truth[items] == 1).sum())

        return Tally(np.arange(len(truth)), score, stakes, counts=counts, answers=predicted)

    found = _by_labels(evaluation, baseline, tally)
    labels, outputs = found.labels[: len(baseline)], baseline.outputs[evaluation.output]
    is_binary = {*np.unique(found.labels), *np.unique(decoder_for(outputs)(outputs))} <= {0, 1}
    share = float(np.mean(labels == 1)) if is_binary else _commonest_share(labels)
    classes = 1 if is_binary else len(np.unique(labels))
    return replace(found, constant=2 * share / (1 + share) / classes)


def _scores(outputs: Array, truth: Array) -> Array:
    if outputs.dtype.kind != "f" or truth.shape[1] != 1:
        raise ValueError("it needs one score per class, and one label per row")
    return outputs.reshape(len(outputs), -1)


def top_k(evaluation: Evaluation, baseline: Answers, k: int) -> Scoring:
    def tally(decoder: Decoder, outputs: Array, truth: Array) -> Tally:
        scores, rows = _scores(outputs, truth), np.arange(len(truth))
        if scores.shape[1] <= k:
            raise ValueError(
                f"with {scores.shape[1]} score(s) a row, every label is in the top {k}"
            )
        best = (
            np.argsort(-scores[at], axis=1, kind="stable")[:, :k].copy() for at in blocks(scores)
        )
        hit = (np.concatenate(list(best)) == truth).any(axis=1)
        found = rows[hit], truth[hit, 0]
        counts = Counts.of(np.unique(truth), len(rows), [(rows, truth[:, 0]), found, found])
        return shares(hit, counts=counts, answers=decoder(outputs))

    found = _by_labels(evaluation, baseline, tally)
    return replace(found, constant=_commonest_share(found.labels[: len(baseline)], k))


def roc_auc(evaluation: Evaluation, baseline: Answers) -> Scoring:
    """Score by the area under the ROC curve, averaged over each class against the rest."""
    seen = baseline.outputs[evaluation.output]
    are_logits = seen.dtype.kind == "f" and (seen.min() < -OVERSHOOT or seen.max() > 1 + OVERSHOOT)

    def tally(decoder: Decoder, outputs: Array, truth: Array) -> Tally:
        scores, predicted = _scores(outputs, truth), decoder(outputs)
        if are_logits and scores.shape[1] > 1:  # they rank rows only once normalised
            scores = scores - np.logaddexp.reduce(scores.astype(float), axis=1, keepdims=True)
        counts, score = _counted(predicted, truth), partial(_area, scores, truth[:, 0])
        by_class = counts if scores.shape[1] > 1 else None  # a lone score's cut is not judged
        rows = np.arange(len(truth))
        return Tally(rows, score, counts.class_stakes, counts=by_class, answers=predicted)

    found = _by_labels(evaluation, baseline, tally)
    return replace(found, constant=0.5, doubt=found.doubt if seen[0].size > 1 else None)


def _area(scores: Array, truth: Array, items: Array) -> float:
    """Return the area from the Mann-Whitney statistic, which an interval takes many times over."""
    scores, truth = scores[items], truth[items]
    if len(present := np.unique(truth)) < 2:
        raise TooFewRows("the labels hold only one class")
    is_single = scores.shape[1] == 1
    is_of = truth[:, None] == (present[-1:] if is_single else present)
    ranks, count = rankdata(scores if is_single else scores[:, present], axis=0), is_of.sum(axis=0)
    wins = (ranks * is_of).sum(axis=0) - count * (count + 1) / 2
    return float(np.mean(wins / count / (len(truth) - count)))
