"""Collects the columns that are kept beside a model's inputs: labels, groups and others."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from autotune.data.cells import Misfit, as_objects, parse_numbers
from autotune.errors import BadInput
from autotune.study.arrays import Array

Named = tuple[str, str]  # a column's name, and the place in the study that names it
FILE_NAME = "name of the file"  # kept for each row of a folder


@dataclass(frozen=True)
class Kept:
    """Says which of a file's columns to keep, beside those that make the model's inputs."""

    labels: Named | None = None
    slices: Named | None = None
    groups: Named | None = None
    sequences: Named | None = None
    may_lack_sequences: bool = False
    # Labels are numbers or names of one shape; or of any shapes; or the cells just as they are.
    labels_as: Literal["alike", "ragged", "cells"] = "alike"
    others: Sequence[str] = ()  # those that the file has are kept as they are
    every: bool = False  # so is every other column that is no input

    @property
    def named(self) -> list[Named]:
        return [pair for pair in (self.labels, self.slices, self.groups, self.sequences) if pair]


NOTHING = Kept()


def values_of(cells: Any, ragged: bool) -> Array:
    """Return a chunk's cells as one array. Raise Misfit for an empty cell, and unless `ragged`
    for cells of different shapes."""
    if isinstance(cells, np.ndarray):
        return cells.copy()
    cells = [cell.strip() if isinstance(cell, str) else cell for cell in cells]
    for row, cell in enumerate(cells):
        if cell is None or (isinstance(cell, str) and not cell):
            raise Misfit("it has no value", "give it one, or remove the row", row)
    try:
        kept = np.array(cells)
    except ValueError:
        kept = None
    if kept is not None and not (kept.dtype.kind == "O" and any(map(_is_record, kept.flat))):
        return kept.astype(str) if kept.dtype.kind == "O" else kept
    if ragged:
        return as_objects(cells)
    fix = "make them alike; for tags, set quality.metric to span_f1, or to a function of your own"
    raise Misfit("from here on they differ in shape, or are not plain values", fix)


def _is_record(value: object) -> bool:
    return isinstance(value, dict)


def labels_of(parts: list[Array], kept: Kept, source: str, decimal_comma: bool) -> Array:
    """Join the chunks' labels: as numbers if all of them are, or else as names."""
    assert kept.labels
    is_alike = len({part.shape[1:] for part in parts}) == 1
    if kept.labels_as == "cells":
        return np.concatenate(parts)
    if not is_alike or any(part.dtype.kind == "O" for part in parts):
        if kept.labels_as == "alike":
            cause = f"the labels in {source} differ in shape"
            raise BadInput(kept.labels[1], cause, "give each row as many as the others")
        return as_objects(_as_array(cell) for part in parts for cell in part)
    return numbers_if_all(np.concatenate(parts), decimal_comma)


def _as_array(cell: Any) -> Any:
    try:
        return np.array(cell) if isinstance(cell, list) else cell
    except ValueError:  # lists of unequal lengths
        return cell


def numbers_if_all(found: Array, decimal_comma: bool) -> Array:
    """Parse a column of text as numbers, if every cell is some."""
    if found.dtype.kind != "U" or found.ndim > 1:
        return found
    words, which = np.unique(found, return_inverse=True)
    try:
        values = np.array([parse_numbers(str(word), decimal_comma) for word in words])
    except (Misfit, ValueError):
        return found
    return values[which] if values.dtype.kind in "biuf" else found


def numbers_of(parts: list[Array], named: Named) -> Array:
    """Number the distinct values of a column that tells sequences, or groups, apart."""
    names = np.concatenate(parts)
    if names.size != len(names):
        raise BadInput(named[1], f"'{named[0]}' has several values in a row", "give each row one")
    return np.asarray(np.unique(names.ravel(), return_inverse=True)[1])


def as_text(values: Array) -> Array:
    is_bytes = values.dtype.kind == "S"
    return np.char.decode(values, errors="replace") if is_bytes else values.astype(str)
