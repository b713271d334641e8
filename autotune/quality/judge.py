"""Judges a variant's answers: by the study's metric, its slices and classes, and each output."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from autotune.quality.boxes import box_outputs
from autotune.quality.classification import decoder_for
from autotune.quality.collapse import collapsed
from autotune.quality.divergence import KL_DIVERGENCE, has_logprobs
from autotune.quality.evaluation import Evaluation, Metric, Scoring
from autotune.quality.extraction import span_outputs
from autotune.quality.movement import flipped_share, movement, verdict_of
from autotune.quality.outputs import Answers
from autotune.quality.tally import Tally
from autotune.quality.units import Units
from autotune.quality.verdict import VERDICTS, MetricFailed, compare, computing, score
from autotune.records import MEASURE, Movement, Quality, Score, Slice, Verdict
from autotune.study.arrays import Array

LEAST_LEAD = 1e-6  # of the baseline over a constant answer; less is rounding
MOST_COLLAPSED = 20  # classes that a result lists


@dataclass(frozen=True)
class Judge:
    evaluation: Evaluation
    metric: Metric
    report: tuple[Metric, ...]
    units: Units
    notes: tuple[str, ...] = ()
    scorings: tuple[Scoring, ...] = ()  # once it is settled: the metric's, and then the report's
    unrepeatable: frozenset[str] = frozenset()  # outputs that the baseline does not give twice
    # The baseline's answers on another pass. An LLM's greedy text depends on its batch-mates, so
    # the baseline agrees with itself only in part, and a variant is held to that.
    earlier: Answers | None = None
    fallback: "Judge | None" = None  # for a variant whose server gives no log-probabilities

    @property
    def first_rows(self) -> int:
        """Return how many rows score every variant. A function may need all the rows at once."""
        rows, spec = self.evaluation.rows, self.evaluation.spec
        needs_all = self.metric.file and not (spec.group_by or spec.corpus)
        return rows.cut(
            min(len(rows), spec.min_rows or (len(rows) if needs_all else MEASURE.min_rows))
        )

    @property
    def read_outputs(self) -> list[str]:
        """List the outputs that the metric judges."""
        evaluation = self.evaluation
        if self.metric.task == "answers":
            return span_outputs(evaluation)
        return box_outputs(evaluation) if self.metric.task == "boxes" else [evaluation.output]

    @property
    def other_outputs(self) -> list[str]:
        """List the outputs that no metric judges, and that must not move from the baseline's."""
        aside = {*self.read_outputs, *self.evaluation.spec.ignore_outputs, *self.unrepeatable}
        return [name for name in self.evaluation.outputs if name not in aside]

    @property
    def varying_outputs(self) -> list[str]:
        """List the outputs that need not have the baseline's shapes."""
        lists_boxes = self.metric.task == "boxes"
        return [*self.evaluation.spec.ignore_outputs, *(self.read_outputs if lists_boxes else ())]

    def repeats(self, again: Answers, baseline: Answers) -> bool:
        """Say whether the baseline's second answers have its texts and all but its chances."""
        if self.metric.name != KL_DIVERGENCE:
            return False  # a few equal texts say little of the rest
        output, found = self.evaluation.output, self.assess(again, baseline)
        is_same = np.array_equal(again.outputs[output], baseline.outputs[output][: len(again)])
        return is_same and (found.score or 0) < MEASURE.nil_floor_share * (found.max_drop or 0)

    def held_to(self, again: Answers) -> "Judge":
        """Return the judge for a baseline that gave these answers on another pass."""
        return replace(self, earlier=again, fallback=self.fallback and self.fallback.held_to(again))

    def assess(self, answers: Answers, baseline: Answers, is_exact: bool = False) -> Quality:
        """Judge answers to the first rows against the baseline's. May raise MetricFailed."""
        if self.fallback and not has_logprobs(answers):
            return self.fallback.assess(answers, baseline, is_exact)
        count, spec = len(answers), self.evaluation.spec
        baseline, truth = (side.take(slice(count)) for side in (baseline, self.earlier or baseline))

        def tallies(metric: Metric, scoring: Scoring) -> tuple[Tally, Tally]:
            with computing(metric):
                labels = scoring.labels[:count]
                return scoring.tally(answers, truth, labels), scoring.tally(baseline, truth, labels)

        shown = {}
        for metric, scoring in zip(self.report, self.scorings[1:], strict=True):
            value, before = (score(metric, side) for side in tallies(metric, scoring))
            shown[metric.name] = Score(score=value, delta=value - before)
        ours, theirs = pair = tallies(self.metric, self.scorings[0])
        units = np.arange(count) if is_exact else self.units.of_first(count)
        found = compare(self.metric, pair, ours.items, units[ours.rows], spec.max_drop, is_exact)
        found = found.but(rows=count, report=shown, outputs=self._movements(answers, baseline))
        found = found.but(flipped_share=self._flipped(pair, answers, baseline))
        if found.rows_to_decide:  # a query may have many rows
            found = found.but(rows_to_decide=found.rows_to_decide * count // len(ours.rows))
        if self.evaluation.rows.slices is not None:
            found = self._with_slices(found, pair, units, is_exact)
        if ours.counts and theirs.counts and not is_exact:
            lost = collapsed(ours.counts, theirs.counts, units, self.evaluation.classes)
            found = found.but(collapsed=lost[:MOST_COLLAPSED])
        for verdict, cause in self._objections(found):
            is_first_doubt = verdict == found.verdict == "inconclusive" and not found.cause
            if is_first_doubt or VERDICTS.index(verdict) < VERDICTS.index(found.verdict):
                found = found.but(verdict=verdict, cause=cause, deciding_slice=None)
        return found

    def _movements(self, answers: Answers, baseline: Answers) -> dict[str, Movement]:
        found = {}
        for name, rows in answers.outputs.items():
            if not (
                self.evaluation.of_texts or name in (*self.varying_outputs, *self.unrepeatable)
            ):
                own = movement(rows, baseline.outputs[name])
                found[name] = (
                    own.but(verdict=verdict_of(own)) if name in self.other_outputs else own
                )
        return found

    def _flipped(self, pair: tuple[Tally, Tally], *sides: Answers) -> float | None:
        """Return the share of the answers whose class is not the baseline's, if they have one."""
        ours, theirs = (tally.answers for tally in pair)
        if ours is not None and theirs is not None:
            return flipped_share(ours, theirs)
        ours, theirs = (side.outputs[self.evaluation.output] for side in sides)
        if np.asarray(theirs[0]).dtype.kind != "f":
            return flipped_share(ours, theirs)
        spec, decoder = self.evaluation.spec, decoder_for(theirs)
        may_be_classes = self.metric.name == "cosine" and not (
            spec.pooling or spec.pairs or spec.corpus
        )
        if may_be_classes and decoder.count:
            return flipped_share(decoder(ours), decoder(theirs))
        return None

    def _objections(self, found: Quality) -> Iterator[tuple[Verdict, str]]:
        """Yield the verdicts, and their causes, that the metric's own may be lowered to."""
        spec, sign = self.evaluation.spec, 1 if self.metric.higher_is_better else -1
        if spec.min_score is not None and sign * (found.score or 0) < sign * spec.min_score:
            yield "fail", f"{found.metric} is {found.score:.4g}, worse than quality.min_score"
        allows_collapse = (found.max_drop or 0) >= abs((found.score or 0) - (found.delta or 0)) / 2
        for lost in () if allows_collapse else found.collapsed:
            yield lost.verdict, f"it finds {lost}"
        if spec.min_score is None and (constant := self.scorings[0].constant) is not None:
            lead = sign * ((found.score or 0) - (found.delta or 0) - constant)
            is_unguarded = LEAST_LEAD < lead <= (found.max_drop or 0) / MEASURE.constant_loss_share
            if (
                is_unguarded
                and not found.collapsed
                and -found.gain > MEASURE.constant_loss_share * lead
            ):
                words = f"it is nearer to a constant answer's {constant:.4g} than to the baseline"
                yield "fail" if self.metric.against_baseline else "inconclusive", words
        aside = "if that is no harm, list it in quality.ignore_outputs"
        for name, moved in found.outputs.items():
            words = f"the output '{name}' is far from the baseline's"
            is_unseen = self.metric.ignores_scale and name in self.read_outputs
            if is_unseen and (moved.drift or 0) > MEASURE.ruined_drift_share:
                yield "inconclusive", f"{words}, which {found.metric} cannot see: {aside}"
            if moved.changed_share > moved.moved_share:
                yield moved.verdict, f"{words} in {moved.changed_share:.1%} of its values: {aside}"
            yield moved.verdict, f"{words} in {moved.moved_share:.1%} of the rows: {aside}"

    def _with_slices(
        self, whole: Quality, pair: tuple[Tally, Tally], units: Array, is_exact: bool
    ) -> Quality:
        spec, rows = self.evaluation.spec, pair[0].rows
        assert self.evaluation.rows.slices is not None
        names, slices = self.evaluation.rows.slices[rows], {}
        for name in np.unique(names):
            items = np.flatnonzero(names == name)
            slices[str(name)] = Slice(rows=len(items))
            with contextlib.suppress(MetricFailed):
                if len(items) > 1:
                    own = units[rows[items]]
                    part = compare(self.metric, pair, items, own, spec.max_drop, is_exact)
                    slices[str(name)] = Slice(**dict(part))
        whole, sign = whole.but(slices=slices), 1 if self.metric.higher_is_better else -1
        ranks = {n: (VERDICTS.index(s.verdict), sign * (s.delta or 0)) for n, s in slices.items()}
        worst = min(ranks, key=lambda name: ranks[name])
        verdict = slices[worst].verdict
        if spec.hold_slices and VERDICTS.index(verdict) < VERDICTS.index(whole.verdict):
            return whole.but(verdict=verdict, deciding_slice=worst, rows_to_decide=None)
        return whole
