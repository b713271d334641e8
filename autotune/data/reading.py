"""Reads a data file's rows, and fits them to a model's inputs."""

import math
import re
from array import array
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from autotune.data.cells import Misfit, WrongShape, as_array, as_objects, fitted, parse_number
from autotune.data.column import Column
from autotune.data.formats import READERS, reader_of
from autotune.data.formats.chunk import SEQUENCE, Chunk, Wanted, as_columns, plain_name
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
from autotune.data.preprocess import WORD_STARTS, Preprocess
from autotune.data.rows import Rows
from autotune.errors import BadInput, suggest
from autotune.model.signature import Tensor
from autotune.study.arrays import Array
from autotune.study.spec import PreprocessSpec

MOST_BYTES = 2**40
INDEX = re.compile(r"__index_level_\d+__|unnamed:_0|index|id|row_?id")


def read_rows(
    path: Path,
    inputs: Sequence[Tensor],
    place: str,
    kept: Kept = NOTHING,
    preprocess: Preprocess | None = None,
    text: str | None = None,
) -> Rows:
    """Read a file's rows as requests. If `text` names a column, each request is made of that."""
    if not (path.is_file() or path.is_dir()):
        raise BadInput(place, f"there is no file {path}", "give its path from the study's folder")
    if (reader := reader_of(path)) is None:
        fix = f"save the data as {', '.join(READERS)}, or a folder of files"
        raise BadInput(place, f"{path.name} is in a format that this version cannot read", fix)
    if path.stat().st_size > MOST_BYTES:
        raise BadInput(place, f"{path.name} is over 1 TB", "keep a sample of its rows")
    preprocess = preprocess or Preprocess(PreprocessSpec(), path.parent, str)
    texts = [text] if text else preprocess.spec.text
    wanted = Wanted(inputs, [*(name for name, _ in kept.named), *texts])
    reading = _Reading(path, wanted, place, kept, preprocess, text)
    try:
        for chunk in reader(path, wanted):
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
        self._name, self._place, self._preprocess = path.name, place, preprocess
        self._inputs, self._notes, self._kept, self._text = wanted.inputs, wanted.notes, kept, text
        self.columns = {tensor.name: Column(tensor.dtype) for tensor in wanted.inputs}
        self._parts: dict[Named, list[Array]] = {pair: [] for pair in kept.named}
        self._cells: dict[str, list[Any]] = {}
        self.rows, self._lines = 0, array("q")
        self._chunk, self._features = Chunk({}, 0), list[str]()

    def add(self, chunk: Chunk) -> None:
        self._chunk, sequences = chunk, self._kept.sequences
        may_lack = self._kept.may_lack_sequences and not self.rows
        if sequences and may_lack and self._find_column(sequences[0]) is None:
            del self._parts[sequences]
            self._kept = replace(self._kept, sequences=None)
        given = self._made_inputs()
        for tensor in self._inputs:
            cells = given.get(tensor.name)
            if cells is None and not tensor.optional and (made := self._preprocess.spec.function):
                cause = f"{made} returns nothing for the model's input '{tensor.name}'"
                raise BadInput(self._place, cause, f"return that, beside: {', '.join(given)}")
            if cells is None and not tensor.optional:
                cause = f"{self._name} has nothing for the model's input '{tensor.name}'"
                has = ", ".join(list(chunk.columns)[:20]) or "none"
                fix = f"name a column after each input, or see 'preprocess'; the file has: {has}"
                raise BadInput(self._place, cause, fix)
            self._store(tensor, [None] * chunk.rows if cells is None else cells)
        for named, parts in self._parts.items():
            parts.append(self._values_of(named))
        for name, cells in self._others(given).items():
            earlier = self._cells.setdefault(name, [])
            earlier += [None] * (self.rows - len(earlier)) + list(cells)
        self.rows += chunk.rows
        self._lines.extend(chunk.lines)

    def result(self) -> Rows:
        kept, parts, comma = self._kept, self._parts, self._chunk.decimal_comma
        cells = {n: as_objects(c + [None] * (self.rows - len(c))) for n, c in self._cells.items()}
        return Rows(
            self._name,
            {name: column for name, column in self.columns.items() if column.shapes},
            np.arange(self.rows),
            labels_of(parts[kept.labels], kept, self._name, comma) if kept.labels else None,
            as_text(np.concatenate(parts[kept.slices])) if kept.slices else None,
            np.array(self._lines) if self._lines else None,
            tuple(dict.fromkeys(self._notes)),
            numbers_of(parts[kept.sequences], kept.sequences) if kept.sequences else None,
            numbers_of(parts[kept.groups], kept.groups) if kept.groups else None,
            cells,
        )

    def _values_of(self, named: Named) -> Array:
        name, place = named
        if (key := self._find_column(name)) is None:
            fix = suggest(name, self._chunk.columns)
            if name == SEQUENCE:
                fix = "name the column that tells sequences apart, or set sequence_length"
            raise BadInput(place, f"{self._name} has no column '{name}'", fix)
        cells, form = self._chunk.columns[key], self._kept.labels_as
        if named == self._kept.labels and form == "cells":
            return as_objects(cells)
        with self._blaming_row(0, key):
            return values_of(cells, named == self._kept.labels and form == "ragged")

    def _others(self, given: dict[str, Any]) -> dict[str, Any]:
        """Return the chunk's cells that are kept as they are, by the names that they get."""
        columns, wanted = self._chunk.columns, self._kept.others
        found = {name: columns[key] for name in wanted if (key := self._find_column(name))}
        if FILE_NAME in wanted and self._chunk.names:
            found[FILE_NAME] = self._chunk.names
        if self._kept.every:
            inputs = set(map(self._find_column, self.columns))
            found |= {key: cells for key, cells in columns.items() if key not in inputs}
        return found | ({WORD_STARTS: given[WORD_STARTS]} if WORD_STARTS in given else {})

    def _find_column(self, name: str) -> str | None:
        plain, others = plain_name(name), self.columns.keys() - {name}
        alike = [k for k in self._chunk.columns if plain_name(k) == plain and k not in others]
        if len(alike) > 1:
            cause = f"'{alike[0]}' and '{alike[1]}' in {self._name} could each be '{name}'"
            raise BadInput(self._place, cause, "rename one")
        return alike[0] if alike else None

    def _made_inputs(self) -> dict[str, Any]:
        columns, steps = self._chunk.columns, self._preprocess
        chosen = columns[self._text_columns([])[0]] if self._text else None
        if steps.spec.function:
            more = {} if chosen is None else {"text": chosen}
            self._chunk = replace(self._chunk, columns=(columns := columns | more))
            return as_columns(self._map_rows(columns, lambda r: steps.by_function(r, self._inputs)))
        given = {t.name: columns[key] for t in self._inputs if (key := self._find_column(t.name))}
        if chosen is not None and not steps.spec.tokenizer:
            given[self._inputs[0].name] = chosen
        if steps.spec.tokenizer and "text" in given and self.columns["text"].dtype.kind != "O":
            del given["text"]  # this input takes token ids, and the column of its name holds text
        missing = [t for t in self._inputs if t.name not in given and not t.optional]
        taken = {self._find_column(name) for name in (*given, *(name for name, _ in self._parts))}
        spare = [key for key in columns if key not in taken]
        for tensor in (t for t in self._inputs if t.optional and t.name not in given):
            given[tensor.name] = self._from_spare(tensor, spare, alone=False)
        if not missing:
            return given
        if steps.spec.tokenizer:
            keys = self._text_columns(spare)
            made = self._map_rows(keys, lambda row: steps.by_tokenizer(row.values(), missing))
            return given | as_columns(made)
        for tensor in missing:
            if (cells := self._from_spare(tensor, spare, alone=len(missing) == 1)) is not None:
                given[tensor.name] = cells
        return given

    def _text_columns(self, spare: list[str]) -> list[str]:
        usual = next(filter(None, map(self._find_column, ("text", "file"))), None)
        default = usual or (spare[0] if len(spare) == 1 else "text")
        asked = [self._text] if self._text else self._preprocess.spec.text or [default]
        for name in asked:
            if self._find_column(name) is None:
                key = "quality.pairs or corpus_text" if self._text else "preprocess.text"
                fix = f"name it in {key}: {suggest(name, self._chunk.columns)}"
                raise BadInput(self._place, f"{self._name} has no column '{name}'", fix)
        return [str(self._find_column(name)) for name in asked]

    def _from_spare(self, tensor: Tensor, spare: list[str], alone: bool) -> Any:
        """Return the cells for an input that has no column of its name, or None. They are columns
        like x_0, x_1; or, if it `alone` is missing, a folder's files or all spare columns."""
        columns = self._chunk.columns
        if self._chunk.names:
            return columns["file"] if alone else None
        pattern = re.compile(re.escape(plain_name(tensor.name)) + r"[_.\[]?(\d+)\]?")
        numbered = {int(m[1]): key for key in spare if (m := pattern.fullmatch(plain_name(key)))}
        keys = [numbered[index] for index in sorted(numbered)]
        if keys and max(numbered) - min(numbered) >= len(keys):
            cause = f"the columns from '{keys[0]}' to '{keys[-1]}' of {self._name} have a gap"
            raise BadInput(self._place, cause, "number them in a row")
        if not keys and alone:
            # Keep the first chunk's order of columns, since later JSON rows may have another.
            features = self._features or [k for k in spare if not INDEX.fullmatch(plain_name(k))]
            self._features = features
            if len(features) == math.prod(tensor.shape[1:]) > 1 and set(features) <= set(spare):
                keys = features
                listed = ", ".join(keys if len(keys) <= 8 else [*keys[:4], "...", keys[-1]])
                self._notes.append(f"{self._name}: '{tensor.name}' is the columns {listed}")
        if not keys or tensor.datatype == "BYTES":
            return None
        comma = self._chunk.decimal_comma

        def values(row: dict[str, Any]) -> list[Any]:
            return [parse_number(c, comma) if isinstance(c, str) else c for c in row.values()]

        return self._map_rows(keys, values)

    def _map_rows(self, keys: Collection[str], make: Callable[[dict[str, Any]], Any]) -> list[Any]:
        made = []
        for row in range(self._chunk.rows):
            with self._blaming_row(row):
                made.append(make({key: self._chunk.columns[key][row] for key in keys}))
        return made

    def _store(self, tensor: Tensor, cells: Any) -> None:
        column = self.columns[tensor.name]
        if isinstance(cells, np.ndarray):
            with self._blaming_row(0, tensor.name):
                column.extend(fitted(cells, tensor))
            return
        arrays = [self._array(tensor, row, cell) for row, cell in enumerate(cells)]
        start = 0
        for kind, alike in groupby(arrays, lambda a: None if a is None else (a.shape, a.dtype)):
            run: list[Any] = list(alike)
            with self._blaming_row(start, tensor.name):
                if kind is None:
                    column.skip(len(run))
                else:
                    column.extend(fitted(np.stack(run), tensor))
            start += len(run)

    def _array(self, tensor: Tensor, row: int, cell: Any) -> Array | None:
        if isinstance(cell, dict) and "bytes" in cell:  # an image, as Hugging Face stores one
            cell = cell["bytes"]
        if tensor.optional and (cell is None or (isinstance(cell, str) and not cell.strip())):
            return None
        with self._blaming_row(row, tensor.name):
            if cell is None:
                raise Misfit("it has no value", "give it one, or remove the row")
            if isinstance(cell, Path | bytes):
                cell = self._preprocess.from_file(cell, tensor)
            return as_array(cell, tensor, self._chunk.decimal_comma)

    @contextmanager
    def _blaming_row(self, row: int, name: str = "") -> Iterator[None]:
        try:
            yield
        except Misfit as error:
            chunk, at = self._chunk, row + error.row
            if chunk.names:
                where = f"/{chunk.names[at]}"
            else:
                where = f":{chunk.lines[at]}" if chunk.lines else f", row {self.rows + at}"
            place = f"{self._place}: {self._name}{where}" + (f", '{name}'" if name else "")
            suffix = Path(where if chunk.names else self._name).suffix.lower()
            fix = error.fix_in(suffix) if isinstance(error, WrongShape) else error.fix
            raise BadInput(place, error.cause, fix) from None
