"""Finds which of a trace's columns hold its times, and which may hold its rates or lengths."""

import re
from dataclasses import dataclass

from autotune.data.trace import names
from autotune.data.trace.cells import DAY_S, is_moment, is_number, moment, number
from autotune.data.trace.table import Table
from autotune.errors import BadInput, suggest

EARLIEST_EPOCH_S = 6e8  # 1989: a larger number of seconds is taken to count from 1970
# As Grafana formats a rate: 12.5 req/s, 1.2K req/s or 3 kreq/m.
FORMATTED = re.compile(r"(.*\d)\s*(K|k|M|Mil)?\s*((?:req|ops|c)/\w+|[rq]p[sm])?")


@dataclass(frozen=True)
class Columns:
    time: tuple[int, ...]  # two, where the date and the time of day are apart
    are_gaps: bool
    is_named: bool  # the user named the column of times
    values: tuple[int, ...]  # those that may hold a rate or a count
    is_value_named: bool = False


def find_columns(table: Table, asked: str | None, option: str) -> Columns:
    """Choose the columns. The user may have `asked` for that of the times, or of the rates, by the
    key or flag `option`."""
    header = [names.words(name) for name in table.header]
    times = _time_columns(table, header)
    if asked is not None:
        at = _asked_column(table, asked, option)
        is_time = at in times or names.GAP.search(header[at]) or _holds_dates(table, at)
        if is_time or not times or _epochs(table, at):
            time = times if at in times and _is_date_and_clock(table, times) else (at,)
            is_gap = bool(names.GAP.search(header[at]))
            return Columns(time, is_gap, True, _value_columns(table, header, time))
        if len(times) == 1 or _is_date_and_clock(table, times):
            return Columns(times, False, False, (at,), is_value_named=True)
        return Columns((at,), False, True, ())
    gaps = tuple(at for at, name in enumerate(header) if names.GAP.search(name))
    if not times and len(gaps) == 1:
        return Columns(gaps, True, False, ())
    if not times and len(header) == 1 and not any(_is_no_time(name) for name in header):
        times = (0,)
    if len(times) == 1 or _is_date_and_clock(table, times):
        return Columns(times, False, False, _value_columns(table, header, times))
    listed = ", ".join(table.header[at] for at in times)
    cause = f"{len(times)} columns may hold the arrivals: {listed}"
    cause = cause if times else "no column is named as the time at which each request arrived"
    choice = f"use one of: {', '.join(table.header)}" if any(header) else "add a header row first"
    raise BadInput(table.path, cause, f"set {option}: {choice}")


def length_columns(table: Table) -> list[int]:
    """Return the columns of the prompts' and the outputs' lengths in tokens, or none."""
    header = [names.words(name) for name in table.header]
    prompt = [at for at, name in enumerate(header) if names.PROMPT.fullmatch(name)]
    output = [at for at, name in enumerate(header) if names.OUTPUT.fullmatch(name)]
    if (prompt or output) and not len(prompt) == len(output) == 1:
        fix = "have one column named prompt_tokens, and one named output_tokens"
        raise BadInput(table.path, "it is not clear which columns are the lengths", fix)
    return prompt + output


def _asked_column(table: Table, asked: str, option: str) -> int:
    wanted = asked.strip().lower()
    found = [at for at, name in enumerate(table.header) if wanted == name.lower()]
    found = found or [
        at for at, n in enumerate(table.header) if n.lower().startswith(f"{wanted} (")
    ]
    if len(found) != 1:
        choice = suggest(asked, table.header) if any(table.header) else "add a header row first"
        cause = f"{len(found)} columns are named '{asked}', and one must be"
        raise BadInput(table.path, cause, f"set {option}: {choice}")
    return found[0]


def _is_no_time(name: str) -> bool:
    return any(each.search(name) for each in (names.DURATION, names.RATE, names.GAP))


def _most(found: list[bool]) -> bool:
    return sum(found) > len(found) / 2


def _holds_dates(table: Table, at: int) -> bool:
    return _most([is_moment(cell) for cell in table.cells(at)[:20]])


def _epochs(table: Table, at: int) -> bool:
    values = (number(cell) or number(cell, ",") or 0 for cell in table.cells(at)[:20])
    return _most([value > EARLIEST_EPOCH_S for value in values])


def _time_columns(table: Table, header: list[str]) -> tuple[int, ...]:
    """List the columns that may hold arrivals. Those of dates go before those of numbers."""
    named = [
        at
        for at, name in enumerate(header)
        if names.TIME.search(name) and (not _is_no_time(name) or _epochs(table, at))
    ]
    dated = [
        at
        for at, name in enumerate(header)
        if _holds_dates(table, at) and (table.cells(at)[0][2:3] != ":" or not _is_no_time(name))
    ]
    if _is_date_and_clock(table, tuple(dated)):
        return tuple(dated)
    # A column of days alone, beside a finer one, only says where a log was filed.
    fine = [at for at in dated if any(":" in cell or "T" in cell for cell in table.cells(at))]
    numeric = [at for at in named if at not in dated]
    found = [at for at in fine if at in named] or fine or numeric or dated
    sure = [at for at in found if names.SURE_TIME.search(header[at])]
    return tuple(sure if len(sure) == 1 else found)


def _is_date_and_clock(table: Table, columns: tuple[int, ...]) -> bool:
    if len(columns) != 2 or not all(_holds_dates(table, at) for at in columns):
        return False
    day, clock = (table.cells(at)[0] for at in columns)
    seconds = moment(clock)
    return ":" not in day and seconds is not None and seconds < DAY_S


def _value_columns(table: Table, header: list[str], times: tuple[int, ...]) -> tuple[int, ...]:
    """List the columns that may hold a rate or a count: those named so, or else any of numbers."""

    def is_numeric(at: int) -> bool:
        cells = [FORMATTED.fullmatch(cell) for cell in table.cells(at)[:200]]
        return _most([bool(cell and is_number(cell[1])) for cell in cells])

    def is_row_number(at: int) -> bool:
        values = [number(cell) for cell in table.cells(at)]
        return values == [(values[0] or 0) + row for row in range(len(values))]

    numeric = [at for at in range(len(header)) if at not in times and is_numeric(at)]
    rates = [at for at in numeric if names.RATE.search(header[at])]
    counts = [at for at in numeric if names.COUNT.search(header[at])]
    others = (names.LABEL, names.DURATION, names.GAP, names.TIME)
    # The labels of a Prometheus series, in braces, say nothing of what it counts.
    bare = {at: names.words(table.header[at].partition("{")[0]) for at in numeric}
    unknown = [
        at
        for at in numeric
        if not (any(each.search(bare[at]) for each in others) or is_row_number(at))
    ]
    return tuple(rates or counts or unknown)
