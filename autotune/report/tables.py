"""Results for a terminal of 80 columns."""

from collections.abc import Iterator, Sequence

from rich import box
from rich.console import RenderableType
from rich.table import Table

from autotune.records.changes import Comparison, Night
from autotune.records.config import Config
from autotune.records.probe import GpuUse, LatencySplit, Probe
from autotune.records.run import Conditions, LeftOut, Plan, Run
from autotune.records.trial import Trial
from autotune.report.changes import OUTCOMES, comparison_facts, difference_rows, night_facts
from autotune.report.text import (
    LOWER_BOUND,
    bound_head,
    burst_words,
    change,
    conditions_table,
    facts,
    figure,
    gpu_words,
    headline_bound,
    limit_words,
    observed_words,
    percentiles,
    plain,
    quality_words,
    split_words,
    throughput_figure,
    title_words,
)
from autotune.study.target import observed_ms

Page = Iterator[RenderableType]
KNOB_HEADS = ("variant", "batch", "delay\nms", "inst\nx thr")


def _table(*heads: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    table.padding = (0, 0)
    for head in heads:
        left = head in (
            "variant",
            "status",
            "study",
            "winner",
            "started (UTC)",
            "winner's",
            "change",
        )
        table.add_column(head, justify="left" if left else "right", overflow="fold")
    return table


def _knobs(config: Config) -> list[str]:
    if config.members:
        parts = {name: part for name, part in config.parts.items() if part.backend != "ensemble"}
        rows = [_knobs(part) for part in parts.values()]
        for name, row in zip(parts, rows, strict=True):
            row[0] = f"{name}: {row[0]}" if name else row[0]
            row[1:] = [cell + "\n" * row[0].count("\n") for cell in row[1:]]
        return ["\n".join(column) for column in zip(*rows, strict=True)]
    threads = f"x{config.threads_per_instance}" if config.threads_per_instance else ""
    delay = "-" if config.continuous_batching else f"{config.queue_delay_us / 1e3:.3g}"
    label = "\n".join([config.label.replace("onnxruntime", "ort"), *config.setting_words])
    return [label, config.batch_words, delay, f"{config.instance_count}{threads}"]


def _delta(trial: Trial) -> str:
    flag = "?" if trial.quality.verdict == "inconclusive" else ""
    return "-" if trial.quality.delta is None else change(trial.quality.delta) + flag


def _legend(trials: Sequence[Trial]) -> Page:
    notes = []
    if any(trial.config.backend == "onnxruntime" for trial in trials):
        notes.append("ort is ONNX Runtime.")
    if any(trial.config.on_gpu for trial in trials):
        notes.append("MB is GPU memory, for a config on the GPU.")
    causes = {LOWER_BOUND.get(t.limited_by or "") for t in trials if t.throughput_rps}
    if named := sorted(filter(None, causes)):
        notes.append(f"+ is a lower bound, set by {' or '.join(named)}.")
    if any(trial.quality.verdict == "inconclusive" for trial in trials):
        notes.append("? is inconclusive: its interval crosses the quality bar.")
    if notes:
        yield plain(" ".join(notes), "dim")


def _title(run: Run) -> RenderableType:
    return plain(title_words(run), "bold")


def _gain(trial: Trial, baseline: Trial | None) -> str:
    if not (baseline and baseline.throughput_rps and trial.throughput_rps):
        return "-"
    return f"{trial.throughput_rps / baseline.throughput_rps:.1f}x"


def front_page(run: Run) -> Page:
    yield _title(run)
    bound = headline_bound(run)
    table = _table(
        "trial",
        *KNOB_HEADS,
        "req/s",
        "gain",
        bound_head(bound).replace(" ", "\n"),
        "quality\ndelta",
        "MB",
    )
    base = [run.baseline] if run.baseline and all(t.trial for t in run.front) else []
    for place, trial in enumerate([*run.front, *base]):
        name = str(trial.trial) if trial.trial else "0 base"
        tail = figure(observed_ms(trial, bound))
        figures = [throughput_figure(trial), _gain(trial, run.baseline), tail, _delta(trial)]
        cells = [name, *_knobs(trial.config), *figures, figure(trial.memory_mb)]
        table.add_row(*map(plain, cells), style="bold" if run.front and not place else "")
    yield table
    yield from _legend([*run.front, *base])
    yield ""
    yield facts(_verdict(run))
    yield ""
    yield conditions_table(run.conditions)


def _resources(split: LatencySplit | None, gpu: GpuUse | None) -> dict[str, str]:
    rows = {"mean ms": split and split_words(split), "GPU": gpu and gpu_words(gpu)}
    return {name: words for name, words in rows.items() if words}


def _verdict(run: Run) -> dict[str, str]:
    rows = {}
    if run.front:
        winner = run.front[0]
        rows["winner"] = f"trial {winner.trial}, by {run.pick}: {winner.config}"
        rows["throughput"] = (
            f"{figure(winner.throughput_rps)} requests/s confirmed; "
            f"its limit is {limit_words(winner)}"
        )
        rows["quality"] = quality_words(winner.quality)
        rows |= _resources(winner.latency_split_ms, winner.gpu) | observed_words(winner)
        if winner.bottleneck:
            rows["bottleneck"] = f"{winner.bottleneck}, where requests queue longest at the limit"
        if winner.cost_per_million_requests:
            price = run.conditions.hardware["price_per_hour"]
            cost = figure(winner.cost_per_million_requests)
            rows["cost"] = f"{cost} for a million requests, at {price:g} an hour"
        if winner.cost_per_million_tokens:
            rows["cost"] += (
                f"; {figure(winner.cost_per_million_tokens)} for a million tokens of output"
            )
        if winner.cold_start_s:
            rows["cold start"] = (
                f"{figure(winner.cold_start_s)} s from its load to its first answer"
            )
        if winner.burst:
            rows["burst"] = burst_words(winner.burst)
        if load := winner.expected_load:
            latency = (
                percentiles(load.latency_ms) + " ms" if load.latency_ms else "too light to time"
            )
            rows[f"at {load.rps:g}/s"] = f"{load.replicas} replica(s); {latency}"
    if miss := run.nearest_miss:
        rows["result"] = "no config meets the study"
        rows["nearest miss"] = f"trial {miss.trial}, {miss.config}: {miss.reason}"
        rows["to relax"] = miss.relax
    if run.front and not all(trial.trial for trial in run.front):
        rows["baseline"] = "it is on the front itself"
    if run.baseline and not run.baseline.feasible:
        rows["baseline"] = str(run.baseline.reason)
    if run.left_out:
        rows["left out"] = _reasons(run.left_out)
    if run.untried:
        rows["untried"] = "\n".join(_apart_from(c, run.front) for c in run.untried)
    ending = {"converged": "converged", None: "not ended"}.get(run.stopped_by)
    rows["search"] = (
        f"{ending or f'stopped by budget.{run.stopped_by}'} after {run.search_seconds:.0f} s, "
        f"plus {run.build_seconds:.0f} s of builds"
    )
    return rows


def _apart_from(config: Config, front: Sequence[Trial]) -> str:
    """Of several models, only those that differ from the winner's."""
    parts, known = config.parts.items(), front[0].config.parts if front else {}
    differing = [
        f"{name}: {part}".removeprefix(": ") for name, part in parts if part != known.get(name)
    ]
    return "; ".join(differing)


def trials_page(run: Run, trials: Sequence[Trial]) -> Page:
    yield _title(run)
    table = _table("trial", *KNOB_HEADS, "limit\nreq/s", "req/s", "quality\ndelta", "MB", "status")
    on_front = {trial.trial for trial in run.front}
    for trial in trials:
        status = "front" if trial.trial in on_front else trial.failure or trial.status
        figures = [figure(trial.limit_rps), throughput_figure(trial), _delta(trial)]
        cells = [trial.trial, *_knobs(trial.config), *figures, figure(trial.memory_mb), status]
        table.add_row(*map(plain, cells))
    yield table
    yield plain("Trial 0 is the baseline. A limit is an estimate; req/s is confirmed.", "dim")
    yield from _legend(trials)
    if reasons := {f"trial {trial.trial}": trial.reason for trial in trials if trial.reason}:
        yield ""
        yield facts(reasons)
    yield ""
    yield conditions_table(run.conditions)


def list_page(runs: Sequence[Run]) -> Page:
    """No figures, since there is no room for their conditions."""
    if not runs:
        yield plain("There are no runs yet. 'autotune demo' makes one.")
        return
    table = _table("run", "study", "started (UTC)", "status", "front", "winner")
    for run in runs:
        winner = run.front[0].config if run.front else "-"
        cells = [run.run, run.study, f"{run.started_at:%Y-%m-%d %H:%M}", run.status]
        table.add_row(*map(plain, [*cells, len(run.front), winner]))
    yield table


def probe_page(probe: Probe, trial: Trial, conditions: Conditions) -> Page:
    errors = f"{probe.errors}" + (f"; the first: {probe.first_error}" if probe.errors else "")
    target = ", ".join(f"{key} {ms:g}" for key, ms in conditions.workload["target"].items())
    yield facts(
        {
            "config": str(trial.config),
            "requests/s": f"{figure(probe.offered_rps)} offered, "
            f"{figure(probe.achieved_rps)} achieved",
            "requests": f"{probe.requests:,} in {probe.seconds:.1f} s",
            "errors": errors,
            "latency ms": percentiles(probe.latency_ms),
            **_resources(probe.latency_split_ms, probe.gpu),
            **observed_words(probe),
            "send lag ms": percentiles(probe.send_lag_ms),
            "target": f"{target}: {'met' if probe.met_target else 'missed'}",
        }
    )
    yield ""
    yield conditions_table(conditions)


def plan_page(plan: Plan) -> Page:
    yield plain(f"{plan.study} is ready to run: the model as given loads and answers.", "bold")
    rows = {"baseline": str(plan.baseline), "variants": ", ".join(v.label for v in plan.variants)}
    if plan.left_out:
        rows["left out"] = _reasons(plan.left_out)
    for name, values in plan.knobs.items():
        if len(values) > 8:
            rows[name] = f"{len(values)} values from {values[0]} to {values[-1]}"
        elif values:
            rows[name] = ", ".join(map(str, values))
    yield facts(rows)
    yield ""
    yield conditions_table(plan.conditions)


def _reasons(left_out: Sequence[LeftOut]) -> str:
    labels: dict[str, list[str]] = {}
    for out in left_out:
        labels.setdefault(out.reason, []).append(f"{out.member or ''} {out.variant.label}".strip())
    return "\n".join(f"{', '.join(names)}: {reason}" for reason, names in labels.items())


def comparison_page(found: Comparison) -> Page:
    title = f"{found.run.study}, run {found.run.run} against {found.against.run}."
    yield plain(f"{title} {OUTCOMES[found.outcome]}", "bold")
    heads, *rows = difference_rows(found)
    if rows:
        table = _table(*heads)
        for row in rows:
            table.add_row(*map(plain, row))
        yield table
    yield from ("", facts(comparison_facts(found)), "", conditions_table(found.run.conditions))


def night_page(night: Night) -> Page:
    yield _title(night.run) if night.run else plain(night.study, "bold")
    yield facts(night_facts(night))
    if night.run:
        yield from ("", conditions_table(night.run.conditions))
    yield ""
