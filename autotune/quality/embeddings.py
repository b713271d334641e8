"""Pools a model's token vectors into embeddings, and compares those: by cosine, or on pairs."""

import numpy as np
from scipy.stats import spearmanr

from autotune.quality.evaluation import Evaluation, Scoring, no_labels
from autotune.quality.outputs import Answers, BadOutputs, is_ragged
from autotune.quality.spool import blocks, paired_blocks
from autotune.quality.tally import Tally, TooFewRows, mean_of
from autotune.study.arrays import Array

RANK_STAKE = 3  # a pair that moves from one end of n ranks to a random place costs about this / n


def pooled(tokens: Array, request: dict[str, Array], how: str) -> Array:
    """Pool one answer's vectors over its tokens, less those that the request's mask hides."""
    if tokens.ndim != 3:
        raise BadOutputs(f"an output of the shape {list(tokens.shape)} has no tokens to pool")
    rows = []
    masks = [(name, mask) for name, mask in request.items() if "mask" in name.lower()]
    for number, vectors in enumerate(tokens.astype(np.float32)):
        for name, mask in masks:
            if mask.shape == tokens.shape[:2]:  # a padding mask is 1 where there is no token
                vectors = vectors[(mask[number] != 0) != ("pad" in name.lower())]
                break
        if not len(vectors):
            raise BadOutputs("a request's mask leaves no token to pool")
        ways = {
            "mean": vectors.mean(0),
            "max": vectors.max(0),
            "cls": vectors[0],
            "last": vectors[-1],
        }
        rows.append(ways[how])
    return np.stack(rows)


def vectors(outputs: Array, normalize: bool) -> Array:
    """Return one vector for each row, of length 1 if they are to be normalised."""
    if is_ragged(outputs) or outputs.dtype.kind in "OSU" or outputs[0].size != outputs.shape[-1]:
        raise ValueError("it needs one vector for each text: set quality.pooling, such as to mean")
    rows = outputs.reshape(len(outputs), -1).astype(np.float32)
    if normalize:
        rows /= np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
    return rows


def _cosines(ours: Array, theirs: Array) -> Array:
    ours, theirs = (side.reshape(len(side), -1).astype(float) for side in (ours, theirs))
    lengths = np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1)
    with np.errstate(invalid="ignore"):
        similarity = (ours * theirs).sum(axis=1) / np.maximum(lengths, 1e-300)
    return np.where((ours == theirs).all(axis=1), 1, np.minimum(similarity, 1))


def cosine(evaluation: Evaluation, baseline: Answers) -> Scoring:
    """Score by the mean cosine similarity to the baseline's output. Where rows differ in length,
    each token counts, and a row that has not the baseline's length scores 0."""
    name, seen = evaluation.output, baseline.outputs[evaluation.output]
    by_token = is_ragged(seen) and seen[0].ndim > 1

    def tally(answers: Answers, reference: Answers, _: Array) -> Tally:
        values, weights = list[Array](), list[int]()
        for ours, theirs in paired_blocks(answers.outputs[name], reference.outputs[name]):
            weights += [max(1, theirs.shape[1]) if by_token else 1] * len(theirs)
            if ours.shape != theirs.shape or not theirs.size:
                values.append(np.full(len(theirs), float(ours.shape == theirs.shape)))
            elif by_token:
                values.append(
                    np.array([_cosines(*p).mean() for p in zip(ours, theirs, strict=True)])
                )
            else:
                values.append(_cosines(ours, theirs))
        mean = mean_of(np.concatenate(values), np.array(weights))
        return Tally(np.arange(len(weights)), mean, ruin=lambda _, drop: drop)

    if is_ragged(seen):
        return Scoring(tally, no_labels(evaluation))
    first = seen[next(blocks(seen))]
    centre = np.broadcast_to(first.mean(axis=0, dtype=float), first.shape)
    return Scoring(tally, no_labels(evaluation), float(_cosines(centre, first).mean()))


def spearman(evaluation: Evaluation, baseline: Answers) -> Scoring:
    """Score by the rank correlation of the labels with each pair's similarity, or a lone score."""
    name, spec, labels = evaluation.output, evaluation.spec, evaluation.labels
    if labels.dtype.kind not in "biuf" or labels.size != len(labels):
        raise ValueError("it needs one number for each row's label")

    def similarities(answers: Answers) -> Array:
        outputs = answers.outputs[name]
        if spec.pairs and answers.corpus is not None:
            sides = outputs, answers.corpus[: len(outputs)]
            return np.asarray(np.einsum("ij,ij->i", *(vectors(s, spec.normalize) for s in sides)))
        if is_ragged(outputs) or outputs.size != len(outputs):
            raise ValueError("it needs one score for each row, or two texts in quality.pairs")
        return outputs.ravel().astype(float)

    def tally(answers: Answers, _: Answers, truth: Array) -> Tally:
        scores = similarities(answers)

        def score(items: Array) -> float:
            if np.ptp(truth[items]) == 0:
                raise TooFewRows("all the labels are equal")
            return (
                float(spearmanr(scores[items], truth[items])[0]) if np.ptp(scores[items]) else 0.0
            )

        return Tally(
            np.arange(len(truth)), score, lambda at: np.full(len(at), RANK_STAKE / len(at))
        )

    return Scoring(tally, labels.ravel().astype(float), constant=0.0)
