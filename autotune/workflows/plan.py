"""autotune plan: the config, replicas and cost for a target and a load, from a stored run."""

import json
import math
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import ValidationError

from autotune.data.trace import Trace, read_trace
from autotune.errors import BadInput, NothingMeetsStudy, suggest
from autotune.load.schedule import Pattern
from autotune.measure.sizing import fewest_to_prove
from autotune.model.files import sha256
from autotune.ops.home import Home
from autotune.ops.study_file import UNKNOWN, study_arguments, yaml_value
from autotune.ranking.estimates import Estimator
from autotune.ranking.pareto import front_trials
from autotune.ranking.replicas import HOUR_S, demand_of, option_of
from autotune.records import DEPLOYED, MEASURE, Run, Trial
from autotune.records.sizing import Demand, Option, Sizing
from autotune.report.text import figure, target_words
from autotune.report.traffic import span_words
from autotune.study.spec import MOST_RPS
from autotune.study.target import Bound, Target

BOUND_KEYS = [key for key in Target.model_fields if key.endswith("_ms")]
MOST_PRICE, MOST_DAYS = 1e9, 400
BURSTIER_FACTOR = 1.2  # a trace is taken to be burstier than the run's traffic beyond this
CONFIRM_S = 60
NO_FILE = f"the study's file is not in this folder: put its path in place of {UNKNOWN}"


@dataclass(frozen=True)
class Question:
    """What the user asks. Whatever is left out is as the run had it."""

    p99: str | None = None
    bounds: Sequence[str] = ()  # each is KEY=MS
    rate: float | None = None
    trace: Path | None = None
    column: str | None = None
    price: float | None = None
    spare: int = 0


def plan(study: str, home: Home, number: int | None, asked: Question) -> Sizing:
    with home.store() as store:
        run = store.find(study, number)
        trials = store.trials(run)
    if run.status != "finished":
        fix = "run the study again to finish it, or leave --run out"
        raise BadInput(f"--run {run.run}", f"it is {run.status}, and has no result yet", fix)
    return plan_for(run, trials, asked, home.flags)


def plan_for(
    run: Run, trials: Sequence[Trial], asked: Question, flags: Sequence[str] = ()
) -> Sizing:
    """Answer a question from a finished run. `flags` tell a command where its store is."""
    _check(asked)
    target, own_trace = _target(run, asked), _own_trace(run)
    trace = read_trace(asked.trace, asked.column, "--trace", "--column") if asked.trace else None
    estimator = _estimator(run, target, own_trace, trace)
    if not (asked.trace or asked.rate) and _is_the_load(run, own_trace):
        trace = own_trace
    demand = _demand(run, asked, trace)
    price = asked.price or run.conditions.hardware.get("price_per_hour")
    # The front's own records are the last word: they have its gains and its soak.
    trials = list(({t.trial: t for t in trials} | {t.trial: t for t in run.front}).values())
    front = _front(run, trials, estimator)
    if front and estimator.expected and not estimator.follows_bursts(front[0]):
        estimator = replace(estimator, expected=None)
        front = _front(run, trials, estimator)
    retune = [*_study_command(run, target, "run"), *_arrivals(asked, estimator), *flags]
    if not front:
        raise _nothing_meets(run, trials, target, retune)
    baseline = next(trial for trial in trials if trial.is_baseline)
    best, base, *others = (
        option_of(trial, estimator.throughput(trial), demand, asked.spare, price)
        for trial in (front[0], baseline, *(t for t in front[1:] if not t.is_baseline))
    )
    chosen = ["--run", str(run.run), "--trial", str(best.trial)]
    confirm: list[str] = []
    if best.throughput and best.throughput.is_estimate:
        confirm = [*_study_command(run, target, "measure"), *_arrivals(asked, estimator), *chosen]
        confirm += [*_probe_flags(best.throughput.rps, target), *flags]
    names = ["--", run.study] if run.study.startswith("-") else [run.study]
    return Sizing(
        run=run,
        target={bound.key: bound.ms for bound in target.bounds},
        demand=demand,
        price_per_hour=price,
        spare=asked.spare,
        best=best,
        baseline=base,
        others=tuple(others),
        confirm=tuple(confirm),
        retune=tuple(retune if confirm else ()),
        export=()
        if run.is_of_an_endpoint
        else ("export", *chosen, *flags, *names, "model_repository"),
        warnings=(
            *_on_traffic(run, trace, own_trace, estimator, asked),
            *_on_choice(run, best, trials, estimator),
            *([NO_FILE] if UNKNOWN in confirm else []),
        ),
    )


def _check(asked: Question) -> None:
    if asked.rate is not None and not 0 < asked.rate <= MOST_RPS:
        fix = f"give requests a second, above 0 and up to {MOST_RPS:,}"
        raise BadInput("--rate", f"{asked.rate:g} is not a rate", fix)
    if asked.price is not None and not 0 < asked.price <= MOST_PRICE:
        fix = "give what one device costs for an hour, as in --price 1.20"
        raise BadInput("--price", f"{asked.price:g} is not a price", fix)
    if asked.column is not None and not asked.trace:
        raise BadInput("--column", "it names a column of a trace", "add --trace FILE")


