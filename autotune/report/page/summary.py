"""Prepares the page's text: its answers, the winner beside the baseline, and the trials."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import partial

from autotune.records import BASELINE, DEPLOYED, MAIN, Insights, Percentiles, Run, Trial
from autotune.report import text
from autotune.report.quality import sample_words, worst_slice_words
from autotune.report.text import LOWER_BOUND, change, figure
from autotune.study.target import observed_ms

UNMEASURED = {
    "energy": "not measured: it needs a GPU",
    "cost": "not known: set server.price_per_hour",
}
ALWAYS_SHOWN = ("throughput", "latency", "quality", "memory", "energy", "cost", "cold")


@dataclass(frozen=True)
class Answer:
    key: str
    question: str
    headline: str
    detail: str
    caveats: int = 0  # how many warnings bear on it


@dataclass(frozen=True)
class Cell:
    words: str
    detail: str = ""
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Row:
    key: str
    name: str
    cells: list[Cell]
    warnings: tuple[str, ...]  # those that bear on all its cells


def sides(run: Run) -> dict[str, Trial]:
    """Return the distinct trials to show side by side: winner, baseline and deployed model."""
    found = {"winner": run.front[0]} if run.front else {}
    if run.baseline and not (run.front and run.front[0].is_baseline):
        found["baseline"] = run.baseline
    if run.deployed and run.deployed.trial == DEPLOYED:
        found["deployed"] = run.deployed
    return found


def _warnings(run: Run, topic: str, trial: int | None) -> tuple[str, ...]:
    return tuple(c.words for c in run.caveats if (c.topic, c.trial) == (topic, trial))


def other_warnings(run: Run) -> list[str]:
    """List the run's warnings that the page does not show beside a figure."""
    shown = {None, *(trial.trial for trial in (*sides(run).values(), *run.front))}
    placed = {str(caveat) for caveat in run.caveats if caveat.topic and caveat.trial in shown}
    return [words for words in run.warnings if words not in placed]


def answers(run: Run) -> list[Answer]:
    """Return the questions at the top of the page, each with its answer."""
    deploy = partial(Answer, "deploy", "What should I deploy?")
    if miss := run.nearest_miss:
        closest, advice = f"{miss.config}: {miss.reason}.", f"You could {miss.relax}."
        return [
            deploy("Nothing yet", "No config meets the study."),
            Answer("nearest", "What came closest?", f"Trial {miss.trial}", closest),
            Answer("relax", "What would change that?", "Relax the study", advice),
        ]
    if not run.front:
        more = "" if run.status == "running" else " Run the study again to carry it on."
        return [deploy("Not known yet", f"The run has not finished: it is {run.status}.{more}")]
    winner = run.front[0]
    bearing = Counter(c.topic for c in run.caveats if c.trial in (None, winner.trial))
    on_gain = 0 if winner.is_baseline else len(_warnings(run, "throughput", BASELINE))
    on_gain += len(_warnings(run, "gain", None))
    return [
        deploy(*_choice(run, winner), len(_warnings(run, "config", None))),
        Answer("gain", "What do I gain?", *_gain(run, winner), on_gain),
        Answer("quality", "What does it cost in quality?", *_loss(winner), bearing["quality"]),
        Answer("sure", "How sure is that?", *_certainty(winner), bearing["throughput"]),
    ]


def _choice(run: Run, winner: Trial) -> tuple[str, str]:
    """Return a headline that says how the winner differs from the baseline, and a detail."""
    config, given = winner.config, (run.baseline or winner).config
    by = "" if run.pick == "throughput" else f", the best by {run.pick}"
    label, _, knobs = str(config).partition(", ")
    if winner.is_baseline:
        label = "The model as it is"
    elif config.members:
        moved = [n for n, part in config.parts.items() if part != given.parts[n] and part.executes]
        names = (run.conditions.model["name"] if name == MAIN else name for name in moved)
        label = f"Retune {', '.join(names)}"
    elif config.label == given.label:
        label = knobs[:1].upper() + knobs[1:]
    return label, f"Trial {winner.trial}{by}: {config}."


