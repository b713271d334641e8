"""Figures and conditions in words. Users' text is never read as markup or as terminal codes."""

from rich.table import Table
from rich.text import Text

from autotune.study.words import Conditions, Percentiles, Quality


def plain(text: object, style: str = "") -> Text:
    kept = (c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(text))
    return Text("".join(kept), style)


def figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def percentiles(values: Percentiles) -> str:
    return ", ".join(f"{name} {'failed' if ms is None else figure(ms)}" for name, ms in values)


def change(delta: float) -> str:
    return f"{delta:+.4f}" if abs(delta) >= 5e-5 or not delta else f"{delta:+.1e}"


def quality_words(quality: Quality) -> str:
    if quality.score is None or quality.delta is None or quality.interval is None:
        return "unchecked"
    low, high = map(change, quality.interval)
    words = (
        f"{quality.metric} {quality.score:.4f}, {change(quality.delta)} from the baseline "
        f"(95% interval {low} to {high}): {quality.verdict}"
    )
    for name, other in quality.report.items():
        words += f"; {name} {other.score:.4f} ({change(other.delta or 0)})"
    return words


def facts(rows: dict[str, str]) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for name, words in rows.items():
        table.add_row(plain(name), plain(words))
    return table


def conditions_table(conditions: Conditions) -> Table:
    model, host, load = conditions.model, conditions.hardware, conditions.workload
    method, scored = conditions.measurement, conditions.evaluation
    revision = f" at {model['revision'][:12]}" if model["revision"] else ""
    origin = f", built from {model['origin']}" if model["origin"] else ""
    return facts(
        {
            "model": f"{model['name']} version {model['version']}, {model['source']}{revision}, "
            f"hash {model['hash'][:12]}{origin}",
            "hardware": f"{host['cpu']}, {host['cores']} cores, {host['memory_gb']} GB; on the CPU",
            "software": ", ".join(f"{name} {value}" for name, value in conditions.software.items()),
            "workload": f"{load['rows']} rows of {load['inputs']} in rotation, {load['arrivals']} "
            "arrivals; " + ", ".join(f"{name} {shape}" for name, shape in load["shapes"].items()),
            "measurement": f"{method['load']} over {method['protocol']}, generator on the server's "
            f"host; warm-up: {method['warmup']}; {method['duration']}",
            "evaluation": f"{scored['metric']} on {scored['rows']} rows of {scored['set']}, "
            f"hash {scored['hash'][:12]}"
            if scored["set"]
            else "none",
        }
    )