def _target(run: Run, asked: Question) -> Target:
    """Return the run's target, with the bounds that the user sets or removes."""
    values = dict(run.conditions.workload["target"])
    changes = [(f"--target {each}", each) for each in asked.bounds]
    changes += [("--p99", f"p99_ms={asked.p99 or '?'}")] if asked.p99 is not None else []
    for place, change in changes:
        name, equals, ms = change.partition("=")
        key = name.strip().lower().removeprefix("target.").removesuffix("_ms") + "_ms"
        if not equals:
            raise BadInput(place, "this is not KEY=MS", "write it like --target ttft_p99_ms=500")
        if key not in BOUND_KEYS:
            raise BadInput(place, f"'{name}' is not a bound", suggest(name, BOUND_KEYS))
        if not ms.strip():
            values.pop(key, None)
            continue
        try:
            values[key] = Target.model_validate({key: ms}).bounds[0].ms
        except ValidationError:
            fix = "give milliseconds above 0 and up to an hour, such as 50, 0.5 or 2s"
            raise BadInput(place, f"'{ms}' is not a latency", fix) from None
    if not values:
        raise BadInput("--target", "no bound is left", "add one, as in --target p95_ms=50")
    return Target.model_validate(values)


def _workload(run: Run, key: str) -> dict[str, str]:
    return dict(run.spec.get("workload", {}).get(key) or {})


def _own_trace(run: Run) -> Trace | None:
    """Read the trace of the run's study, if it had one and the file is still as it was."""
    arrivals = _workload(run, "arrivals")
    with suppress(BadInput, OSError):
        path = Path(arrivals.get("trace") or "")
        if path.is_file() and sha256(path) == run.conditions.workload.get("trace_hash"):
            return read_trace(path, arrivals.get("column"), "workload.arrivals.trace")
    return None


def _expected_rps(run: Run) -> float | None:
    rps: float | None = run.spec.get("workload", {}).get("expected_rps")
    return rps


def _is_the_load(run: Run, trace: Trace | None) -> bool:
    """Say whether the study's own trace is the load to size for. One of requests may be there for
    its shape alone, and `expected_rps` goes before either."""
    if trace is None or trace.gaps is not None:
        return False
    return math.isclose(
        _expected_rps(run) or trace.traffic.peak_rps, trace.traffic.peak_rps, rel_tol=1e-4
    )


def _demand(run: Run, asked: Question, trace: Trace | None) -> Demand | None:
    if trace:
        if trace.traffic.span_s > MOST_DAYS * 24 * HOUR_S:
            cause = f"it spans {span_words(trace.traffic.span_s)}, and the most is {MOST_DAYS} days"
            fix = "remove any row with a stray time; or give the column's unit, as in time_ms"
            raise BadInput(trace.traffic.file, cause, fix)
        source = trace.traffic.file + (", scaled to --rate" if asked.rate else "")
        return demand_of(trace, asked.rate, source)
    if rps := asked.rate or _expected_rps(run):
        source = "--rate" if asked.rate else "workload.expected_rps"
        return Demand(peak_rps=rps, mean_rps=rps, source=source)
    return None


def _bounds(run: Run, target: Target) -> tuple[Bound, ...]:
    """List a target's bounds, and those of the models that share the device."""
    shared = run.conditions.workload.get("shared_with") or {}
    return target.bounds + tuple(
        replace(bound, model=name)
        for name, other in shared.items()
        for bound in Target.model_validate(other["target"]).bounds
    )


def _burstiness(run: Run, own_trace: Trace | None) -> float:
    if own_trace and own_trace.traffic.burstiness is not None:
        return own_trace.traffic.burstiness
    return float(_workload(run, "arrivals").get("burstiness", 1))


def _is_burstier(run: Run, own_trace: Trace | None, trace: Trace | None) -> bool:
    if trace is None:
        return False
    burstiness = 1 if trace.traffic.burstiness is None else trace.traffic.burstiness
    return burstiness > BURSTIER_FACTOR * max(0.1, _burstiness(run, own_trace))


def _estimator(run: Run, target: Target, own_trace: Trace | None, trace: Trace | None) -> Estimator:
    own = Target.model_validate(run.conditions.workload["target"])
    under = Pattern(_burstiness(run, None), own_trace.gaps if own_trace else None)
    expected = (
        Pattern(trace=trace.steady_gaps) if trace and _is_burstier(run, own_trace, trace) else None
    )
    return Estimator(run, _bounds(run, own), _bounds(run, target), under, expected)


def _front(run: Run, trials: Sequence[Trial], estimator: Estimator) -> list[Trial]:
    """Return the front at the target that is asked for, as the run would have ranked it."""
    if estimator.is_as_measured:
        return list(run.front)
    # The best of many short trials is flattered, so one off the front counts at its worst.
    proven, tried = {trial.trial for trial in run.front}, [t for t in trials if t.trial != DEPLOYED]
    rates = {t.trial: estimator.rps(t, at_worst=t.trial not in proven) for t in tried}
    if not any(rates.values()):
        rates = {trial.trial: estimator.rps(trial) for trial in tried}
    anew = [
        t.but(status="measured", throughput_rps=rates[t.trial]) for t in tried if rates[t.trial]
    ]
    by_number = {trial.trial: trial for trial in trials}
    return [by_number[each.trial] for each in front_trials(anew, run.objectives, run.pick, 0)]


