"""CSV and TSV, as programs and spreadsheets write them."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from autotune.data.formats.chunk import Chunk, Wanted, chunked, plain_name
from autotune.data.text import open_text
from autotune.errors import BadInput

LOOKED_AT = 50
MARKED = re.compile(r" *[-+]?\d+([.,])(\d+) *")
MOST_CELL_CHARACTERS = 2**26
Record = tuple[int, dict[str, Any], int]


def read(path: Path, wanted: Wanted) -> Iterator[Chunk]:
    csv.field_size_limit(MOST_CELL_CHARACTERS)
    names = {plain_name(name) for name in (*(t.name for t in wanted.inputs), *wanted.others)}
    with open_text(path) as file:
        first = list(islice(file, LOOKED_AT))
        tabbed = path.suffix.lower() == ".tsv"
        delimiter, skipped = max(
            _headers(first, "\t,;" if tabbed else ",;\t", names),
            key=lambda found: found[0],
            default=((), (",", 0)),
        )[1]
        if titles := sum(bool(line.strip(",;\t \r\n")) for line in first[:skipped]):
            wanted.notes.append(f"{path.name}: {titles} line(s) above its header are not rows")
        # Plain TSV has no quoting, and its text may begin with a quotation mark.
        quoted = not tabbed or _is_quoted(first[skipped:], delimiter)
        reader = csv.reader(
            chain(first[skipped:], file),
            delimiter=delimiter,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            skipinitialspace=quoted and delimiter == ",",
            strict=True,
        )
        records = _records(reader, path, skipped)
        if delimiter == ",":
            yield from chunked(records)
        else:
            yield from chunked(_with_one_mark(records, path), decimal_comma=True)


def _with_one_mark(records: Iterator[Record], path: Path) -> Iterator[Record]:
    """Where a column has both marks, one before three digits may be for thousands."""
    seen: dict[str, dict[str, re.Match[str]]] = {}
    for record in records:
        for name, cell in record[1].items():
            if match := MARKED.fullmatch(cell):
                marks = seen.setdefault(name, {})
                if match[1] not in marks or len(match[2]) == 3:
                    marks[match[1]] = match
                if len(marks) == 2 and any(len(each[2]) == 3 for each in marks.values()):
                    both = " and ".join(each[0].strip() for each in marks.values())
                    cause = f"'{name}' has both {both}, so one of the marks may be for thousands"
                    raise BadInput(f"{path}:{record[0]}", cause, "write numbers with no grouping")
        yield record


def _headers(
    lines: list[str], delimiters: str, names: set[str]
) -> Iterator[tuple[tuple[int, int], tuple[str, int]]]:
    """Each line under each delimiter, with its merit as the header: the columns that we look for,
    and then its width."""
    for number, line in enumerate(lines):
        split = {
            d: next(csv.reader([line.strip()], delimiter=d, skipinitialspace=True), [])
            for d in delimiters
        }
        for delimiter, cells in split.items():
            filled = {plain_name(cell) for cell in cells} - {""}
            if filled and not line.startswith("sep="):
                yield (
                    (len(filled & names), len(filled) * _agrees(lines[number:], delimiter)),
                    (delimiter, number),
                )


def _agrees(lines: list[str], delimiter: str) -> bool:
    """Whether a line has no number in it, and the next row is as wide."""
    try:
        rows = (cells for cells in csv.reader(lines, delimiter=delimiter) if "".join(cells).strip())
        header, *following = islice(rows, 2)
    except (csv.Error, ValueError):
        return False
    words = not all(cell.strip().strip("-+.,0123456789e") == "" for cell in header)
    return words and all(len(cells) == len(header) for cells in following)


def _is_quoted(lines: list[str], delimiter: str) -> bool:
    try:
        return any('"' in line for line in lines) and bool(
            list(csv.reader(lines, delimiter=delimiter, strict=True))
        )
    except csv.Error:
        return False


def _records(reader: Any, path: Path, skipped: int) -> Iterator[Record]:
    header: list[str] = []
    line = skipped + 1
    try:
        for cells in reader:
            if not header:
                header = [cell.strip() for cell in cells]
                if twice := [name for name in header if name and header.count(name) > 1]:
                    raise BadInput(f"{path}:{line}", f"two columns are '{twice[0]}'", "rename one")
            elif "".join(cells).strip():
                beyond = "".join(cells[len(header) :]).strip()
                if beyond or any(header[len(cells) :]):
                    cause = f"this row has {len(cells)} cells, and the header {len(header)}"
                    fix = "give each column a cell, and put quotes around one that holds a comma"
                    raise BadInput(f"{path}:{line}", cause, fix)
                row = {
                    name: cell.replace("\r\n", "\n")
                    for name, cell in zip(header, cells, strict=False)
                    if name
                }
                yield line, row, sum(map(len, cells))
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        fix = "close each quote, and double one that is inside a cell"
        raise BadInput(f"{path}:{line}", f"this is not CSV: {error}", fix) from None
