"""The page's words and figures: its answers, the winner beside the baseline, and the trials."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from autotune.report.text import burst_words, change, figure, percentiles, worst_slice_words
from autotune.study.insights import Insights
from autotune.study.words import Percentiles, Run, Trial

BOUNDED = {"client": "the load generator", "budget": "the budget"}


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
    if miss := run.nearest_miss:
        nearest = f"trial {miss.trial}", f"{miss.config}: {miss.reason}."
        return [
            Answer("deploy", "What should I deploy?", "Nothing yet", "No config meets the study."),
            Answer("nearest", "What came closest?", nearest[0].capitalize(), nearest[1]),
            Answer(
                "relax", "What would change that?", "Relax the study", f"You could {miss.relax}."
            ),
        ]
    if not run.front:
        return [
            Answer("deploy", "What should I deploy?", "Not known yet", f"The run is {run.status}.")
        ]
    winner = run.front[0]

    def bearing(topic: str) -> int:
        return len(_warnings(run, topic, None) + _warnings(run, topic, winner.trial))

    label, _, knobs = str(winner.config).partition(", ")
    if winner.config.members:
        label, knobs = f"{len(winner.config.parts)} models", str(winner.config)
    elif run.baseline and run.baseline.config.label == label:  # the knobs are then the news
        label, knobs = knobs.capitalize(), f"{label}, as given"
    label, knobs = (label, knobs) if winner.trial else ("The model as it is", str(winner.config))
    return [
        Answer("deploy", "What should I deploy?", label, f"Trial {winner.trial}: {knobs}."),
        Answer("gain", "What do I gain?", *_gain(winner, run.baseline)),
        Answer("quality", "What does it cost in quality?", *_loss(winner), bearing("quality")),
        Answer("sure", "How sure is that?", *_certainty(winner), bearing("throughput")),
    ]


def _gain(winner: Trial, baseline: Trial | None) -> tuple[str, str]:
    rate, before = winner.throughput_rps or 0, baseline and baseline.throughput_rps
    if not winner.trial:
        return "Nothing", f"It carries {figure(rate)} requests/s, and no other config did better."
    if not before:
        return f"{figure(rate)} requests/s", "The model as given does not meet the study."
    words = f"{figure(rate)} requests/s, against {figure(before)} for the model as given."
    return (
        f"{rate / before:.{1 if rate > 1.5 * before else 2}f}\N{MULTIPLICATION SIGN} the traffic",
        words,
    )


def _loss(winner: Trial) -> tuple[str, str]:
    found = winner.quality
    if found.delta is None or found.interval is None:
        return "Not checked", "The study has no evaluation set."
    low, high = map(change, found.interval)
    words = (
        f"95% interval {low} to {high} on {found.rows:,} rows, with {found.max_drop:.2g} allowed"
    )
    if found.interval == (0, 0):
        words = f"It gives the baseline's answers on all {found.rows:,} rows"
    headline = f"{change(found.delta)} {found.metric}" if found.delta else "No change"
    return headline, f"{words}: {found.verdict}."


def _certainty(winner: Trial) -> tuple[str, str]:
    probe = next((p for p in winner.probes[::-1] if p.latency_ms == winner.latency_ms), None)
    low, high = winner.limit_interval_rps or (None, None)
    held = f"It held on a fresh schedule of {probe.requests:,} requests. " if probe else ""
    if cause := BOUNDED.get(winner.limited_by or ""):
        headline = "Not proven" if probe and not probe.proven else "A lower bound"
        return headline, f"{held}The limit was hidden by {cause}."
    span = " to ".join(dict.fromkeys(map(figure, (low, high))))
    return "Confirmed", f"{held}Its limit is about {span} requests/s."


def _number(value: float | None, unit: str, detail: str = "") -> Cell | None:
    return None if value is None else Cell(f"{figure(value)} {unit}", detail)


def _spread(found: Percentiles | None, rps: float | None) -> Cell | None:
    return Cell(f"{percentiles(found)} ms", f"at {figure(rps)} requests/s") if found else None


def _throughput(trial: Trial) -> Cell | None:
    low, high = trial.limit_interval_rps or (None, None)
    limit = "limit " + " to ".join(dict.fromkeys(map(figure, (low, high)))) if low else ""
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
        ("cold", "Cold start"): lambda t: _number(t.cold_start_s, "s"),
        ("burst", "After a burst"): lambda t: Cell(burst_words(t.burst)) if t.burst else None,
    }
    rows = []
    for (key, name), make in makers.items():
        cells = {trial.trial: make(trial) for trial in sides(run).values()}
        if key in ALWAYS or any(cells.values()):
            filled = [
                replace(cell or Cell("", "not measured"), warnings=_warnings(run, key, number))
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
    run, rows = insights.run, []
    rest = (trial for trial in insights.trials if trial.trial in insights.reasons)
    for trial in (
        *run.front,
        *sorted(rest, key=lambda t: (t.trial > 0, not t.feasible, -(t.limit_rps or 0))),
    ):
        standing = "winner" if run.front and trial is run.front[0] else "front"
        if trial.trial in insights.reasons:
            standing = "dominated" if trial.feasible else "infeasible"
        delta, p99 = trial.quality.delta, trial.latency_ms.p99 if trial.latency_ms else None
        cells = [(value, figure(value)) for value in (trial.throughput_rps, trial.limit_rps, p99)]
        cells += [
            (delta, "-" if delta is None else change(delta)),
            (trial.memory_mb, figure(trial.memory_mb)),
        ]
        own = (c.words for c in run.caveats if c.trial == trial.trial and standing == "front")
        rows.append(
            TrialRow(trial, standing, insights.reasons.get(trial.trial, ""), cells, tuple(own))
        )
    return rows
