"""Reads the chosen columns of a trace into arrays, and names the line of any cell that is wrong."""

import math
import re
from array import array
from dataclasses import dataclass
from functools import partial

import numpy as np

from autotune.data.trace import names
from autotune.data.trace.cells import (
    DAY_S,
    Parser,
    decimal_mark,
    is_moment,
    moment_parsers,
    number,
)
from autotune.data.trace.columns import EARLIEST_EPOCH_S, FORMATTED, Columns
from autotune.data.trace.table import MISSING, TIME_FIX, Table
from autotune.errors import BadInput
from autotune.study.arrays import Array
from autotune.study.lengths import MOST_TOKENS

MULTIPLES = {None: 1.0, "k": 1e3, "K": 1e3, "M": 1e6, "Mil": 1e6}
MAYBE_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
SPREADSHEET_DAYS, SPREADSHEET_1970 = (36_526, 73_051), 25_569  # the years 2000 to 2100


@dataclass(frozen=True)
class Values:
    seconds: Array  # each row's time or gap, in the file's order
    is_dated: bool  # the times count from 1970, or from a midnight
    has_unit: bool  # False where plain numbers were taken for seconds
    amounts: Array  # each row's rate or count, NaN where it is missing
    fault: BadInput | None  # in the first amount that is wrong, which matters only in a series
    lengths: Array


def read_values(table: Table, columns: Columns, lengths: list[int]) -> Values:
    firsts = [_time_cell(cells, columns) for _, cells in table.sample]
    are_dates = sum(map(is_moment, firsts[:50])) > len(firsts[:50]) / 2
    parsers = moment_parsers(firsts) if are_dates else [_time_parser(table, columns, firsts)]
    readings = {parser: array("d") for parser in parsers}
    amounts, tokens, fault = array("d"), array("q"), None
    value = columns.values[0] if len(columns.values) == 1 else None
    mark = None if value is None else _amount_mark(table, value)
    for line, cells in table.rows:
        cell = _time_cell(cells, columns)
        for parser, times in list(readings.items()):
            if (found := parser(cell)) is not None and (found >= 0 or not columns.are_gaps):
                times.append(found)
            elif columns.are_gaps and not times and cell.lower() in MISSING:
                times.append(0)  # the first request has no gap before it
            else:
                del readings[parser]
        if not readings:
            what = "a gap" if columns.are_gaps else "a time"
            raise BadInput(f"{table.path}:{line}", f"'{cell[:80]}' is not {what}", TIME_FIX)
        if value is not None and fault is None:
            try:
                amounts.append(_amount(cells[value], mark, f"{table.path}:{line}"))
            except BadInput as error:
                fault = error
        if lengths:
            tokens.extend(_tokens(cells[at], f"{table.path}:{line}") for at in lengths)
    # Read with day and month swapped, a trace leaps a month at each midnight.
    seconds = min((np.array(times) for times in readings.values()), key=np.ptp)
    dates = seconds[seconds > 0]
    if 0 < len(dates) < len(seconds) and dates.min() > max(EARLIEST_EPOCH_S, 2 * np.ptp(dates)):
        raise BadInput(table.path, "some rows have the time 0, among dates", "remove those rows")
    counts = np.array(tokens).reshape(len(seconds), len(lengths))
    if are_dates:
        return Values(_past_midnights(seconds), True, True, np.array(amounts), fault, counts)
    in_seconds = _in_seconds(seconds, table.header[columns.time[0]], columns.are_gaps)
    return Values(*in_seconds, np.array(amounts), fault, counts)


def _time_cell(cells: list[str], columns: Columns) -> str:
    return " ".join([cells[at] for at in columns.time])


def _time_parser(table: Table, columns: Columns, cells: list[str]) -> Parser:
    mark = decimal_mark(cells, table.delimiter)
    if mark is None:  # each comma has three digits after it
        bare = [number(cell) or 0 for cell in cells if "," not in cell]
        least = min(number(cell, ",") or 0 for cell in cells if "," in cell)
        # Where commas part thousands, the numbers without one come before all that have one.
        mark = "." if bare and max(bare) > 10 * least and not columns.are_gaps else ","
    return partial(number, decimal=mark)


def _past_midnights(seconds: Array) -> Array:
    """Add a day to times of day each time that the clock passes midnight."""
    if not len(seconds) or seconds.max() >= DAY_S:
        return seconds
    return np.asarray(np.unwrap(seconds, period=DAY_S))


def _in_seconds(numbers: Array, name: str, are_gaps: bool) -> tuple[Array, bool, bool]:
    """Convert numbers to seconds. Also say whether they are dates, and if the unit is known."""
    middle = float(np.median(numbers)) if len(numbers) else 0.0
    if not are_gaps:
        for unit in (1.0, 1e-3, 1e-6, 1e-9):
            if EARLIEST_EPOCH_S < middle * unit < 7 * EARLIEST_EPOCH_S:
                return numbers * unit, True, True
    if named := names.unit_s(name):
        return numbers * named, False, True
    low, high = SPREADSHEET_DAYS
    if not are_gaps and low < middle < high and np.ptp(numbers) < 400 and (numbers % 1).any():
        steps = np.diff(np.sort(numbers)) * DAY_S / 15
        if np.abs(steps - steps.round()).max() < 0.05 and np.median(steps) < 241:
            return ((numbers - SPREADSHEET_1970) * DAY_S).round(), True, True
    return numbers, False, False


def _amount_mark(table: Table, column: int) -> str | None:
    found = (FORMATTED.fullmatch(cell) for cell in table.cells(column))
    cells = [each[1] for each in found if each]
    marked = [cell for cell in cells if "." in cell or "," in cell]
    if table.delimiter == ";" and marked and all(map(MAYBE_THOUSANDS.fullmatch, marked)):
        return None  # files with semicolons come from places that use the marks either way
    return decimal_mark(cells, table.delimiter)


def _amount(cell: str, mark: str | None, place: str) -> float:
    """Parse a rate or a count. A rate that has its own unit is given for a second."""
    if cell.lower() in MISSING:
        return math.nan
    found = FORMATTED.fullmatch(cell)
    if mark is None and ("," in cell or "." in cell):
        cause = f"the mark in '{cell[:80]}' may part thousands or decimals"
        fix = "write the numbers with no mark for thousands, and with two decimals at most"
        raise BadInput(place, cause, fix)
    value = found and number(found[1], mark or ".")
    if not found or value is None or value < 0:
        cause = f"'{cell[:80]}' is not a number of requests"
        raise BadInput(place, cause, "write a number from 0 up, or leave the cell empty")
    return value * MULTIPLES[found[2]] / names.per_s(found[3] or "")


def _tokens(cell: str, place: str) -> int:
    """Parse a count of tokens. Refuse one like 1.000, which may be one or a thousand."""
    plain = re.fullmatch(r"(?i)[0-9]+([.,]0{1,2})?|[0-9]([.,][0-9]+)?e\+?[0-9]+", cell)
    count = float(cell.replace(",", ".")) if plain else math.nan
    if not count.is_integer() or count > MOST_TOKENS:
        fix = "give whole numbers, with no mark for thousands"
        raise BadInput(place, f"'{cell}' is not a number of tokens", fix)
    return max(1, int(count))
