"""CSV and TSV, as programs and spreadsheets write them."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from autotune.data.formats.chunk import Chunk, Wanted, chunked, plain_name
from autotune.data.text import open_text
from autotune.errors import BadInput

LOOKED_AT = 50
MOST_CELL_CHARACTERS = 2**26
NUMBER = re.compile(r"(?i) *([-+]?[\d.,]+(e[-+]?\d+)?|nan) *")
MARKED = re.compile(r" *[-+]?\d+([.,])\d+ *")
GROUPED = re.compile(r" *[-+]?[1-9]\d{0,2}[.,]\d{3} *")
QUOTED = re.compile(r'"((?:[^"]|"")*)"')
Record = tuple[int, dict[str, Any], int]


def read(path: Path, wanted: Wanted) -> Iterator[Chunk]:
    csv.field_size_limit(MOST_CELL_CHARACTERS)
    names = wanted.names | {"text"}
    tsv = path.suffix.lower() == ".tsv"
    with open_text(path) as file:
        first = list(islice(file, LOOKED_AT))
        found = _by_name(first, "\t,;" if tsv else ",;\t", names)
        delimiter, skipped = found or _by_width(first, "\t" if tsv else ",;\t")
        if titles := sum(bool(line.strip(",;\t \r\n")) for line in first[:skipped]):
            wanted.notes.append(f"{path.name}: {titles} line(s) above its header are not rows")
        if first and not found:
            _check_header(_cells(first[skipped], delimiter), f"{path}:{skipped + 1}")
            shown = first[skipped].strip()[:40]
            wanted.notes.append(f"{path.name}: the line '{shown}' is taken as its header")
        lines = chain(first[skipped:], file)
        rows = _by_line(lines) if tsv and delimiter == "\t" else _by_quotes(lines, delimiter)
        records = _records(rows, path, skipped)
        if delimiter == ",":
            yield from chunked(records)
        else:
            yield from chunked(_with_plain_marks(records, path, delimiter), decimal_comma=True)


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line.strip("\r\n")], delimiter=delimiter, skipinitialspace=True), [])


def _by_name(lines: list[str], delimiters: str, names: set[str]) -> tuple[str, int] | None:
    """The delimiter, and the first line with the most of the columns that we look for."""
    merits = {
        (delimiter, number): len(names & set(map(plain_name, _cells(line, delimiter))))
        for number, line in enumerate(lines)
        for delimiter in delimiters
    }
    return max(merits, key=merits.__getitem__) if any(merits.values()) else None


def _by_width(lines: list[str], delimiters: str) -> tuple[str, int]:
    """The delimiter that gives most lines one width, and the first line that fills that."""
    filled = {n: line for n, line in enumerate(lines) if line.strip(",;\t \r\n")}
    best, merit = (delimiters[0], next(iter(filled), 0)), len(filled) / 2
    for delimiter in delimiters:
        rows = {number: _cells(line, delimiter) for number, line in filled.items()}
        for width, count in Counter(map(len, rows.values())).most_common(1):
            least = max(2, width - 1)  # an index column has no name
            full = (
                n for n, row in rows.items() if len(row) == width and sum(map(bool, row)) >= least
            )
            if count > merit and (number := next(full, None)) is not None:
                best, merit = (delimiter, number), count
    return best


def _check_header(cells: list[str], place: str) -> None:
    named = [cell.strip() for cell in cells if cell.strip()]
    counted = len(named) > 1 and named == list(map(str, range(len(named))))  # as pandas does
    if named and all(map(NUMBER.fullmatch, named)) and not counted:
        raise BadInput(place, "this file has no header", "add a line that names its columns")


def _by_line(lines: Iterable[str]) -> Iterator[tuple[int, list[str]]]:
    """In TSV a line is a row, whatever quotation marks its text has."""
    for number, line in enumerate(lines, 1):
        cells = line.rstrip("\r\n").split("\t")
        yield number, [m[1].replace('""', '"') if (m := QUOTED.fullmatch(c)) else c for c in cells]


def _by_quotes(lines: Iterable[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter == ",", strict=True)
    for cells in reader:
        yield reader.line_num, cells


def _records(rows: Iterator[tuple[int, list[str]]], path: Path, skipped: int) -> Iterator[Record]:
    """`rows` are each with their last line."""
    header: list[str] = []
    line = skipped + 1
    try:
        for last, cells in rows:
            if not header:
                header = [cell.strip() for cell in cells]
                if twice := [name for name in header if name and header.count(name) > 1]:
                    raise BadInput(f"{path}:{line}", f"two columns are '{twice[0]}'", "rename one")
            elif "".join(cells).strip():
                if "".join(cells[len(header) :]).strip() or any(header[len(cells) :]):
                    cause = f"this row has {len(cells)} cells, and the header {len(header)}"
                    fix = "give each column a cell; text with separators needs quotes, in a .csv"
                    raise BadInput(f"{path}:{line}", cause, fix)
                pairs = zip(header, cells, strict=False)
                row = {name: cell.replace("\r\n", "\n") for name, cell in pairs if name}
                yield line, row, sum(map(len, cells))
            line = skipped + last + 1
    except csv.Error as error:
        fix = "close each quote, and double one that is inside a cell"
        raise BadInput(f"{path}:{line}", f"this is not CSV: {error}", fix) from None


def _with_plain_marks(records: Iterator[Record], path: Path, delimiter: str) -> Iterator[Record]:
    """A mark before three digits may be for thousands: a point where commas are the decimal mark,
    and a comma where nothing shows that they are."""
    sure: set[str] = set()
    doubtful: dict[str, tuple[int, str]] = {}
    for record in records:
        for match in filter(None, map(MARKED.fullmatch, record[1].values())):
            if GROUPED.fullmatch(match[0]):
                doubtful.setdefault(match[1], (record[0], match[0].strip()))
            else:
                sure.add(match[1])
        yield record
    for mark, (line, cell) in doubtful.items():
        rival = (sure | doubtful.keys()) - {mark}
        if mark not in sure and (rival or (mark == "," and delimiter == "\t")):
            cause = f"the mark in {cell} could be for thousands or for decimals"
            raise BadInput(f"{path}:{line}", cause, "write decimal points, and no grouping")
