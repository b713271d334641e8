"""Turns labels that are names into the class numbers of a model's scores."""

from dataclasses import replace

import numpy as np

from autotune.data.rows import Rows
from autotune.data.text import open_text
from autotune.errors import BadInput, suggest
from autotune.model.source import Model
from autotune.quality.evaluation import shown
from autotune.quality.labels import respelt
from autotune.study.sizes import small
from autotune.study.spec import StudyFile


def class_names(file: StudyFile, model: Model) -> tuple[str, ...]:
    """Return the names of a model's classes, from quality.classes or its own files."""
    asked = file.study.quality.classes if file.study.quality else ()
    listed = model.config.output[output_index(file, model)].label_filename
    path = file.path.parent / asked[0] if len(asked) == 1 else None
    if not path and (asked or listed not in model.files):
        return asked or (model.conversion.classes if model.conversion else ())
    try:
        with open_text(small(path or model.files[listed], "a list of classes")) as text:
            return tuple(line.strip() for line in text.read().rstrip().splitlines())
    except OSError as error:
        cause, place = f"cannot read {path}: {error.strerror}", file.place("quality.classes")
        raise BadInput(
            place, cause, "list the names, or give a file with one on each line"
        ) from None


def output_index(file: StudyFile, model: Model) -> int:
    names, asked = (
        [tensor.name for tensor in model.outputs],
        getattr(file.study.quality, "output", ""),
    )
    return names.index(asked) if asked in names else 0


def numbered(file: StudyFile, model: Model, rows: Rows) -> Rows:
    """Replace label names by their index in quality.classes, label_filename or sorted order."""
    spec, labels, output = (
        file.study.quality,
        rows.labels,
        model.outputs[output_index(file, model)],
    )
    assert spec is not None
    if labels is None or labels.dtype.kind == "O" or output.datatype == "BYTES":
        return rows
    named = labels.dtype.kind in "SU"
    is_known = spec.classes or (model.conversion and model.conversion.classes)
    if not is_known and (not named or ".py" in (spec.metric or "")):
        return rows
    seen, which = np.unique(labels, return_inverse=True)
    words = [word.decode() if isinstance(word, bytes) else str(word) for word in seen]
    place, notes, classes = (
        file.place("quality.classes"),
        rows.notes,
        list(class_names(file, model)),
    )
    names = tuple(classes)
    if not named:
        try:  # names such as 03 have been read as numbers
            words, classes = ([f"{float(name):.17g}" for name in side] for side in (words, classes))
        except ValueError:
            return rows  # the labels are class numbers already
    width, words = output.shape[-1], respelt(words, classes)
    if classes and output.dtype.kind == "f" and width not in (-1, 1, len(classes)):
        cause = f"there are {len(classes)} classes, and '{output.name}' has {width} scores"
        raise BadInput(place, cause, "list one name for each score")
    if not classes:
        if len(words) != max(2, width):
            cause = f"the labels are {shown(words)}, and nothing says which class each is"
            raise BadInput(place, cause, "list them here, in the order of the model's scores")
        classes, names = words, tuple(words)
        notes += ("label names are numbered in sorted order: set quality.classes if that is wrong",)
    for word in words:
        if classes.count(word) != 1:
            cause = f"the label '{word}' is {classes.count(word)} times among the classes"
            yours = "" if spec.classes else "list your own names here, in the model's order; or "
            raise BadInput(place, cause, f"{yours}in the data, {suggest(word, classes)[:300]}")
    numbers = np.array([classes.index(word) for word in words])
    return replace(
        rows, labels=numbers[which].reshape(labels.shape), notes=notes, class_names=names
    )
