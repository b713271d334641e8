"""The metrics of an output that is a quantity: its mean absolute error, and its RMSE."""

import numpy as np

from autotune.quality.evaluation import Evaluation, Scoring
from autotune.quality.outputs import Answers, is_ragged
from autotune.quality.spool import blocks
from autotune.quality.tally import Tally, mean_of
from autotune.records import MEASURE
from autotune.study.arrays import Array


def error(evaluation: Evaluation, baseline: Answers, power: int) -> Scoring:
    """Score by the mean absolute error if `power` is 1, and by the RMSE if it is 2."""
    name, labels = evaluation.output, evaluation.labels.reshape(len(evaluation.rows), -1)
    if is_ragged(outputs := baseline.outputs[name]):
        raise ValueError("its rows differ in shape, which takes a function of your own")
    if outputs[0].size != labels.shape[1]:
        given, needed = outputs[0].size, labels.shape[1]
        raise ValueError(f"each row gives {given} value(s) and has {needed} label(s)")

    def errors(values: Array, truth: Array) -> Array:
        parts = (
            values[at].reshape(truth[at].shape).astype(float) - truth[at] for at in blocks(truth)
        )
        return np.concatenate([(np.abs(part) ** power).mean(axis=1) for part in parts])

    seen = labels[: len(baseline)].astype(float)
    centre = np.median(seen, axis=0) if power == 1 else seen.mean(axis=0)
    constant = errors(np.broadcast_to(centre, seen.shape), seen).mean() ** (1 / power)
    useless = errors(np.roll(seen, len(seen) // 2, axis=0), seen).mean()  # another row's answer

    def ruin(score: float, drop: float) -> float:
        share = ((score + drop) ** power - score**power) / max(useless, 1e-300)
        return float(max(share, MEASURE.rarest_fault_share))

    def tally(answers: Answers, _: Answers, truth: Array) -> Tally:
        mean = mean_of(errors(answers.outputs[name], truth), rooted=power == 2)
        return Tally(np.arange(len(truth)), mean, ruin=ruin)

    return Scoring(tally, labels, float(constant))
