"""Opens a trace as a header and rows: a CSV file, or the JSON of a Prometheus range query."""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

from autotune.data.text import open_text
from autotune.data.trace.cells import is_moment, is_number
from autotune.data.trace.names import is_known, is_unit, words
from autotune.errors import BadInput

MOST_BYTES, MOST_JSON_BYTES = 2**30, 2**26
SAMPLE_CHARACTERS, SAMPLE_ROWS = 2**16, 2000
MISSING = {"", "-", "na", "n/a", "#n/a", "nan", "null", "none", "undefined"}
TIME_FIX = "give each row a number, in any one unit, or a time like 2026-01-31 18:15:46.680"
Row = tuple[int, list[str]]  # a line's number, and its cells


@dataclass(frozen=True)
class Table:
    path: Path
    header: list[str]  # a file without one has a blank name for each column
    delimiter: str
    sample: list[Row]  # the first rows
    rows: Iterator[Row]  # all of them, each as wide as the header or wider
    is_series: bool = False  # its format says so

    def cells(self, column: int) -> list[str]:
        """List a column's first cells, less those that are missing."""
        return [row[column] for _, row in self.sample if row[column].lower() not in MISSING]


@contextmanager
def open_table(path: Path, place: str) -> Iterator[Table]:
    try:
        if path.stat().st_size > MOST_BYTES:
            raise BadInput(place, f"{path.name} is over 1 GB", "keep a typical part of it")
        with open_text(path) as file:
            sample = file.read(SAMPLE_CHARACTERS)
            file.seek(0)
            if sample.lstrip().startswith("{"):
                yield _prometheus(path, file)
            else:
                delimiter = _delimiter(sample)
                yield _with_header(path, _rows(path, file, delimiter), delimiter)
    except OSError as error:
        fix = "give a CSV file's path; in a study, from the study's folder"
        raise BadInput(place, f"cannot read {path}: {error.strerror}", fix) from None


def _prometheus(path: Path, file: TextIO) -> Table:
    fix = "give a CSV file, or the answer of /api/v1/query_range to a query like sum(rate(...))"
    if path.stat().st_size > MOST_JSON_BYTES:
        raise BadInput(path, "as JSON, a trace may have up to 64 MB", fix)
    try:
        series = json.load(file)["data"]["result"]
        rows = [(1, [str(at), str(value)]) for each in series for at, value in each["values"]]
        names = [str(each["metric"].get("__name__", "value")) for each in series]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise BadInput(path, "this JSON is not the answer to a range query", fix) from None
    if len(names) != 1 or not rows:
        raise BadInput(path, f"it has {len(names)} series, and must have one with values", fix)
    return Table(path, ["time", *names], ",", rows[:SAMPLE_ROWS], iter(rows), is_series=True)


def _delimiter(sample: str) -> str:
    """Return the delimiter. Where most lines have another, a comma may be a decimal mark."""
    lines = [line.strip() for line in re.sub(r'"[^"\n]*"', "x", sample).splitlines()]
    lines = list(filter(None, lines))
    for delimiter in ";\t|":
        having = [line for line in lines if delimiter in line]
        # In a log, most lines may have one in their text. The header then has none.
        is_text = having and "," in lines[0] and lines[0].count(",") == having[0].count(",") > 0
        if len(having) > len(lines) / 2 and not (is_text and delimiter not in lines[0]):
            return delimiter
    return ","


def _rows(path: Path, file: TextIO, delimiter: str) -> Iterator[Row]:
    """Yield each row of a CSV file that is not empty, with its line number."""
    reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            stripped = [cell.strip("\ufeff\u200b\x1a").strip() for cell in cells]
            while stripped and not stripped[-1]:
                stripped.pop()
            if stripped and stripped[0] not in ("sep=", "sep=,", "sep=;"):
                yield reader.line_num, stripped
    except csv.Error as error:
        cause = f"this is not CSV: {error}"
        raise BadInput(f"{path}:{reader.line_num}", cause, "close each quote") from None


def _has_data(cells: list[str]) -> bool:
    return any(is_number(cell) or is_moment(cell) for cell in cells)


def _with_header(path: Path, rows: Iterator[Row], delimiter: str) -> Table:
    """Find the header, below any title. Every row after it must be data, but for one of units."""
    first = list(islice(rows, SAMPLE_ROWS))
    widths = Counter(len(cells) for _, cells in first if _has_data(cells))
    if not widths:
        raise BadInput(path, "there are no times in this file", TIME_FIX)
    at = _header_row(first, width := widths.most_common(1)[0][0])
    header = [""] * width if at is None else first[at][1]
    body = first if at is None else first[at + 1 :]
    if at is not None and all(is_unit(cell) for cell in body[0][1] if cell):
        units = chain(body.pop(0)[1], [""] * len(header))
        named = [f"{name} ({u})" if u else name for name, u in zip(header, units, strict=False)]
    else:
        named = header

    def data(rows: Iterator[Row]) -> Iterator[Row]:
        for line, cells in rows:
            if cells != header and not cells[0].startswith("#"):  # joined files repeat the header
                fits = len(cells) == len(header)
                yield (
                    line,
                    cells if fits else _fitted(cells, len(header), f"{path}:{line}", delimiter),
                )

    sample = list(data(iter(body)))
    return Table(path, named, delimiter, sample, chain(sample, data(rows)))


def _header_row(rows: list[Row], width: int) -> int | None:
    """Return the header's index: the fullest row above the data, and of those the tersest with a
    known name. A row that looks like spoilt data is none."""
    above: list[int] = []
    for at, (_, cells) in enumerate(rows):
        if not _has_data(cells):
            if not any(cell[:1].isdigit() for cell in cells[:1]) and not _is_missing(cells):
                above.append(at)
        elif (above and any(map(is_known, rows[above[-1]][1]))) or _begins_data(rows[at:], width):
            break

    def rank(at: int) -> tuple[int, bool, int, int]:
        cells = rows[at][1]
        is_named = any(map(is_known, cells))
        terseness = -len(words(cells[0]).split()) if is_named else 0
        return min(width, sum(map(bool, cells))), is_named, terseness, at if is_named else -at

    return max(above, key=rank, default=None)


def _is_missing(cells: list[str]) -> bool:
    return all(cell.lower() in MISSING for cell in cells)


def _begins_data(rows: list[Row], width: int) -> bool:
    """Say whether the first of these rows is data, and not a title with a date or number in it."""
    cells = rows[0][1]
    return _has_data(cells[:1]) or all(_has_data(c) and len(c) == width for _, c in rows[:3])


def _fitted(cells: list[str], width: int, place: str, delimiter: str) -> list[str]:
    """Pad a row to the header's width. In one column, a comma is part of the value."""
    if len(cells) <= width:
        return cells + [""] * (width - len(cells))
    if width == 1 and delimiter == "," and _has_data([",".join(cells)]):
        return [",".join(cells)]
    if is_number(cells[-1]) and is_number(cells[-2]):
        cause = f"this row has {len(cells)} cells, and the header {width}"
        fix = "name each column; with decimal commas, part the columns by semicolons"
        raise BadInput(place, cause, fix)
    return cells
