"""Tells a series of rates from a log of requests, and one series from several."""

from itertools import pairwise

import numpy as np

from autotune.data.trace import names
from autotune.data.trace.cells import is_moment, is_number
from autotune.data.trace.columns import Columns
from autotune.data.trace.table import Table
from autotune.data.trace.values import Values
from autotune.errors import BadInput
from autotune.study.arrays import Array

FEWEST_ARRIVALS = 100
HOUR_S, YEAR_S = 3600, 365 * 86_400
JITTER_SHARE = 0.1  # of a step, by which a scrape may be early or late
SUM_FIX = "export their sum, as with sum(rate(...)) in Prometheus"


def usual_step_s(seconds: Array) -> float:
    """Return the usual time from one distinct time to the next."""
    return round(float(np.median(np.diff(np.unique(seconds)))), 3) if np.ptp(seconds) else 0.0


def is_series(table: Table, columns: Columns, values: Values, option: str) -> bool:
    """Say whether each row stands for a stretch of time. Such rows come by the clock, though some
    may be absent, and have a number each."""
    if not columns.values:
        return False
    if table.is_series or (columns.is_value_named and _rises_and_falls(values.amounts)):
        return True
    header, (distinct, rows) = table.header, np.unique(values.seconds, return_counts=True)
    name, step_s = names.words(header[columns.values[0]]), usual_step_s(distinct)
    steps = np.diff(distinct) / max(step_s, 1e-3)
    on_time = np.mean(abs(steps - 1) < JITTER_SHARE) if len(steps) else 1
    if names.RATE.search(name):
        if on_time >= 0.5 or len(distinct) < FEWEST_ARRIVALS or columns.is_value_named:
            return True
        if columns.is_named:
            return False
        refuse_several_series(table, columns, values)
        rate, time = header[columns.values[0]], header[columns.time[0]]
        cause = f"'{rate}' is named as a rate, but the rows come at uneven times, as requests do"
        fix = f"set {option} to '{rate}' if it is the load, or to '{time}' if a row is a request"
        raise BadInput(table.path, cause, fix)
    if step_s < 1:
        return False
    if names.COUNT.search(name):  # a stretch with no request may have no row
        return bool(np.allclose(distinct, distinct.round(), rtol=0) or np.ptp(steps) < 0.05)
    # A log in whole seconds also comes by the clock, but has more rows in some than in others.
    return bool(on_time >= (0.9 if step_s < 2 else 0.5) and np.mean(rows == np.median(rows)) >= 0.9)


def _rises_and_falls(amounts: Array) -> bool:
    """Say whether numbers go both ways, and end far from in order, as no column of times does."""
    known = amounts[~np.isnan(amounts)]
    if len(known) < 3 or not np.ptp(known):
        return False
    return bool(abs(np.corrcoef(np.arange(len(known)), known)[0, 1]) < 0.9)


def refuse_several_series(table: Table, columns: Columns, values: Values) -> None:
    """Raise BadInput if the rows take turns between labels, such as the names of replicas."""
    if usual_step_s(values.seconds) >= HOUR_S:  # such rows may well be labelled with their weekday
        return
    order = np.argsort(values.seconds[: len(table.sample)], kind="stable")
    for at in sorted(set(range(len(table.header))) - {*columns.time, *columns.values}):
        labels = [table.sample[row][1][at] for row in order]
        is_label = not (is_number(labels[0]) or is_moment(labels[0]))
        turns = sum(first != second for first, second in pairwise(labels))
        if is_label and len(set(labels)) <= len(labels) / 4 < turns:
            cause = f"the rows take turns by '{table.header[at]}', so this is more than one series"
            raise BadInput(table.path, cause, SUM_FIX)


def repeats_note(table: Table, seconds: Array, repeats: int) -> list[str]:
    """Raise BadInput if more rows repeat a time than a clock that was put back explains. Otherwise
    return a note on any that do."""
    most = (1 + np.ptp(seconds) // YEAR_S) * max(1, HOUR_S / max(usual_step_s(seconds), 1e-3))
    if repeats > min(most, len(seconds) / 9):
        cause = "several rows have the same time, so this is more than one series"
        raise BadInput(table.path, cause, SUM_FIX)
    words = f"{repeats:,} row(s) of {table.path.name} repeat a time, and the higher rate is taken"
    return [f"{words}: if they are of other replicas, export the sum"] if repeats else []
