"""The Pareto front and its order. Neither depends on the order of the trials."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from autotune.records import Config, Trial
from autotune.records.objectives import OBJECTIVES

TIE_BREAKS = ("quality", "memory")


@dataclass(frozen=True)
class Point:
    """A config's value on each objective, signed so that more is better, with each one's noise."""

    config: Config
    values: dict[str, float]
    noise: dict[str, float]
    doubtful: bool  # its quality verdict is inconclusive


def point_of(trial: Trial, headroom: float) -> Point:
    """Return a trial's values on all objectives. Until it is confirmed, its throughput is taken
    to be its limit less the headroom, which is the rate that confirmation will try first."""
    rps = trial.throughput_rps or (trial.limit_rps or 0) * (1 - headroom)
    quality, rps_per_device, values = trial.quality, rps / trial.config.devices, {}
    for name, row in OBJECTIVES.items():
        unmeasured = row.unmeasured if trial.probes else 0  # before any probe, assume the best
        values[name] = rps_per_device if row.by_rate else -(row.read(trial) or unmeasured)
    values |= {"throughput": rps, "quality": quality.gain}
    noise = {name: abs(values[name]) * row.noise for name, row in OBJECTIVES.items()}
    low, high = quality.interval or (0.0, 0.0)
    # The noise in quality is one standard error, and never less than fp32 rounding.
    noise["quality"] = (high - low) / 4 + 1e-6 * abs(quality.score or 0)
    return Point(trial.config, values, noise, quality.verdict == "inconclusive")


def dominates(first: Point, second: Point, objectives: Sequence[str]) -> bool:
    gaps = [first.values[name] - second.values[name] for name in objectives]
    return min(gaps) >= 0 and max(gaps) > 0


def ties_or_beats(first: Point, second: Point, objective: str) -> bool:
    noise = max(first.noise[objective], second.noise[objective])
    if objective == "quality" and first.doubtful and not second.doubtful:
        noise = 0  # or an inconclusive score's wide interval would let it tie with one that passed
    return first.values[objective] >= second.values[objective] - noise


def covers(first: Point, second: Point, objectives: Sequence[str]) -> bool:
    """Say whether the first point ties or beats the second on every objective, within noise."""
    return all(ties_or_beats(first, second, name) for name in objectives)


def rate_to_beat(newcomer: Point, measured: Sequence[Point], objectives: Sequence[str]) -> float:
    """Return the throughput that a new config must exceed to join the measured ones' front."""
    rates = {name for name in objectives if OBJECTIVES[name].by_rate}
    others = [name for name in objectives if name not in rates]
    rivals = [p for p in measured if covers(p, newcomer, others)]
    if rates - {"throughput"}:  # these count for each device
        rivals = [p for p in rivals if p.config.devices <= newcomer.config.devices]
    if rivals and not rates:
        return math.inf
    return max((p.values["throughput"] + p.noise["throughput"] for p in rivals), default=0.0)


def _winner(points: list[Point], pick: str) -> Point:
    """Return the best point by `pick`. Ties within noise go to the next objective in turn."""
    for name in dict.fromkeys((pick, "throughput", *TIE_BREAKS)):
        best = max(points, key=lambda p: (p.values[name], p.config.id))
        points = [p for p in points if ties_or_beats(p, best, name)]
    return min(points, key=lambda p: (_instances(p.config), -p.values[pick], p.config.id))


def _instances(config: Config) -> int:
    return sum(part.instance_count for part in config.parts.values())


def front_trials(
    trials: Sequence[Trial], objectives: Sequence[str], pick: str, headroom: float
) -> list[Trial]:
    """Return the Pareto front of the feasible trials, best first by `pick`. A trial is left out
    if it is no better, beyond noise, than one before it."""
    feasible = {trial.config: trial for trial in trials if trial.feasible}
    points = [point_of(trial, headroom) for trial in feasible.values()]
    left = [p for p in points if not any(dominates(other, p, objectives) for other in points)]
    kept: list[Point] = []
    while left:
        best = _winner(left, pick)
        left.remove(best)
        if not any(covers(earlier, best, objectives) for earlier in kept):
            kept.append(best)
    return [feasible[point.config] for point in kept]
