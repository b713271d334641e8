"""Measures how far an LLM's choice of tokens lies from the baseline's, by their log-probabilities.

Two greedy answers have the same context up to and including the first token in which they differ,
so each of those positions gives two distributions that can be compared. A server tells only its
likeliest tokens, and each estimate here is the least divergence that those allow.
"""

import json
import math
from operator import eq

import numpy as np
from scipy.special import rel_entr

from autotune.load.generating import LOGPROBS
from autotune.quality.evaluation import Evaluation, Scoring, no_labels
from autotune.quality.outputs import Answers
from autotune.quality.tally import Tally, mean_of
from autotune.study.arrays import Array

KL_DIVERGENCE = "kl_divergence"
USUAL_BAR = 0.02  # between 8-bit weights and 4-bit ones: see docs/llm.md
RUINED = 5.0  # the divergence at an answer's first token, if the model is useless on that prompt
LEAST_CHANCE = 1e-9  # a server rounds, so its likeliest tokens may seem to leave nothing over

Chances = dict[str, float]  # of the likeliest tokens
Position = tuple[str, Chances]  # with the token that was chosen


def has_logprobs(answers: Answers) -> bool:
    """Say whether the server gave log-probabilities with most of these answers."""
    rows = answers.outputs.get(LOGPROBS)
    return rows is not None and 2 * sum(map(bool, rows.flat)) > len(rows)


def kl_divergence(evaluation: Evaluation, baseline: Answers) -> Scoring:
    """Score by the mean divergence, in nats, over all positions that can be compared."""

    def tally(answers: Answers, reference: Answers, _: Array) -> Tally:
        theirs, ours = (map(_positions, s.outputs[LOGPROBS].flat) for s in (reference, answers))
        texts = (side.outputs[evaluation.output].flat for side in (reference, answers))
        rows = [found or [0] for found in map(divergences, theirs, ours, map(eq, *texts))]
        weights = np.array(list(map(len, rows)), float)

        def ruin(score: float, drop: float) -> float:
            return drop * float(weights.mean()) / RUINED

        means = np.array(list(map(np.mean, rows)))
        return Tally(np.arange(len(rows)), mean_of(means, weights), ruin=ruin)

    return Scoring(tally, no_labels(evaluation))


def divergences(
    baseline: list[Position], variant: list[Position], is_same_text: bool = False
) -> list[float]:
    """Return the divergence at each position, up to the first where the answers part. A server may
    leave out the positions that it drafted, so equal texts may have unequal numbers of them."""
    found = []
    for (theirs, p), (ours, q) in zip(baseline, variant, strict=False):
        if ours != theirs and is_same_text:
            break
        found.append(_divergence(p, q))
        if ours != theirs:
            return found
    if len(baseline) != len(variant) and not is_same_text:
        # One ended here, and tells nothing: but it gave the other's next token half at most.
        token, chances = max(baseline, variant, key=len)[len(found)]
        sure = np.array(
            [chance := min(max(chances.get(token, 0), 0.5), 1 - LEAST_CHANCE), 1 - chance]
        )
        sides = (sure, 0.5) if len(baseline) > len(variant) else (0.5, sure)
        found.append(float(rel_entr(*sides).sum()))
    return found


def _divergence(baseline: Chances, variant: Chances) -> float:
    """Return the divergence over the baseline's likeliest tokens, and one bucket for the rest.

    A token that the variant does not list is no likelier there than the last that it does. Were it
    put with the rest, two lists with nothing in common would seem not to differ at all.
    """
    p = np.array(list(baseline.values()))
    q, listed = (
        np.array([variant.get(t, 0.0) for t in baseline]),
        np.array([t in variant for t in baseline]),
    )
    spare = max(LEAST_CHANCE, 1 - q.sum()) / max(LEAST_CHANCE, 1 - p[listed].sum())
    q[~listed] = np.minimum(min(variant.values()), spare * p[~listed])
    p, q = (np.maximum(LEAST_CHANCE, np.append(side, 1 - side.sum())) for side in (p, q))
    return max(0.0, float(rel_entr(p / p.sum(), q / q.sum()).sum()))


def _positions(row: str | bytes) -> list[Position]:
    positions = []
    for token, likeliest in json.loads(row or "[]"):
        chances: Chances = {}
        for other, logprob in likeliest:  # parts of two characters may be written alike
            chances[other] = chances.get(other, 0) + math.exp(logprob)
        positions.append((token, chances))
    return positions
