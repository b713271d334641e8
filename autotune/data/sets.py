"""Which rows carry the load, which score, and which calibrate."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from autotune.data.generated import generate_rows
from autotune.data.preprocess import Preprocess
from autotune.data.reading import read_rows
from autotune.data.rows import Rows
from autotune.errors import BadInput
from autotune.model.signature import Tensor
from autotune.study.spec import StudyFile

MOST_CALIBRATION_ROWS = 128


@dataclass(frozen=True)
class DataSets:
    """Each is shuffled by the seed. No calibration row is an evaluation row."""

    workload: Rows
    evaluation: Rows | None
    calibration: Rows | None
    notes: tuple[str, ...]

    def with_calibration(self) -> "DataSets":
        """Finds calibration rows where the study names none, if there are real ones to spare."""
        if self.calibration is not None or self.workload.source == "generated":
            return self
        if self.evaluation is None:
            rows = self.workload.take(slice(MOST_CALIBRATION_ROWS))
            return DataSets(self.workload, None, rows, self.notes)
        held = min(MOST_CALIBRATION_ROWS, len(self.evaluation) // 5)
        evaluation = self.evaluation.take(slice(held, None))
        calibration = _apart(self.evaluation.take(slice(held)), evaluation)
        if len(calibration) == 0:
            return self
        note = (
            f"{held} evaluation rows are held out to calibrate static int8, and do not score; "
            "set calibration.data to keep them"
        )
        return DataSets(self.workload, evaluation, calibration, (*self.notes, note))


def read_sets(file: StudyFile, inputs: tuple[Tensor, ...]) -> DataSets:
    study, notes = file.study, []
    evaluation = calibration = None
    read = partial(read_rows, preprocess=Preprocess(study.preprocess, file.path.parent, file.place))
    if spec := study.quality:
        place = file.place("quality.data")
        labels, groups = (
            (name, file.place(f"quality.{key}")) if (name := getattr(spec, key)) else None
            for key in ("labels", "slice_by")
        )
        evaluation = read(spec.data, inputs, place, labels, groups)
        if len(evaluation) < 2:
            raise BadInput(place, "one row cannot show a change in quality", "give a few hundred")
        evaluation = evaluation.shuffled(study.seed)

    if study.workload.inputs:
        workload = read(study.workload.inputs, inputs, file.place("workload.inputs"))
        workload = workload.shuffled(study.seed)
    elif evaluation is not None:
        workload = replace(evaluation, labels=None, groups=None)
    else:
        workload = generate_rows(inputs, study.seed)
        notes.append(
            "the requests are generated, and real ones may take another time: set workload.inputs"
        )

    if study.calibration:
        place = file.place("calibration.data")
        calibration = read(study.calibration.data, inputs, place).shuffled(study.seed)
        if evaluation is not None:
            calibration = _apart(calibration, evaluation)
        if len(calibration) == 0:
            cause = "each of its rows is also an evaluation row, which would flatter the score"
            raise BadInput(place, cause, "give other rows, or remove the key to hold some out")
        calibration = calibration.take(slice(MOST_CALIBRATION_ROWS))
    return DataSets(workload, evaluation, calibration, tuple(notes))


def _apart(rows: Rows, scored: Rows) -> Rows:
    return rows.take(~np.isin(rows.keys(), scored.keys()))
