"""Says, from a run's stored trials and decisions, why it chose as it did."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from autotune.ranking.concerns import counted
from autotune.ranking.faults import fault_words, fell_short, is_faulty
from autotune.ranking.gains import gain
from autotune.ranking.insights import reasons
from autotune.ranking.pareto import TIE_BREAKS, point_of, ties_or_beats
from autotune.records import SEARCH, Decision, Explanation, Run, Trial
from autotune.records.objectives import OBJECTIVES

SKIPS = ("left_out", "too_slow", "ruled_out", "too_large", "cannot_fit")
# Why a config was tried. Its forecast is left out, or it would be one more speed for that config.
WHY_TRIED = {
    "opening": "It was one of the search's starting points.",
    "forecast": "The search tried it because earlier trials suggested that it would do well.",
    "forecast_test": "The search tried it to check its own forecast.",
    "reference": "The search tried it to learn what serving knobs alone can gain.",
    "rebuilt": "It is the leading engine, built again for its own batch size.",
}


def explain(run: Run, trials: Sequence[Trial], decisions: Sequence[Decision]) -> Explanation:
    winner = run.front[0] if run.front else None
    limited_by, limit = what_limits(winner, trials) if winner else (None, None)
    off_front, rivals = reasons(run, trials), {}
    for trial in trials:
        standing = off_front.get(
            trial.trial, "it is on the front, for its lead on another objective"
        )
        faults = [words for words in fault_words(trial).values() if words not in standing]
        if winner and trial.feasible and trial.trial != winner.trial and run.status == "finished":
            why = [_why_behind(trial, winner, run), standing, *(faults if trial.soak else ())]
            rivals[trial.trial] = "; ".join(why)
        elif trial.trial in off_front:
            rivals[trial.trial] = "; ".join([standing, *faults])
    skipped = list(dict.fromkeys(_skip_words(each) for each in decisions if each.code in SKIPS))
    skipped += [f"no room in budget.{run.stopped_by} for {config}" for config in run.untried]
    return Explanation(
        winner=tuple(_why_it_won(winner, run, decisions)) if winner else (),
        limited_by=limited_by,
        limit=limit,
        rivals=rivals,
        skipped=skipped,
    )


def _skip_words(skip: Decision) -> str:
    """Word a decision to skip configs, with a forecast as a share and not as a rate."""
    best, bar = skip.figures.get("optimistic_rps"), skip.figures.get("rate_to_beat")
    if skip.code != "too_slow" or not (best and bar):
        return str(skip)
    skipped = f"skip {counted(int(skip.figures['count'] or 0), 'config')} of one variant"
    share = f"at most {float(best) / float(bar):.0%} of the speed needed to join the front"
    return f"{skipped}: the best ({skip.figures['config']}) was forecast to reach {share}"


def _why_it_won(winner: Trial, run: Run, decisions: Sequence[Decision]) -> Iterator[str]:
    yield f"Of the configs that met the study, it is the best by {run.pick}."
    own = (d for d in decisions if d.trial == winner.trial and d.code in WHY_TRIED)
    if chosen := next(own, None):
        yield WHY_TRIED[chosen.code]
    yield from (f"The run chose to {each}." for each in decisions if each.code == "warm_start")
    if rounds := len(winner.visits):
        yield f"It took turns with its rivals for {counted(rounds, 'round')}."
    if winner.is_soaked and (soak := winner.soak):
        rates = counted(soak.attempts - 1, "higher rate")
        retried = f", after it could not prove {rates}" if soak.attempts > 1 else ""
        yield f"It then held its throughput in a long test, the soak{retried}."
    yield from (f"{words[0].upper()}{words[1:]}." for words in fault_words(winner).values())


def what_limits(trial: Trial, trials: Sequence[Trial]) -> tuple[Any, str | None]:
    """Return what keeps a trial from carrying more, as a word and as a sentence."""
    limit = trial.limit_rps or 0
    if is_faulty(trial) or fell_short(trial):
        words = "; ".join(fault_words(trial).values()) or "it missed the target at higher rates"
        return "soak", f"Short tests promised more, but {words}."
    if trial.limited_by == "client":
        return "client", "The load generator lagged first, so the server may carry more."
    for other in trials:
        if other.failure == "constraint" and (other.limit_rps or 0) > limit:
            return "memory", f"Trial {other.trial} carries more, but {other.reason}."
    if not (limit and trial.speed and trial.speed.readings_rps):
        return None, None
    # A short closed loop understates a pipeline, which takes time to fill.
    speed = max(fmean(trial.speed.readings_rps), *(p.achieved_rps for p in trial.probes))
    if trial.limited_by == "budget" and all(probe.met_target for probe in trial.probes):
        return "budget", "The time ran out before any rate missed the target, so it may carry more."
    where = f", in {trial.bottleneck}" if trial.bottleneck else ""
    share = f"at {limit / speed:.0%} of" if limit < 0.99 * speed else "only at"
    words = f"It starts to miss the target {share} its top speed{where}"
    if limit >= SEARCH.compute_bound_share * speed:
        return "compute", f"{words}, so only a faster variant or device would carry much more."
    return "queueing", f"{words}, as bursts wait too long. A looser target would let it carry more."


def _why_behind(trial: Trial, winner: Trial, run: Run) -> str:
    """Name the first objective, in the order that picks a winner, on which a trial is behind."""
    headroom = run.conditions.measurement.get("headroom", 0)
    ours, theirs = point_of(trial, headroom), point_of(winner, headroom)
    for name in dict.fromkeys((run.pick, "throughput", *TIE_BREAKS)):
        if ties_or_beats(ours, theirs, name):
            continue
        row, share = OBJECTIVES[name], gain(trial, winner, run.drift)
        if row.by_rate and share:
            low, high = share.interval
            if not share.rounds:
                return f"in a brief test it carried about {share.ratio:.0%} of the winner's rate"
            interval = f"95% interval {low:.0%} to {high:.0%}"
            carried = f"it carries {share.ratio:.0%} of the winner's rate ({interval})"
            return f"without safety margins, {carried}"
        figures = f"{abs(ours.values[name]):.4g} against {abs(theirs.values[name]):.4g}"
        if name == "quality":
            figures = f"{trial.quality.score or 0:.4f} against {winner.quality.score or 0:.4f}"
        return f"it is behind the winner on {name}: {figures} {row.unit}".strip()
    return "it is not clearly behind the winner"
