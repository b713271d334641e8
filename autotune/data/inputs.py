"""Finds or makes the cells of each of a model's inputs, among the columns of a file's rows."""

import math
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from autotune.data.cells import Misfit, WrongShape
from autotune.data.columns import PAIRS, TEXT, first_present, is_index
from autotune.data.features import Features
from autotune.data.formats.chunk import Chunk, Wanted, as_columns, plain_name
from autotune.data.preprocess import Preprocess
from autotune.errors import BadInput, suggest
from autotune.model.signature import Tensor


@dataclass(frozen=True)
class Table:
    """Some of a file's rows, with what an error needs to name one of them."""

    chunk: Chunk
    name: str  # of the file
    place: str  # where the study names the file
    before: int  # the rows that came before these
    inputs: Collection[str]

    def find(self, name: str) -> str | None:
        """Return a column as the file spells it, whatever its letter case and spacing."""
        plain, others = plain_name(name), set(self.inputs) - {name}
        alike = [k for k in self.chunk.columns if plain_name(k) == plain and k not in others]
        if len(alike) > 1:
            cause = f"'{alike[0]}' and '{alike[1]}' in {self.name} could each be '{name}'"
            raise BadInput(self.place, cause, "rename one")
        return alike[0] if alike else None

    def map_rows(self, keys: Collection[str], make: Callable[[dict[str, Any]], Any]) -> list[Any]:
        made = []
        for row in range(self.chunk.rows):
            with self.blaming_row(row):
                made.append(make({key: self.chunk.columns[key][row] for key in keys}))
        return made

    @contextmanager
    def blaming_row(self, row: int, column: str = "") -> Iterator[None]:
        try:
            yield
        except Misfit as error:
            chunk, at = self.chunk, row + error.row
            if chunk.names:
                where = f"/{chunk.names[at]}"
            else:
                where = f":{chunk.lines[at]}" if chunk.lines else f", row {self.before + at}"
            place = f"{self.place}: {self.name}{where}" + (f", '{column}'" if column else "")
            suffix = Path(where if chunk.names else self.name).suffix.lower()
            fix = error.fix_in(suffix) if isinstance(error, WrongShape) else error.fix
            raise BadInput(place, error.cause, fix) from None


