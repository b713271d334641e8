"""Turns labels that are names into the class numbers of a model's scores."""

from dataclasses import replace

import numpy as np

from autotune.data.rows import Rows
from autotune.data.text import open_text
from autotune.errors import BadInput, suggest
from autotune.model.source import Model
from autotune.study.spec import StudyFile


def numbered(file: StudyFile, model: Model, rows: Rows) -> Rows:
    """Replace label names by their index in quality.classes, label_filename or sorted order."""
    spec, labels = file.study.quality, rows.labels
    assert spec is not None
    names = [tensor.name for tensor in model.outputs]
    index = names.index(spec.output) if spec.output in names else 0
    output, listed = model.outputs[index], model.config.output[index].label_filename
    if labels is None or output.datatype == "BYTES":
        return rows
    named = labels.dtype.kind in "SU"
    if not spec.classes and (not named or ".py" in (spec.metric or "")):
        return rows
    seen, which = np.unique(labels, return_inverse=True)
    words = [word.decode() if isinstance(word, bytes) else str(word) for word in seen]
    place, notes, classes = file.place("quality.classes"), rows.notes, list(spec.classes)
    path = file.path.parent / classes[0] if len(classes) == 1 else None
    if path or (not classes and listed in model.files):
        try:
            with open_text(path or model.files[listed]) as text:
                classes = [line.strip() for line in text.read().rstrip().splitlines()]
        except OSError as error:
            fix = "list the names, or give a file with one on each line"
            raise BadInput(place, f"cannot read {path}: {error.strerror}", fix) from None
    if not named:
        try:  # names such as 03 have been read as numbers
            words, classes = ([f"{float(name):.17g}" for name in side] for side in (words, classes))
        except ValueError:
            return rows  # the labels are class numbers already
    width = output.shape[-1]
    if classes and output.dtype.kind == "f" and width not in (-1, 1, len(classes)):
        cause = f"there are {len(classes)} classes, and '{output.name}' has {width} scores"
        raise BadInput(place, cause, "list one name for each score")
    if not classes:
        if len(words) != max(2, width):
            cause = f"the labels are {len(words)} names, and nothing says which class each is"
            raise BadInput(place, cause, "list them here, in the order of the model's scores")
        classes = words
        notes += ("label names are numbered in sorted order: set quality.classes if that is wrong",)
    for word in words:
        if classes.count(word) != 1:
            cause = f"the label '{word}' is {classes.count(word)} times among the classes"
            raise BadInput(place, cause, suggest(word, classes)[:300])
    numbers = np.array([classes.index(word) for word in words])
    return replace(rows, labels=numbers[which].reshape(labels.shape), notes=notes)
