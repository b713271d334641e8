"""Says why each trial lost, which knobs mattered, and what else the measurements plainly show.

The search makes few trials, all aimed at the front, so they are no fair sample of the space. A
knob's effect is therefore read from pairs of trials, and not from a fitted model of importance.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

from autotune.ranking.concerns import listed
from autotune.ranking.gains import gain
from autotune.ranking.pareto import covers, dominates, point_of
from autotune.records import BASELINE, MAIN, SEARCH, Effect, Run, Trial

Clarity = Literal["clear", "no difference", "too noisy to tell"]
NEGLIGIBLE_FACTOR = 1.15  # a knob made no difference if even noise could not hide more than this


def reasons(run: Run, trials: Sequence[Trial]) -> dict[int, str]:
    """Return, by trial number, the reason why each trial off the front was left off it."""
    headroom = run.conditions.measurement.get("headroom", 0)
    front = {trial.trial: point_of(trial, headroom) for trial in run.front}
    tests = {"beaten by": dominates, "not clearly better than": covers}

    def why(trial: Trial) -> str:
        if not trial.feasible:
            return str(trial.reason)
        if run.status != "finished":
            return f"{trial.status}, in a run that has not finished"
        own = point_of(trial, headroom)
        for words, beats in tests.items():
            for number, rival in front.items():
                if beats(rival, own, run.objectives):
                    return f"{words} trial {number}"
        if trial.status == "confirmed" and not trial.is_soaked and any(t.soak for t in run.front):
            return "it had only a short test, which cannot overrule the winner's long one"
        return "not confirmed, since any lead of its own was within noise, or the time ran out"

    return {trial.trial: why(trial) for trial in trials if trial.trial not in front}


def _knobs(trial: Trial) -> dict[str, Any]:
    """Return a trial's knobs by name."""
    found: dict[str, Any] = {}
    for name, part in trial.config.parts.items():
        own: dict[str, Any] = {"variant": part.label, "batch size": part.batch_words}
        own |= {"queue delay": part.queue_delay_us, "instances": part.instance_count}
        own |= {"threads": part.threads_per_instance} if part.threads_per_instance else {}
        if part.executes or part.settings:
            prefix = "" if name == MAIN else f"{name}: "
            found |= {prefix + knob: value for knob, value in (own | part.settings).items()}
    return found


def effects(trials: Sequence[Trial]) -> list[Effect]:
    """Return each knob's effect, largest first: the widest gap in limit between two trials that
    differ in that knob alone, preferably two that ran side by side, and then where one has the
    baseline's value. Knobs that never changed alone share one effect, from the baseline to the
    fastest trial."""
    known = sorted((t for t in trials if t.limit_rps), key=lambda trial: -(trial.limit_rps or 0))
    knobs, found = {trial.trial: _knobs(trial) for trial in known}, []
    given = _knobs(trials[0]) if trials else {}

    def effect(names: Sequence[str], worse: Trial, better: Trial) -> Effect:
        sides = knobs[worse.trial], knobs[better.trial]
        low, high = (", ".join(_value_words(n, side.get(n)) for n in names) for side in sides)
        return Effect(", ".join(names), worse, better, (low, high), len(names) == 1)

    for knob in dict.fromkeys(name for own in knobs.values() for name in own):
        lines: dict[object, dict[Any, Trial]] = {}  # trials that differ in this knob alone
        free = (knob, knob.replace("instances", "threads"))  # instances share the cores out
        for trial in known:
            rest = frozenset(pair for pair in knobs[trial.trial].items() if pair[0] not in free)
            lines.setdefault(rest, {}).setdefault(knobs[trial.trial].get(knob), trial)
        pairs = []
        for line in (line for line in lines.values() if len(line) > 1):
            best, *_, worst = line.values()
            own = line.get(given.get(knob), best)
            worse = worst if own is best else own
            rank = bool(best.visits and worse.visits), given.get(knob) in line
            pairs.append((rank, effect([knob], worse, best)))
        if pairs:
            found.append(max(pairs, key=lambda pair: (pair[0], pair[1].factor))[1])
    if BASELINE in knobs:
        top, alone = knobs[known[0].trial], {each.knob for each in found}
        moved = [name for name in top | given if top.get(name) != given.get(name)]
        if set(moved) - alone:
            found.append(effect(moved, trials[0], known[0]))
    return sorted(found, key=lambda each: -each.factor)


