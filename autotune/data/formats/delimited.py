"""Reads CSV and TSV, as programs and spreadsheets write them."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from autotune.data.formats.chunk import Chunk, Record, Wanted, chunked, plain_name
from autotune.data.text import open_text
from autotune.errors import BadInput

SNIFFED_LINES = 50
MOST_CELL_CHARACTERS = 2**26
NUMBER = re.compile(r"(?i) *([-+]?[\d.,]+(e[-+]?\d+)?|nan) *")
MARKED = re.compile(r" *[-+]?\d+([.,])\d+ *")
GROUPED = re.compile(r" *[-+]?[1-9]\d{0,2}[.,]\d{3} *")
QUOTED = re.compile(r'"((?:[^"]|"")*)"')


def read(path: Path, wanted: Wanted) -> Iterator[Chunk]:
    csv.field_size_limit(MOST_CELL_CHARACTERS)
    names = wanted.names | {"text", *wanted.usual}
    tsv = path.suffix.lower() == ".tsv"
    with open_text(path) as file:
        first = list(islice(file, SNIFFED_LINES))
        found = _header_by_name(first, "\t,;" if tsv else ",;\t", names)
        delimiter, skipped = found or _header_by_width(first, "\t" if tsv else ",;\t")
        if titles := sum(bool(line.strip(",;\t \r\n")) for line in first[:skipped]):
            wanted.notes.append(f"{path.name}: {titles} line(s) above its header are not rows")
        if first and not found:
            _check_header(_cells(first[skipped], delimiter), f"{path}:{skipped + 1}")
            shown = first[skipped].strip()[:40]
            wanted.notes.append(f"{path.name}: the line '{shown}' is taken as its header")
        lines = chain(first[skipped:], file)
        rows = _split_tsv(lines) if tsv and delimiter == "\t" else _split_csv(lines, delimiter)
        records = _records(rows, path, skipped)
        if delimiter == ",":
            yield from chunked(records)
        else:
            yield from chunked(_check_marks(records, path, delimiter), decimal_comma=True)


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line.strip("\r\n")], delimiter=delimiter, skipinitialspace=True), [])


def _header_by_name(lines: list[str], delimiters: str, names: set[str]) -> tuple[str, int] | None:
    """Find the header as the first line with the most wanted column names. Return the delimiter and
    the line's index, or None if no line has any."""
    merits = {
        (delimiter, number): len(names & set(map(plain_name, _cells(line, delimiter))))
        for number, line in enumerate(lines)
        for delimiter in delimiters
    }
    return max(merits, key=merits.__getitem__) if any(merits.values()) else None


def _header_by_width(lines: list[str], delimiters: str) -> tuple[str, int]:
    """Guess a CSV's delimiter and its header's index. The delimiter splits most lines into the same
    number of cells, and the header is the first line that fills them."""
    filled = {n: line for n, line in enumerate(lines) if line.strip(",;\t \r\n")}
    if not filled:
        return delimiters[0], 0
    best, merit = (delimiters[0], min(filled)), len(filled) / 2
    for delimiter in delimiters:
        rows = {number: _cells(line, delimiter) for number, line in filled.items()}
        width, count = Counter(map(len, rows.values())).most_common(1)[0]
        least = max(2, width - 1)  # an index column has no name
        full = [n for n, row in rows.items() if len(row) == width and sum(map(bool, row)) >= least]
        if count > merit and full:
            best, merit = (delimiter, full[0]), count
    return best


def _check_header(cells: list[str], place: str) -> None:
    named = [cell.strip() for cell in cells if cell.strip()]
    counted = len(named) > 1 and named == list(map(str, range(len(named))))  # pandas' 0, 1, 2
    if named and all(map(NUMBER.fullmatch, named)) and not counted:
        raise BadInput(place, "this file has no header", "add a line that names its columns")


def _split_tsv(lines: Iterable[str]) -> Iterator[tuple[int, list[str]]]:
    """Yield each line's number and cells. In TSV a line is a row, whatever quotes it holds."""
    for number, line in enumerate(lines, 1):
        cells = line.rstrip("\r\n").split("\t")
        yield number, [m[1].replace('""', '"') if (m := QUOTED.fullmatch(c)) else c for c in cells]


def _split_csv(lines: Iterable[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter == ",", strict=True)
    for cells in reader:
        yield reader.line_num, cells


def _records(rows: Iterator[tuple[int, list[str]]], path: Path, skipped: int) -> Iterator[Record]:
    """Yield the rows below the header as records. `rows` gives each row's last line and cells."""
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


def _check_marks(records: Iterator[Record], path: Path, delimiter: str) -> Iterator[Record]:
    """Yield the records, then raise BadInput if a number like 1.234 might mean 1234. A point is in
    doubt where commas are the decimal mark, and a comma where nothing shows that they are."""
    sure: set[str] = set()
    doubtful: dict[str, tuple[int | None, str]] = {}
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
