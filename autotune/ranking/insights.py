"""Why each trial lost, which knobs mattered, and what else the measurements plainly show.

A search that aims at the front makes few trials, and no sample of its space. So a knob's effect is
read from pairs of trials, and not from a fitted model of importance.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from autotune.ranking.comparison import LEAST_RATE_NOISE
from autotune.ranking.pareto import covers, dominates, point_of
from autotune.records.insights import Effect
from autotune.records.run import Run
from autotune.records.trial import Trial


def reasons(run: Run, trials: Sequence[Trial]) -> dict[int, str]:
    headroom = run.conditions.measurement.get("headroom", 0)
    front = {trial.trial: point_of(trial, headroom) for trial in run.front}

    def why(trial: Trial) -> str:
        if not trial.feasible:
            return str(trial.reason)
        if run.status != "finished":
            return f"{trial.status}, in a run that has not finished"
        own = point_of(trial, headroom)
        for words, beats in (
            ("dominated by", dominates),
            ("no better, beyond noise, than", covers),
        ):
            for number in (n for n, rival in front.items() if beats(rival, own, run.objectives)):
                return f"{words} trial {number}"
        return "not confirmed: its lead was within the machine's drift, or the time ran out"

    return {trial.trial: why(trial) for trial in trials if trial.trial not in front}


def _knobs(trial: Trial) -> dict[str, Any]:
    """Threads follow the instances, unless the study sweeps them."""
    return {
        f"{name}: {knob}".removeprefix(": "): value
        for name, part in trial.config.parts.items()
        if part.backend != "ensemble" or part.settings
        for knob, value in {
            "variant": part.label,
            "batch size": part.batch_words,
            "queue delay": part.queue_delay_us,
            "instances": part.instance_count,
            **part.settings,
        }.items()
    }


def effects(trials: Sequence[Trial]) -> list[Effect]:
    """For each knob, the two trials that differ in it alone and whose limits are farthest apart,
    with the baseline's value if there are such. Knobs that never changed alone share one effect."""
    known = sorted((t for t in trials if t.limit_rps), key=lambda trial: -(trial.limit_rps or 0))
    knobs, found = {trial.trial: _knobs(trial) for trial in known}, []
    given = _knobs(trials[0]) if trials else {}

    def effect(names: Sequence[str], worse: Trial, better: Trial) -> Effect:
        low, high = (
            ", ".join(_value_words(n, knobs[t.trial].get(n)) for n in names)
            for t in (worse, better)
        )
        return Effect(", ".join(names), worse, better, (low, high), len(names) == 1)

    for knob in dict.fromkeys(name for own in knobs.values() for name in own):
        lines: dict[object, dict[Any, Trial]] = {}
        for trial in known:
            rest = frozenset(pair for pair in knobs[trial.trial].items() if pair[0] != knob)
            lines.setdefault(rest, {}).setdefault(knobs[trial.trial].get(knob), trial)
        pairs = []
        for line in (line for line in lines.values() if len(line) > 1):
            best, *_, worst = line.values()
            own = line.get(given.get(knob), best)
            pairs.append(
                (given.get(knob) in line, effect([knob], worst if own is best else own, best))
            )
        found += [max(pairs, key=lambda pair: (pair[0], pair[1].factor))[1]] if pairs else []
    if known and 0 in knobs:
        top, alone = knobs[known[0].trial], {each.knob for each in found}
        moved = [name for name in top | given if top.get(name) != given.get(name)]
        found += [effect(moved, trials[0], known[0])] if set(moved) - alone else []
    return sorted(found, key=lambda each: -each.factor)


def _value_words(knob: str, value: object) -> str:
    return "as given" if value is None else f"{value} us" if knob.endswith("delay") else str(value)


def findings(run: Run, trials: Sequence[Trial], found: Sequence[Effect]) -> Iterator[str]:
    noise = 1 + max(LEAST_RATE_NOISE, 2 * (run.drift or 0))
    for effect in (effect for effect in found if effect.alone):
        (low, high), knob = effect.values, effect.knob
        pair = f"trials {effect.worse.trial} and {effect.better.trial}"
        more = [_knobs(trial).get(knob) for trial in (effect.worse, effect.better)]
        gain = f"by {effect.factor - 1:.0%}" if effect.factor < 2 else f"{effect.factor:.1f} times"
        if effect.factor > noise:
            yield f"Changing {knob} from {low} to {high} raised the limit {gain} ({pair})."
        elif knob.endswith("instances"):
            what = (
                "A second instance"
                if set(more) == {1, 2}
                else f"Going between {low} and {high} instances"
            )
            of = f" of {knob.partition(':')[0]}" if ":" in knob else ""
            yield f"{what}{of} gained nothing beyond noise ({pair})."
        else:
            yield f"Between {low} and {high}, {knob} made no difference beyond noise ({pair})."
    for label in dict.fromkeys(t.config.label for t in trials if t.failure == "quality"):
        yield f"{label} failed on quality, and was not tried further."
    for trial in [t for t in trials if t.failure == "batching"][:1]:
        yield f"Trial {trial.trial} answers rightly alone, and wrongly when requests are batched."
    for winner in run.front[:1]:
        yield from _of_the_winner(winner, run.pick)


def _of_the_winner(winner: Trial, pick: str) -> Iterator[str]:
    if not winner.trial:
        yield f"The model as given is the winner: nothing that was tried beat it by {pick}."
    if winner.limited_by == "client":
        yield "The load generator was the limit, so the server may carry more than is shown."
    if winner.limited_by == "budget":
        yield "The budget ended before the winner's limit was pinned down, and it may be higher."
    if winner.bottleneck:
        yield f"The bottleneck is {winner.bottleneck}: requests queue longest there at the limit."
    most, formed = winner.config.batch_rows, {} if winner.config.members else winner.batch_sizes
    if most > 1 and formed:
        mean = sum(size * count for size, count in formed.items()) / sum(formed.values())
        full = formed.get(most, 0) / sum(formed.values())
        yield f"The winner's batches averaged {mean:.1f} of {most} rows, and {full:.0%} were full."
    if split := winner.latency_split_ms:
        places = {"waiting in the queue": split.queue, "in the model": split.compute}
        places["outside the queue and the model"] = split.other
        place, total = max(places, key=places.__getitem__), sum(places.values())
        if total:
            yield f"Its requests spend {places[place] / total:.0%} of their time {place}."
