"""Makes a study's judge, and settles its choices on the baseline. Both refuse what does not fit."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from autotune.data.coco import read_annotations
from autotune.data.sets import DataSets
from autotune.errors import BadInput, suggest
from autotune.model.source import Model
from autotune.quality.boxes import PACKED
from autotune.quality.classes import class_names
from autotune.quality.divergence import KL_DIVERGENCE, USUAL_BAR, has_logprobs
from autotune.quality.evaluation import Evaluation, Metric, shown
from autotune.quality.judge import Judge
from autotune.quality.metrics import BUILT_IN, guess_note, inferred_metric
from autotune.quality.outputs import Answers, is_ragged
from autotune.quality.sanity import WrongData, check_bar, check_baseline
from autotune.quality.texts import answers, counts_from_one
from autotune.quality.units import Units
from autotune.quality.verdict import MetricFailed, computing
from autotune.records import MEASURE
from autotune.study.quality import MaxDrop
from autotune.study.spec import StudyFile

MOST_SLICES, FEWEST_GROUPS = 500, 30
AGREEMENT_BAR = "5%"  # where agreement stands in for a divergence


def make_judge(
    file: StudyFile,
    model: Model,
    data: DataSets,
    named: tuple[Metric | None, tuple[Metric, ...]],
    of_texts: bool = False,
) -> Judge | None:
    """Return a study's judge, given the metrics that it names, or None if it has no quality set."""
    spec, rows, (metric, report) = file.study.quality, data.evaluation, named
    if spec is None or rows is None:
        return None

    def place(key: str) -> str:
        return file.place(f"quality.{key}")

    outputs = {tensor.name: tensor for tensor in model.outputs}
    classes = () if of_texts else class_names(file, model) or rows.class_names
    evaluation = Evaluation(spec, rows, outputs, place, classes, data.corpus, of_texts)
    _check_names(evaluation)
    _check_rows(evaluation)
    notes = []
    if metric is None:
        metric, other = inferred_metric(evaluation)
        notes += [guess_note(metric.name, other)] if other else []
    if spec.higher_is_better not in (None, metric.higher_is_better):
        cause = f"the direction of {metric.name} is fixed"
        raise BadInput(place("higher_is_better"), cause, "remove this key")
    if metric.name == "multiple_choice" and counts_from_one(evaluation.labels):
        cause = "choices are numbered from 0, and no label is 0"
        raise BadInput(place("labels"), cause, "give them as letters")
    if any(each.name == KL_DIVERGENCE for each in (metric, *report)):
        evaluation = _for_divergence(evaluation, metric)
    check_bar(evaluation, metric)
    notes += _notes(evaluation, metric, report)
    return Judge(evaluation, metric, report, Units(rows), tuple(notes))


def _for_divergence(evaluation: Evaluation, metric: Metric) -> Evaluation:
    """Refuse a study in which a divergence means nothing, and give it its usual bar."""
    spec, is_judged = evaluation.spec, metric.name == KL_DIVERGENCE
    if not evaluation.of_texts:
        place = evaluation.place("metric" if is_judged else "report")
        raise BadInput(place, f"{KL_DIVERGENCE} is for an LLM", "use agreement or cosine")
    if is_judged and "max_drop" not in spec.model_fields_set:
        return _with_bar(evaluation, USUAL_BAR)
    if is_judged and spec.max_drop.relative:
        cause = f"the baseline's {KL_DIVERGENCE} is about 0, so a share of it allows nothing"
        raise BadInput(evaluation.place("max_drop"), cause, f"write a number such as {USUAL_BAR}")
    return evaluation


def _with_bar(evaluation: Evaluation, bar: float | str, **more: None) -> Evaluation:
    changes = {"max_drop": MaxDrop.model_validate(bar), **more}
    return replace(evaluation, spec=evaluation.spec.model_copy(update=changes))


def _by_agreement(judge: Judge) -> Judge:
    """Return a judge that needs no log-probabilities."""
    judge = replace(judge, report=tuple(m for m in judge.report if m.name != KL_DIVERGENCE))
    if judge.metric.name != KL_DIVERGENCE:
        return judge
    evaluation = _with_bar(judge.evaluation, AGREEMENT_BAR, min_score=None)
    return replace(judge, evaluation=evaluation, metric=BUILT_IN["agreement"])


def settle(judge: Judge, baseline: Answers, unrepeatable: Collection[str] = ()) -> Judge:
    """Return a judge whose choices are made, for all variants, on the baseline's answers. Raise
    BadInput if those show the study to be wrong; where they are to a few rows, note it instead."""
    judge = _fitted(judge, baseline, unrepeatable)
    if any(each.name == KL_DIVERGENCE for each in (judge.metric, *judge.report)):
        fallback = _settled(_by_agreement(judge), baseline)
        if has_logprobs(baseline):
            return _settled(replace(judge, fallback=fallback), baseline)
        words = f"the server gives no log-probabilities, so there is no {KL_DIVERGENCE}"
        if fallback.metric is not judge.metric:
            words += f": quality is judged by agreement, which may drop by {AGREEMENT_BAR}"
        return replace(fallback, notes=(*fallback.notes, words))
    return _settled(judge, baseline)


