"""Says whether one confirmed config, or one run, is better than another beyond noise."""

import math
from collections.abc import Iterator
from typing import Any

from autotune.ranking.pareto import TIE_BREAKS
from autotune.records import SEARCH, Change, Comparison, Difference, Run, Trial
from autotune.records.changes import Outcome
from autotune.records.objectives import OBJECTIVES

# Two runs can be compared only if these match. Other changes are what a comparison judges.
MUST_MATCH = ("workload", "hardware", "evaluation")
# Changes in these are not reported.
INCIDENTAL = {
    *("hardware.gpu.uuid", "hardware.price_per_hour", "workload.inputs"),
    *("evaluation.set", "evaluation.calibration_hash"),
    *(f"measurement.{key}" for key in ("duration", "headroom", "launch", "generator")),
}


def _compared_as(objective: str) -> str:
    return "throughput" if OBJECTIVES[objective].by_rate else objective


def _joint_margin(*intervals: tuple[float, float] | None) -> float:
    """Return the margin of error of a difference, given the intervals of its two terms."""
    return math.hypot(*((high - low) / 2 for low, high in filter(None, intervals)))


def difference(new: Trial, old: Trial, objective: str, drift: float) -> Difference:
    """Compare two trials on one objective: better, worse, the same within noise, or unknown."""
    name = _compared_as(objective)
    now, before = OBJECTIVES[name].read(new), OBJECTIVES[name].read(old)
    if now is None or before is None:
        return Difference(objective=name, before=before, now=now, noise=None, outcome="unknown")
    if name == "quality":
        noise = _joint_margin(new.quality.interval, old.quality.interval) + 1e-6 * abs(before)
        gain = now - before if new.quality.higher_is_better else before - now
    elif name == "throughput":
        margin = _joint_margin(new.limit_interval_rps, old.limit_interval_rps)
        noise, gain = (
            max(before * max(SEARCH.least_rate_noise_share, 2 * drift), margin),
            now - before,
        )
        # An unlucky schedule lowers a confirmed rate, so a change counts only if the limits agree.
        limit_gain = (new.limit_rps or now) - (old.limit_rps or before)
        gain = min(gain, limit_gain, key=abs) if gain * limit_gain > 0 else 0
    else:
        noise, gain = before * OBJECTIVES[name].noise, before - now
    outcome: Outcome = "same" if abs(gain) <= noise else "better" if gain > 0 else "worse"
    return Difference(objective=name, before=before, now=now, noise=noise, outcome=outcome)


def deciding(new: Trial, old: Trial, run: Run) -> Difference | None:
    """Return two trials' first difference beyond noise, in the order that picks the winner."""
    order = [name for name in (run.pick, "throughput", *TIE_BREAKS) if name in run.objectives]
    found = (difference(new, old, name, run.drift or 0) for name in order)
    return next((each for each in found if each.outcome in ("better", "worse")), None)


def is_too_lossy(quality: Difference, bar: float) -> bool:
    return quality.outcome == "worse" and abs((quality.now or 0) - (quality.before or 0)) > bar


def changes_between(now: Run, before: Run) -> list[Change]:
    """List what changed in the conditions, the baseline, and the rules that choose a winner."""
    ours, theirs = _compared_facts(now), _compared_facts(before)
    changes = []
    for part in ours:
        for key in ours[part] | theirs[part]:
            new, old = ours[part].get(key), theirs[part].get(key)
            if new != old and key not in INCIDENTAL:
                changes += [Change(key=key, before=old, now=new, comparable=part not in MUST_MATCH)]
    return changes


def _compared_facts(run: Run) -> dict[str, dict[str, Any]]:
    """Return each part of a run's conditions, and its rules for winning, under dotted keys."""
    drop = (run.spec.get("quality") or {}).get("max_drop")
    shown = drop and (f"{drop['amount'] * 100:g}%" if drop["relative"] else drop["amount"])
    baseline = run.baseline and str(run.baseline.config)
    rules = {"baseline": baseline, "pick": run.pick, "quality.max_drop": shown}
    rules |= _flat(run.spec.get("constraints") or {}, "constraints")
    return {part: dict(_flat(values, part)) for part, values in run.conditions} | {"rules": rules}


def _flat(values: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        path = f"{prefix}.{key}"
        yield from _flat(value, path) if isinstance(value, dict) else [(path, value)]


def compare_runs(now: Run, before: Run) -> Comparison:
    """Compare two runs' winners. The outcome follows the later run's `pick` objective, unless
    quality has dropped by more than the study allows, which makes it "worse"."""
    changes, found = changes_between(now, before), {}
    outcome: Outcome = "better" if now.front else "worse" if before.front else "same"
    if now.front and before.front:
        new, old, drift = now.front[0], before.front[0], max(now.drift or 0, before.drift or 0)
        names = map(_compared_as, (now.pick, *now.objectives, "quality"))
        found = {name: difference(new, old, name, drift) for name in names}
        outcome = found[_compared_as(now.pick)].outcome
        if is_too_lossy(found["quality"], new.quality.max_drop or 0):
            outcome = "worse"
        elif outcome == "unknown":
            outcome = "same"
    if not all(change.comparable for change in changes):
        outcome = "unknown"
    differences = tuple(found.values())
    return Comparison(
        run=now, against=before, outcome=outcome, differences=differences, changes=changes
    )