def _gain(run: Run, winner: Trial) -> tuple[str, str]:
    baseline, rate = run.baseline or winner, winner.throughput_rps or 0
    if winner.is_baseline:
        words = f"It carries {figure(rate)} requests/s, and none did better by {run.pick}."
        return "Nothing", words
    if not (before := baseline.throughput_rps):
        return f"{figure(rate)} requests/s", "The model as given does not meet the study."
    words = f"{figure(rate)} requests/s, against {figure(before)} for the model as given."
    if run.pick == "memory":
        words += f" It takes {figure(winner.memory_mb)} MB, against {figure(baseline.memory_mb)}."
    if (ratio := text.gain_of(winner, run)) is None:
        return "Not known", f"{words} That is no gain, since {text.why_no_gain(run)}."
    found, times = winner.gain, f"{ratio:.{1 if ratio > 1.5 else 2}f}\N{MULTIPLICATION SIGN}"
    if found and found.at_least:
        return f"{times} or more", f"{words} The winner's is only a lower bound."
    if found:
        words += f" The gain's 95% interval is {found.interval[0]:.3g} to {found.interval[1]:.3g}."
    return f"{times} the traffic", words


def _loss(winner: Trial) -> tuple[str, str]:
    found = winner.quality
    if found.delta is None or found.interval is None:
        return "Not checked", "The study has no evaluation set."
    if found.interval == (0, 0) and found.verdict == "pass" and not found.missable_share:
        return "Nothing", f"It gives the baseline's answers on all {found.rows:,} rows."
    (low, high), delta = found.interval, f"{change(found.delta)} {found.metric}"
    words = f"95% interval {change(low)} to {change(high)}, on {found.rows:,} rows"
    words = "; ".join([words, *sample_words(found)])
    verdict = f"A drop of {found.max_drop:.2g} is allowed: {found.verdict}."
    if found.verdict == "pass" and (found.gain >= 0 or low <= 0 <= high):
        return "No measurable loss", f"{delta}; {words}. {verdict}"
    return delta, f"{words}. {verdict}"


def _certainty(winner: Trial) -> tuple[str, str]:
    probe = next((p for p in reversed(winner.probes) if p.latency_ms == winner.latency_ms), None)
    held = f"It held on a fresh schedule of {probe.requests:,} requests. " if probe else ""
    if probe and winner.is_soaked:
        held = f"It held for {probe.seconds:.0f} s, on {probe.requests:,} requests. "
    if probe and not probe.proven:
        return "Not proven", f"{held}That is too little to prove the percentile."
    if cause := LOWER_BOUND.get(winner.limited_by or ""):
        return "A lower bound", f"{held}It may carry more: {cause} ran out first."
    limit = text.limit_words(winner)
    verdict = winner.quality.worst_verdict
    head = "Confirmed" if verdict == "pass" else f"Quality {verdict}"
    return head, f"{held}Its limit, where it just meets the target, is {limit} requests/s."


def _number(value: float | None, unit: str, detail: str = "") -> Cell | None:
    return None if value is None else Cell(f"{figure(value)} {unit}", detail)


def _quality(trial: Trial) -> Cell | None:
    found = trial.quality
    if found.score is None or found.interval is None:
        return None
    low, high = map(change, found.interval)
    details = [f"{name} {other.score:.4f}" for name, other in found.report.items()]
    if not trial.is_baseline:
        details.insert(0, f"{change(found.delta or 0)} ({low} to {high}): {found.verdict}")
    return Cell(f"{found.metric} {found.score:.4f}", "; ".join(details))


def _expected(trial: Trial) -> Cell | None:
    if not (load := trial.expected_load):
        return None
    detail = f"at {load.rps:g} requests/s, on {load.replicas} replica(s)"
    return Cell(text.expected_latency(load), detail)


def _gain_cell(run: Run, trial: Trial) -> Cell | None:
    if not (run.front and (rows := text.gain_facts(run)) and "gain" in rows):
        return None
    if trial.trial != run.front[0].trial:
        return Cell("")
    return Cell(rows.pop("gain"), "; ".join(f"{name}: {words}" for name, words in rows.items()))


