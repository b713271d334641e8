"""Reads a data file's rows, and fits them to a model's inputs."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from autotune.data.cells import Misfit, as_array, as_objects, fitted
from autotune.data.column import Column
from autotune.data.columns import USUAL
from autotune.data.formats import READERS, reader_of
from autotune.data.formats.chunk import SEQUENCE, Chunk, Wanted
from autotune.data.inputs import InputFinder, Table
from autotune.data.kept import (
    FILE_NAME,
    NOTHING,
    Kept,
    Named,
    as_text,
    labels_of,
    numbers_of,
    values_of,
)
from autotune.data.preprocess import CONTEXT, TEXTS, WORD_STARTS, Preprocess
from autotune.data.rows import Rows
from autotune.errors import BadInput, suggest
from autotune.model.signature import Tensor
from autotune.study.arrays import Array
from autotune.study.spec import PreprocessSpec

MOST_BYTES = 2**40


def read_chunks(path: Path, wanted: Wanted, place: str) -> Iterator[Chunk]:
    if not (path.is_file() or path.is_dir()):
        raise BadInput(place, f"there is no file {path}", "give its path from the study's folder")
    if (reader := reader_of(path)) is None:
        fix = f"save the data as {', '.join(READERS)}, or a folder of files"
        raise BadInput(place, f"{path.name} is in a format that this version cannot read", fix)
    if path.stat().st_size > MOST_BYTES:
        raise BadInput(place, f"{path.name} is over 1 TB", "keep a sample of its rows")
    return reader(path, wanted)


def read_rows(
    path: Path,
    inputs: Sequence[Tensor],
    place: str,
    kept: Kept = NOTHING,
    preprocess: Preprocess | None = None,
    text: str | None = None,
) -> Rows:
    """Read a file's rows as requests. If `text` names a column, each request is made of that."""
    preprocess = preprocess or Preprocess(PreprocessSpec(), path.parent, str)
    texts = [text] if text else preprocess.spec.text
    named = [*(name for name, _ in kept.named), *texts, *preprocess.columns]
    wanted = Wanted(inputs, named, usual=USUAL if preprocess.own else ())
    reading = _Reading(path, wanted, place, kept, preprocess, text)
    try:
        for chunk in read_chunks(path, wanted, place):
            reading.add(chunk)
    except OSError as error:
        fix = "make it readable, and leave room for a copy of its tensors in TMPDIR"
        raise BadInput(place, f"cannot read {path}: {error}", fix) from None
    if not reading.rows:
        raise BadInput(place, f"{path.name} has no rows", "give at least one, below any header")
    for name, column in reading.columns.items():
        if not column.shapes:
            wanted.notes.append(f"{path.name} has nothing for the optional input '{name}'")
    return reading.result()