def _value_words(knob: str, value: object) -> str:
    return "as given" if value is None else f"{value} us" if knob.endswith("delay") else str(value)


def clarity(effect: Effect, drift: float | None) -> Clarity:
    """Say whether a knob's effect is beyond noise, is surely small, or could be either. The noise
    is that of the gain between its two trials, so that the two never disagree."""
    noise = 1 + max(SEARCH.least_rate_noise_share, 2 * (drift or 0))
    found = gain(effect.better, effect.worse, drift)
    low, high = found.interval if found else (effect.factor / noise, effect.factor * noise)
    if low > 1 and effect.factor > 1 + SEARCH.least_rate_noise_share:
        return "clear"
    return "no difference" if high <= NEGLIGIBLE_FACTOR else "too noisy to tell"


def findings(run: Run, trials: Sequence[Trial], found: Sequence[Effect]) -> Iterator[str]:
    """Yield a sentence for each thing that the trials show about the knobs and the winner."""
    unclear = []
    for effect in (effect for effect in found if effect.alone):
        (low, high), knob, verdict = effect.values, effect.knob, clarity(effect, run.drift)
        pair = f"trials {effect.worse.trial} and {effect.better.trial}"
        if verdict == "clear":
            more = f"{effect.factor:.2f}x the traffic"
            yield f"Changing {knob} from {low} to {high} gave {more} ({pair})."
        elif verdict == "too noisy to tell":
            unclear.append(knob)
        elif knob.endswith("instances"):
            between = f"Going between {low} and {high} instances"
            what = "A second instance" if {low, high} == {"1", "2"} else between
            of = f" of {knob.partition(':')[0]}" if ":" in knob else ""
            yield f"{what}{of} gained nothing ({pair})."
        else:
            yield f"Between {low} and {high}, {knob} made no difference ({pair})."
    if unclear:
        yield f"The measurements are too noisy to tell the effect of {listed(unclear, 'or')}."
    for label in dict.fromkeys(t.config.label for t in trials if t.failure == "quality"):
        yield f"{label} failed on quality, and was not tried further."
    if trial := next((t for t in trials if t.failure == "batching"), None):
        yield f"Trial {trial.trial} answers rightly alone, and wrongly when requests are batched."
    if run.front:
        yield from _winner_findings(run.front[0], run.pick)


def _winner_findings(winner: Trial, pick: str) -> Iterator[str]:
    if winner.is_baseline:
        yield f"The model as given is the winner: nothing that was tried beat it by {pick}."
    if winner.limited_by == "client":
        yield "The load generator was the limit, so the server may carry more than is shown."
    if winner.limited_by == "budget":
        yield "The time ran out before a higher rate was tried, so the winner may carry more."
    if winner.bottleneck:
        yield f"The bottleneck is {winner.bottleneck}: requests queue longest there at the limit."
    most, formed = winner.config.batch_rows, winner.batch_sizes
    if most > 1 and formed and not winner.config.members:
        mean = sum(size * count for size, count in formed.items()) / sum(formed.values())
        full = formed.get(most, 0) / sum(formed.values())
        held = f"The winner's batches held {mean:.1f} rows on average, of the {most} allowed"
        yield f"{held}, and {full:.0%} were full."
    if split := winner.latency_split_ms:
        places = {"waiting in the queue": split.queue, "in the model": split.compute}
        places["outside the queue and the model"] = split.other
        place, total = max(places, key=places.__getitem__), sum(places.values())
        if total:
            yield f"Its requests spend {places[place] / total:.0%} of their time {place}."
