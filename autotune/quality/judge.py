"""Judges a variant's outputs by a study's quality metric and its allowed drop."""

import contextlib
from dataclasses import dataclass, replace

import numpy as np

from autotune.data.rows import Rows
from autotune.errors import BadInput, suggest
from autotune.model.signature import Tensor
from autotune.quality.metrics import Metric, find_metric, is_one_hot
from autotune.quality.outputs import Outputs
from autotune.quality.texts import answers, counts_from_one
from autotune.quality.verdict import MetricFailed, compare, score
from autotune.records import Quality, Score, Slice
from autotune.study.arrays import Array
from autotune.study.spec import MaxDrop, StudyFile

VERDICTS = ("fail", "inconclusive", "pass", "unchecked")  # the worst first
MOST_SLICES = 500


@dataclass(frozen=True)
class Judge:
    metric: Metric
    report: tuple[Metric, ...]
    output: str
    labels: Array | None
    bar: MaxDrop
    place: str
    groups: Array | None = None
    holds_slices: bool = False
    # The baseline's outputs on an earlier pass. An LLM's greedy text depends on its batch-mates, so
    # the baseline agrees with itself only in part, and a variant is held to that.
    earlier: Outputs | None = None
    of_texts: bool = False  # the outputs are an LLM's texts, so a few equal ones prove little

    def assess(self, outputs: Outputs, reference: Outputs) -> Quality:
        """Judge outputs, or their first rows, against the baseline's. May raise MetricFailed."""
        ours = outputs[self.output]
        theirs = reference[self.output][: len(ours)]

        def truth(metric: Metric) -> Array:
            if self.labels is None or metric.against_baseline:
                return (self.earlier or reference)[self.output][: len(ours)]
            return self.labels[: len(ours)]

        shown = {}
        for metric in self.report:
            value, baseline = (score(metric, side, truth(metric)) for side in (ours, theirs))
            shown[metric.name] = Score(score=value, delta=value - baseline)
        sampled = self.of_texts and outputs is not reference
        whole = compare(self.metric, ours, theirs, truth(self.metric), self.bar, sampled)
        whole = whole.but(report=shown)
        if self.groups is None:
            return whole
        groups, sides = self.groups[: len(ours)], (ours, theirs, truth(self.metric))
        slices = {
            str(name): self._slice(*(side[groups == name] for side in sides), sampled=sampled)
            for name in np.unique(groups)
        }
        whole, sign = whole.but(slices=slices), 1 if self.metric.higher_is_better else -1
        ranks = {n: (VERDICTS.index(s.verdict), sign * (s.delta or 0)) for n, s in slices.items()}
        worst = min(ranks, key=lambda name: ranks[name])
        verdict = slices[worst].verdict
        if self.holds_slices and VERDICTS.index(verdict) < VERDICTS.index(whole.verdict):
            return whole.but(verdict=verdict, deciding_slice=worst, rows_to_decide=None)
        return whole

    def _slice(self, ours: Array, theirs: Array, truth: Array, *, sampled: bool) -> Slice:
        with contextlib.suppress(MetricFailed):
            if len(ours) > 1:
                return Slice(**dict(compare(self.metric, ours, theirs, truth, self.bar, sampled)))
        return Slice(rows=len(ours))

    def assess_baseline(self, reference: Outputs, whole: bool = True) -> Quality:
        """Score the baseline. Raise BadInput if the metric fails or no config could do worse, which
        is the study's fault. Unless `whole`, the outputs are stand-ins, and may score 0."""
        texts = answers(reference[self.output]) if self.of_texts else []
        if texts.count("") > len(texts) / 2:
            fix = "raise quality.max_tokens, which reasoning may use up; or check server.endpoint"
            raise BadInput(self.place, "most of the baseline's answers are empty", fix)
        fix = "check quality.metric, quality.labels and quality.output against the model"
        try:
            found = self.assess(reference, reference)
        except MetricFailed as error:
            raise BadInput(self.place, f"on the output '{self.output}', {error}", fix) from None
        if whole and self.of_texts and not (self.metric.file or found.score):
            first = texts[0][:80]
            cause = f"the baseline's {self.metric.name} is 0, with answers such as {first!r}"
            raise BadInput(self.place, cause, "ask for the answer alone, or choose another metric")
        return found


def make_judge(
    file: StudyFile, outputs: tuple[Tensor, ...], rows: Rows | None, of_texts: bool = False
) -> Judge | None:
    spec = file.study.quality
    if spec is None or rows is None:
        return None
    by_name = {tensor.name: tensor for tensor in outputs}
    output = by_name.get(spec.output or outputs[0].name)
    if output is None:
        cause = f"the model has no output '{spec.output}'"
        raise BadInput(file.place("quality.output"), cause, suggest(str(spec.output), by_name))
    labels, groups, place = rows.labels, rows.groups, file.place("quality.metric")
    if labels is not None and labels.dtype.kind == "f" and not np.isfinite(labels).all():
        fix = "remove the rows that have no label"
        raise BadInput(file.place("quality.labels"), "some labels are NaN or infinite", fix)

    def find(name: str, key: str) -> Metric:
        found = find_metric(name, file.path.parent, file.place(key), labels is not None)
        if of_texts and found.file:
            return replace(found, function=lambda *sides: found.function(*map(_flat_text, sides)))
        return found

    if labels is None and not spec.metric and output.dtype.kind == "f" and output.shape[-1] == 1:
        cause = f"'{output.name}' is one number a row, which could be a class's score or a quantity"
        fix = "set it to agreement for a score; for a quantity, give quality.labels or a function"
        raise BadInput(place, cause, fix)
    usual = "exact_match" if of_texts and labels is not None else _default_metric(output, labels)
    metric = find(spec.metric or usual, "quality.metric")
    if spec.higher_is_better not in (None, metric.higher_is_better):
        if metric.file is None:
            cause = f"the direction of {metric.name} is fixed"
            raise BadInput(file.place("quality.higher_is_better"), cause, "remove this key")
        metric = replace(metric, higher_is_better=False)
    if metric.name == "multiple_choice" and labels is not None and counts_from_one(labels):
        cause = "choices are numbered from 0, and no label is 0"
        raise BadInput(file.place("quality.labels"), cause, "give them as letters")
    report = tuple(find(name, "quality.report") for name in spec.report)
    if groups is not None and (groups.ndim > 1 or len(np.unique(groups)) > MOST_SLICES):
        cause = f"it must give each row one of at most {MOST_SLICES} groups"
        raise BadInput(file.place("quality.slice_by"), cause, "name a column such as a language")
    bar, hold = spec.max_drop, spec.hold_slices
    return Judge(metric, report, output.name, labels, bar, place, groups, hold, of_texts=of_texts)


def _flat_text(rows: Array) -> Array:
    return rows.ravel() if rows.size == len(rows) else rows


def _default_metric(output: Tensor, labels: Array | None) -> str:
    width = output.shape[-1] if output.dtype.kind == "f" else 1
    if labels is None:
        return "cosine" if width != 1 else "agreement"
    one_class_a_row = labels.size == len(labels) and (width != 1 or output.dtype.kind != "f")
    has_classes = labels.dtype.kind != "f" or one_class_a_row or is_one_hot(labels)
    return "accuracy" if has_classes else "rmse"
