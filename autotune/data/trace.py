"""A trace of arrivals: a CSV file with a time for each request."""

import csv
import io
import math
import re
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
from charset_normalizer import from_bytes

from autotune.errors import BadInput, suggest
from autotune.study.arrays import Array

FEWEST_ARRIVALS = 100
MOST_BYTES = 2**30
DELIMITERS = ",;\t"
TIME_NAME = re.compile(r"time|arriv|^ts$|^t$", re.IGNORECASE)
TIME_FIX = "give each row a number, in any one unit, or a time like 2026-01-31 18:15:46.680"


def read_gaps(path: Path, column: str | None, place: str) -> Array:
    """The gaps between arrivals in order of time, scaled to a mean of 1."""
    rows = _rows(path, place)
    index, body = _time_column(rows, column, path)
    times = []
    for line, cells in body:
        cell = cells[index] if index < len(cells) else ""
        if (seconds := _seconds(cell)) is None:
            raise BadInput(f"{path}:{line}", f"'{cell}' is not a time", TIME_FIX)
        times.append(seconds)
    if len(times) < FEWEST_ARRIVALS:
        cause = f"{path.name} has {len(times)} arrivals, which show no pattern"
        raise BadInput(place, cause, f"give at least {FEWEST_ARRIVALS}, or use poisson")
    gaps = np.diff(np.sort(times))
    if np.mean(gaps == 0) > 0.9:
        cause = f"the times in {path.name} are too coarse: over 90% of the rows repeat another's"
        raise BadInput(place, cause, "record them with fractions of a second")
    scaled: Array = gaps / gaps.mean()
    return scaled


Row = tuple[int, list[str]]


def _rows(path: Path, place: str) -> list[Row]:
    """Those that are not empty, each with its line."""
    try:
        if path.stat().st_size > MOST_BYTES:
            raise BadInput(place, f"{path.name} is over 1 GB", "keep a typical part of it")
        text = str(from_bytes(path.read_bytes()).best() or "")
    except OSError as error:
        cause = f"cannot read {path}: {error.strerror}"
        raise BadInput(place, cause, "give a CSV file's path from the study's folder") from None
    sample = text[:20_000]
    # Where there are semicolons or tabs, a comma may be a decimal mark.
    delimiter = next((d for d in DELIMITERS[1:] if sample.count(d) > FEWEST_ARRIVALS / 4), ",")
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
    try:
        stripped = ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
        return [(line, cells) for line, cells in stripped if any(cells)]
    except csv.Error as error:
        cause = f"this is not CSV: {error}"
        raise BadInput(f"{path}:{reader.line_num}", cause, "close each quote") from None


def _time_column(rows: list[Row], column: str | None, path: Path) -> tuple[int, list[Row]]:
    """The header is the fullest row above the first that holds a number or a time."""
    first = next(
        (n for n, (_, cells) in enumerate(rows) if any(_seconds(c) is not None for c in cells)),
        None,
    )
    if first is None:
        raise BadInput(path, "there are no times in this file", TIME_FIX)
    above = [cells for _, cells in rows[:first]]
    header = max(above, key=lambda cells: sum(map(bool, cells)), default=[])
    if column is None and len(rows[first][1]) == 1:
        return 0, rows[first:]
    found = [
        index
        for index, name in enumerate(header)
        if (name.lower() == column.strip().lower() if column else TIME_NAME.search(name))
    ]
    if len(found) != 1:
        wanted = f"named '{column}'" if column else "with 'time' in its name"
        choice = suggest(column or "timestamp", header) if header else "add a header row"
        cause = f"{len(found)} columns are {wanted}, and one must be"
        raise BadInput(path, cause, f"set workload.arrivals.column: {choice}")
    return found[0], rows[first:]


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