def _cells(run: Run, trial: Trial) -> dict[tuple[str, str], Cell | None]:
    """Return a trial's cell for each row, by the row's key and name. None means not measured."""
    rps, shared = trial.throughput_rps, run.conditions.workload["shared_with"]

    def spread(found: Percentiles | None) -> Cell | None:
        load = f"at {figure(rps)} requests/s"
        return Cell(f"{text.percentiles(found)} ms", load) if found else None

    others = {name: spread(trial.others_latency_ms.get(name)) for name in shared}
    limit = f"set below its limit, {text.limit_words(trial)}" if rps else ""
    tokens = text.token_words(trial.tokens) if trial.tokens else ""
    worst, token_cost = worst_slice_words(trial.quality), trial.cost_per_million_tokens
    device = "on the GPU" if trial.config.uses_gpu else ""
    priced = f"for a million requests, at {run.conditions.hardware['price_per_hour']} an hour"
    return {
        ("config", "Config"): Cell(str(trial.config)),
        ("throughput", "Throughput at the target"): _number(rps, "requests/s", limit),
        ("gain", "Gain in the limit"): _gain_cell(run, trial),
        ("soak", "Soak"): Cell(soaked) if (soaked := text.soak_words(trial)) else None,
        ("tokens", "Tokens of output"): _number(trial.output_tokens_per_s, "a second", tokens),
        ("latency", "Latency"): spread(trial.latency_ms),
        ("lone", "A lone request"): _number(trial.idle_latency_ms, "ms"),
        ("ttft", "Time to first token"): spread(trial.ttft_ms),
        ("tpot", "Time per output token"): spread(trial.tpot_ms),
        ("itl", "Gap between tokens"): spread(trial.itl_ms),
        **{(f"other-{name}", f"Latency of {name}"): cell for name, cell in others.items()},
        ("expected", "Latency at the expected load"): _expected(trial),
        ("quality", "Quality"): _quality(trial),
        ("slice", "Worst slice"): Cell(worst) if worst else None,
        ("memory", "Memory"): _number(trial.memory_mb, "MB", device),
        ("energy", "Energy"): _number(trial.joules_per_request, "J", "for each request"),
        ("cost", "Cost"): _number(trial.cost_per_million_requests, "", priced),
        ("token-cost", "Cost of tokens"): _number(token_cost, "", "for a million of output"),
        ("cold", "Cold start"): _number(trial.cold_start_s, "s"),
        ("burst", "After a burst"): Cell(text.burst_words(trial.burst)) if trial.burst else None,
    }


def side_by_side(run: Run) -> list[Row]:
    """Return the rows of the table that sets the winner beside the baseline. Each row holds the
    warnings whose topic is its key."""
    columns, rows = {trial.trial: _cells(run, trial) for trial in sides(run).values()}, []
    for key, name in next(iter(columns.values()), {}):
        cells = {number: column[key, name] for number, column in columns.items()}
        if key in ALWAYS_SHOWN or any(cells.values()):
            blank = Cell(
                "", "the winner's alone" if key == "soak" else UNMEASURED.get(key, "not measured")
            )
            filled = [replace(cells[n] or blank, warnings=_warnings(run, key, n)) for n in cells]
            rows.append(Row(key, name, filled, _warnings(run, key, None)))
    return rows


@dataclass(frozen=True)
class TrialRow:
    trial: Trial
    standing: str
    reason: str
    cells: list[tuple[float | None, str]]  # each figure, to sort by and to show
    warnings: tuple[str, ...]


def trial_rows(insights: Insights) -> list[TrialRow]:
    """Return a row for each trial: the front in order, the baseline, then the rest by limit."""
    run, rows, bound = insights.run, [], text.headline_bound(insights.run)
    rest = [trial for trial in insights.trials if trial.trial in insights.reasons]
    rest.sort(key=lambda t: (t.trial > BASELINE, not t.feasible, -(t.limit_rps or 0)))
    for trial in (*run.front, *rest):
        standing = "winner" if run.front and trial is run.front[0] else "front"
        if trial.trial in insights.reasons:
            standing = "dominated" if trial.feasible else "infeasible"
        cells = [(trial.throughput_rps, text.throughput_figure(trial))]
        cells += [(value, figure(value)) for value in (trial.limit_rps, observed_ms(trial, bound))]
        delta, memory = trial.quality.delta, trial.memory_mb
        cells += [(delta, change(delta)), (memory, figure(memory))]
        own = tuple(c.words for c in run.caveats if c.trial == trial.trial and standing == "front")
        reason = insights.explanation.rivals.get(trial.trial, "")
        rows.append(TrialRow(trial, standing, reason, cells, own))
    return rows
