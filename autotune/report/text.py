"""Puts figures and conditions into words. Users' text is never read as markup or terminal codes."""

import re
import shlex
from collections.abc import Sequence
from typing import Any

from rich.table import Table
from rich.text import Text

from autotune.measure.confirm import confirming_probe
from autotune.ranking.concerns import Concern, counted, listed
from autotune.ranking.faults import fault_words, fell_short
from autotune.records import Burst, Conditions, ExpectedLoad, Gain, Run, Trial
from autotune.records.probe import GpuUse, Observed, Percentiles, Tokens
from autotune.study.target import Bound, Target

LOWER_BOUND = {"client": "the load generator", "budget": "the budget"}
ESTIMATE_WORDS = "~ marks an estimate: that config was measured briefly, and not confirmed."


def printable(text: object) -> str:
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(text))


def plain(text: object, style: str = "") -> Text:
    return Text(printable(text), style)


def figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def percentiles(values: Percentiles) -> str:
    return ", ".join(f"{name} {'failed' if ms is None else figure(ms)}" for name, ms in values)


def score_figure(score: float | None) -> str:
    """Format a quality score. One that is near 0, as a divergence is, keeps two digits."""
    value = round(score or 0, 12) + 0.0  # without the dust of a subtraction, or a negative zero
    return f"{value:.4f}" if abs(value) >= 1e-3 or not value else f"{value:.2g}"


def change(delta: float | None) -> str:
    """Format a difference in quality, with its sign."""
    if delta is None:
        return "-"
    return f"{delta:+.4f}" if abs(delta) >= 5e-5 or not delta else f"{delta:+.1e}"


def export_command(program: str, study: str, flags: Sequence[str]) -> str:
    names = ["--", study] if study.startswith("-") else [study]
    return shlex.join([program, "export", *flags, *names, "model_repository"])


def plan_command(program: str, study: str, flags: Sequence[str], rps: float) -> str:
    names = ["--", study] if study.startswith("-") else [study]
    return shlex.join([program, "plan", *flags, "--rate", f"{rps:.10g}", *names])


def target_words(target: dict[str, float]) -> str:
    return ", ".join(f"{key[:-3].replace('_', ' ')} <= {ms:g} ms" for key, ms in target.items())


def title_words(run: Run) -> str:
    state = "" if run.status == "finished" else f" ({run.status})"
    return f"{run.study}, run {run.run}{state}: throughput at {run_target_words(run)}"


def run_target_words(run: Run) -> str:
    return target_words(run.conditions.workload["target"])


def trials_by_role(run: Run) -> dict[str, Trial]:
    """Return a run's winner, deployed model and baseline, as far as it has them."""
    winner = run.front[0] if run.front else None
    roles = {"winner": winner, "deployed": run.deployed, "baseline": run.baseline}
    return {role: trial for role, trial in roles.items() if trial}


def headline_bound(run: Run) -> Bound:
    """Return the target's highest percentile: of the first token if any, or else of the latency."""
    bounds = Target.model_validate(run.conditions.workload["target"]).bounds
    return max(bounds, key=lambda b: (b.measure == "ttft", b.measure == "latency", b.quantile))


def bound_head(bound: Bound) -> str:
    return bound.key.replace("_", " ")


def throughput_figure(trial: Trial) -> str:
    is_lower_bound = trial.throughput_rps and trial.limited_by in LOWER_BOUND
    return figure(trial.throughput_rps) + ("+" if is_lower_bound else "")


def speed_rps(trial: Trial, run: Run) -> float | None:
    """Return the one speed that is shown for a trial: its throughput, or until that is confirmed,
    its limit less the run's safety margin, which is the rate that would be tried first."""
    if trial.throughput_rps is not None or trial.limit_rps is None:
        return trial.throughput_rps
    return trial.limit_rps * (1 - float(run.conditions.measurement.get("headroom", 0)))


