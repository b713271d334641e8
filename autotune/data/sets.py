"""Chooses the rows that carry the load, those that score quality, and those that calibrate int8."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from autotune.data.formats.chunk import SEQUENCE
from autotune.data.generated import generate_rows
from autotune.data.kept import NOTHING, Kept
from autotune.data.preprocess import Preprocess
from autotune.data.reading import read_rows
from autotune.data.relevance import corpus_ids, with_qrels
from autotune.data.rows import Rows
from autotune.errors import BadInput
from autotune.model.conversion import Conversion
from autotune.model.signature import Tensor
from autotune.records import Caveat
from autotune.study.spec import StudyFile

MOST_CALIBRATION_ROWS = 128
GENERATED_STEPS = 8
GENERATED = "the requests are generated, and real ones may take another time: set workload.inputs"


@dataclass(frozen=True)
class Needs:
    """What a study's metrics need of its data, beside the model's inputs."""

    kept: Kept = NOTHING
    words: bool = False  # each text is a list of words, whose tokens must be known
    boxes: bool = False  # each image must reach the model whole
    context: bool = False  # each row's second text must be known by its tokens


@dataclass(frozen=True)
class DataSets:
    """Holds a study's rows by use, each set shuffled. No calibration row is an evaluation row."""

    workload: Rows
    evaluation: Rows | None
    calibration: Rows | None
    notes: tuple[str | Caveat, ...]
    corpus: Rows | None = None  # the documents that the evaluation rows are queries of
    steps: Preprocess | None = None  # that made the inputs

    @property
    def scored(self) -> list[Rows]:
        """List the sets of requests that are sent to score a variant."""
        second = self.evaluation and self.evaluation.paired and self.evaluation.second
        return [rows for rows in (self.evaluation, self.corpus, second) if rows]

    def with_calibration(self) -> "DataSets":
        """Add calibration rows if the study names none and there are real rows to spare."""
        unfit = self.workload.source == "generated" or self.workload.sequences is not None
        if self.calibration is not None or unfit:
            return self
        if self.evaluation is None:
            return replace(self, calibration=self.workload.take(slice(MOST_CALIBRATION_ROWS)))
        held = self.evaluation.cut(min(MOST_CALIBRATION_ROWS, len(self.evaluation) // 5))
        if held > len(self.evaluation) / 2:  # one group is most of the set
            return self
        evaluation = self.evaluation.take(slice(held, None))
        calibration = _without(self.evaluation.take(slice(held)).unlabelled, evaluation)
        if len(calibration) == 0:
            return self
        note = (
            f"{held} evaluation rows are held out to calibrate int8, so they do not count toward "
            "quality: set calibration.data to keep them"
        )
        return replace(
            self,
            evaluation=evaluation,
            calibration=calibration.take(slice(MOST_CALIBRATION_ROWS)),
            notes=(*self.notes, note),
        )


def scored_columns(file: StudyFile, kept: Kept = NOTHING) -> Kept:
    """Add the columns that the study names for labels, slices and groups to those that are kept."""
    labels, slices, groups = (
        (name, file.place(f"quality.{key}")) if (name := getattr(file.study.quality, key)) else None
        for key in ("labels", "slice_by", "group_by")
    )
    return replace(kept, labels=labels, slices=slices, groups=groups)


def for_scoring(file: StudyFile, rows: Rows) -> Rows:
    """Shuffle an evaluation set, or refuse one that has too few rows or groups to show anything."""
    if len(rows) < 2:
        cause = "one row cannot show a change in quality"
        raise BadInput(file.place("quality.data"), cause, "give a few hundred")
    if rows.groups is not None:
        place, sequences = file.place("quality.group_by"), rows.sequences
        if np.ptp(rows.groups) == 0:
            raise BadInput(place, "all the rows are of one group", "name a column such as a query")
        steps = () if sequences is None else set(zip(sequences, rows.groups, strict=True))
        if len(steps) > len(dict(steps)):
            raise BadInput(place, "a sequence's steps are in different groups", "keep them in one")
    return rows.shuffled(file.study.seed)


def read_sets(
    file: StudyFile,
    inputs: tuple[Tensor, ...],
    stateful: bool = False,
    needs: Needs = Needs(),
    own: Conversion | None = None,
) -> DataSets:
    study, notes = file.study, []
    evaluation = calibration = corpus = None
    length, column = study.workload.sequence_length, study.workload.sequence_by
    sequences = (column or SEQUENCE, file.place("workload.sequence_by")) if stateful else None
    by_words = needs.words or bool(study.preprocess.serve and own and own.task == "tagging")
    how = by_words, needs.boxes, needs.context, own
    steps = Preprocess(study.preprocess, file.path.parent, file.place, *how)
    pairs = study.quality.pairs if study.quality else ()

    def read(path: Path, place: str, kept: Kept = NOTHING, text: str | None = None) -> Rows:
        kept = replace(kept, sequences=sequences, may_lack_sequences=bool(length and not column))
        rows = read_rows(path, inputs, place, kept, steps, text)
        return _in_sequences(rows, length) if length and rows.sequences is None else rows

    if spec := study.quality:
        place = file.place("quality.data")
        evaluation = read(spec.data, place, scored_columns(file, needs.kept), *pairs[:1])
        if pairs:
            second = read(spec.data, place, text=pairs[1])
            evaluation = replace(evaluation, paired=second.columns, raw_paired=second.raw)
        if spec.corpus:
            kept = Kept(others=corpus_ids(spec), every=needs.kept.every)
            corpus = read(spec.corpus, file.place("quality.corpus"), kept, spec.corpus_text)
        if spec.qrels:
            evaluation = with_qrels(evaluation, spec.qrels, file.place("quality.qrels"))
        evaluation = for_scoring(file, evaluation)

    if study.workload.inputs:
        workload = read(study.workload.inputs, file.place("workload.inputs")).shuffled(study.seed)
    elif evaluation is not None:
        workload = evaluation.unlabelled
    else:
        workload = generate_rows(inputs, study.seed)
        workload = _in_sequences(workload, length or GENERATED_STEPS) if stateful else workload
        notes.append(Caveat(words=GENERATED, topic="throughput"))

    if study.calibration:
        place = file.place("calibration.data")
        calibration = read(study.calibration.data, place).unlabelled.shuffled(study.seed)
        for scored in filter(None, (evaluation, corpus)):
            calibration = _without(calibration, scored)
        if len(calibration) == 0:
            kind = "an evaluation row or a document" if corpus else "an evaluation row"
            cause = f"each of its rows is also {kind}, which would flatter the score"
            raise BadInput(place, cause, "give other rows, or remove the key to hold some out")
        calibration = calibration.take(slice(MOST_CALIBRATION_ROWS))
    return DataSets(workload, evaluation, calibration, tuple(notes), corpus, steps)


def _in_sequences(rows: Rows, length: int) -> Rows:
    return replace(rows, sequences=np.arange(len(rows)) // length)


def _without(rows: Rows, others: Rows) -> Rows:
    return rows.take(~np.isin(rows.keys(), replace(others, paired=None).keys()))
