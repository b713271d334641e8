"""Reads a data file's rows, and fits them to a model's inputs."""

import math
import re
from array import array
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from autotune.data.cells import Misfit, as_array, fitted, parse_number, parse_numbers
from autotune.data.column import Column
from autotune.data.formats import READERS, reader_of
from autotune.data.formats.chunk import SEQUENCE, Chunk, Wanted, as_columns, plain_name
from autotune.data.preprocess import Preprocess
from autotune.data.rows import Rows
from autotune.errors import BadInput, suggest
from autotune.model.signature import Tensor
from autotune.study.arrays import Array
from autotune.study.spec import PreprocessSpec

MOST_BYTES = 2**40
INDEX = re.compile(r"__index_level_\d+__|unnamed:_0|index|id|row_?id")
Named = tuple[str, str]  # a column's name, and the place in the study that names it


def read_rows(
    path: Path,
    inputs: Sequence[Tensor],
    place: str,
    labels: Named | None = None,
    groups: Named | None = None,
    preprocess: Preprocess | None = None,
    sequences: Named | None = None,
    may_lack: Named | None = None,
) -> Rows:
    if not (path.is_file() or path.is_dir()):
        raise BadInput(place, f"there is no file {path}", "give its path from the study's folder")
    if (reader := reader_of(path)) is None:
        fix = f"save the data as {', '.join(READERS)}, or a folder of files"
        raise BadInput(place, f"{path.name} is in a format that this version cannot read", fix)
    if path.stat().st_size > MOST_BYTES:
        raise BadInput(place, f"{path.name} is over 1 TB", "keep a sample of its rows")
    preprocess = preprocess or Preprocess(PreprocessSpec(), path.parent, str)
    named = [pair for pair in (labels, groups, sequences) if pair]
    wanted = Wanted(inputs, [*(name for name, _ in named), *preprocess.spec.text])
    reading = _Reading(path, wanted, place, named, preprocess)
    try:
        for chunk in reader(path, wanted):
            if may_lack and not reading.rows and may_lack[0] not in map(plain_name, chunk.columns):
                del reading.kept[may_lack]
                sequences = None
            reading.add(chunk)
    except OSError as error:
        fix = "make it readable, and leave room for a copy of its tensors in TMPDIR"
        raise BadInput(place, f"cannot read {path}: {error}", fix) from None
    if not reading.rows:
        raise BadInput(place, f"{path.name} has no rows", "give at least one, below any header")
    for name, column in reading.columns.items():
        if not column.shapes:
            wanted.notes.append(f"{path.name} has nothing for the optional input '{name}'")
    return Rows(
        path.name,
        {name: column for name, column in reading.columns.items() if column.shapes},
        np.arange(reading.rows),
        reading.labels(labels) if labels else None,
        _as_text(np.concatenate(reading.kept[groups])) if groups else None,
        np.array(reading.lines) if reading.lines else None,
        tuple(dict.fromkeys(wanted.notes)),
        _sequence_numbers(reading.kept[sequences], sequences) if sequences else None,
    )


def _sequence_numbers(parts: list[Array], named: Named) -> Array:
    names = np.concatenate(parts)
    if names.size != len(names):
        raise BadInput(named[1], f"'{named[0]}' has several values in a row", "give each row one")
    return np.asarray(np.unique(names.ravel(), return_inverse=True)[1])


def _as_text(values: Array) -> Array:
    is_bytes = values.dtype.kind == "S"
    return np.char.decode(values, errors="replace") if is_bytes else values.astype(str)


class _Reading:
    def __init__(
        self, path: Path, wanted: Wanted, place: str, named: list[Named], preprocess: Preprocess
    ) -> None:
        self._name, self._place, self._preprocess = path.name, place, preprocess
        self._inputs, self._notes = wanted.inputs, wanted.notes
        self.columns = {tensor.name: Column(tensor.dtype) for tensor in wanted.inputs}
        self.kept: dict[Named, list[Array]] = {pair: [] for pair in named}
        self.rows, self.lines = 0, array("q")
        self._chunk, self._features = Chunk({}, 0), list[str]()

    def add(self, chunk: Chunk) -> None:
        self._chunk = chunk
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
        for (name, place), kept in self.kept.items():
            if (key := self._find_column(name)) is None:
                cause = f"{self._name} has no column '{name}'"
                fix = suggest(name, chunk.columns)
                if name == SEQUENCE:
                    fix = "name the column that tells sequences apart, or set sequence_length"
                raise BadInput(place, cause, fix)
            kept.append(self._values_of(key))
        self.rows += chunk.rows
        self.lines.extend(chunk.lines)

    def labels(self, named: Named) -> Array:
        """Return the labels that were read: as numbers if all of them are, or else as names."""
        try:
            found = np.concatenate(self.kept[named])
        except ValueError:
            cause = f"the labels in {self._name} differ in shape"
            raise BadInput(named[1], cause, "give each row as many as the others") from None
        if found.dtype.kind != "U" or found.ndim > 1:
            return found
        words, which = np.unique(found, return_inverse=True)
        try:
            values = np.array([parse_numbers(str(w), self._chunk.decimal_comma) for w in words])
        except (Misfit, ValueError):
            return found
        return values[which] if values.dtype.kind in "biuf" else found

    def _find_column(self, name: str) -> str | None:
        plain, others = plain_name(name), self.columns.keys() - {name}
        alike = [k for k in self._chunk.columns if plain_name(k) == plain and k not in others]
        if len(alike) > 1:
            cause = f"'{alike[0]}' and '{alike[1]}' in {self._name} could each be '{name}'"
            raise BadInput(self._place, cause, "rename one")
        return alike[0] if alike else None

    def _made_inputs(self) -> dict[str, Any]:
        columns, steps = self._chunk.columns, self._preprocess
        if steps.spec.function:
            return as_columns(self._map_rows(columns, lambda r: steps.by_function(r, self._inputs)))
        given = {t.name: columns[key] for t in self._inputs if (key := self._find_column(t.name))}
        if steps.spec.tokenizer and "text" in given and self.columns["text"].dtype.kind != "O":
            del given["text"]  # this input takes token ids, and the column of its name holds text
        missing = [t for t in self._inputs if t.name not in given and not t.optional]
        taken = {self._find_column(name) for name in (*given, *(name for name, _ in self.kept))}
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
        asked = self._preprocess.spec.text or [default]
        for name in asked:
            if self._find_column(name) is None:
                fix = f"name it in preprocess.text: {suggest(name, self._chunk.columns)}"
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

    def _values_of(self, key: str) -> Array:
        cells = self._chunk.columns[key]
        if isinstance(cells, np.ndarray):
            return cells.copy()
        cells = [cell.strip() if isinstance(cell, str) else cell for cell in cells]
        with self._blaming_row(0, key):
            for row, cell in enumerate(cells):
                if cell is None or cell == "" or isinstance(cell, dict):
                    raise Misfit("it has no value", "give it one, or remove the row", row)
            try:
                kept = np.array(cells)
            except ValueError:
                raise Misfit("from here on they differ in shape", "make them alike") from None
        return kept.astype(str) if kept.dtype.kind == "O" else kept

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
            raise BadInput(place, error.cause, error.fix) from None
