"""The page's words and figures: its answers, the winner beside the baseline, and the trials."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from autotune.records.insights import Insights
from autotune.records.probe import Percentiles
from autotune.records.run import Run
from autotune.records.trial import Trial
from autotune.report.text import (
    LOWER_BOUND,
    burst_words,
    change,
    figure,
    headline_bound,
    limit_words,
    percentiles,
    throughput_figure,
    token_words,
    worst_slice_words,
)
from autotune.study.target import observed_ms

UNMEASURED = {
    "energy": "not measured: it needs a GPU",
    "cost": "not known: set server.price_per_hour",
}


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
    warnings: tuple[str, ...]  # that bear on both


def sides(run: Run) -> dict[str, Trial]:
    found = {"winner": run.front[0]} if run.front else {}
    if run.baseline and (not run.front or run.front[0].trial):
        found["baseline"] = run.baseline
    return found | ({"deployed": run.deployed} if run.deployed and run.deployed.trial < 0 else {})


def _warnings(run: Run, topic: str, trial: int | None) -> tuple[str, ...]:
    return tuple(c.words for c in run.caveats if (c.topic, c.trial) == (topic, trial))


def placed_warnings(run: Run) -> set[str]:
    """Those that stand beside a figure."""
    shown = {None, *(trial.trial for trial in (*sides(run).values(), *run.front))}
    return {str(caveat) for caveat in run.caveats if caveat.topic and caveat.trial in shown}


def answers(run: Run) -> list[Answer]:
    deploy = partial(Answer, "deploy", "What should I deploy?")
    if miss := run.nearest_miss:
        return [
            deploy("Nothing yet", "No config meets the study."),
            Answer(
                "nearest",
                "What came closest?",
                f"Trial {miss.trial}",
                f"{miss.config}: {miss.reason}.",
            ),
            Answer(
                "relax", "What would change that?", "Relax the study", f"You could {miss.relax}."
            ),
        ]
    if not run.front:
        more = "" if run.status == "running" else " Run the study again to carry it on."
        return [deploy("Not known yet", f"The run has not finished: it is {run.status}.{more}")]
    winner = run.front[0]

    def bearing(topic: str, *trials: int | None) -> int:
        return sum(len(_warnings(run, topic, trial)) for trial in trials)

    return [
        deploy(*_choice(run, winner), bearing("config", None)),
        Answer(
            "gain",
            "What do I gain?",
            *_gain(run, winner),
            bearing("throughput", 0) * bool(winner.trial),
        ),
        Answer(
            "quality",
            "What does it cost in quality?",
            *_loss(winner),
            bearing("quality", None, winner.trial),
        ),
        Answer(
            "sure",
            "How sure is that?",
            *_certainty(winner),
            bearing("throughput", None, winner.trial),
        ),
    ]


def _choice(run: Run, winner: Trial) -> tuple[str, str]:
    """The headline is what differs from the baseline."""
    config, given = winner.config, (run.baseline or winner).config
    by = "" if run.pick == "throughput" else f", the best by {run.pick}"
    label, _, knobs = str(config).partition(", ")
    if not winner.trial:
        label = "The model as it is"
    elif config.members:
        name = run.conditions.model["name"]
        label = "Retune " + ", ".join(
            n or name
            for n, part in config.parts.items()
            if part != given.parts[n] and part.backend != "ensemble"
        )
    elif config.label == given.label:
        label = knobs[:1].upper() + knobs[1:]
    return label, f"Trial {winner.trial}{by}: {config}."


def _gain(run: Run, winner: Trial) -> tuple[str, str]:
    baseline, rate = run.baseline or winner, winner.throughput_rps or 0
    if not winner.trial:
        return (
            "Nothing",
            f"It carries {figure(rate)} requests/s, and none did better by {run.pick}.",
        )
    if not (before := baseline.throughput_rps):
        return f"{figure(rate)} requests/s", "The model as given does not meet the study."
    words = f"{figure(rate)} requests/s, against {figure(before)} for the model as given."
    if baseline.limited_by in LOWER_BOUND:
        words += " That one is a lower bound, so the gain may be less."
    if run.pick == "memory":
        words += f" It takes {figure(winner.memory_mb)} MB, against {figure(baseline.memory_mb)}."
    return (
        f"{rate / before:.{1 if rate > 1.5 * before else 2}f}\N{MULTIPLICATION SIGN} the traffic",
        words,
    )


def _loss(winner: Trial) -> tuple[str, str]:
    found = winner.quality
    if found.delta is None or found.interval is None:
        return "Not checked", "The study has no evaluation set."
    if found.interval == (0, 0):
        return "Nothing", f"It gives the baseline's answers on all {found.rows:,} rows."
    (low, high), delta = found.interval, f"{change(found.delta)} {found.metric}"
    words = f"95% interval {change(low)} to {change(high)}, on {found.rows:,} rows"
    verdict = f"A drop of {found.max_drop:.2g} is allowed: {found.verdict}."
    if found.verdict == "pass" and (found.gain >= 0 or low <= 0 <= high):
        return "No measurable loss", f"{delta}; {words}. {verdict}"
    return delta, f"{words}. {verdict}"


def _certainty(winner: Trial) -> tuple[str, str]:
    probe = next((p for p in winner.probes[::-1] if p.latency_ms == winner.latency_ms), None)
    held = f"It held on a fresh schedule of {probe.requests:,} requests. " if probe else ""
    if probe and not probe.proven:
        return "Not proven", f"{held}That is too little to prove the percentile."
    if cause := LOWER_BOUND.get(winner.limited_by or ""):
        return "A lower bound", f"{held}It may carry more: {cause} ran out first."
    return (
        "Confirmed",
        f"{held}Its limit, where it just meets the target, is {limit_words(winner)} requests/s.",
    )


def _number(value: float | None, unit: str, detail: str = "") -> Cell | None:
    return None if value is None else Cell(f"{figure(value)} {unit}", detail)


def _spread(found: Percentiles | None, rps: float | None) -> Cell | None:
    return Cell(f"{percentiles(found)} ms", f"at {figure(rps)} requests/s") if found else None


def _throughput(trial: Trial) -> Cell | None:
    limit = f"set below its limit, {limit_words(trial)}" if trial.throughput_rps else ""
    return _number(trial.throughput_rps, "requests/s", limit)


def _quality(trial: Trial) -> Cell | None:
    found = trial.quality
    if found.score is None or found.interval is None:
        return None
    low, high = map(change, found.interval)
    detail = f"{change(found.delta or 0)} ({low} to {high}): {found.verdict}" if trial.trial else ""
    others = [f"{name} {other.score:.4f}" for name, other in found.report.items()]
    return Cell(f"{found.metric} {found.score:.4f}", "; ".join(filter(None, (detail, *others))))


def _expected(trial: Trial) -> Cell | None:
    if not (load := trial.expected_load):
        return None
    words = f"{percentiles(load.latency_ms)} ms" if load.latency_ms else "too light to time"
    return Cell(words, f"at {load.rps:g} requests/s, on {load.replicas} replica(s)")


ALWAYS = ("throughput", "latency", "quality", "memory", "energy", "cost", "cold")


def side_by_side(run: Run) -> list[Row]:
    """A row's key is also the topic of the warnings that stand in it."""
    price = run.conditions.hardware["price_per_hour"]
    makers: dict[tuple[str, str], Callable[[Trial], Cell | None]] = {
        ("config", "Config"): lambda t: Cell(str(t.config)),
        ("throughput", "Throughput at the target"): _throughput,
        ("tokens", "Tokens of output"): lambda t: _number(
            t.output_tokens_per_s, "a second", token_words(t.tokens) if t.tokens else ""
        ),
        ("latency", "Latency"): lambda t: _spread(t.latency_ms, t.throughput_rps),
        ("lone", "A lone request"): lambda t: _number(t.idle_latency_ms, "ms"),
        ("ttft", "Time to first token"): lambda t: _spread(t.ttft_ms, t.throughput_rps),
        ("tpot", "Time per output token"): lambda t: _spread(t.tpot_ms, t.throughput_rps),
        ("itl", "Gap between tokens"): lambda t: _spread(t.itl_ms, t.throughput_rps),
        **{
            (f"other-{name}", f"Latency of {name}"): partial(_other, name)
            for name in run.conditions.workload["shared_with"]
        },
        ("expected", "Latency at the expected load"): _expected,
        ("quality", "Quality"): _quality,
        ("slice", "Worst slice"): lambda t: (
            Cell(w) if (w := worst_slice_words(t.quality)) else None
        ),
        ("memory", "Memory"): lambda t: _number(
            t.memory_mb, "MB", "on the GPU" * t.config.uses_gpu
        ),
        ("energy", "Energy"): lambda t: _number(
            t.gpu.joules_per_request if t.gpu else None, "J", "for each request"
        ),
        ("cost", "Cost"): lambda t: _number(
            t.cost_per_million_requests, "", f"for a million requests, at {price} an hour"
        ),
        ("token-cost", "Cost of tokens"): lambda t: _number(
            t.cost_per_million_tokens, "", "for a million of output"
        ),
        ("cold", "Cold start"): lambda t: _number(t.cold_start_s, "s"),
        ("burst", "After a burst"): lambda t: Cell(burst_words(t.burst)) if t.burst else None,
    }
    rows = []
    for (key, name), make in makers.items():
        cells = {trial.trial: make(trial) for trial in sides(run).values()}
        if key in ALWAYS or any(cells.values()):
            filled = [
                replace(
                    cell or Cell("", UNMEASURED.get(key, "not measured")),
                    warnings=_warnings(run, key, number),
                )
                for number, cell in cells.items()
            ]
            rows.append(Row(key, name, filled, _warnings(run, key, None)))
    return rows


