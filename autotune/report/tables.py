"""Lays out results for a terminal of 80 columns."""

from collections.abc import Iterable, Iterator, Sequence

from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from autotune.ranking.concerns import concerns, counted
from autotune.records import (
    MAIN,
    Conditions,
    Config,
    Decision,
    Explanation,
    LeftOut,
    Probe,
    Run,
    Trial,
)
from autotune.records.backends import backend_row
from autotune.records.changes import Comparison, Night
from autotune.records.traffic import CheckedStudy
from autotune.report import changes, text
from autotune.report.answers import answers, standing_risks
from autotune.report.quality import quality_words, rejected_words
from autotune.report.text import facts, figure, plain
from autotune.report.traffic import traffic_facts
from autotune.study.target import observed_ms

Page = Iterator[RenderableType]
KNOB_HEADS = ("variant", "batch", "delay\nms", "inst\nx thr")
LEFT_ALIGNED = ("variant", "status", "study", "winner", "started (UTC)", "winner's", "change")


def _table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    table.padding = (0, 0)
    for head in heads:
        table.add_column(head, justify="left" if head in LEFT_ALIGNED else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(plain, row))
    return table


def _conditions(conditions: Conditions, details: bool, hint: str = "--details") -> Page:
    """Yield the conditions in full, or else in a line that ends with how to see the rest."""
    yield ""
    if details:
        yield facts(text.conditions_words(conditions))
    else:
        yield plain(f"{text.conditions_line(conditions)} For more, use {hint}.", "dim")


def _knobs(config: Config) -> list[str]:
    """Return a config's cells under KNOB_HEADS. Of several models, each has its own lines."""
    if config.members:
        parts = {name: part for name, part in config.parts.items() if part.executes}
        rows = [_knobs(part) for part in parts.values()]
        for name, row in zip(parts, rows, strict=True):
            row[0] = _named(name, row[0])
            row[1:] = [cell + "\n" * row[0].count("\n") for cell in row[1:]]
        return ["\n".join(column) for column in zip(*rows, strict=True)]
    threads = f"x{config.threads_per_instance}" if config.threads_per_instance else ""
    short = backend_row(config.backend).abbreviation
    label = config.label.replace(config.backend, short[0]) if short else config.label
    variant = "\n".join([label, *config.setting_words])
    return [variant, config.batch_words, config.delay_words, f"{config.instance_count}{threads}"]


def _named(part: str, words: object) -> str:
    return str(words) if part == MAIN else f"{part}: {words}"


def _delta(trial: Trial) -> str:
    flag = "?" if trial.quality.verdict == "inconclusive" else ""
    flag += "*" if trial.quality.from_run else ""
    return "-" if trial.quality.delta is None else text.change(trial.quality.delta) + flag


def _legend(trials: Sequence[Trial]) -> Page:
    parts = (part for trial in trials for part in trial.config.parts.values())
    abbreviations = {backend_row(part.backend).abbreviation for part in parts}
    notes = [f"{short} is {meaning}." for short, meaning in sorted(filter(None, abbreviations))]
    if any(trial.config.threads_per_instance for trial in trials):
        notes.append("inst x thr is instances x threads.")
    if any(trial.config.on_gpu for trial in trials):
        notes.append("MB is GPU memory, for a config on the GPU.")
    causes = {text.LOWER_BOUND.get(t.limited_by or "") for t in trials if t.throughput_rps}
    if named := sorted(filter(None, causes)):
        notes.append(f"+ may carry more: {' or '.join(named)} ran out first.")
    if any(trial.quality.from_run for trial in trials):
        notes.append("* was scored in an earlier run.")
    if any(trial.quality.verdict == "inconclusive" for trial in trials):
        notes.append("? is inconclusive: the loss may be too large.")
    if notes:
        yield plain(" ".join(notes), "dim")


def front_page(run: Run, details: bool = False) -> Page:
    """Yield a run's result: the answers, the risks, the front, and the conditions."""
    yield from (plain(text.title_words(run), "bold"), "", _summary(run), "")
    if len(run.front) > 1:
        yield plain(text.front_words(run))
    yield from _front_table(run)
    if rows := _details(run) if details else _rejected(run):
        yield from ("", facts(rows))
    yield from _conditions(run.conditions, details)