def speed_figure(trial: Trial, run: Run) -> str:
    """Format a trial's speed, with ~ before one that is only an estimate."""
    if trial.throughput_rps is None and (estimate := speed_rps(trial, run)):
        return f"~{figure(estimate)}"
    return throughput_figure(trial)


def sentence(words: str) -> str:
    """Give words a capital and a full stop. A key or a file's name at the start is kept."""
    words = " ".join(words.split())
    is_word = re.match(r"[a-z]+ ", words)
    return (words[0].upper() + words[1:] if is_word else words).rstrip(". ") + "."


def concern_lines(concern: Concern) -> list[str]:
    """Return a warning as lines: its cause, each thing that it led to, and its fix."""
    fix = [f"Fix: {concern.fix}."] if concern.fix else []
    return [sentence(concern.title), *(f"- {sentence(each)}" for each in concern.effects), *fix]


def front_words(run: Run) -> str:
    """Say what the configs on a front are, for a reader who does not know the word."""
    others = [name for name in run.objectives if name != run.pick] or [run.pick]
    return f"The front: the winner, then configs that beat it on {listed(others, 'or')}."


def front_gain(trial: Trial, run: Run) -> Gain | None:
    """Return the gain that a run's front holds for a trial, which its journal does not."""
    return next((each.gain for each in run.front if each.trial == trial.trial), None)


def gain_of(trial: Trial, run: Run) -> float | None:
    """Return a trial's gain over the baseline, or None where that is not known. A run of
    version 0.1.0 made no comparison, so its gain is the ratio of the throughputs."""
    baseline = run.baseline
    if not (baseline and baseline.throughput_rps and trial.throughput_rps):
        return None
    if trial.is_baseline:
        return 1.0
    if run.gains:
        return found.stated if (found := front_gain(trial, run)) else None
    return (
        None
        if baseline.limited_by in LOWER_BOUND
        else trial.throughput_rps / baseline.throughput_rps
    )


def gain_figure(trial: Trial, run: Run) -> str:
    ratio = gain_of(trial, run)
    return (
        "-"
        if ratio is None
        else f"{ratio:.1f}x" + ("+" if trial.gain and trial.gain.at_least else "")
    )


def gain_words(gain: Gain) -> str:
    low, high = (f"{end:#.3g}".rstrip(".") for end in gain.interval)
    if gain.at_least:
        return f"at least {low}x"
    return f"{gain.ratio:#.3g}".rstrip(".") + f"x (95% interval {low} to {high})"


def why_no_gain(run: Run) -> str:
    """Say why a run that has a winner and a working baseline gives no gain."""
    for role, trial in trials_by_role(run).items():
        if role != "deployed" and fell_short(trial):
            return f"the {role} did not keep up its speed in a long test"
    return "the baseline may carry more than could be measured"


def rounds_words(gain: Gain) -> str:
    if not gain.rounds:
        return "measured at different times"
    return f"measured side by side in {counted(gain.rounds, 'round')}"


def gain_facts(run: Run) -> dict[str, str]:
    """Put the winner's gain into words, with its parts and its gain over a deployed model."""
    found, baseline, rows = run.gains, run.baseline, {}
    if not (found and baseline):
        return {}
    if found.total:
        rows["gain"] = f"{gain_words(found.total)} over the baseline, {rounds_words(found.total)}"
    elif baseline.feasible and not run.front[0].is_baseline:
        rows["gain"] = f"not known, since {why_no_gain(run)}"
    if found.serving and found.precision:
        knobs = f"from serving knobs alone, as in trial {found.reference}"
        rows["by knobs"] = f"{gain_words(found.serving)} {knobs}"
        rows["by precision"] = f"{gain_words(found.precision)} more from the precision and backend"
    elif found.serving and found.reference == run.front[0].trial:
        rows["gain"] += "; all of it from serving knobs"
    if found.over_deployed:
        rows["over deployed"] = gain_words(found.over_deployed)
    return rows


def soak_words(trial: Trial) -> str | None:
    if not (trial.is_soaked and (probe := confirming_probe(trial))):
        return None
    words = f"held for {probe.seconds:.0f} s and {probe.requests:,} requests"
    return "; ".join([words, *(soak_faults(trial) or ["no stall, slowdown, leak or error"])])


