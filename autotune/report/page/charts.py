"""The page's charts, as Plotly's figures. A colour is the name of one of the style sheet's, which
the page looks up for the theme in use. No two series differ by colour alone."""

import html
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autotune.load.schedule import Pattern
from autotune.measure.confirm import confirming_probe
from autotune.records import Insights, Probe, Run, Trial
from autotune.report.changes import change_words
from autotune.report.page.summary import TrialRow, sides, trial_rows
from autotune.report.text import figure, headline_bound, printable, speed_rps, trials_by_role
from autotune.simulation.batcher import Batcher
from autotune.study.target import Bound, observed_ms

Chart = dict[str, Any]
SYMBOLS = {
    "winner": "star",
    "front": "circle",
    "baseline": "square",
    "deployed": "diamond",
    "dominated": "circle-open",
    "infeasible": "x-thin-open",
}
COLOURS = {"dominated": "--grey", "infeasible": "--grey", "front": "--winner"}
NAMES = {"dominated": "off the front", "infeasible": "ruled out"}
TIME_BARS = (
    ("queue", "--third", "/"),
    ("model", "--ink-soft", ""),
    ("network and client", "--line", "."),
)
SIMULATED_REQUESTS = 20_000
AXES: dict[str, Callable[[Trial], float | None]] = {
    "Memory, MB": lambda t: t.memory_mb,
    "Quality delta": lambda t: t.quality.delta,
    "A lone request's latency, ms": lambda t: t.idle_latency_ms,
    "Energy for each request, J": lambda t: t.joules_per_request,
}


def _text(words: object) -> str:
    """Wrap and escape text for a chart, since Plotly reads some HTML in any text, even links."""
    lines = textwrap.wrap(printable(words)[:400], 44)
    return "<br>".join(html.escape(line, quote=False) for line in lines)


def _marker(role: str, size: int = 10) -> Chart:
    colour = COLOURS.get(role, f"--{role}")
    size = round(size * 1.6) if role == "winner" else size
    outline = {"width": 1.5 if colour == "--grey" else 0}
    return {"symbol": SYMBOLS[role], "size": size, "color": colour, "line": outline}


def _line(role: str) -> Chart:
    return {"color": f"--{role}", "width": 1.5}


def _bars(name: str, colour: str, hatching: str, hover: str) -> Chart:
    pattern = {"shape": hatching, "fillmode": "overlay", "solidity": 0.15}
    marker = {"color": colour, "pattern": pattern}
    return {"type": "bar", "name": name, "marker": marker, "hovertemplate": hover}


def _chart(traces: list[Chart], x: str, y: str, **layout: Any) -> Chart | None:
    axes = {
        "xaxis": {"title": {"text": x}, "rangemode": "tozero"} | layout.pop("xaxis", {}),
        "yaxis": {"title": {"text": y}, "rangemode": "tozero"} | layout.pop("yaxis", {}),
    }
    drawn = [trace for trace in traces if any(value is not None for value in trace["x"])]
    return {"data": drawn, "layout": axes | layout} if drawn else None


def charts(insights: Insights) -> dict[str, Any]:
    run = insights.run
    fronts = {name: _front(insights, name, value) for name, value in AXES.items()}
    limited = any(trial.limit_rps for trial in insights.trials)
    found = {
        "front": limited and {name: chart for name, chart in fronts.items() if chart},
        "lone": not limited and _lone(insights),
        "tokens": _tokens(insights),
        "load": _load(run),
        "distribution": _distribution(run),
        "time": _time(run),
        "batches": _batches(run),
        "trend": _trend(insights),
    }
    return {name: chart for name, chart in found.items() if chart}


