"""Parses a trace's numbers and times. A column's first cells settle how all of it is written."""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache, partial

Parser = Callable[[str], float | None]  # gives None for a cell that it cannot read
DAY_S = 86_400
SPACES = str.maketrans({" ": "", "\xa0": "", "\u202f": "", "'": "", "\u2019": "", "\u2212": "-"})
CLOCK = re.compile(
    r"(?i)(?:^|[\sT:,]+)(\d\d?):(\d\d)(?::(\d\d(?:[.,]\d+)?))?\s*([ap]m)?"
    r"\s*(?:Z|UTC|GMT)?(?:([+-])(\d\d):?(\d\d)?)?$"
)
DAY_FIRST, MONTH_FIRST = ("%d %m %Y", "%d %m %y"), ("%m %d %Y", "%m %d %y")
PLAIN_DAYS = ("%Y %m %d", "%d %b %Y", "%d %b %y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%a %d %b %Y")


def number(cell: str, decimal: str = ".") -> float | None:
    """Parse a number with that decimal mark. The other mark, or a space, may part thousands."""
    other = "," if decimal == "." else "."
    plain = cell.translate(SPACES)
    if other in plain:
        if not re.fullmatch(rf"[-+]?[1-9]\d{{0,2}}(\{other}\d{{3}})+(\{decimal}\d*)?", plain):
            return None
        plain = plain.replace(other, "")
    try:
        value = float(plain.replace(",", "."))
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def is_number(cell: str) -> bool:
    return number(cell) is not None or number(cell, ",") is not None


def decimal_mark(cells: Sequence[str], delimiter: str) -> str | None:
    """Return a column's decimal mark, or None if its commas may as well part thousands."""
    dots, commas = (sum(number(cell, mark) is not None for cell in cells) for mark in ".,")
    if dots != commas:
        return "." if dots > commas else ","
    if not any("," in cell for cell in cells):
        return "."
    return "," if delimiter == ";" else None


def moment(cell: str, day_first: bool = True) -> float | None:
    """Parse a date and time into seconds since 1970, or a time alone into seconds since midnight.
    A time with no zone is taken as UTC."""
    cell = cell.strip("[]")
    if re.fullmatch(r"20\d{10}(\d\d)?", cell):  # as 202601311815, which is no time since 1970
        cell = f"{cell[:8]}T{cell[8:]}"
    if cell[4:5] == "-" or cell[8:9] == "T":
        with suppress(ValueError):
            found = datetime.fromisoformat(cell)
            return found.replace(tzinfo=found.tzinfo or UTC).timestamp()
    if not (clock := CLOCK.search(cell)):
        return None if is_number(cell) else _day(cell, day_first)
    hour, minute, second, half, sign, zone_hours, zone_minutes = clock.groups(default="")
    day = _day(cell[: clock.start()], day_first) if clock.start() else 0.0
    hours = int(hour) % 12 + (12 if half.lower() == "pm" else 0) if half else int(hour)
    seconds = float(second.replace(",", ".") or 0)
    if day is None or hours > 23 or int(minute) > 59 or seconds >= 61:
        return None
    zone_s = int(zone_hours or 0) * 3600 + int(zone_minutes or 0) * 60
    return day + hours * 3600 + int(minute) * 60 + seconds + (zone_s if sign == "-" else -zone_s)


@lru_cache(maxsize=4096)
def _day(text: str, day_first: bool) -> float | None:
    words = " ".join(re.split(r"[-/.,\s]+", text.strip(" .,")))
    for form in (*PLAIN_DAYS, *(DAY_FIRST if day_first else MONTH_FIRST)):
        with suppress(ValueError):
            return datetime.strptime(words, form).replace(tzinfo=UTC).timestamp()
    return None


def is_moment(cell: str) -> bool:
    return moment(cell) is not None or moment(cell, day_first=False) is not None


def moment_parsers(cells: Sequence[str]) -> list[Parser]:
    """List the ways to read a column of dates: two, where either the day or the month may lead."""
    if any(re.match(r"\[?\d\d?[-/]\d\d?[-/]\d", cell) for cell in cells):
        return [moment, partial(moment, day_first=False)]
    return [moment]