def soak_faults(trial: Trial) -> list[str]:
    """List what went wrong while a trial held its throughput."""
    errors = probe.errors if (probe := confirming_probe(trial)) else 0
    failed = [f"{counted(errors, 'request')} failed"] if errors else []
    return [*fault_words(trial).values(), *failed]


def margin_share(trial: Trial) -> float:
    """Return how far below its limit a confirmed trial's throughput is, as a share of the limit."""
    return 1 - (trial.throughput_rps or 0) / trial.limit_rps if trial.limit_rps else 0.0


def limit_words(trial: Trial) -> str:
    low, high = map(figure, trial.limit_interval_rps or (None, None))
    return f"at least {low}" if low == high else f"about {low} to {high}"


def observed_words(seen: Observed) -> dict[str, str]:
    times = {"ttft": seen.ttft_ms, "tpot": seen.tpot_ms, "itl": seen.itl_ms}
    times |= {"first answer": seen.first_answer_ms, **seen.others_latency_ms}
    rows = {f"{name} ms": percentiles(ms) for name, ms in times.items() if ms and ms.p50}
    if seen.tokens:
        rate = figure(seen.output_tokens_per_s)
        rows["tokens"] = f"{rate} of output a second; {token_words(seen.tokens)}"
    if seen.stages:
        rows["stages"] = "\n".join(
            f"{name}: queue {figure(stage.queue_ms)} ms, compute {figure(stage.compute_ms)} ms, "
            f"{stage.busy:.0%} busy"
            for name, stage in seen.stages.items()
        )
    if seen.cache_hit_share is not None:
        rows["cache"] = f"{seen.cache_hit_share:.0%} of the requests were hits"
    return rows


def token_words(tokens: Tokens) -> str:
    cached = "" if tokens.cached_share is None else f" ({tokens.cached_share:.0%} cached)"
    words = f"{figure(tokens.prompt)} in a prompt{cached}, {figure(tokens.output)} in an answer"
    return f"{words}, {tokens.per_chunk:g} in a chunk"


def _workload(load: dict[str, Any]) -> str:
    source = "generated rows" if load["inputs"] == "generated" else f"rows of {load['inputs']}"
    rows, arrivals = f"{load['rows']} {source} in rotation", f"{load['arrivals']} arrivals"
    if not (tokens := load.get("tokens")):
        shapes = ", ".join(f"{name} {shape}" for name, shape in load["shapes"].items())
        return "; ".join([f"{rows}, {arrivals}", shapes, *_traffic(load)])
    prompts = f"prompts of {tokens['prompt']} tokens" if tokens["prompt"] else rows
    shared = tokens["shared_prefix"]
    prefix = f"the first {shared:.0%} shared" if shared else "each with a new beginning"
    endpoint = f", to {tokens['endpoint']}" if tokens["endpoint"] else ""
    return f"{prompts}, {prefix}{endpoint}; answers forced to {tokens['output']} tokens; {arrivals}"


def _traffic(load: dict[str, Any]) -> list[str]:
    words = [f"{load['repeats']:.0%} repeated"] if load["repeats"] else []
    if steps := load["sequences"]:
        words.append("sequences of {mean_steps:g} steps, {step_gap_ms:g} ms apart".format(**steps))
    return words + [
        f"{other['share']:.0%} of the requests go to {name}, at {target_words(other['target'])}"
        for name, other in load["shared_with"].items()
    ]


def gpu_words(use: GpuUse) -> str:
    parts = {
        "{} MB at peak": use.peak_memory_mb,
        "{}% busy": use.utilization and use.utilization * 100,
        "{} MHz": use.sm_clock_mhz,
        "{} W": use.power_w,
        "{} J per request": use.joules_per_request,
        "{} other process(es)": use.other_processes or None,
    }
    known = [words.format(figure(value)) for words, value in parts.items() if value is not None]
    throttled = [f"throttled by {', '.join(use.throttling)}"] if use.throttling else []
    return ", ".join(known + throttled) or "its counters could not be read"


