"""Puts what was understood of a trace into words."""

from autotune.records.traffic import Traffic
from autotune.report.text import figure


def span_words(seconds: float) -> str:
    for unit, length, least in (("days", 86_400, 2), ("hours", 3600, 2), ("minutes", 60, 2)):
        if seconds >= least * length:
            return f"{figure(seconds / length)} {unit}"
    return f"{figure(seconds)} s"


def traffic_facts(traffic: Traffic) -> dict[str, str]:
    """Return rows of words on a trace: its columns, its span, its rates and its burstiness."""
    column = f"'{traffic.column}'" if traffic.column else "its one column"
    read = f"{column} is {traffic.read_as}"
    if traffic.rate_column is not None:
        read = f"{column} is the time, and '{traffic.rate_column}' is {traffic.read_as}"
    peak = f"{figure(traffic.peak_rps)} in the busiest {span_words(traffic.peak_over_s)}"
    burstiness = "a series of rates does not show it, so arrivals are taken to be Poisson"
    if traffic.burstiness is not None:
        burstiness = f"{traffic.burstiness:g}, where 0 is evenly spaced and 1 is Poisson"
    return {
        "trace": f"{traffic.file}, {traffic.rows:,} rows over {span_words(traffic.span_s)}: {read}",
        "trace's rate": f"{figure(traffic.mean_rps)} requests/s on average, and {peak}",
        "burstiness": burstiness,
    }
