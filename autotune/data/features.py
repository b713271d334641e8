"""Reads a table's cells as the numbers of one input, where some may be missing or be categories."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from autotune.data.cells import Misfit, parse_number
from autotune.model.conversion import Conversion
from autotune.model.signature import Tensor

MISSING = {"", "na", "n/a", "#n/a", "<na>", "null", "none"}  # as R, spreadsheets and SQL write it


def is_missing(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and cell.strip().lower() in MISSING)


class Features:
    """Turns cells into numbers, and counts those that have no value."""

    def __init__(self, own: Conversion | None) -> None:
        self._own = own
        self._empty: Counter[str] = Counter()
        self._blank: Counter[str] = Counter()
        self._unknown: Counter[str] = Counter()
        categories = own.categories if own else {}
        self._codes = {
            name: {category.casefold(): code for code, category in enumerate(known)}
            | {category: code for code, category in enumerate(known)}
            for name, known in categories.items()
        }

    def numbers(self, row: Mapping[str, Any], tensor: Tensor, decimal_comma: bool) -> list[Any]:
        """Return a row's features in order. Categories go by position, and not by name."""
        named = self._own.columns if self._own and self._codes else row
        made = []
        for (column, cell), feature in zip(row.items(), named, strict=False):
            try:
                made.append(
                    self._number(column, cell, self._codes.get(feature), tensor, decimal_comma)
                )
            except Misfit as error:
                raise Misfit(f"in the column '{column}', {error.cause}", error.fix) from None
        return made

    def _number(
        self, column: str, cell: Any, codes: dict[str, int] | None, tensor: Tensor, comma: bool
    ) -> Any:
        if codes:
            text = str(cell).strip()
            for spelling in (text, text.casefold(), text.removesuffix(".0")):
                if spelling in codes:
                    return codes[spelling]
            if not is_missing(cell):
                self._unknown[column] += 1
                return float("nan")
        if is_missing(cell):
            return self.missing(column, tensor)
        number = parse_number(cell, comma) if isinstance(cell, str) else cell
        return self.missing(column, tensor) if number != number else number

    def is_gap(self, cell: Any, tensor: Tensor) -> bool:
        """Say whether the cell of an input that holds one feature has no value."""
        if tensor.lengthwise or math.prod(tensor.shape[1:]) != 1 or not is_missing(cell):
            return False
        if tensor.datatype == "BYTES" and self._own and self._own.is_tabular:
            return cell not in self._own.choices.get(tensor.name, ())
        return tensor.dtype.kind == "f"

    def missing(self, column: str, tensor: Tensor) -> float | str:
        """Return what stands for an empty cell, or raise Misfit if the model can have none."""
        is_category = tensor.datatype == "BYTES"
        if tensor.dtype.kind != "f" and not is_category:
            raise Misfit(f"it has no value, and {tensor.datatype} has no NaN", "give it one")
        if self._own and (why := self._own.no_missing.get(tensor.name)):
            raise Misfit(f"it has no value, and {why}", "give it one")
        (self._blank if is_category else self._empty)[column] += 1
        return "" if is_category else float("nan")

    def notes(self, source: str) -> Iterator[str]:
        kinds = {
            "empty cell(s) are sent as NaN": self._empty,
            "missing categories are sent as empty text": self._blank,
            "unknown categories are sent as NaN": self._unknown,
        }
        for words, counts in kinds.items():
            if counts:
                most = ", ".join(f"{n:,} in '{column}'" for column, n in counts.most_common(3))
                yield f"{source}: {counts.total():,} {words}: {most}"
