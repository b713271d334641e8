"""Lists the built-in metrics, and finds those that a study names or implies."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

from autotune.data.coco import IMAGE_COLUMNS
from autotune.data.kept import Kept
from autotune.data.relevance import QUERY_IDS
from autotune.data.sets import Needs
from autotune.errors import BadInput, require, suggest
from autotune.quality import (
    classification,
    detection,
    divergence,
    embeddings,
    extraction,
    regression,
    spans,
    texts,
)
from autotune.quality.custom import custom_metric
from autotune.quality.evaluation import Evaluation, Metric
from autotune.quality.ranking import DEEPEST, ranking
from autotune.study.spec import StudyFile

METRICS = (
    Metric("accuracy", classification.accuracy),
    Metric("f1", classification.f1),
    Metric("exact_match", texts.exact_match),
    Metric("multiple_choice", texts.multiple_choice),
    Metric("roc_auc", classification.roc_auc, ignores_scale=True),
    Metric("mae", partial(regression.error, power=1), higher_is_better=False, is_bounded=False),
    Metric("rmse", partial(regression.error, power=2), higher_is_better=False, is_bounded=False),
    Metric("agreement", classification.agreement, against_baseline=True),
    Metric(
        divergence.KL_DIVERGENCE,
        divergence.kl_divergence,
        higher_is_better=False,
        against_baseline=True,
        is_bounded=False,
    ),
    Metric("cosine", embeddings.cosine, against_baseline=True, ignores_scale=True),
    Metric("spearman", embeddings.spearman, ignores_scale=True),
    Metric("span_f1", spans.span_f1, task="spans", library="seqeval"),
    Metric("map", detection.mean_average_precision, task="boxes", library="pycocotools"),
    Metric("matched_boxes", detection.matched_boxes, against_baseline=True, task="boxes"),
    Metric("answer_f1", extraction.answer_f1, task="answers"),
    Metric("matched_answers", extraction.matched_answers, against_baseline=True, task="answers"),
)
BUILT_IN = {metric.name: metric for metric in METRICS}
PATTERNS = ("top_5", "ndcg@10", "recall@10", "mrr", "mrr@10", "FILE.py:FUNCTION")


def find_metric(name: str, folder: Path, place: str, has_labels: bool) -> Metric:
    if ".py" in name:
        return custom_metric(name, folder, place, has_labels)
    word = re.sub(r"[- ]", "_", name.strip().lower())
    if match := re.fullmatch(r"top_?([1-9]\d*)(_accuracy)?", word):
        metric = Metric(f"top_{match[1]}", partial(classification.top_k, k=int(match[1])))
    elif match := re.fullmatch(r"(ndcg|recall|mrr)_?(?:@|at)?_?([1-9]\d{0,5})|(mrr)", word):
        measure, k = match[1] or match[3], int(match[2] or DEEPEST)
        settle, spelt = partial(ranking, measure=measure, k=k), match[3] or f"{measure}@{k}"
        metric = Metric(spelt, settle, task="ranking", library="pytrec_eval")
    elif word in BUILT_IN:
        metric = BUILT_IN[word]
    else:
        raise BadInput(place, f"'{name}' is not a metric", suggest(word, [*BUILT_IN, *PATTERNS]))
    if not metric.against_baseline and not has_labels:
        key = "annotations" if metric.task == "boxes" else "labels"
        others = "matched_boxes, which compares" if metric.task == "boxes" else None
        fix = f"set quality.{key}, or use {others or 'agreement or cosine, which compare'}"
        raise BadInput(place, f"{metric.name} needs the right answers", f"{fix} with the baseline")
    if metric.library:
        require(metric.library, "metrics", place)
    return metric


def named_metrics(file: StudyFile) -> tuple[Metric | None, tuple[Metric, ...]]:
    """Return the metric that a study names or that its keys imply, if any, and those to report."""
    if (spec := file.study.quality) is None:
        return None, ()

    def find(name: str, key: str) -> Metric:
        place = file.place(f"quality.{key}")
        metric = find_metric(name, file.path.parent, place, spec.has_labels)
        if metric.task == "ranking" and not (spec.corpus or spec.group_by):
            fix = "set quality.corpus to search one, or quality.group_by to rank each query's rows"
            raise BadInput(place, f"{metric.name} needs queries", fix)
        if not (metric.against_baseline or metric.file) and (
            bool(spec.annotations) != (metric.task == "boxes")
        ):
            cause = "map is the metric of a COCO file, and needs one"
            raise BadInput(place, cause, "give both quality.annotations and 'metric: map'")
        return metric

    implied = {
        "ndcg@10": spec.corpus and spec.has_labels,
        "spearman": spec.pairs and spec.has_labels,
        "map": spec.annotations,
        "matched_boxes": spec.detection,
    }
    name = spec.metric or next((name for name, applies in implied.items() if applies), None)
    metric = find(name, "metric") if name else None
    if metric and metric.file and spec.higher_is_better is False:
        metric = replace(metric, higher_is_better=False)
    return metric, tuple(find(name, "report") for name in spec.report)


def needs_of(file: StudyFile, metric: Metric | None, report: tuple[Metric, ...]) -> Needs:
    """Say what these metrics need of a study's data."""
    metrics, spec = [each for each in (metric, *report) if each], file.study.quality
    tasks, kept = {each.task for each in metrics}, Kept()
    if tasks & {"ranking", "spans", "answers"}:
        kept = replace(kept, labels_as="cells")
    elif metric and metric.file:
        kept = replace(kept, labels_as="ragged")
    others = [*(QUERY_IDS if spec and spec.qrels else ())]
    others += IMAGE_COLUMNS if spec and spec.annotations else ()
    asks = any(each.asks_for & {"columns", "corpus_columns"} for each in metrics)
    return Needs(
        replace(kept, others=others, every=asks),
        "spans" in tasks,
        "boxes" in tasks,
        "answers" in tasks,
    )