def _other(name: str, trial: Trial) -> Cell | None:
    return _spread(trial.others_latency_ms.get(name), trial.throughput_rps)


@dataclass(frozen=True)
class TrialRow:
    trial: Trial
    standing: str
    reason: str
    cells: list[tuple[float | None, str]]  # each figure, to sort by and to show
    warnings: tuple[str, ...]


def trial_rows(insights: Insights) -> list[TrialRow]:
    """The front in its order, the baseline, and then the rest by their limits."""
    run, rows, bound = insights.run, [], headline_bound(insights.run)
    rest = (trial for trial in insights.trials if trial.trial in insights.reasons)
    for trial in (
        *run.front,
        *sorted(rest, key=lambda t: (t.trial > 0, not t.feasible, -(t.limit_rps or 0))),
    ):
        standing = "winner" if run.front and trial is run.front[0] else "front"
        if trial.trial in insights.reasons:
            standing = "dominated" if trial.feasible else "infeasible"
        delta, tail = trial.quality.delta, observed_ms(trial, bound)
        cells = [(trial.throughput_rps, throughput_figure(trial))]
        cells += [(value, figure(value)) for value in (trial.limit_rps, tail)]
        cells += [
            (delta, "-" if delta is None else change(delta)),
            (trial.memory_mb, figure(trial.memory_mb)),
        ]
        own = (c.words for c in run.caveats if c.trial == trial.trial and standing == "front")
        rows.append(
            TrialRow(trial, standing, insights.reasons.get(trial.trial, ""), cells, tuple(own))
        )
    return rows
