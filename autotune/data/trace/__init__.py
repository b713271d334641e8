"""Reads a trace of traffic: each request's time, the gaps between them, or a series of rates."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from autotune.data.trace import names
from autotune.data.trace.columns import FORMATTED, Columns, find_columns, length_columns
from autotune.data.trace.kinds import (
    FEWEST_ARRIVALS,
    is_series,
    refuse_several_series,
    repeats_note,
    usual_step_s,
)
from autotune.data.trace.table import TIME_FIX, Table, open_table
from autotune.data.trace.values import Values, read_values
from autotune.errors import BadInput
from autotune.records.traffic import Traffic
from autotune.study.arrays import Array

COLUMN_KEY = "workload.arrivals.column"
# A longer trace is cut down to evenly spaced stretches, few enough for a confirmation to replay.
STRETCHES, STRETCH_ROWS = 100, 500
PEAK_OVER_S = 60.0
REGULAR_SPREAD = 0.8  # gaps that vary by less of their mean may be those of a clock
COARSE_SHARE, TIED_SHARE = 0.9, 0.3  # of the rows, that repeat another's time


@dataclass(frozen=True, eq=False)
class Trace:
    traffic: Traffic
    starts_s: Array  # when each stretch of `traffic.peak_over_s` begins; one with no data is absent
    rates_rps: Array  # the mean rate in each
    is_dated: bool  # those times count from 1970 or from a midnight, and not from the first row
    has_unit: bool  # False where plain numbers were taken for seconds
    notes: tuple[str, ...] = ()  # what was assumed
    # The rest are for single requests, which a series of rates does not show.
    gaps: Array | None = None  # in order of time, and scaled to a mean of 1
    steady_gaps: Array | None = None  # the same, less the swings from one stretch to the next
    lengths: Array = field(default_factory=lambda: np.empty((0, 0)))  # of the request after a gap

    @property
    def is_gapless(self) -> bool:
        """Say whether a stretch that is absent had no request, rather than no data."""
        return self.traffic.rate_column is None or _is_count(self.traffic.rate_column)


def read_trace(
    path: Path, column: str | None, place: str, option: str = COLUMN_KEY, lengths: bool = False
) -> Trace:
    """Read a trace. `option` is the key or the flag by which the user names a `column`."""
    with open_table(path, place) as table:
        if not table.sample:
            raise BadInput(path, "there are no times in this file", TIME_FIX)
        columns = find_columns(table, column, option)
        values = read_values(table, columns, length_columns(table) if lengths else [])
    if is_series(table, columns, values, option):
        return _series(table, columns, values, option)
    if columns.is_value_named:  # its times show that this is no series, so the column is the time's
        with open_table(path, place) as table:
            columns = Columns(columns.values, False, False, ())
            values = read_values(table, columns, length_columns(table) if lengths else [])
    return _requests(table, columns, values, place)


def read_lengths(path: Path, column: str | None, place: str) -> tuple[Array, Array] | None:
    """Return the prompt and output token counts of the request after each gap, or None."""
    lengths = read_trace(path, column, place, lengths=True).lengths
    return (lengths[:, 0], lengths[:, 1]) if lengths.size else None


def _name(table: Table, columns: Columns) -> str:
    return " and ".join(table.header[at] for at in columns.time)


def _series(table: Table, columns: Columns, values: Values, option: str) -> Trace:
    listed = [table.header[at] for at in columns.values]
    if len(listed) > 1:
        cause = f"{len(listed)} columns may hold the rate: {', '.join(listed[:10])}"
        raise BadInput(table.path, cause, f"export their sum, or name one with {option}")
    if values.fault:
        raise values.fault
    known = ~np.isnan(values.amounts)
    seconds, row = np.unique(values.seconds[known], return_inverse=True)
    if len(seconds) < 2:
        cause = "a series needs rates at two times or more"
        raise BadInput(table.path, cause, "export a longer stretch")
    repeated = repeats_note(table, seconds, int(known.sum()) - len(seconds))
    refuse_several_series(table, columns, values)
    amounts, step_s = np.zeros(len(seconds)), max(usual_step_s(seconds), 1e-3)
    np.maximum.at(amounts, row, values.amounts[known])
    rates, read_as, note = _rates(table, columns.values[0], seconds, amounts)
    if not rates.any():
        raise BadInput(table.path, "every rate in it is 0", "export a stretch that had requests")
    seconds, notes = seconds[: len(rates)], [note, *repeated] if note else repeated
    span_s, mean_rps = float(np.ptp(seconds)) + step_s, float(rates.mean())
    if read_as.startswith("the requests in") and _is_count(listed[0]):
        step_s = _count_step_s(seconds)
        mean_rps = float(rates.sum()) * step_s / (span_s := float(np.ptp(seconds)) + step_s)
    elif missing := int((~known).sum()):
        notes.append(f"{missing:,} row(s) of {table.path.name} have no rate, and are left out")
    traffic = Traffic(
        file=table.path.name,
        kind="rates",
        column=_name(table, columns),
        rate_column=listed[0],
        read_as=read_as,
        rows=int(known.sum()),
        span_s=span_s,
        mean_rps=mean_rps,
        peak_rps=float(rates.max()),
        peak_over_s=step_s,
        burstiness=None,
    )
    starts = seconds if values.is_dated else seconds - seconds[0]
    return Trace(traffic, starts, rates, values.is_dated, values.has_unit, tuple(notes))


def _is_count(name: str) -> bool:
    return bool(names.COUNT.search(names.words(name))) and not name.startswith("increase")


def _count_step_s(seconds: Array) -> float:
    """Return the time that each count is for. Stretches with no request may be left out."""
    return max(1e-3, round(float(np.quantile(np.diff(seconds), 0.05, method="lower")), 3))


def _rates(table: Table, at: int, seconds: Array, amounts: Array) -> tuple[Array, str, str | None]:
    """Turn a column into requests a second. Also say what it was read as, and any doubt of that."""
    name, rises = table.header[at], np.diff(amounts)
    text, of = names.words(name), f"'{name}' in {table.path.name}"
    if any((found := FORMATTED.fullmatch(cell)) and found[3] for cell in table.cells(at)[:20]):
        return amounts, "a rate, in the unit that each cell gives", None
    if names.RATE.search(text):
        per = {1: "a second", 60: "a minute", 3600: "an hour"}.get(
            round(names.per_s(name)), "a day"
        )
        return amounts / names.per_s(name), f"requests {per}", None
    if window := re.search(r"increase\(.*\[(\d+)([smhd])\]", name):
        window_s = int(window[1]) * (names.unit_s(window[2]) or 1)
        return amounts / window_s, f"the requests in {window_s:g} s", None
    only_rises = np.mean(rises < 0) < 0.02 and rises.any()
    if only_rises and (names.COUNTER.search(text) or len(rises) >= 30):
        counted = np.where(rises < 0, amounts[1:], rises)  # it restarts from 0 with its server
        doubt = f"{of} only rises, so it is read as a counter: if it is a rate, name it rps"
        doubt_or_none = None if names.COUNTER.search(text) else doubt
        return counted / np.diff(seconds), "a counter of requests", doubt_or_none
    if names.COUNT.search(text):
        step_s = _count_step_s(seconds)
        doubt = f"{of} is read as the requests in {step_s:g} s: if it is for a second, name it rps"
        return amounts / step_s, f"the requests in {step_s:g} s", doubt if step_s != 1 else None
    doubt = f"{of} is read as requests a second: if it counts each row's requests, name it count"
    return amounts, "requests a second", doubt


def _requests(table: Table, columns: Columns, values: Values, place: str) -> Trace:
    file, name = table.path.name, _name(table, columns)
    times = np.cumsum(values.seconds) if columns.are_gaps else values.seconds
    if len(times) < FEWEST_ARRIVALS:
        cause = f"{file} has {len(times)} arrivals, which show no pattern"
        raise BadInput(place, cause, f"give at least {FEWEST_ARRIVALS}, or use poisson")
    is_sure = values.is_dated or columns.is_named or names.SURE_TIME.search(names.words(name))
    if not is_sure and _is_unordered(times):
        cause = "its numbers are in no order, so they look like durations or gaps, not arrivals"
        fix = "name the column 'gap' if they are gaps, or 'arrival' if they are arrivals"
        raise BadInput(table.path, cause, fix)
    order = np.argsort(times, kind="stable")
    times = times[order] if values.is_dated else times[order] - times.min()
    gaps, span_s = np.diff(times), float(np.ptp(times))
    stretches = max(1, int(span_s // PEAK_OVER_S))
    over_s, tied = span_s / stretches, float(np.mean(gaps == 0))
    is_coarse = tied > COARSE_SHARE
    if is_coarse and not (values.has_unit and 0 < usual_step_s(times) <= PEAK_OVER_S):
        cause = f"the times in {file} are too coarse: over 90% of the rows repeat another's"
        raise BadInput(place, cause, "record them with fractions of a second")
    if is_coarse:
        return _counted(table, columns, values, times)
    stretch = np.minimum((times - times[0]) // over_s, stretches - 1)
    busy, within, counts = np.unique(stretch, return_inverse=True, return_counts=True)
    steady = (gaps * counts[within[1:]])[np.diff(stretch) <= 1]
    steady = steady if steady.any() else gaps
    traffic = Traffic(
        file=file,
        kind="gaps" if columns.are_gaps else "arrivals",
        column=name,
        read_as="the gap before a request" if columns.are_gaps else "the time of a request",
        rows=len(times),
        span_s=span_s,
        mean_rps=len(gaps) / span_s,
        peak_rps=min(int(counts.max()), len(gaps)) / over_s,
        peak_over_s=over_s,
        burstiness=round(float(steady.std() / steady.mean()), 2),
    )
    kept, steady = _kept(len(gaps)), steady[_kept(len(steady))]
    trace = Trace(
        traffic, times[0] + busy * over_s, counts / over_s, values.is_dated, values.has_unit
    )
    return replace(
        trace,
        rates_rps=np.minimum(trace.rates_rps, traffic.peak_rps),
        notes=_doubts(file, gaps, tied, [table.header[at] for at in columns.values]),
        gaps=gaps[kept] / gaps[kept].mean(),
        steady_gaps=steady / steady.mean(),
        lengths=values.lengths[order[1:][kept]],
    )


def _counted(table: Table, columns: Columns, values: Values, times: Array) -> Trace:
    """Read a log whose times are too coarse to show its gaps, as the requests at each time."""
    starts, counts = np.unique(times, return_counts=True)
    step_s = _count_step_s(starts)
    span_s = float(np.ptp(starts)) + step_s
    traffic = Traffic(
        file=table.path.name,
        kind="rates",
        column=_name(table, columns),
        read_as=f"the time of a request, to {step_s:g} s",
        rows=len(times),
        span_s=span_s,
        mean_rps=len(times) / span_s,
        peak_rps=int(counts.max()) / step_s,
        peak_over_s=step_s,
        burstiness=None,
    )
    note = (
        f"the times in {traffic.file} are too coarse to show its gaps, so its requests are counted "
        f"for each {step_s:g} s: record them with fractions of a second"
    )
    trace = Trace(traffic, starts, counts / step_s, values.is_dated, values.has_unit, (note,))
    return replace(trace, lengths=values.lengths[_kept(len(times))])


def _is_unordered(times: Array) -> bool:
    """Say whether numbers rise and fall at random. A log may be newest first, a little out of
    order, or several logs joined, and is then not."""
    steps = np.diff(times)
    if not steps.any() or not 0.25 < np.mean(steps[steps != 0] < 0) < 0.75:
        return False
    return bool(abs(np.corrcoef(np.arange(len(times)), times)[0, 1]) < 0.9)


def _kept(count: int) -> Array:
    rows = np.arange(count)
    if count <= STRETCHES * STRETCH_ROWS:
        return rows
    return np.concatenate([part[:STRETCH_ROWS] for part in np.array_split(rows, STRETCHES)])


def _doubts(file: str, gaps: Array, tied: float, unread: list[str]) -> tuple[str, ...]:
    if tied > TIED_SHARE:
        words = f"{tied:.0%} of the requests in {file} have another's time, and are sent at once"
        return (f"{words}: if its times are rounded, record them more finely",)
    if unread and gaps.std() < REGULAR_SPREAD * gaps.mean():
        words = f"each row of {file} is read as one request, and '{unread[0]}' is passed over"
        return (f"{words}: if that holds the rate, name it rps",)
    if gaps.mean() >= 1 and gaps.std() < 0.005 * gaps.mean():
        words = f"the requests in {file} are evenly spaced, which is the easiest load to serve"
        return (f"{words}: if its rows are samples of a rate, add a column named rps",)
    return ()