def _study_command(run: Run, target: Target, command: str) -> list[str]:
    """Return the start of a command that takes the run's study, with this target."""
    bounds = {key: getattr(target, key) for key in BOUND_KEYS}
    spec = run.spec | {"target": run.spec.get("target", {}) | bounds}
    ignored = ("budget.", "quality.metric=") if command == "measure" else ()
    arguments = study_arguments(run.but(spec=spec), ignored)
    if arguments == [UNKNOWN]:
        own = run.conditions.workload["target"]
        changed = (f"target.{k}={yaml_value(ms)}" for k, ms in bounds.items() if ms != own.get(k))
        arguments += [word for each in changed for word in ("--set", each)]
    return [command, *arguments]


def _arrivals(asked: Question, estimator: Estimator) -> list[str]:
    if not (asked.trace and estimator.expected):
        return []
    keys = {"trace": str(asked.trace.absolute())} | (
        {"column": asked.column} if asked.column else {}
    )
    return ["--set", f"workload.arrivals={json.dumps(keys)}"]


def _probe_flags(rps: float, target: Target) -> list[str]:
    seconds = max(CONFIRM_S, math.ceil(fewest_to_prove(target) / rps))
    seconds = min(seconds, math.floor(MEASURE.most_requests / rps))
    return ["--rate", f"{rps:g}", "--seconds", str(seconds)]


def _nothing_meets(
    run: Run, trials: Sequence[Trial], target: Target, retune: Sequence[str]
) -> Exception:
    sound = [trial for trial in trials if trial.failure in (None, "target")]
    probes = [probe for trial in sound for probe in trial.probes]
    for bound in target.bounds if probes else ():
        if not any(getattr(probe, f"{bound.measure}_ms") for probe in probes):
            cause = f"run {run.run} has no {bound.measure}, which only a streamed answer has"
            return BadInput(f"--target {bound.key}", cause, "bound p50_ms to p99_ms instead")
    words = target_words({bound.key: bound.ms for bound in target.bounds})
    cause = f"no config that run {run.run} measured is expected to meet {words}"
    if lone := min(filter(None, (trial.idle_latency_ms for trial in sound)), default=None):
        cause += f"; the quickest answers a lone request in {figure(lone)} ms"
    fix = f"loosen the target, or search at this one: {shlex.join(['autotune', *retune])}"
    return NothingMeetsStudy(run.study, cause, fix)


def _on_traffic(
    run: Run, trace: Trace | None, own: Trace | None, estimator: Estimator, asked: Question
) -> Iterator[str]:
    was_replayed = str(run.conditions.workload["arrivals"]).startswith("trace")
    if was_replayed and not own and not estimator.is_as_measured:
        yield "the run's trace has changed or gone, so the estimate takes its traffic for Poisson"
    if trace is None:
        return
    traffic = trace.traffic
    yield from trace.notes
    if not trace.has_unit:
        name = f"{traffic.column or 'time'}_ms"
        words = f"the times in {traffic.file} are taken for seconds"
        yield f"{words}: if they are not, put the unit in the column's name, as in {name}"
    if traffic.span_s < 23 * HOUR_S:
        words = f"{traffic.file} covers {span_words(traffic.span_s)}, and may miss the day's peak"
        yield f"{words}: give a day or a week of traffic"
    if _is_burstier(run, own, trace) and not estimator.expected:
        words = f"{traffic.file} is burstier than the run's traffic, so this is too few replicas"
        yield f"{words}: run the study with it as workload.arrivals.trace"


def _on_choice(
    run: Run, best: Option, trials: Sequence[Trial], estimator: Estimator
) -> Iterator[str]:
    if best.quality_verdict != "pass":
        yield f"the quality of trial {best.trial} is {best.quality_verdict}: see 'autotune front'"
    if best.throughput and best.throughput.at_least:
        yield f"the throughput of trial {best.trial} is a lower bound, so fewer replicas may do"
    if best.trial not in (proven := {trial.trial for trial in run.front}):
        words = (
            f"trial {best.trial} is not on the run's front, so it was neither compared nor soaked"
        )
        yield f"{words}: run the study at this target before you deploy it"
    if best.throughput and best.throughput.range_rps:
        rates = {
            t.trial: estimator.rps(t) or 0 for t in trials if t.trial not in (*proven, DEPLOYED)
        }
        number = max(rates, key=rates.__getitem__, default=best.trial)
        if rates.get(number, 0) > best.throughput.range_rps[1]:
            words = f"trial {number} may carry more, about {figure(rates[number])} requests/s"
            yield f"{words}, but had only short probes: run the study at this target to tell"
    untold = [t for t in trials if t.failure == "target" and estimator.rps(t) is None]
    if untold:
        words = f"{len(untold)} config(s) were too slow for the run's target to be put under load"
        yield f"{words}, and are left out: run the study at this target to try them"
