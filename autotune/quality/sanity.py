"""Refuses a study under which a useless model would pass: its labels, or its bar, are wrong."""

from collections.abc import Iterator

import numpy as np

from autotune.errors import BadInput
from autotune.quality.evaluation import Evaluation, Metric, Scoring
from autotune.quality.outputs import Answers
from autotune.quality.verdict import MetricFailed, computing, score
from autotune.records import MEASURE

FEWEST_SHUFFLES, MOST_SHUFFLES = 4, 24
PLAIN_DEVIATIONS = 20  # a score so far from chance needs no more shuffles to show it


class WrongData(BadInput):
    """The baseline's score shows that the labels are not its own. A few rows may not show that."""


def check_bar(evaluation: Evaluation, metric: Metric, baseline: float = 1) -> None:
    """Refuse a drop that takes a score to 0, unless quality.min_score bounds it."""
    bar = evaluation.spec.max_drop
    is_scaled = metric.is_bounded or (bar.relative and metric.higher_is_better)
    if is_scaled and evaluation.spec.min_score is None and bar.allowed(baseline) >= baseline > 0:
        written = f"{bar.amount * 100:g}%" if bar.relative else f"{bar.amount:g}"
        cause = f"a drop of {written} allows any loss of {metric.name}, so every model would pass"
        meant = f"did you mean {bar.amount:g}% of the score, or {bar.amount / 100:g} off it?"
        fix = f"{meant} If any loss will do, say so with 'min_score: 0' under quality"
        raise BadInput(evaluation.place("max_drop"), cause, fix)


def check_baseline(
    evaluation: Evaluation, metric: Metric, scoring: Scoring, baseline: Answers
) -> Iterator[str]:
    """Raise unless the baseline's score shows that the data is right. Yield what is to be noted."""
    spec, sign = evaluation.spec, 1 if metric.higher_is_better else -1
    with computing(metric):
        tally = scoring.tally(baseline, baseline, scoring.labels[: len(baseline)])
    value, constant = score(metric, tally), scoring.constant
    its = f"the baseline's {metric.name} is {value:.4g}"
    key = "annotations" if spec.annotations else "qrels" if spec.qrels else "labels"

    def refusal(words: str) -> WrongData:
        cause = "; ".join(filter(None, (words, scoring.doubt or scoring.both_sets)))
        more = "quality.higher_is_better" if metric.file else "quality.classes"
        fix = f"check quality.{key}, {more}, quality.metric and quality.output against the model"
        cause += f". The labels are the column '{spec.labels}'" if spec.labels else ""
        if features := evaluation.rows.features:
            fix += f"; and preprocess.columns, since the features were {', '.join(features[:12])}"
        if evaluation.of_texts:
            fix = "ask for the answer alone, or choose another metric"
        meant = "If that score is meant, set quality.min_score to the worst that will do"
        return WrongData(evaluation.place(key), cause, f"{fix}. {meant}")

    if spec.min_score is not None and sign * value < sign * spec.min_score:
        fix = "check the model and the labels, or relax it"
        raise WrongData(evaluation.place("min_score"), f"{its}, worse than {spec.min_score:g}", fix)
    is_beaten = constant is not None and sign * (constant - value) > 1e-9
    if spec.min_score is None and metric.against_baseline and metric.file and is_beaten:
        fix = "for an error, set 'higher_is_better: false'. If that is meant, set quality.min_score"
        cause = f"{its}, and a constant answer would do better, with {constant:.4g}"
        raise WrongData(evaluation.place("metric"), cause, fix)
    if spec.min_score is None and not metric.against_baseline:
        shuffled = _shuffled_scores(metric, scoring, baseline, value)
        if metric.file and shuffled and np.allclose(shuffled, value, rtol=1e-9, atol=0):
            yield f"{metric.name} ignores the labels: shuffling them leaves its score as it is"
            return
        if constant is not None and sign * value <= sign * constant + 1e-9:
            raise refusal(f"{its}, no better than a constant answer's {constant:.4g}")
        if shuffled and len(tally.rows) >= MEASURE.chance_test_rows:
            chance, deviation = float(np.mean(shuffled)), float(np.std(shuffled, ddof=1))
            if sign * (value - chance) <= MEASURE.chance_deviations * deviation:
                raise refusal(f"{its}, which chance could give: shuffled labels give {chance:.4g}")
        if scoring.doubt:
            raise refusal(f"{its}, and would be far higher")
    check_bar(evaluation, metric, value)
    if constant is not None and sign * (value - constant) <= spec.max_drop.allowed(value):
        words = f"a constant answer would score {constant:.4g} by {metric.name}, within max_drop"
        yield f"{words} of the baseline's {value:.4g}: tighten that, or use other rows or a metric"


def _shuffled_scores(
    metric: Metric, scoring: Scoring, baseline: Answers, value: float
) -> list[float]:
    """Return the baseline's scores against labels that have been parted from their rows."""
    random, found = np.random.default_rng(0), list[float]()
    while scoring.shuffle and len(found) < MOST_SHUFFLES:
        labels = scoring.labels[scoring.shuffle(random, len(baseline))]
        try:
            with computing(metric):
                found.append(score(metric, scoring.tally(baseline, baseline, labels)))
        except MetricFailed:  # a user's function may need each row's own label
            return []
        if len(found) >= FEWEST_SHUFFLES and abs(
            value - np.mean(found)
        ) > PLAIN_DEVIATIONS * np.std(found):
            break
    return found