class InputFinder:
    """Gives each input its cells. If `text` names a column, each request is made of that."""

    def __init__(
        self, wanted: Wanted, steps: Preprocess, text: str | None, labels: str | None
    ) -> None:
        self._inputs, self._notes, self._steps, self._text = (
            wanted.inputs,
            wanted.notes,
            steps,
            text,
        )
        self.features, self._order, self._labels = Features(steps.own), list[str](), labels
        self.taken: tuple[str, ...] = ()  # as the features of one input

    def cells(self, table: Table, kept: Sequence[str]) -> dict[str, Any]:
        """Return the cells by input, and whatever is made beside them. `kept` names the columns
        that have another use."""
        columns, steps, inputs = table.chunk.columns, self._steps, self._inputs
        chosen = columns[self._text_columns(table, [])[0]] if self._text else None
        if steps.spec.function:
            columns = columns | ({} if chosen is None else {"text": chosen})
            table = replace(table, chunk=replace(table.chunk, columns=columns))
            return as_columns(table.map_rows(columns, lambda row: steps.by_function(row, inputs)))
        given = {t.name: columns[key] for t in inputs if (key := table.find(t.name))}
        if chosen is not None and not steps.tokenizes:
            given[inputs[0].name] = chosen
        if steps.tokenizes and any(t.name == "text" and t.datatype != "BYTES" for t in inputs):
            given.pop("text", None)  # this input takes ids, and the column of its name holds text
        missing = [t for t in inputs if t.name not in given and not t.optional]
        taken = {table.find(name) for name in (*given, *kept)}
        spare = [key for key in columns if key not in taken]
        for tensor in (t for t in inputs if t.optional and t.name not in given):
            given[tensor.name] = self._spread(table, tensor, self._numbered(table, tensor, spare))
        if not missing:
            return given
        if steps.tokenizes:
            keys = self._text_columns(table, spare)
            made = table.map_rows(keys, lambda row: steps.by_tokenizer(row.values(), missing))
            return given | as_columns(made)
        if len(missing) == 1:
            return given | {missing[0].name: self._only_input(table, missing[0], spare)}
        return given | {
            t.name: self._spread(table, t, self._numbered(table, t, spare)) for t in missing
        }

    def _text_columns(self, table: Table, spare: list[str]) -> list[str]:
        asked = [self._text] if self._text else self._steps.spec.text or self._usual(table, spare)
        for name in asked:
            if table.find(name) is None:
                key = "quality.pairs or corpus_text" if self._text else "preprocess.text"
                fix = f"name it in {key}: {suggest(name, table.chunk.columns)}"
                raise BadInput(table.place, f"{table.name} has no column '{name}'", fix)
        return [str(table.find(name)) for name in asked]

    def _usual(self, table: Table, spare: list[str]) -> Sequence[str]:
        """Choose the column to tokenize, or the two, where the study names none."""
        task, columns = self._steps.own and self._steps.own.task, table.chunk.columns
        if task not in (None, "embedding", "tagging") and (pair := first_present(PAIRS, columns)):
            self._notes.append(f"{table.name}: each text is the pair '{pair[0]}' and '{pair[1]}'")
            return pair
        if task == "answering" or self._steps.with_context:
            return "question", "context"
        others = [key for key in spare if not is_index(key)]
        usual = first_present(zip(TEXT), [*spare, *filter(None, map(table.find, TEXT[:2]))])
        return usual or (others if len(others) == 1 else ["text"])

    def _only_input(self, table: Table, tensor: Tensor, spare: list[str]) -> Any:
        """Return the cells for the one input that has no column of its name, or None."""
        if table.chunk.names:
            return table.chunk.columns["file"]
        if self._steps.columns:
            self.taken = tuple(self._listed(table, tensor))
            return self._spread(table, tensor, list(self.taken))
        if keys := self._numbered(table, tensor, spare):
            return self._spread(table, tensor, keys)
        if len(tensor.shape) > 2 and (image := table.find("image")):
            return table.chunk.columns[image]
        # Keep the first chunk's order of columns, since later JSON rows may have another.
        keys = self._order = self._order or [key for key in spare if not is_index(key)]
        width = math.prod(tensor.shape[1:])
        if len(keys) == width > 1 and set(keys) <= set(spare):
            listed = ", ".join(keys if len(keys) <= 8 else [*keys[:4], "...", keys[-1]])
            self._notes.append(f"{table.name}: '{tensor.name}' is the columns {listed}")
            self.taken = tuple(keys)
            return self._spread(table, tensor, keys)
        if len(tensor.shape) == 2 and len(keys) > width > 1 and table.chunk.lines:
            cause = f"'{tensor.name}' takes {width} features, and {table.name} has {len(keys)}"
            fix = f"list them in order in preprocess.columns, from: {', '.join(keys[:40])}"
            raise BadInput(table.place, f"{cause} columns that could be some", fix)
        return None

    def _listed(self, table: Table, tensor: Tensor) -> list[str]:
        """Return the columns that the study lists as features, or that the model was trained on."""
        names, is_asked = self._steps.columns, bool(self._steps.spec.columns)
        if (width := math.prod(tensor.shape[1:])) > 0 and width != len(names):
            cause = f"preprocess.columns lists {len(names)}, and '{tensor.name}' takes {width}"
            raise BadInput(table.place, cause, "list one column for each feature")
        for name in names:
            if (key := table.find(name)) is None:
                whose = "" if is_asked else ", which the model was trained on"
                fix = f"in preprocess.columns, {suggest(name, list(table.chunk.columns)[:40])}"
                fix = fix if is_asked else f"add it, or list all the features {fix}"
                raise BadInput(table.place, f"{table.name} has no column '{name}'{whose}", fix)
            if self._labels and key == table.find(self._labels):
                cause = f"'{name}' is both a feature and the labels"
                raise BadInput(table.place, cause, "take it out of one of them")
        trained = self._steps.own.columns if self._steps.own else ()
        own = list(map(plain_name, trained))
        if own != (asked := list(map(plain_name, names))) and sorted(own) == sorted(asked):
            cause = f"the model takes these columns in another order: {', '.join(trained[:40])}"
            raise BadInput(table.place, cause, "leave it out")
        return [str(table.find(name)) for name in names]

    def _numbered(self, table: Table, tensor: Tensor, spare: list[str]) -> list[str]:
        """Return the columns that are named for an input like x_0, x_1 and so on, in order."""
        pattern = re.compile(re.escape(plain_name(tensor.name)) + r"[_.\[]?(\d+)\]?")
        numbered = {int(m[1]): key for key in spare if (m := pattern.fullmatch(plain_name(key)))}
        keys = [numbered[index] for index in sorted(numbered)]
        if keys and max(numbered) - min(numbered) >= len(keys):
            cause = f"the columns from '{keys[0]}' to '{keys[-1]}' of {table.name} have a gap"
            raise BadInput(table.place, cause, "number them in a row")
        return keys

    def _spread(self, table: Table, tensor: Tensor, keys: list[str]) -> list[Any] | None:
        if not keys or tensor.datatype == "BYTES":
            return None
        comma = table.chunk.decimal_comma
        return table.map_rows(keys, lambda row: self.features.numbers(row, tensor, comma))