def guess_note(name: str, other: str = "") -> str:
    return f"quality.metric is guessed to be {name}: set it to that, or to {other}"


def inferred_metric(evaluation: Evaluation) -> tuple[Metric, str | None]:
    """Choose a metric by the output and the labels. If that is a guess, say what else to try."""
    output, labels = evaluation.outputs[evaluation.output], evaluation.rows.labels
    width = output.shape[-1] if output.dtype.kind == "f" else 1
    if labels is None:
        if output.dtype.kind != "f":
            return BUILT_IN["agreement"], None
        if width == 1:
            cause = (
                f"'{output.name}' is one number a row, which could be a class's score or a quantity"
            )
            fix = (
                "set it to agreement for a score; for a quantity, give quality.labels or a function"
            )
            raise BadInput(evaluation.place("metric"), cause, fix)
        if evaluation.spec.pooling or evaluation.spec.pairs or evaluation.corpus:
            return BUILT_IN["cosine"], None
        if len(evaluation.outputs) > 1 and any(
            t.shape[-1] == 4 and len(t.shape) > 2 for t in evaluation.outputs.values()
        ):
            return BUILT_IN["cosine"], "matched_boxes, with quality.detection, if it finds boxes"
        return BUILT_IN["cosine"], "agreement, if it holds the scores of classes"
    if evaluation.of_texts:
        return BUILT_IN["exact_match"], None
    one_class_a_row = labels.size == len(labels) and (width != 1 or output.dtype.kind != "f")
    if labels.dtype.kind != "f" or one_class_a_row or classification.is_one_hot(labels):
        return BUILT_IN["accuracy"], None
    if (labels % 1 != 0).any():
        return BUILT_IN["rmse"], None
    if width == 1 and len(set(labels.flat)) == 2:
        return BUILT_IN["accuracy"], "rmse, if the labels are quantities"
    return BUILT_IN["rmse"], "accuracy, if the labels are classes"