def _front(insights: Insights, name: str, value: Callable[[Trial], float | None]) -> Chart | None:
    roles = ("infeasible", "dominated", "front", "winner", "baseline")  # the last is drawn on top
    groups, traces = {role: list[TrialRow]() for role in roles}, []
    for row in (row for row in trial_rows(insights) if value(row.trial) is not None):
        if row.trial.is_baseline:
            groups["baseline"].append(row)
        if not row.trial.is_baseline or row.standing in ("front", "winner"):
            groups[row.standing].append(row)
    for role, own in groups.items():
        trace = {
            "name": NAMES.get(role, role),
            "mode": "markers",
            "x": [value(row.trial) for row in own],
            "y": [speed_rps(row.trial, insights.run) or 0 for row in own],
            "text": [_text(f"trial {r.trial.trial}: {r.trial.config}. {r.reason}") for r in own],
            "customdata": [row.trial.trial for row in own],
            "marker": _marker(role, 5 if len(own) > 100 else 10),
            "opacity": 0.5 if len(own) > 100 else 1,
            "cliponaxis": False,
            "hovertemplate": "%{text}<br>%{y:,.4~r} requests/s<extra></extra>",
        }
        traces.append(trace)
    free = {"rangemode": "normal" if "delta" in name else "tozero"}
    return _chart(
        traces, name, "Throughput, requests/s", xaxis=free, legend={"traceorder": "reversed"}
    )


def _tokens(insights: Insights) -> Chart | None:
    """Chart an LLM's tokens a second for each user against those for each GPU, or each device."""
    traces, named = [], set[str]()
    for row in reversed(trial_rows(insights)):  # the winner is drawn on top
        is_given = row.trial.is_baseline and row.standing != "winner"
        role = "baseline" if is_given else row.standing
        if (trace := _token_curve(row.trial, role))["x"]:
            name = trace["name"]
            traces.append(trace | {"legendgroup": name, "showlegend": name not in named})
            named.add(name)
    device = "GPU" if any(trial.config.uses_gpu for trial in insights.trials) else "device"
    titles = "Tokens/s for each user", f"Tokens/s for each {device}"
    return _chart(traces, *titles, legend={"traceorder": "reversed"})


def _token_curve(trial: Trial, role: str) -> Chart:
    """Return one config's probes, by rising load. One that streamed no tokens is left out."""
    points, confirmed = list[tuple[Probe, float, float]](), confirming_probe(trial)
    for probe in sorted(trial.probes, key=lambda probe: probe.offered_rps):
        output = (trial if probe is confirmed else probe).output_tokens_per_s  # as in the tables
        if output and probe.tpot_ms and probe.tpot_ms.p50:
            points.append((probe, 1000 / probe.tpot_ms.p50, output / trial.config.devices))
    is_other = role in NAMES
    shape, colour = "circle" if is_other else SYMBOLS[role], COLOURS.get(role, f"--{role}")
    notes = [
        f"trial {trial.trial}: {trial.config}. It {'met' if probe.met_target else 'missed'} the "
        f"target at {figure(probe.offered_rps)} requests/s"
        for probe, *_ in points
    ]
    return {
        "name": "other trials" if is_other else role,
        "mode": "lines+markers",
        "x": [round(user, 2) for _, user, _ in points],
        "y": [round(device, 2) for *_, device in points],
        "text": list(map(_text, notes)),
        "line": {"color": colour, "width": 0.7 if is_other else 1.5},
        "marker": {
            "symbol": [shape if probe.met_target else f"{shape}-open" for probe, *_ in points],
            "size": [17 if probe is confirmed else 8 for probe, *_ in points],
            "color": colour,
            "opacity": 1,
            "line": {"width": 1, "color": colour},
        },
        "cliponaxis": False,
        "hovertemplate": "%{text}<br>%{x:,.3~r} for a user, %{y:,.4~r} for a device<extra></extra>",
    }


