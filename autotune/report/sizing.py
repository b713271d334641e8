"""Shows what `autotune plan` worked out: for a terminal of 80 columns, and as JSON."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime

from rich import box
from rich.console import RenderableType
from rich.table import Table

from autotune.records.sizing import Demand, Fleet, Option, Sizing
from autotune.report import text
from autotune.report.documents import Document, document
from autotune.report.text import facts, figure, plain
from autotune.report.traffic import traffic_facts

BASES = {
    "observed": "the rate that it held in the run, where it also met this target",
    "searched": "taken from the limit that the search found",
    "simulated": "simulated on the config's measured timing",
    "interpolated": "read from the config's probes at other rates",
}
MOST_COLUMNS = 3
HOURS_A_LINE = 12


def sizing_page(found: Sizing) -> Iterator[RenderableType]:
    run, best = found.run, found.best
    yield plain(f"{run.study}, run {run.run}: a plan for {text.target_words(found.target)}", "bold")
    rows = {"deploy": f"trial {best.trial}: {best.config}"} | _answer(found)
    yield from (facts(rows), "", _comparison(found))
    options = (best, found.baseline, *found.others)
    if any(option.throughput and option.throughput.is_estimate for option in options):
        yield plain("~ is an estimate, with its range in brackets.", "dim")
    if any(option.throughput and option.throughput.at_least for option in options):
        yield plain("+ is a lower bound, set by the load generator or the budget.", "dim")
    if found.demand and len(found.demand.hours) > 1:
        yield from ("", *_hourly(found, found.demand))
    yield from ("", facts(_assumptions(found)))


def commands(found: Sizing, program: str) -> dict[str, str | None]:
    """Return the commands that confirm an estimate, search again, and export the config."""
    named = {"confirm": found.confirm, "retune": found.retune, "export": found.export}
    return {name: shlex.join([program, *words]) if words else None for name, words in named.items()}


def _money(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.2f}"


def _ranged(option: Option, read: Callable[[Fleet], float | None], gap: str = " ") -> str:
    """Format a figure of an option's fleet. An estimate's is marked, and has its range."""
    if not option.fleet or (value := read(option.fleet)) is None:
        return "-"

    def shown(number: float | None) -> str:
        return f"{number:,}" if isinstance(number, int) else _money(number or 0)

    if option.throughput and option.throughput.at_least:
        return f"at most {'~' if option.smallest_fleet else ''}{shown(value)}"
    if not option.smallest_fleet:
        return shown(value)
    least = shown(read(option.smallest_fleet))
    if not option.largest_fleet:
        return f"~{shown(value)}{gap}({least} or more)"
    most = shown(read(option.largest_fleet))
    return f"~{shown(value)}" + ("" if least == most else f"{gap}({least} to {most})")


def _rate(option: Option, gap: str = " ") -> str:
    if (found := option.throughput) is None:
        return "not known"
    if not found.rps:
        return "~none" if found.is_estimate else "none"
    rate = figure(found.rps) + ("+" if found.at_least else "")
    if not found.range_rps:
        return rate
    if len(set(found.range_rps)) == 1:
        return f"~{rate}"
    return f"~{rate}{gap}({' to '.join(map(figure, found.range_rps))})"


def _answer(found: Sizing) -> dict[str, str]:
    best, base, throughput = found.best, found.baseline, found.best.throughput
    assert throughput is not None
    how = f"an estimate, {BASES[throughput.basis]}" if throughput.is_estimate else "measured"
    rows = {"throughput": f"{_rate(best)} requests/s for each replica: {how}"}
    if not (found.demand and best.fleet):
        return rows | {"replicas": "give --rate or --trace to size a fleet"}
    spare = f", {found.spare} spare included" if found.spare else ""
    rows["replicas"] = (
        f"{_ranged(best, _replicas)} for {figure(found.demand.peak_rps)} requests/s{spare}"
    )
    if best.trial == base.trial:
        rows["replicas"] += "; this is the baseline"
    elif base.fleet:
        rows["replicas"] += f"; the baseline needs {_ranged(base, _replicas)}"
    elif base.throughput:
        meets = "is expected to meet" if base.throughput.is_estimate else "meets"
        rows["replicas"] += f"; the baseline {meets} this target at no rate"
    if best.fleet.cost is None:
        return rows | {"a month": "give --price, for one device an hour, to see the cost"}
    rows["a month"] = _ranged(best, lambda fleet: fleet.cost)
    if base.fleet and base.fleet.cost and best.trial != base.trial:
        saved = base.fleet.cost - best.fleet.cost
        about = "about " if best.smallest_fleet or base.smallest_fleet else ""
        if base.throughput and base.throughput.at_least:
            about = "up to " if saved > 0 else "at least "
        words = f"{about}{_money(abs(saved))} ({abs(saved) / base.fleet.cost:.0%})"
        change = f"{words} {'less' if saved > 0 else 'more'} than" if saved else "the same as"
        rows["a month"] += f", which is {change} the baseline"
    return rows


def _replicas(fleet: Fleet) -> int:
    return fleet.replicas


def _table(heads: Sequence[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for at, head in enumerate(heads):
        table.add_column(head, justify="right" if at else "left", overflow="fold")
    return table


def _comparison(found: Sizing) -> Table:
    """Lay out the best config beside the baseline, and the next of the front if there is one."""
    options = [found.best, *([found.baseline] if found.baseline.trial != found.best.trial else [])]
    options = [*options, *found.others][:MOST_COLUMNS]
    table = _table(["", *(f"trial {o.trial}" if o.trial else "baseline" for o in options)])
    table.add_row("requests/s a replica", *(_rate(option, "\n") for option in options))
    figures: dict[str, Callable[[Fleet], float | None]] = {"replicas at the peak": _replicas}
    if any(option.config.devices > 1 for option in options):
        figures["devices at the peak"] = lambda fleet: fleet.devices
    is_priced, varies = bool(found.price_per_hour), found.demand and len(found.demand.hours) > 1
    month = "cost a month" if is_priced else "device-hours a month"
    figures[month] = lambda fleet: fleet.cost if is_priced else fleet.device_hours
    if varies:
        figures["  if scaled each hour"] = lambda f: (
            f.scaled_cost if is_priced else f.scaled_device_hours
        )
    for name, read in figures.items() if found.demand else ():
        table.add_row(name, *(_ranged(option, read, "\n") for option in options))
    if is_priced:
        marks = ("~" if o.throughput and o.throughput.is_estimate else "" for o in options)
        costs = (option.cost_per_million_requests for option in options)
        cells = (
            mark + figure(cost) if cost else "-" for mark, cost in zip(marks, costs, strict=True)
        )
        table.add_row("a million requests, if full", *cells)
    return table


def _hourly(found: Sizing, demand: Demand) -> Iterator[RenderableType]:
    """Lay out the replicas for each hour of the day. Of several days, the busiest counts."""
    hours: dict[int, list[int]] = {}
    for at, hour in enumerate(demand.hours):
        hours.setdefault(int(hour.start_s // 3600 % 24), []).append(at)
    clock = "of the day (UTC, or as the trace writes it)" if demand.is_dated else "from the start"
    days = ", on the busiest day for each" if len(demand.hours) > 25 else ""
    about = "Estimated replicas" if found.best.smallest_fleet else "Replicas"
    yield plain(f"{about} by the hour {clock}{days}")
    order = sorted(hours) if len(hours) == 24 else list(hours)
    options = {option.trial: option for option in (found.best, found.baseline)}.values()
    step = HOURS_A_LINE if demand.peak_rps < 1000 else HOURS_A_LINE // 2
    for first in range(0, len(order), step):
        shown = order[first : first + step]
        table = _table(["hour", *(f"{hour:02}" for hour in shown)])
        peaks = (max(demand.hours[at].peak_rps for at in hours[hour]) for hour in shown)
        table.add_row("peak req/s", *(f"{p:,.0f}" if p >= 10 else f"{p:.2g}" for p in peaks))
        for option in options:
            if fleet := option.fleet:
                counts = (max(fleet.by_hour[at] for at in hours[hour]) for hour in shown)
                table.add_row(
                    f"trial {option.trial}" if option.trial else "baseline", *map(str, counts)
                )
        if first:
            yield ""
        yield table


def _assumptions(found: Sizing) -> dict[str, str]:
    rows: dict[str, str] = {}
    demand, conditions = found.demand, found.run.conditions
    if demand and demand.traffic:
        rows |= traffic_facts(demand.traffic)
        if demand.peak_rps != demand.traffic.peak_rps:
            rows["trace's rate"] += f"; scaled here to a peak of {figure(demand.peak_rps)}"
    elif demand:
        rows["load"] = f"{figure(demand.peak_rps)} requests/s all the time, from {demand.source}"
    if found.price_per_hour:
        rows["price"] = f"{found.price_per_hour:g} for a device an hour, and 730 hours a month"
    measured = text.target_words(conditions.workload["target"])
    hardware = text.conditions_words(conditions)["hardware"]
    rows["measured at"] = f"{measured}, with {conditions.workload['arrivals']} arrivals"
    return rows | {"one replica": f"has to itself: {hardware}"}


def sizing_document(found: Sizing, program: str) -> Document:
    """Return what `autotune plan --json` prints."""
    return document(
        study=found.run.study,
        run=found.run.run,
        target=found.target,
        load=found.demand and _load(found.demand),
        price_per_hour=found.price_per_hour,
        spare=found.spare,
        best=_option(found.best),
        baseline=_option(found.baseline),
        others=list(map(_option, found.others)),
        commands=commands(found, program),
        warnings=list(found.warnings),
        conditions=found.run.conditions.model_dump(mode="json"),
    )


def _load(demand: Demand) -> Document:
    first_s = demand.hours[0].start_s if demand.hours else 0
    has_days = demand.is_dated and first_s > 86_400 * 365
    hours = [
        {
            "hour": round((hour.start_s - first_s) / 3600),
            "starts_at": datetime.fromtimestamp(hour.start_s, UTC).isoformat()
            if has_days
            else None,
            "peak_rps": round(hour.peak_rps, 3),
        }
        for hour in demand.hours
    ]
    rates = demand.model_dump(mode="json", include={"peak_rps", "mean_rps", "source"})
    return rates | {
        "hours": hours,
        "trace": demand.traffic and demand.traffic.model_dump(mode="json"),
    }


def _option(option: Option) -> Document:
    found = option.throughput
    return {
        "trial": option.trial,
        "config_id": option.config.id,
        "throughput_rps": found and found.rps,
        "estimated": found and found.is_estimate,
        "basis": found and found.basis,
        "range_rps": found and found.range_rps,
        "at_least": found and found.at_least,
    } | option.model_dump(mode="json", exclude={"trial", "throughput"})
