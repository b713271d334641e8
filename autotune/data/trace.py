"""Reads a trace of arrivals, which is a CSV file with a time for each request."""

import csv
import math
import re
from array import array
from collections.abc import Generator, Iterator
from contextlib import closing
from datetime import UTC, datetime
from itertools import chain
from pathlib import Path

import numpy as np

from autotune.data.text import open_text
from autotune.errors import BadInput, suggest
from autotune.study.arrays import Array
from autotune.study.lengths import MOST_TOKENS

FEWEST_ARRIVALS = 100
MOST_BYTES = 2**30
SAMPLE_CHARACTERS = 2**16
# A longer trace is cut down to evenly spaced stretches, few enough for a confirmation to replay.
STRETCHES, STRETCH_ROWS = 100, 500
TIME_NAME = re.compile(r"time|arriv|^ts$|^t$", re.IGNORECASE)
LENGTH_NAME = r"(?i)(num[ _]?)?({})[ _]?(tokens?|length|len)"
PROMPT_NAME = re.compile(LENGTH_NAME.format("context|prompt|input|request|prefill"))
OUTPUT_NAME = re.compile(LENGTH_NAME.format("generated|output|completion|response|decode"))
TIME_FIX = "give each row a number, in any one unit, or a time like 2026-01-31 18:15:46.680"
Row = tuple[int, list[str]]  # a line's number, and its cells


def read_gaps(path: Path, column: str | None, place: str) -> Array:
    """Return the gaps between a trace's arrivals, in order of time and scaled to a mean of 1."""
    return _read(path, column, place, with_lengths=False)[0]


def read_lengths(path: Path, column: str | None, place: str) -> tuple[Array, Array] | None:
    """Return the prompt and output token counts of the request after each gap, or None."""
    lengths = _read(path, column, place, with_lengths=True)[1]
    return (lengths[:, 0], lengths[:, 1]) if lengths.size else None


def _read(path: Path, column: str | None, place: str, with_lengths: bool) -> tuple[Array, Array]:
    try:
        with closing(_rows(path, place)) as rows:
            index, first, header = _time_column(rows, column, path)
            times, lengths = array("d"), array("q")
            counted = _length_columns(header, path) if with_lengths else []
            for line, cells in chain([first], rows):
                cell, *counts = (cells[at] if at < len(cells) else "" for at in (index, *counted))
                if (seconds := _seconds(cell)) is None:
                    raise BadInput(f"{path}:{line}", f"'{cell}' is not a time", TIME_FIX)
                times.append(seconds)
                lengths.extend(_tokens(count, f"{path}:{line}") for count in counts)
    except OSError as error:
        cause = f"cannot read {path}: {error.strerror}"
        raise BadInput(place, cause, "give a CSV file's path from the study's folder") from None
    if len(times) < FEWEST_ARRIVALS:
        cause = f"{path.name} has {len(times)} arrivals, which show no pattern"
        raise BadInput(place, cause, f"give at least {FEWEST_ARRIVALS}, or use poisson")
    order, kept = np.argsort(times, kind="stable"), np.arange(len(times) - 1)
    if len(kept) > STRETCHES * STRETCH_ROWS:
        kept = np.concatenate([part[:STRETCH_ROWS] for part in np.array_split(kept, STRETCHES)])
    gaps = np.diff(np.array(times)[order])[kept]
    if np.mean(gaps == 0) > 0.9:
        cause = f"the times in {path.name} are too coarse: over 90% of the rows repeat another's"
        raise BadInput(place, cause, "record them with fractions of a second")
    return gaps / gaps.mean(), np.array(lengths).reshape(len(times), -1)[order[1:][kept]]


def _tokens(cell: str, place: str) -> int:
    """Parse a count of tokens. Refuse one like 1.000, which may be one or a thousand."""
    plain = re.fullmatch(r"(?i)[0-9]+([.,]0{1,2})?|[0-9]([.,][0-9]+)?e\+?[0-9]+", cell)
    count = float(cell.replace(",", ".")) if plain else math.nan
    if not count.is_integer() or count > MOST_TOKENS:
        fix = "give whole numbers, with no mark for thousands"
        raise BadInput(place, f"'{cell}' is not a number of tokens", fix)
    return max(1, int(count))


def _length_columns(header: list[str], path: Path) -> list[int]:
    prompt = [at for at, name in enumerate(header) if PROMPT_NAME.fullmatch(name)]
    output = [at for at, name in enumerate(header) if OUTPUT_NAME.fullmatch(name)]
    if (prompt or output) and not len(prompt) == len(output) == 1:
        fix = "have one column named prompt_tokens, and one named output_tokens"
        raise BadInput(path, "it is not clear which columns are the lengths", fix)
    return prompt + output


def _rows(path: Path, place: str) -> Generator[Row]:
    """Yield each row of a CSV file that is not empty, with its line number."""
    if path.stat().st_size > MOST_BYTES:
        raise BadInput(place, f"{path.name} is over 1 GB", "keep a typical part of it")
    with open_text(path) as file:
        sample = file.read(SAMPLE_CHARACTERS)
        file.seek(0)
        # Where there are semicolons or tabs, a comma may be a decimal mark.
        delimiter = next((d for d in ";\t" if sample.count(d) > FEWEST_ARRIVALS / 4), ",")
        reader = csv.reader(file, delimiter=delimiter)
        try:
            for cells in reader:
                if any(stripped := [cell.strip("\ufeff").strip() for cell in cells]):
                    yield reader.line_num, stripped
        except csv.Error as error:
            cause = f"this is not CSV: {error}"
            raise BadInput(f"{path}:{reader.line_num}", cause, "close each quote") from None


def _time_column(rows: Iterator[Row], column: str | None, path: Path) -> tuple[int, Row, list[str]]:
    """Read up to the first row with a number or a time. Return the time column's index, that row,
    and the header, which is the fullest row above it."""
    header: list[str] = []
    for first in rows:
        if any(_seconds(cell) is not None for cell in first[1]):
            break
        header = max(header, first[1], key=lambda cells: sum(map(bool, cells)))
    else:
        raise BadInput(path, "there are no times in this file", TIME_FIX)
    if column is None and len(first[1]) == 1:
        return 0, first, header
    if column:
        found = [at for at, name in enumerate(header) if name.lower() == column.strip().lower()]
    else:
        found = [at for at, name in enumerate(header) if TIME_NAME.search(name)]
    if len(found) != 1:
        wanted = f"named '{column}'" if column else "with 'time' in its name"
        choice = suggest(column or "timestamp", header) if header else "add a header row"
        cause = f"{len(found)} columns are {wanted}, and one must be"
        raise BadInput(path, cause, f"set workload.arrivals.column: {choice}")
    return found[0], first, header


def _seconds(cell: str) -> float | None:
    try:
        number = float(cell.replace(",", "."))
        return number if math.isfinite(number) else None
    except ValueError:
        pass
    try:
        moment = datetime.fromisoformat(cell)
    except ValueError:
        return None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