def expected_latency(load: ExpectedLoad) -> str:
    return f"{percentiles(load.latency_ms)} ms" if load.latency_ms else "too light to time"


def burst_words(burst: Burst) -> str:
    load = f"{burst.seconds:g} s at twice its throughput"
    if burst.failure:
        return f"it failed under {load}"
    if burst.recovery_s is None:
        return f"after {load}, it still missed the target {burst.watched_s:g} s later"
    if not burst.recovery_s:
        return f"after {load}, it met the target again at once"
    return f"after {load}, it took {burst.recovery_s:g} s to meet the target again"


def _hardware(host: dict[str, Any]) -> str:
    words = host.get("url") or f"{host['cpu']}, {host['cores']} cores, {host['memory_gb']} GB"
    if not (gpu := host["gpu"]):
        return f"{words}; on the CPU" if host.get("device") != "unknown" else str(words)
    known = [
        (f"{host['gpus']} x " if "gpus" in host else "") + (gpu["name"] or "a GPU"),
        gpu["mig"] and "a MIG instance",
        gpu["memory_mb"] and f"{figure(gpu['memory_mb'])} MB",
        gpu["driver"] and f"driver {gpu['driver']}",
        gpu["uuid"],
    ]
    return f"{words}; {', '.join(filter(None, known))}"


def facts(rows: dict[str, str]) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for name, words in rows.items():
        table.add_row(plain(name), plain(words))
    return table


def conditions_line(conditions: Conditions) -> str:
    """Say in a sentence or two what a figure depends on most: the hardware and the workload."""
    host, load = conditions.hardware, conditions.workload
    place = host.get("url") or f"{host['cpu']}, {counted(host['cores'], 'core')}"
    if gpu := host["gpu"]:
        place = (f"{host['gpus']} x " if "gpus" in host else "") + (gpu["name"] or "a GPU")
        place += " (a MIG instance)" if gpu["mig"] else ""
    triton = conditions.software.get("triton")
    rows = "generated rows" if load["inputs"] == "generated" else f"rows of {load['inputs']}"
    traffic = "; ".join([f"{rows}, {load['arrivals']} arrivals", *_traffic(load)])
    workload = (_workload(load) if load.get("tokens") else traffic).replace("poisson", "Poisson")
    server = f", with Triton {triton}" if triton else ""
    return f"Measured on {place}{server}. The workload: {workload}."


def conditions_words(conditions: Conditions) -> dict[str, str]:
    model, host, load = conditions.model, conditions.hardware, conditions.workload
    method, scored = conditions.measurement, conditions.evaluation
    revision = f" at {model['revision'][:12]}" if model["revision"] else ""
    origin = f", built from {model['origin']}" if model["origin"] else ""
    shared = f" and {method['transport'].replace('_', ' ')}" if "transport" in method else ""
    return {
        "model": f"{model['name']} version {model['version']}, {model['source']}{revision}, "
        f"hash {model['hash'][:12]}{origin}",
        "hardware": _hardware(host),
        "server": method["launch"],
        "software": ", ".join(f"{name} {value}" for name, value in conditions.software.items()),
        "workload": _workload(load),
        "measurement": f"{method['load']} over {method['protocol']}{shared}, generator "
        f"{method['generator']}; warm-up: {method['warmup']}; {method['duration']}",
        "evaluation": _evaluation(scored) if scored["set"] else "none",
    }


def _evaluation(scored: dict[str, Any]) -> str:
    some = f"at least {scored['scored_rows']} of the " if "scored_rows" in scored else ""
    words = f"{scored['metric']} on {some}{scored['rows']} rows of {scored['set']}"
    if corpus := scored.get("corpus"):
        words += f", against {corpus['rows']} of {corpus['set']}"
    pooling = f", with {scored['pooling']} pooling" if "pooling" in scored else ""
    return f"{words}{pooling}, hash {scored['hash'][:12]}"
