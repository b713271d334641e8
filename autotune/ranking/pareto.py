"""The front and its order. Neither depends on the order of the trials."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from autotune.records.config import Config
from autotune.records.quality import Quality
from autotune.records.trial import Trial

# Differences within these shares are noise.
NOISE = {"throughput": 0.03, "memory": 0.05, "latency": 0.1, "energy": 0.05, "cost": 0.03}
# At one price for the device, the cost of a request falls as throughput rises.
BY_RATE = {"throughput", "cost"}
UNKNOWN_JOULES = 1e9  # worse than any that was measured
TIE_BREAKS = ("quality", "memory")


@dataclass(frozen=True)
class Point:
    """A config's value on each objective, signed so that more is better, and the noise in it."""

    config: Config
    values: dict[str, float]
    noise: dict[str, float]
    doubtful: bool  # its quality verdict is inconclusive


def point(
    config: Config,
    rps: float,
    quality: Quality,
    memory_mb: float,
    latency_ms: float,
    joules: float = 0,
) -> Point:
    values = {"throughput": rps, "cost": rps / config.devices}
    values |= {"memory": -memory_mb, "latency": -latency_ms, "energy": -joules}
    noise = {name: abs(value) * NOISE[name] for name, value in values.items()}
    low, high = quality.interval or (0.0, 0.0)
    # One standard error, and never less than fp32 rounding.
    noise["quality"] = (high - low) / 4 + 1e-6 * abs(quality.score or 0)
    return Point(
        config, values | {"quality": quality.gain}, noise, quality.verdict == "inconclusive"
    )


def point_of(trial: Trial, headroom: float) -> Point:
    """Until a trial is confirmed, its throughput is the one that confirmation will try first."""
    rps = trial.throughput_rps or (trial.limit_rps or 0) * (1 - headroom)
    memory, latency = trial.memory_mb or 0, trial.idle_latency_ms or 0
    return point(trial.config, rps, trial.quality, memory, latency, joules_of(trial))


def joules_of(trial: Trial) -> float:
    """Before its first probe, the best that could happen."""
    return (trial.gpu and trial.gpu.joules_per_request) or UNKNOWN_JOULES * bool(trial.probes)


def dominates(first: Point, second: Point, objectives: Sequence[str]) -> bool:
    gaps = [first.values[name] - second.values[name] for name in objectives]
    return min(gaps) >= 0 and max(gaps) > 0


def ties_or_beats(first: Point, second: Point, objective: str) -> bool:
    noise = max(first.noise[objective], second.noise[objective])
    if objective == "quality" and first.doubtful and not second.doubtful:
        noise = 0  # its noise is what makes it doubtful, and must not also be its excuse
    return first.values[objective] >= second.values[objective] - noise


def covers(first: Point, second: Point, objectives: Sequence[str]) -> bool:
    """Whether all that the second has over the first is noise."""
    return all(ties_or_beats(first, second, name) for name in objectives)


def rate_to_beat(newcomer: Point, measured: Sequence[Point], objectives: Sequence[str]) -> float:
    """The throughput up to which some measured config covers the newcomer."""
    others = [name for name in objectives if name not in BY_RATE]
    rivals = [p for p in measured if covers(p, newcomer, others)]
    if "cost" in objectives:
        rivals = [p for p in rivals if p.config.devices <= newcomer.config.devices]
    if rivals and not BY_RATE & set(objectives):
        return math.inf
    return max((p.values["throughput"] + p.noise["throughput"] for p in rivals), default=0.0)


def pareto_front(points: Sequence[Point], objectives: Sequence[str], pick: str) -> list[Point]:
    """The exact front in the winner's order, less each config that an earlier one covers."""
    left = [p for p in points if not any(dominates(other, p, objectives) for other in points)]
    kept: list[Point] = []
    while left:
        best = _first(left, pick)
        left.remove(best)
        if not any(covers(earlier, best, objectives) for earlier in kept):
            kept.append(best)
    return kept


def _first(points: list[Point], pick: str) -> Point:
    for name in dict.fromkeys((pick, "throughput", *TIE_BREAKS)):
        best = max(points, key=lambda p: (p.values[name], p.config.id))
        points = [p for p in points if ties_or_beats(p, best, name)]
    return min(points, key=lambda p: (_instances(p.config), -p.values[pick], p.config.id))


def _instances(config: Config) -> int:
    return sum(part.instance_count for part in config.parts.values())


def front_trials(
    trials: Sequence[Trial], objectives: Sequence[str], pick: str, headroom: float
) -> list[Trial]:
    feasible = {trial.config: trial for trial in trials if trial.feasible}
    points = [point_of(trial, headroom) for trial in feasible.values()]
    return [feasible[p.config] for p in pareto_front(points, objectives, pick)]
