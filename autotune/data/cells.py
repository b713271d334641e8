"""Fits a file's values to a tensor's shape and type, and changes none of them in doing so."""

import ast
import contextlib
import json
import math
import re
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

import numpy as np

from autotune.model.signature import Tensor
from autotune.study.arrays import Array

BOOLEANS = {"true": 1, "false": 0}
NUMBER = re.compile(r"(?i)[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf|infinity)")
QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")


class Misfit(Exception):
    """A value does not fit the model. `row` is its index among the rows being converted."""

    def __init__(self, cause: str, fix: str, row: int = 0) -> None:
        self.cause, self.fix, self.row = cause, fix, row


class WrongShape(Misfit):
    """A row has not the shape of the model's input. The fix depends on the kind of file."""

    def __init__(self, found: tuple[int, ...], wanted: tuple[int, ...]) -> None:
        self._sizes = ", ".join("any" if size < 0 else str(size) for size in wanted)
        cause = f"it has the shape {list(found)}, and the model takes {list(wanted)}"
        super().__init__(cause, f"give each row nested lists of the shape [{self._sizes}]")

    def fix_in(self, suffix: str) -> str:
        if suffix in (".npz", ".npy"):
            return f"save the data with the shape (rows, {self._sizes})"
        if suffix == ".json":
            return (
                f'{self.fix}, or its sizes, as in {{"content": VALUES, "shape": [{self._sizes}]}}'
            )
        return self.fix


def parse_number(text: str, decimal_comma: bool) -> int | float:
    word = text.strip().replace("\N{MINUS SIGN}", "-")
    if decimal_comma and "." not in word:
        word = word.replace(",", ".")
    if word.lower() in BOOLEANS:
        return BOOLEANS[word.lower()]
    if not NUMBER.fullmatch(word):
        shown = f"'{text[:40]}'" if word else "an empty cell"
        raise Misfit(f"{shown} is not a number", "write a plain one, or see 'preprocess'")
    return int(word) if word.lstrip("+-").isdecimal() else float(word)


def parse_numbers(text: str, decimal_comma: bool) -> Any:
    """Parse one number, a JSON list, or numbers with spaces between them as NumPy prints them."""
    if text.lstrip().startswith("["):
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            return [parse_number(word, False) for word in text.strip("[] \n").split() or [""]]
    if " " in text.strip():
        return [parse_number(word, decimal_comma) for word in text.split(" ") if word]
    return parse_number(text, decimal_comma)


def listed(cell: Any) -> list[Any]:
    """Return the items of a cell that holds a list: as such, as JSON, Python or NumPy print one,
    or with spaces between them."""
    if isinstance(cell, bytes):
        cell = cell.decode(errors="replace")
    if not isinstance(cell, str):
        return [] if cell is None else list(np.atleast_1d(np.asarray(cell, object)))
    inner = cell.strip()[1:-1]
    if cell.strip() != f"[{inner}]":
        return cell.split()
    with contextlib.suppress(ValueError, RecursionError):
        return list(json.loads(cell))
    if not QUOTED.sub("", inner).replace(",", " ").strip():
        with contextlib.suppress(ValueError, SyntaxError):
            return [ast.literal_eval(item) for item in QUOTED.findall(inner)]
    numbers = inner.split()
    return numbers if all(map(NUMBER.fullmatch, numbers)) else cell.split()


def as_objects(cells: Iterable[Any]) -> Array:
    """Return an array with one entry for each cell, whatever the cells hold."""
    return np.fromiter(cells, object)


def as_array(cell: Any, tensor: Tensor, decimal_comma: bool = False) -> Array:
    if tensor.datatype == "BYTES":
        return np.array(cell, object)
    if isinstance(cell, Decimal):
        return np.asarray(float(cell))
    try:
        return np.asarray(parse_numbers(cell, decimal_comma) if isinstance(cell, str) else cell)
    except ValueError:
        raise Misfit("its lists are of unequal lengths", "make it rectangular") from None


def fitted(rows: Array, tensor: Tensor) -> Array:
    return _cast(_shaped(rows, tensor), tensor)


def _shaped(rows: Array, tensor: Tensor) -> Array:
    row = rows.shape[1:]
    shapes = [row, (1, *row)] if row else [(), (1,), (1, 1)]
    # Flat values fill a shape that has at most one free axis beside the batch's.
    whole = (abs(tensor.shape[0]), *tensor.shape[1:])
    if len(row) == 1 and whole.count(-1) <= 1:
        free = row[0] // abs(math.prod(whole))
        shapes.append(tuple(free if size < 0 else size for size in whole))
    for shape in shapes:
        if tensor.fits(shape) and 0 not in shape and math.prod(shape) == math.prod(row):
            return rows.reshape(len(rows), *shape)
    wanted = tensor.shape[1:] if tensor.shape[0] in (1, -1) else tensor.shape
    raise WrongShape(row, wanted)


def _cast(rows: Array, tensor: Tensor) -> Array:
    fix = "give the values that the model takes, or see 'preprocess'"
    if tensor.datatype == "BYTES":
        encoded = np.empty(rows.size, object)
        for at, item in enumerate(rows.flat):
            if not isinstance(item, str | bytes):
                cause = f"it holds {type(item).__name__}; the model takes BYTES"
                raise Misfit(cause, fix, at // rows[0].size)
            encoded[at] = item.encode(errors="replace") if isinstance(item, str) else bytes(item)
        return encoded.reshape(rows.shape)
    if rows.dtype.kind not in "biuf" and rows.dtype != tensor.dtype:
        held = {"S": "text", "U": "text", "O": "what is not a number"}.get(rows.dtype.kind)
        raise Misfit(f"it holds {held or rows.dtype}; the model takes {tensor.datatype}", fix)
    with np.errstate(all="ignore"):
        cast = rows.astype(tensor.dtype, copy=False)
    exact = tensor.dtype.kind in "biu"
    changed = cast != rows if exact else np.isfinite(rows) & ~np.isfinite(cast)
    if changed.any():
        where = tuple(np.argwhere(changed)[0])
        cause = f"it holds {rows[where]}, which does not fit the model's {tensor.datatype}"
        raise Misfit(cause, "correct the value", int(where[0]))
    return cast
