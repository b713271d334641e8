"""Chooses the rows that carry the load, those that score quality, and those that calibrate int8."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from autotune.data.formats.chunk import SEQUENCE
from autotune.data.generated import generate_rows
from autotune.data.preprocess import Preprocess
from autotune.data.reading import Named, read_rows
from autotune.data.rows import Rows
from autotune.errors import BadInput
from autotune.model.signature import Tensor
from autotune.records import Caveat
from autotune.study.spec import StudyFile

MOST_CALIBRATION_ROWS = 128
GENERATED_STEPS = 8
GENERATED = "the requests are generated, and real ones may take another time: set workload.inputs"


@dataclass(frozen=True)
class DataSets:
    """Holds a study's rows by use, each set shuffled. No calibration row is an evaluation row."""

    workload: Rows
    evaluation: Rows | None
    calibration: Rows | None
    notes: tuple[str | Caveat, ...]

    def with_calibration(self) -> "DataSets":
        """Add calibration rows if the study names none and there are real rows to spare."""
        unfit = self.workload.source == "generated" or self.workload.sequences is not None
        if self.calibration is not None or unfit:
            return self
        if self.evaluation is None:
            return replace(self, calibration=self.workload.take(slice(MOST_CALIBRATION_ROWS)))
        held = min(MOST_CALIBRATION_ROWS, len(self.evaluation) // 5)
        evaluation = self.evaluation.take(slice(held, None))
        calibration = _without(self.evaluation.take(slice(held)), evaluation)
        if len(calibration) == 0:
            return self
        note = (
            f"{held} evaluation rows are held out to calibrate static int8, and do not score; "
            "set calibration.data to keep them"
        )
        return DataSets(self.workload, evaluation, calibration, (*self.notes, note))


def scored_columns(file: StudyFile) -> tuple[Named | None, Named | None]:
    """Return the columns that the study names for labels and for slices, each with its place."""
    labels, groups = (
        (name, file.place(f"quality.{key}")) if (name := getattr(file.study.quality, key)) else None
        for key in ("labels", "slice_by")
    )
    return labels, groups


def read_sets(file: StudyFile, inputs: tuple[Tensor, ...], stateful: bool = False) -> DataSets:
    study, notes = file.study, []
    evaluation = calibration = None
    length, column = study.workload.sequence_length, study.workload.sequence_by
    sequences = (column or SEQUENCE, file.place("workload.sequence_by")) if stateful else None
    may_lack = sequences if length and not column else None
    preprocess = Preprocess(study.preprocess, file.path.parent, file.place)

    def read(path: Path, place: str, scored: bool = False) -> Rows:
        labels, groups = scored_columns(file) if scored else (None, None)
        rows = read_rows(path, inputs, place, labels, groups, preprocess, sequences, may_lack)
        return _in_sequences(rows, length) if length and rows.sequences is None else rows

    if spec := study.quality:
        place = file.place("quality.data")
        evaluation = read(spec.data, place, scored=True)
        if len(evaluation) < 2:
            raise BadInput(place, "one row cannot show a change in quality", "give a few hundred")
        evaluation = evaluation.shuffled(study.seed)

    if study.workload.inputs:
        workload = read(study.workload.inputs, file.place("workload.inputs")).shuffled(study.seed)
    elif evaluation is not None:
        workload = replace(evaluation, labels=None, groups=None)
    else:
        workload = generate_rows(inputs, study.seed)
        workload = _in_sequences(workload, length or GENERATED_STEPS) if stateful else workload
        notes.append(Caveat(words=GENERATED, topic="throughput"))

    if study.calibration:
        place = file.place("calibration.data")
        calibration = read(study.calibration.data, place).shuffled(study.seed)
        if evaluation is not None:
            calibration = _without(calibration, evaluation)
        if len(calibration) == 0:
            cause = "each of its rows is also an evaluation row, which would flatter the score"
            raise BadInput(place, cause, "give other rows, or remove the key to hold some out")
        calibration = calibration.take(slice(MOST_CALIBRATION_ROWS))
    return DataSets(workload, evaluation, calibration, tuple(notes))


def _in_sequences(rows: Rows, length: int) -> Rows:
    return replace(rows, sequences=np.arange(len(rows)) // length)


def _without(rows: Rows, others: Rows) -> Rows:
    return rows.take(~np.isin(rows.keys(), others.keys()))