def _summary(run: Run) -> Table:
    table = Table.grid(padding=(1, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for answer in answers(run):
        lines = plain(answer.headline, "bold"), plain(answer.detail)
        table.add_row(answer.key, Text("\n").join(lines))
    risks = Table.grid(padding=(0, 1))
    risks.add_column(no_wrap=True)
    risks.add_column(overflow="fold")
    for concern in concerns(run):
        risks.add_row("!", plain("\n".join(text.concern_lines(concern))), style="yellow")
    for words in standing_risks(run):
        risks.add_row("-", plain(words))
    if risks.rows:
        table.add_row("risks", risks)
    return table


def _front_table(run: Run) -> Page:
    bound, shown, rows = text.headline_bound(run), list(run.front), []
    if run.baseline and not any(trial.is_baseline for trial in shown):
        shown.append(run.baseline)
    for trial in shown:
        name = "0 base" if trial.is_baseline else trial.trial
        rates = text.throughput_figure(trial), text.gain_figure(trial, run)
        tail, memory = figure(observed_ms(trial, bound)), figure(trial.memory_mb)
        rows.append([name, *_knobs(trial.config), *rates, tail, _delta(trial), memory])
    tail_head = text.bound_head(bound).replace(" ", "\n")
    table = _table(("trial", *KNOB_HEADS, "req/s", "gain", tail_head, "quality\ndelta", "MB"), rows)
    if run.front:
        table.rows[0].style = "bold"
    if rows:
        yield from (table, *_legend(shown))


def _resources(seen: Probe | Trial) -> dict[str, str]:
    """Return rows of words on where a request's time went, the GPU's use and the like."""
    split = ", ".join(f"{name} {figure(ms)}" for name, ms in seen.latency_split_ms or ())
    rows = {"mean ms": split, "GPU": seen.gpu and text.gpu_words(seen.gpu)}
    return {name: words for name, words in rows.items() if words} | text.observed_words(seen)


def _winner_facts(run: Run, winner: Trial) -> dict[str, str]:
    limit = f"{text.limit_words(winner)} requests/s, where it only just meets the target"
    rows = {"limit": f"{limit}. Plan by the throughput, which is below that"}
    if soaked := text.soak_words(winner):
        rows["soak"] = soaked
    rows |= text.gain_facts(run)
    rows |= {"quality": quality_words(winner.quality), **_resources(winner)}
    if winner.bottleneck:
        rows["bottleneck"] = f"{winner.bottleneck}, where requests queue longest at the limit"
    if cost := winner.cost_per_million_requests:
        price = run.conditions.hardware["price_per_hour"]
        rows["cost"] = f"{figure(cost)} for a million requests, at {price:g} an hour"
    if cost := winner.cost_per_million_tokens:
        rows["cost"] += f"; {figure(cost)} for a million tokens of output"
    if winner.cold_start_s:
        rows["cold start"] = f"{figure(winner.cold_start_s)} s from its load to its first answer"
    if winner.burst:
        rows["burst"] = text.burst_words(winner.burst)
    if load := winner.expected_load:
        rows[f"at {load.rps:g}/s"] = (
            f"{counted(load.replicas, 'replica')}; {text.expected_latency(load)}"
        )
    return rows


def _rejected(run: Run) -> dict[str, str]:
    return {"failed quality": "\n".join(rejected_words(run))} if run.rejected else {}


def _details(run: Run) -> dict[str, str]:
    rows = (_winner_facts(run, run.front[0]) if run.front else {}) | _rejected(run)
    if run.left_out:
        rows["left out"] = _reasons(run.left_out)
    if run.untried:
        rows["untried"] = "\n".join(_apart_from(c, run.front) for c in run.untried)
    endings = {"converged": "converged", None: "not ended"}
    ending = endings.get(run.stopped_by, f"stopped by budget.{run.stopped_by}")
    builds = f"{run.build_seconds:.0f} s of builds"
    return rows | {"search": f"{ending} after {run.search_seconds:.0f} s, plus {builds}"}


def _apart_from(config: Config, front: Sequence[Trial]) -> str:
    """Describe a config, leaving out each of its models whose config is the same in the winner."""
    parts, known = config.parts.items(), front[0].config.parts if front else {}
    return "; ".join(_named(name, part) for name, part in parts if part != known.get(name))


def trials_page(run: Run, trials: Sequence[Trial], details: bool = False) -> Page:
    yield plain(text.title_words(run), "bold")
    speeds = ("req/s", "limit\nreq/s") if details else ("req/s",)
    heads = ("trial", *KNOB_HEADS, *speeds, "quality\ndelta", "MB", "status")
    on_front, rows = {trial.trial for trial in run.front}, []
    for trial in trials:
        status = "front" if trial.trial in on_front else trial.failure or trial.status
        figures = [text.speed_figure(trial, run), figure(trial.limit_rps)][: len(speeds)]
        figures += [_delta(trial), figure(trial.memory_mb)]
        rows.append([trial.trial, *_knobs(trial.config), *figures, status])
    yield _table(heads, rows)
    yield plain(f"Trial 0 is the baseline. {text.ESTIMATE_WORDS}", "dim")
    yield from _legend(trials)
    if reasons := {f"trial {trial.trial}": trial.reason for trial in trials if trial.reason}:
        yield from ("", facts(reasons))
    yield from _conditions(run.conditions, details)


def explanation_page(
    run: Run,
    found: Explanation,
    trials: Sequence[Trial],
    trial: Trial | None,
    decisions: Sequence[Decision],
    details: bool = False,
) -> Page:
    """Yield why a run chose its winner; or, given a trial, what became of that one."""
    yield plain(text.title_words(run), "bold")
    rows, subject = {}, trial or next(iter(run.front), None)
    if subject:
        rows["trial" if trial else "winner"] = f"trial {subject.trial}: {subject.config}"
    elif miss := run.nearest_miss:
        rows["result"] = f"no config meets the study: {miss.relax}"
    if found.winner:
        rows |= {"why it won": "\n".join(found.winner)} | text.gain_facts(run)
    if found.limit:
        rows["limited by"] = f"{found.limited_by}. {found.limit}"
    configs = {each.trial: each.config for each in trials}
    for number, words in found.rivals.items():
        rows["why it lost" if trial else f"trial {number}"] = (
            words if trial else f"{configs[number]}: {words}"
        )
    lists = {"untried": found.skipped, "decisions": list(map(str, decisions))}
    rows |= {
        name: "\n".join(f"- {line}" for line in lines) for name, lines in lists.items() if lines
    }
    yield from (facts(rows), *_conditions(run.conditions, details))


def list_page(runs: Sequence[Run]) -> Page:
    """Yield a table of runs. It shows no figures, since there is no room for their conditions."""
    if not runs:
        yield plain("There are no runs yet. 'autotune demo' makes one.")
        return
    rows = []
    for run in runs:
        start = f"{run.started_at:%Y-%m-%d %H:%M}"
        winner = run.front[0].config if run.front else "-"
        rows.append([run.run, run.study, start, run.status, len(run.front), winner])
    yield _table(("run", "study", "started (UTC)", "status", "front", "winner"), rows)


def probe_page(probe: Probe, trial: Trial, conditions: Conditions, details: bool = False) -> Page:
    target = ", ".join(f"{key} {ms:g}" for key, ms in conditions.workload["target"].items())
    rows = {
        "config": str(trial.config),
        "requests/s": f"{figure(probe.offered_rps)} offered, {figure(probe.achieved_rps)} achieved",
        "requests": f"{probe.requests:,} in {probe.seconds:.1f} s",
        "errors": f"{probe.errors}; the first: {probe.first_error}" if probe.errors else "0",
        "latency ms": text.percentiles(probe.latency_ms),
        **_resources(probe),
        "send lag ms": text.percentiles(probe.send_lag_ms),
        "target": f"{target}: {'met' if probe.met_target else 'missed'}",
    }
    yield from (facts(rows), *_conditions(conditions, details))


def plan_page(plan: CheckedStudy) -> Page:
    yield plain(f"{plan.study} is ready to run: the model as given loads and answers.", "bold")
    rows = {"baseline": str(plan.baseline), "variants": ", ".join(v.label for v in plan.variants)}
    if plan.left_out:
        rows["left out"] = _reasons(plan.left_out)
    for name, values in plan.knobs.items():
        if len(values) > 8:
            rows[name] = f"{len(values)} values from {values[0]} to {values[-1]}"
        elif values:
            rows[name] = ", ".join(map(str, values))
    rows |= traffic_facts(plan.traffic) if plan.traffic else {}
    yield from (facts(rows), *_conditions(plan.conditions, details=True))


def _reasons(left_out: Sequence[LeftOut]) -> str:
    labels: dict[str, list[str]] = {}
    for out in left_out:
        labels.setdefault(out.reason, []).append(f"{out.member or ''} {out.variant.label}".strip())
    return "\n".join(f"{', '.join(names)}: {reason}" for reason, names in labels.items())


def comparison_page(found: Comparison, details: bool = False) -> Page:
    title = f"{found.run.study}, run {found.run.run} against {found.against.run}."
    yield plain(f"{title} {changes.outcome_words(found)}", "bold")
    if rows := changes.difference_rows(found):
        yield _table(changes.DIFFERENCE_HEADS, rows)
    yield from ("", facts(changes.comparison_facts(found)))
    yield from _conditions(found.run.conditions, details)


def night_page(night: Night) -> Page:
    yield plain(text.title_words(night.run) if night.run else night.study, "bold")
    yield facts(changes.night_facts(night))
    if night.run:
        yield from _conditions(night.run.conditions, False, "'autotune front --details'")
    yield ""
