"""The benchmark's measurements as Markdown, each figure beside its goal."""

import math
from collections.abc import Iterable, Iterator
from statistics import mean, median

from scripts.benchmarks import virtual

Row = tuple[str, str, str, bool]


def _share(count: int, runs: list) -> str:
    return f"{count} of {len(runs)}"


def _wall(name: str, found: dict) -> Row:
    theirs, runs = found["model_analyzer"], found["runs"]
    ours = median(run["to_winner_s"] for run in runs)
    words = f"{ours:.0f} s against {theirs['seconds']:.0f} s: {ours / theirs['seconds']:.2f}"
    words += f"; to its proof, {median(run['to_proof_s'] for run in runs):.0f} s"
    return f"Time to the winner, {name}", words, "≤ 0.2", ours <= theirs["seconds"] / 5


def _repeats(runs: list[dict]) -> Iterator[Row]:
    variants = [run["variant"] for run in runs]
    commonest = max(variants, key=variants.count)
    same, held = variants.count(commonest), sum(run["held"] for run in runs)
    words = f"{commonest}: {_share(same, runs)}"
    yield "BANKING77: the same variant wins", words, "all", same == len(runs)
    each = ", ".join(f"{run['rps']:.0f} at p99 {run['replay_p99_ms']:.0f} ms" for run in runs)
    words = f"{_share(held, runs)}: {each}"
    yield "BANKING77: the throughput holds for 60 s", words, "all", held == len(runs)


def _levers(figures: dict) -> Iterator[Row]:
    for name, found in figures.get("mixed", {}).items():
        words = "; ".join(
            f"{label}: {v} at {d:+.4f}" for label, (v, d) in found["verdicts"].items()
        )
        share = 0.0
        if "rates" in found:
            fp32, plain, mix = found["rates"]
            share = (mix - fp32) / (plain - fp32)
            words = (
                f"{share:.0%}: fp32 {fp32:.0f}, int8 {plain:.0f}, mix {mix:.0f} requests/s; {words}"
            )
        yield f"The share of int8's gain that a mix keeps, {name}", words, "≥ 50%", share >= 0.5
    if found := figures.get("bare"):
        limit, bare = found["limit_rps"], found["bare_rps"]
        words = (
            f"{limit:.0f} against {bare:.0f} requests/s: {limit / bare:.0%}, by {found['config']}"
        )
        yield "A winner's limit against its bare rate", words, "≥ 80%", limit >= 0.8 * bare
    for lever in ("trimmed", "compiled"):
        for name, (without, rate) in figures.get(lever, {}).items():
            words = f"{rate:.0f} against {without:.0f} requests/s: {rate / without:.2f}x"
            yield f"Speed when {lever}, {name}", words, "> 1x", rate > without
    if found := figures.get("shared"):
        shared, sent = found["system_shared_memory"], found["network"]
        words = "{:.0f} + {:.0f} µs against {:.0f} + {:.0f} µs".format(*shared, *sent)
        ratio = sum(shared) / sum(sent)
        name = "CPU for a 602 KB request, in generator and server, with shared memory and without"
        yield name, f"{words}: {ratio:.2f}", "≤ 0.33", ratio <= 1 / 3
    if found := figures.get("runner"):
        words = "{runner:.0f} µs; an echo in Python {echo:.0f} µs; the bare call {bare:.0f} µs"
        yield "A tiny request in the runner", words.format(**found), "none", True


def _rows(figures: dict) -> Iterator[Row]:
    known, real = figures.get("known", {}), figures.get("real")
    yield from virtual.goals(figures.get("virtual", {}))
    for name, found in _models(figures):
        yield _wall(name, found)
    if found := figures.get("banking77"):
        yield from _repeats(found["runs"])
        ratio = found["again_s"] / found["first_s"]
        words = f"{found['again_s']:.0f} s against {found['first_s']:.0f} s: {ratio:.2f}"
        yield "The search with only the target changed", words, "≤ 0.33", ratio <= 1 / 3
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
        met = 0 < 2 * theirs <= ours and best["relative_delta"] >= -0.01
        yield "Winner over variants against Model Analyzer's", words, "≥ 2x", met
    yield from _levers(figures)
    if found := figures.get("loadgen"):
        words = f"{found['result']} at {found['rps']:.0f} requests/s, p99 {found['p99_ms']:.0f} ms"
        yield "LoadGen, Server scenario", words, "VALID", found["result"] == "VALID"
    if found := figures.get("generator"):
        ours, theirs = found["cpu"]["ours_us"], found["cpu"]["theirs_us"]
        words = f"{ours:.0f} µs against {theirs:.0f} µs: {ours / theirs:.2f}"
        yield "CPU per request against Perf Analyzer's", words, "≤ 0.4", ours <= 0.4 * theirs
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


def goal_lines(rows: Iterable[Row]) -> list[str]:
    lines = [f"| {' | '.join(row[:3])} | {'yes' if row[3] else '**no**'} |" for row in rows]
    return ["| figure | measured | goal | met |", "|---|---|---|---|", *lines]


def markdown(figures: dict) -> str:
    lines = [figures["conditions"], "", *goal_lines(_rows(figures))]
    lines += virtual.tables(figures.get("virtual", {}))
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
