"""Prepares the page's tables: the winner beside the baseline, the knobs, and the trials."""

from collections.abc import Sequence
from dataclasses import dataclass

from autotune.ranking.concerns import Concern, counted
from autotune.ranking.insights import Clarity, clarity
from autotune.records import BASELINE, DEPLOYED, Effect, Insights, Percentiles, Run, Trial
from autotune.report import text
from autotune.report.answers import fleet, sized_rps
from autotune.report.quality import sample_words, worst_slice_words
from autotune.report.text import change, figure, score_figure
from autotune.study.target import observed_ms

UNMEASURED = {"cost": "set server.price_per_hour to see it", "soak": "only the winner has one"}
ALWAYS_SHOWN = ("throughput", "latency", "quality", "memory", "cost")
TOPIC_OF_ANSWER = {"deploy": "config", "evidence": "throughput"}


@dataclass(frozen=True)
class Cell:
    words: str
    detail: str = ""


@dataclass(frozen=True)
class Row:
    key: str
    name: str
    cells: list[Cell]


def sides(run: Run) -> dict[str, Trial]:
    """Return the distinct trials to show side by side: winner, baseline and deployed model."""
    found = {"winner": run.front[0]} if run.front else {}
    if run.baseline and not (run.front and run.front[0].is_baseline):
        found["baseline"] = run.baseline
    if run.deployed and run.deployed.trial == DEPLOYED:
        found["deployed"] = run.deployed
    return found


def warnings_on(key: str, trials: Sequence[Trial], found: Sequence[Concern]) -> list[int]:
    """Return the numbers, from 1, of the warnings that bear on these trials' answer or row."""
    about = {(TOPIC_OF_ANSWER.get(key, key), n) for n in (None, *(t.trial for t in trials))}
    return [
        number
        for number, concern in enumerate(found, 1)
        if any((caveat.topic, caveat.trial) in about for caveat in concern.caveats)
    ]


def _number(value: float | None, unit: str, detail: str = "") -> Cell | None:
    return None if value is None else Cell(f"{figure(value)} {unit}", detail)


def _quality(trial: Trial) -> Cell | None:
    found = trial.quality
    if found.score is None or found.interval is None:
        return None
    low, high = map(change, found.interval)
    details = [f"{name} {score_figure(other.score)}" for name, other in found.report.items()]
    if not trial.is_baseline:
        delta = f"{change(found.delta or 0)} (95% interval {low} to {high}): {found.worst_verdict}"
        details = [delta, *details, *sample_words(found)]
    return Cell(f"{found.metric} {score_figure(found.score)}", "; ".join(details))


def _expected(trial: Trial) -> Cell | None:
    if not (load := trial.expected_load):
        return None
    detail = f"at {load.rps:g} requests/s, shared among {counted(load.replicas, 'replica')}"
    return Cell(text.expected_latency(load), detail)


def _fleet(run: Run, trial: Trial) -> dict[tuple[str, str], Cell | None]:
    """Return a trial's cells for the replicas that a load takes, and for their cost."""
    if not run.front:
        return {}
    rps, _ = sized_rps(run)
    needed = fleet(run, trial, rps)
    devices = f"of {trial.config.devices} GPUs each" if trial.config.devices > 1 else ""
    load = f"{rps:,.10g} requests/s"
    cells = {
        ("replicas", f"Replicas for {load}"): Cell(f"{needed.replicas:,}", devices),
        ("month", f"Cost of a month at {load}"): _number(needed.cost, ""),
    }
    return {name: cell if trial.throughput_rps else None for name, cell in cells.items()}


def _cells(run: Run, trial: Trial) -> dict[tuple[str, str], Cell | None]:
    """Return a trial's cell for each row, by the row's key and name. None means not measured."""
    rps, shared = trial.throughput_rps, run.conditions.workload["shared_with"]

    def spread(found: Percentiles | None) -> Cell | None:
        return Cell(f"{text.percentiles(found)} ms", "at its own throughput") if found else None

    others = {name: spread(trial.others_latency_ms.get(name)) for name in shared}
    margin = f"with a safety margin of {text.margin_share(trial):.0%}" if rps else trial.reason
    tokens = text.token_words(trial.tokens) if trial.tokens else ""
    worst, token_cost = worst_slice_words(trial.quality), trial.cost_per_million_tokens
    device = "on the GPU" if trial.config.uses_gpu else ""
    priced = f"for a million requests, at {run.conditions.hardware['price_per_hour']} an hour"
    return {
        ("config", "Config"): Cell(str(trial.config)),
        ("throughput", "Throughput at the target"): _number(rps, "requests/s", margin or ""),
        **_fleet(run, trial),
        ("soak", "Long test (soak)"): Cell(soaked) if (soaked := text.soak_words(trial)) else None,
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
    """Return the rows of the table that sets the winner beside the baseline."""
    columns, rows = {trial.trial: _cells(run, trial) for trial in sides(run).values()}, []
    for key, name in next(iter(columns.values()), {}):
        cells = {number: column[key, name] for number, column in columns.items()}
        if key in ALWAYS_SHOWN or any(cells.values()):
            blank = Cell("", UNMEASURED.get(key, "not measured"))
            rows.append(Row(key, name, [cell or blank for cell in cells.values()]))
    return rows


@dataclass(frozen=True)
class KnobRow:
    effect: Effect
    clarity: Clarity
    width: float  # of its bar, in percent; only a clear effect has one


def knob_rows(insights: Insights) -> list[KnobRow]:
    """Return a row for each knob's effect, with those that are beyond noise first."""
    judged = [(effect, clarity(effect, insights.run.drift)) for effect in insights.effects]
    widest = max([0.5, *(effect.factor - 1 for effect, verdict in judged if verdict == "clear")])
    rows = [
        KnobRow(e, verdict, round(1 + 99 * (e.factor - 1) / widest, 1)) for e, verdict in judged
    ]
    return sorted(rows, key=lambda row: row.clarity != "clear")


@dataclass(frozen=True)
class TrialRow:
    trial: Trial
    standing: str
    reason: str
    cells: list[tuple[float | None, str]]  # each figure, to sort by and to show


def trial_rows(insights: Insights) -> list[TrialRow]:
    """Return a row for each trial: the front in order, the baseline, then the rest by speed."""
    run, rows, bound = insights.run, [], text.headline_bound(insights.run)
    rest = [trial for trial in insights.trials if trial.trial in insights.reasons]
    rest.sort(key=lambda t: (t.trial > BASELINE, not t.feasible, -(text.speed_rps(t, run) or 0)))
    for trial in (*run.front, *rest):
        standing = "winner" if run.front and trial is run.front[0] else "front"
        if trial.trial in insights.reasons:
            standing = "dominated" if trial.feasible else "infeasible"
        tail, delta, memory = observed_ms(trial, bound), trial.quality.delta, trial.memory_mb
        cells = [(text.speed_rps(trial, run), text.speed_figure(trial, run)), (tail, figure(tail))]
        cells += [(delta, change(delta)), (memory, figure(memory))]
        reason = insights.explanation.rivals.get(trial.trial, "")
        rows.append(TrialRow(trial, standing, reason, cells))
    return rows