def _settled(judge: Judge, baseline: Answers) -> Judge:
    evaluation = judge.evaluation
    documents = 0 if baseline.corpus is None else len(baseline.corpus)
    has_corpus = not evaluation.corpus or len(evaluation.corpus) == documents
    is_whole, scorings = has_corpus and len(baseline) >= judge.first_rows, []
    try:
        for metric in (judge.metric, *judge.report):
            with computing(metric):
                scorings.append(metric.settle(evaluation, baseline))
        notes = dict.fromkeys(note for scoring in scorings for note in scoring.notes)
        judge = replace(judge, scorings=tuple(scorings), notes=(*judge.notes, *notes))
        judge.assess(baseline, baseline, is_exact=True)
        more = check_baseline(evaluation, judge.metric, scorings[0], baseline) if has_corpus else ()
        return replace(judge, notes=(*judge.notes, *more))
    except MetricFailed as error:
        if error.needs_rows and not is_whole:
            return judge
        cause = f"on the output '{evaluation.output}', {error}"
        fix = "check quality.metric, quality.labels and quality.output against the model"
        key = "metric" if metric is judge.metric or len(scorings) > len(judge.report) else "report"
        raise BadInput(evaluation.place(key), cause, fix) from None
    except WrongData as error:
        if is_whole:
            raise
        words = f"on the first {len(baseline):,} rows, {error.cause}. A run may refuse the study"
        return replace(judge, notes=(*judge.notes, words))


def _fitted(judge: Judge, baseline: Answers, unrepeatable: Collection[str]) -> Judge:
    """Fit a judge to what only answers show: a list of boxes, or an output that is never alike."""
    evaluation, metric, notes = judge.evaluation, judge.metric, judge.notes
    outputs = baseline.outputs[evaluation.output]
    texts = answers(outputs) if evaluation.of_texts else []
    if texts.count("") > len(texts) / 2:
        fix = "raise quality.max_tokens, which reasoning may use up; or check server.endpoint"
        raise BadInput(evaluation.place("metric"), "most of the baseline's answers are empty", fix)
    lists_boxes = is_ragged(outputs) and outputs[0].shape[1:] == (PACKED,)
    if lists_boxes and metric.name == "cosine" and not evaluation.spec.metric:
        metric = BUILT_IN["matched_boxes"]
        notes = tuple(note for note in notes if not note.startswith(guess_note("cosine")))
        notes += (guess_note(metric.name, "cosine, if its rows are no boxes"),)
    if loose := [name for name in judge.other_outputs if name in unrepeatable]:
        notes += (f"the baseline does not repeat its {shown(loose)}, so no config is held to that",)
    return replace(judge, metric=metric, notes=notes, unrepeatable=frozenset(loose))


def _check_names(evaluation: Evaluation) -> None:
    spec = evaluation.spec
    named = [("output", spec.output), *(("ignore_outputs", name) for name in spec.ignore_outputs)]
    for key in ("boxes", "scores", "classes", "count") if spec.detection else ():
        named.append((f"detection.{key}", getattr(spec.detection, key)))
    for key, name in named:
        if name and name not in evaluation.outputs:
            cause = f"the model has no output '{name}'"
            raise BadInput(evaluation.place(key), cause, suggest(name, evaluation.outputs))
    if evaluation.output in spec.ignore_outputs and len(evaluation.outputs) > 1 and not spec.output:
        cause = f"'{evaluation.output}' is the output that is judged"
        raise BadInput(evaluation.place("ignore_outputs"), cause, "name that in quality.output")


def _check_rows(evaluation: Evaluation) -> None:
    rows, place = evaluation.rows, evaluation.place
    labels, slices = rows.labels, rows.slices
    if labels is not None and labels.dtype.kind == "f" and not np.isfinite(labels).all():
        fix = "remove the rows that have no label"
        raise BadInput(place("labels"), "some labels are NaN or infinite", fix)
    if slices is not None and (slices.ndim > 1 or len(np.unique(slices)) > MOST_SLICES):
        cause = f"it must give each row one of at most {MOST_SLICES} slices"
        raise BadInput(place("slice_by"), cause, "name a column such as a language")
    if path := evaluation.spec.annotations:
        read_annotations(path, rows, place("annotations"))


def _notes(evaluation: Evaluation, metric: Metric, report: tuple[Metric, ...]) -> Iterator[str]:
    spec = evaluation.spec
    if spec.has_labels and metric.against_baseline:
        fix = "to gate on them, set quality.metric to one that reads them"
        yield f"{metric.name} compares with the baseline, and ignores the labels: {fix}"
    if (spec.corpus or spec.pairs) and not any(
        each.task == "ranking" or each.name == "spearman" or "corpus" in each.asks_for
        for each in (metric, *report)
    ):
        key = "corpus" if spec.corpus else "pairs"
        yield f"{metric.name} does not read quality.{key}: give labels, and a metric for it"
    needs_all = metric.file and not (spec.group_by or spec.corpus or spec.min_rows)
    if needs_all and (rows := len(evaluation.rows)) > 2 * MEASURE.min_rows:
        words = f"all {rows:,} rows are scored, since {metric.name} may need them together"
        yield f"{words}: set quality.group_by, or quality.min_rows, to score fewer"
    groups = evaluation.rows.groups
    if groups is not None and (count := len(np.unique(groups))) < FEWEST_GROUPS:
        yield f"there are only {count} groups, so no variant whose answers differ is likely to pass"
    is_named = spec.output or metric.task == "answers" or (spec.detection and spec.detection.boxes)
    if len(evaluation.outputs) > 1 and not is_named and "all_outputs" not in metric.asks_for:
        words = f"{metric.name} is taken on the first output, '{evaluation.output}', as a guess"
        yield f"{words}: set quality.output"
