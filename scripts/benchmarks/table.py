"""The benchmark's measurements as Markdown, each figure beside its goal."""

import math
from collections.abc import Iterator
from statistics import mean, median

Row = tuple[str, str, str, bool]


def _share(count: int, runs: list) -> str:
    return f"{count} of {len(runs)}"


def _wall(name: str, found: dict) -> Row:
    theirs, runs = found["model_analyzer"], found["runs"]
    ours = median(run["to_winner_s"] for run in runs)
    words = f"{ours:.0f} s against {theirs['seconds']:.0f} s: {ours / theirs['seconds']:.2f}"
    return f"Time to the confirmed winner, {name}", words, "≤ 0.25", ours <= theirs["seconds"] / 4


def _rows(figures: dict) -> Iterator[Row]:
    known, real = figures.get("known", {}), figures.get("real")
    for name, found in _models(figures):
        yield _wall(name, found)
    for name, found in known.items():
        runs = found["runs"]
        good = sum(run["of_best"] >= 0.95 for run in runs)
        words = f"{_share(good, runs)}; at worst {min(run['of_best'] for run in runs):.0%}"
        yield f"Winner within 95% of the best, {name}", words, "9 of 10", good >= 0.9 * len(runs)
    for name, found in known.items():
        spot, best = found["spot_rps"], found["best_rps"]
        config = "batch {} x {}".format(*found["best"])
        words = f"{config}: {spot:.0f} requests/s against {best:.0f} simulated"
        yield f"Spot check of the best, {name}", words, "within 10%", abs(spot / best - 1) <= 0.1
    for name, found in _models(figures):
        runs = found["runs"]
        held = sum(run["held"] for run in runs)
        yield f"Throughput holds, {name}", _share(held, runs), "9 of 10", held >= 0.9 * len(runs)
    if real:
        best = real["variants"]
        ours, theirs = best["limits"]
        words = (
            f"{ours:.0f} against {theirs:.0f} requests/s: {ours / (theirs or math.nan):.1f}x; "
            f"accuracy {best['relative_delta']:+.2%}"
        )
        met = 0 < 1.5 * theirs <= ours and best["relative_delta"] >= -0.01
        yield "Winner over variants against Model Analyzer's", words, "≥ 1.5x", met
    if found := figures.get("loadgen"):
        words = f"{found['result']} at {found['rps']:.0f} requests/s, p99 {found['p99_ms']:.0f} ms"
        yield "LoadGen, Server scenario", words, "VALID", found["result"] == "VALID"
    if found := figures.get("generator"):
        ours, theirs = found["cpu"]["ours_us"], found["cpu"]["theirs_us"]
        words = f"{ours:.0f} µs against {theirs:.0f} µs: {ours / theirs:.2f}"
        yield "CPU per request against Perf Analyzer's", words, "≤ 0.5", ours <= theirs / 2
        for protocol, lag in found["lag"].items():
            p99 = median(lag["p99_ms"])
            met = p99 <= 1 and not lag["errors"]
            yield f"Send lag at 4,000 requests/s, {protocol}", f"p99 {p99:.2f} ms", "≤ 1 ms", met
    for name, found in known.items():
        ours = mean(run["trials_to_best"] for run in found["runs"])
        ratio = ours / min(found["tpe"], found["random"])
        words = f"{ours:.1f} against {found['tpe']:.1f} and {found['random']:.1f}: {ratio:.2f}"
        yield f"Trials to 95% against TPE and random, {name}", words, "≤ 0.33", ratio <= 1 / 3
    if found := figures.get("large"):
        ratio = found["large_s"] / found["small_s"]
        words = f"{ratio:.2f}x the time; {found['peak_mb']:.0f} MB"
        met = ratio <= 2 and found["peak_mb"] < 500
        yield f"A space of {found['configs']} configs, not 24", words, "≤ 2x; 500 MB", met


def _models(figures: dict) -> list[tuple[str, dict]]:
    real = [("MiniLM", figures["real"])] if "real" in figures else []
    return [*real, *figures.get("known", {}).items()]


def markdown(figures: dict) -> str:
    lines = [figures["conditions"], "", "| figure | measured | goal | met |", "|---|---|---|---|"]
    lines += [
        f"| {' | '.join(row[:3])} | {'yes' if row[3] else '**no**'} |" for row in _rows(figures)
    ]
    lines += [
        "",
        "| model | our whole command | Model Analyzer's modes | its throughput, replayed |",
        "|---|---|---|---|",
    ]
    for name, found in _models(figures):
        theirs, whole = found["model_analyzer"], median(run["whole_s"] for run in found["runs"])
        modes = "; ".join(f"{mode} {outcome}" for mode, outcome in theirs["modes"].items())
        replayed = f"{theirs['reported_rps']:.0f} requests/s: p99 {theirs['replay_p99_ms']:.0f} ms"
        lines.append(f"| {name} | {whole:.0f} s | {modes} | {replayed} |")
    return "\n".join(lines)