class _Reading:
    def __init__(
        self,
        path: Path,
        wanted: Wanted,
        place: str,
        kept: Kept,
        preprocess: Preprocess,
        text: str | None,
    ) -> None:
        self._preprocess, self._inputs, self._notes = preprocess, wanted.inputs, wanted.notes
        self._finder = InputFinder(wanted, preprocess, text, kept.labels and kept.labels[0])
        self.columns = {tensor.name: Column(tensor.dtype) for tensor in wanted.inputs}
        self._raw: dict[str, Column] = {}
        self._parts: dict[Named, list[Array]] = {pair: [] for pair in kept.named}
        self._cells: dict[str, list[Any]] = {}
        self.rows, self._lines, self._kept = 0, array("q"), kept
        self._table = Table(Chunk({}, 0), path.name, place, 0, list(self.columns))

    def add(self, chunk: Chunk) -> None:
        table = self._table = replace(self._table, chunk=chunk, before=self.rows)
        sequences, may_lack = self._kept.sequences, self._kept.may_lack_sequences and not self.rows
        if sequences and may_lack and table.find(sequences[0]) is None:
            del self._parts[sequences]
            self._kept = replace(self._kept, sequences=None)
        given = self._finder.cells(table, [name for name, _ in self._parts])
        for tensor in self._inputs:
            if (cells := given.get(tensor.name)) is None and not tensor.optional:
                raise self._lacking(tensor.name, list(given))
            self._store(tensor, [None] * chunk.rows if cells is None else cells)
        if self._preprocess.spec.serve:
            self._keep_raw(given)
        for named, parts in self._parts.items():
            parts.append(self._values_of(named))
        for name, cells in self._others(given).items():
            earlier = self._cells.setdefault(name, [])
            earlier += [None] * (self.rows - len(earlier)) + list(cells)
        self.rows += chunk.rows
        self._lines.extend(chunk.lines)

    def result(self) -> Rows:
        kept, parts, name = self._kept, self._parts, self._table.name
        comma = self._table.chunk.decimal_comma
        cells = {n: as_objects(c + [None] * (self.rows - len(c))) for n, c in self._cells.items()}
        return Rows(
            name,
            {name: column for name, column in self.columns.items() if column.shapes},
            np.arange(self.rows),
            labels_of(parts[kept.labels], kept, name, comma) if kept.labels else None,
            as_text(np.concatenate(parts[kept.slices])) if kept.slices else None,
            np.array(self._lines) if self._lines else None,
            (*dict.fromkeys(self._notes), *self._finder.features.notes(name)),
            numbers_of(parts[kept.sequences], kept.sequences) if kept.sequences else None,
            numbers_of(parts[kept.groups], kept.groups) if kept.groups else None,
            cells,
            raw=self._raw,
            features=self._finder.taken,
        )

    def _lacking(self, name: str, made: list[str]) -> BadInput:
        table, steps = self._table, self._preprocess
        if function := steps.spec.function:
            cause = f"{function} returns nothing for the model's input '{name}'"
            return BadInput(table.place, cause, f"return that, beside: {', '.join(made)}")
        cause = f"{table.name} has nothing for the model's input '{name}'"
        if steps.own and steps.own.no_steps:
            fix = "make its inputs in a preprocess.function"
            return BadInput(table.place, f"{cause}, and {steps.own.no_steps}", fix)
        has = ", ".join(list(table.chunk.columns)[:20]) or "none"
        fix = f"name a column after each input, or see 'preprocess'; the file has: {has}"
        return BadInput(table.place, cause, fix)

    def _values_of(self, named: Named) -> Array:
        (name, place), table = named, self._table
        if (key := table.find(name)) is None:
            fix = suggest(name, table.chunk.columns)
            if name == SEQUENCE:
                fix = "name the column that tells sequences apart, or set sequence_length"
            raise BadInput(place, f"{table.name} has no column '{name}'", fix)
        cells, form = table.chunk.columns[key], self._kept.labels_as
        if named == self._kept.labels and form == "cells":
            return as_objects(cells)
        with table.blaming_row(0, key):
            return values_of(cells, named == self._kept.labels and form == "ragged")

    def _others(self, given: dict[str, Any]) -> dict[str, Any]:
        """Return the chunk's cells that are kept as they are, by the names that they get."""
        table, wanted = self._table, self._kept.others
        columns = table.chunk.columns
        found = {name: columns[key] for name in wanted if (key := table.find(name))}
        if FILE_NAME in wanted and table.chunk.names:
            found[FILE_NAME] = table.chunk.names
        if self._kept.every:
            inputs = set(map(table.find, self.columns))
            found |= {key: cells for key, cells in columns.items() if key not in inputs}
        return found | {name: given[name] for name in (WORD_STARTS, CONTEXT) if name in given}

    def _keep_raw(self, given: dict[str, Any]) -> None:
        """Keep the texts or the images' files, for an ensemble that takes them raw."""
        if TEXTS in given:
            raw = dict(zip(("text", "text_pair"), zip(*given[TEXTS], strict=True), strict=False))
        elif "image" in self._preprocess.used and len(self._inputs) == 1:
            raw = {"image": tuple(map(_file_in, given[self._inputs[0].name]))}
        else:
            cause = f"{self._table.name} has no text for a tokenizer, and no images, to be sent raw"
            raise BadInput(self._table.place, cause, "give such data, or remove preprocess.serve")
        for name, cells in raw.items():
            column = self._raw.setdefault(name, Column(np.dtype(object)))
            self._store(Tensor(name, "BYTES", (1, -1)), cells, column)

    def _store(self, tensor: Tensor, cells: Any, column: Column | None = None) -> None:
        column = column or self.columns[tensor.name]
        if isinstance(cells, np.ndarray):
            with self._table.blaming_row(0, tensor.name):
                column.extend(fitted(cells, tensor))
            return
        arrays = [self._array(tensor, row, cell) for row, cell in enumerate(cells)]
        start = 0
        for kind, alike in groupby(arrays, lambda a: None if a is None else (a.shape, a.dtype)):
            run: list[Any] = list(alike)
            with self._table.blaming_row(start, tensor.name):
                if kind is None:
                    column.skip(len(run))
                else:
                    column.extend(fitted(np.stack(run), tensor))
            start += len(run)

    def _array(self, tensor: Tensor, row: int, cell: Any) -> Array | None:
        cell = _file_in(cell)
        if tensor.optional and (cell is None or (isinstance(cell, str) and not cell.strip())):
            return None
        with self._table.blaming_row(row, tensor.name):
            if self._finder.features.is_gap(cell, tensor):
                cell = self._finder.features.missing(tensor.name, tensor)
            if cell is None:
                raise Misfit("it has no value", "give it one, or remove the row")
            if isinstance(cell, Path | bytes):
                cell = self._preprocess.from_file(cell, tensor)
            return as_array(cell, tensor, self._table.chunk.decimal_comma)


def _file_in(cell: Any) -> Any:
    """Return the bytes of an image as Hugging Face stores one, or any other cell as it is."""
    return cell["bytes"] if isinstance(cell, dict) and "bytes" in cell else cell
