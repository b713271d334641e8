"""Gathers a run's warnings by their cause, so that each thing to do is said once."""

from collections.abc import Sequence
from dataclasses import dataclass

from autotune.records import BASELINE, Caveat, Run

TITLES = {
    "time": "the run was short of time",
    "rows": "there are too few rows to judge quality",
    "client": "the load generator was short of CPU",
    "gpu": "the GPU was disturbed",
}
TOPIC_ORDER = ("quality", "throughput", "memory", "gain", "config")  # the gravest first


@dataclass(frozen=True)
class Concern:
    """One cause for doubt, with all that it led to and the one thing to do about it."""

    title: str
    effects: tuple[str, ...] = ()  # empty where the title says it all
    fix: str | None = None
    caveats: tuple[Caveat, ...] = ()

    def __str__(self) -> str:
        effects = f": {'; '.join(self.effects)}" if self.effects else ""
        return f"{self.title}{effects}" + (f". Fix: {self.fix}" if self.fix else "")


def concerns(run: Run) -> list[Concern]:
    """Return a run's warnings, gathered by cause. Those of an unfinished run stay as they are."""
    if not run.caveats:
        return [Concern(words) for words in run.warnings]
    groups: dict[object, list[Caveat]] = {}
    for caveat in sorted(run.caveats, key=_gravity):
        groups.setdefault(caveat.cause or (caveat.words, caveat.fix), []).append(caveat)
    winner, found = run.front[0].trial if run.front else None, []
    for group in groups.values():
        effects, fix = _effects(group, winner), group[0].fix
        if len(effects) == 1:
            found.append(Concern(effects[0], (), fix, tuple(group)))
        else:
            found.append(Concern(TITLES[str(group[0].cause)], effects, fix, tuple(group)))
    return found


def _gravity(caveat: Caveat) -> int:
    return TOPIC_ORDER.index(caveat.topic) if caveat.topic in TOPIC_ORDER else len(TOPIC_ORDER)


def _effects(group: Sequence[Caveat], winner: int | None) -> tuple[str, ...]:
    """Word each warning of a group. One that several trials share is said once, for them all."""
    trials: dict[str, list[int]] = {}
    for caveat in group:
        trials.setdefault(caveat.words, []).extend([] if caveat.trial is None else [caveat.trial])
    return tuple(_subject(numbers, winner) + words for words, numbers in trials.items())


def _subject(numbers: Sequence[int], winner: int | None) -> str:
    if not numbers:
        return ""
    first, *others = (_trial_name(number, winner) for number in numbers)
    return f"{first}, like {listed(others)}: " if others else f"{first}: "


def _trial_name(number: int, winner: int | None) -> str:
    if number == BASELINE:
        return "the baseline"
    return f"the winner (trial {number})" if number == winner else f"trial {number}"


def listed(names: Sequence[str], last: str = "and") -> str:
    """Join names as a sentence does: "a, b and c"."""
    return f" {last} ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, in the plural unless the count is 1."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