def _target(bound: Bound, place: str = "start") -> Chart:
    line = {"color": "--ink", "width": 1}
    shape = {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": bound.ms, "y1": bound.ms}
    label = {"text": f"{bound.percentile} target", "textposition": place, "yanchor": "bottom"}
    return shape | {"line": line, "label": label | {"font": {"color": "--ink", "size": 12}}}


def _lone(insights: Insights) -> Chart | None:
    """Chart how far each trial is from the target, for a run in which none met it at any rate."""
    bound = headline_bound(insights.run)
    missed = {t.trial: ms for t in insights.trials if (ms := t.missed_ms.get(bound.key))}
    bars = {"type": "bar", "name": "the least that was measured", "marker": {"color": "--grey"}}
    data: Chart = {"x": [f"trial {number}" for number in missed], "y": list(missed.values())}
    return _chart([bars | data], "", f"{bound.measure}, ms", shapes=[_target(bound)], bargap=0.7)


def _load(run: Run) -> Chart | None:
    bound, traces = headline_bound(run), list[Chart]()
    seen = {
        role: [(probe, ms) for probe in trial.probes if (ms := observed_ms(probe, bound))]
        for role, trial in sides(run).items()
    }
    top = 1.1 * max([2.5 * bound.ms, *(min(ms for _, ms in own) for own in seen.values() if own)])
    for role, trial in sides(run).items():
        line = _line(role) | {"dash": "dash" if role == "winner" else "dot"}
        curve = {"name": f"{role}, simulated", "mode": "lines", "hoverinfo": "skip", "line": line}
        own = sorted(seen[role], key=lambda pair: pair[1])
        # An overloaded probe is pinned to the top edge, and its hover text has its figure.
        symbols = ["triangle-up" if ms > top else SYMBOLS[role] for _, ms in own]
        measured = {
            "name": f"{role}, measured",
            "mode": "markers",
            "x": [probe.offered_rps for probe, _ in own],
            "y": [min(ms, top) for _, ms in own],
            "text": [f"{figure(ms)} ms over {probe.requests:,} requests" for probe, ms in own],
            "marker": _marker(role, 8) | {"symbol": symbols},
            "cliponaxis": False,
            "hovertemplate": "%{text} at %{x:,.4~r}/s<extra></extra>",
        }
        traces += [measured, curve | _simulated(run, trial, bound)]
    y = f"{bound.key.removesuffix('_ms').replace('_', ' ')}, ms"
    shapes = [_target(bound, "middle")]
    for role, trial in sides(run).items():
        if rps := trial.throughput_rps:
            upright = {"type": "line", "yref": "paper", "y0": 0, "y1": 1, "x0": rps, "x1": rps}
            shapes.append(upright | {"line": _line(role) | {"width": 1}, "layer": "below"})
    return _chart(traces, "Offered load, requests/s", y, yaxis={"range": [0, top]}, shapes=shapes)


def _simulated(run: Run, trial: Trial, bound: Bound) -> Chart:
    """Return a trial's simulated latency against load, from the timing that its probes showed. The
    curve is empty for a replayed trace, whose gaps are not stored, and for an LLM."""
    arrivals = run.spec.get("workload", {}).get("arrivals", {})
    fitted = any(probe.limit_estimate_rps for probe in trial.probes)
    if not (trial.timing and fitted) or arrivals.get("trace") or trial.timing.steps:
        return {"x": []}
    batcher = Batcher(trial.config, trial.timing)
    pattern = Pattern(arrivals.get("burstiness", 1)).schedule(1, SIMULATED_REQUESTS, seed=0)
    rates = batcher.capacity_rps * (1 - np.linspace(0.99, 0, 30) ** 1.5)
    tails = [np.quantile(batcher.latency_ms(pattern / rate), bound.quantile) for rate in rates]
    return {"x": rates.round(2).tolist(), "y": np.round(tails, 2).tolist()}


def _distribution(run: Run) -> Chart | None:
    traces = [
        {
            "name": f"{role} at {figure(trial.throughput_rps)}/s",
            "mode": "lines+markers",
            "x": [1 / (1 - share) for share, _ in trial.latency_quantiles_ms],
            "y": [ms for _, ms in trial.latency_quantiles_ms],
            "text": [f"p{share * 100:g}" for share, _ in trial.latency_quantiles_ms],
            "line": _line(role),
            "marker": _marker(role, 5),
            "hovertemplate": "%{text}: %{y:,.3~r} ms<extra></extra>",
        }
        for role, trial in sides(run).items()
    ]
    ticks = {"tickvals": [1, 2, 10, 100, 1000], "ticktext": ["min", "p50", "p90", "p99", "p99.9"]}
    bound = headline_bound(run)
    shapes = [_target(bound)] if bound.measure == "latency" else []
    seen = (ms for trial in sides(run).values() for _, ms in trial.latency_quantiles_ms)
    top = 1.12 * max([*seen, bound.ms * len(shapes)])
    axes = {"xaxis": {"type": "log", **ticks}, "yaxis": {"range": [0, top]}}
    return _chart(traces, "Percentile", "Latency, ms", shapes=shapes, **axes)


def _time(run: Run) -> Chart | None:
    places: dict[str, Sequence[float]] = {}
    for role, trial in sides(run).items():
        if split := trial.latency_split_ms:
            places[role] = split.queue, split.compute, split.other
        for name, stage in trial.stages.items():
            places[f"{role}: {_text(name)}"] = stage.queue_ms, stage.compute_ms, 0
    traces = []
    for index, (name, colour, hatching) in enumerate(TIME_BARS):
        data = {"x": [times[index] for times in places.values()], "y": list(places)}
        traces.append(_bars(name, colour, hatching, "%{x:,.3~r} ms") | data | {"orientation": "h"})
    layout = {"barmode": "stack", "bargap": 0.5, "legend": {"traceorder": "normal"}}
    downward = {"autorange": "reversed", "showgrid": False}
    return _chart(traces, "Mean time of a request, ms", "", yaxis=downward, **layout)


def _batches(run: Run) -> Chart | None:
    traces, largest = [], 0
    for role, trial in sides(run).items():
        formed, total = trial.batch_sizes, sum(trial.batch_sizes.values())
        largest = max([largest, *formed])
        if max(formed, default=0) > 1:
            hatching = "" if role == "winner" else "\\"
            data = {"x": list(formed), "y": [count / total for count in formed.values()]}
            traces.append(_bars(role, f"--{role}", hatching, "%{y:.1%} had %{x} rows") | data)
    whole = {"dtick": 1} if largest <= 12 else {}
    x, y = whole | {"range": [0.4, largest + 0.6], "showgrid": False}, {"tickformat": ".0%"}
    return _chart(traces, "Rows in a batch", "Share of batches", showlegend=True, xaxis=x, yaxis=y)


def _trend(insights: Insights) -> Chart | None:
    history, traces, shapes = insights.history, [], []
    if len(history) < 2:
        return None
    times = [run.started_at.strftime("%Y-%m-%d %H:%M:%S") for run, _ in history]
    for role in ("baseline", "winner"):
        trials = [trials_by_role(run).get(role) for run, _ in history]
        notes = [
            _text(f"run {run.run}: {trial.config if trial else 'none'}. {change_words(changes)}")
            for trial, (run, changes) in zip(trials, history, strict=True)
        ]
        trace = {
            "name": role,
            "mode": "lines+markers",
            "x": times,
            "y": [trial and trial.throughput_rps for trial in trials],
            "text": notes,
            "line": _line(role),
            "marker": _marker(role, 7 if len(history) < 60 else 3),
            "hovertemplate": "%{y:,.4~r} requests/s<br>%{text}<extra></extra>",
        }
        traces.append(trace)
    for time, (_, changes) in zip(times, history, strict=True):
        if changes:
            dash = "dot" if all(change.comparable for change in changes) else "solid"
            upright = {"type": "line", "yref": "paper", "y0": 0, "y1": 1, "x0": time, "x1": time}
            shapes.append(upright | {"layer": "below", "line": {"color": "--ink", "dash": dash}})
    titles = "Start of the run, UTC", "Throughput, requests/s"
    return _chart(traces, *titles, xaxis={"type": "date"}, shapes=shapes)
