"""Whether one confirmed config is better than another, beyond noise; and so for two runs."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from autotune.ranking.pareto import BY_RATE, NOISE, TIE_BREAKS
from autotune.records.changes import Change, Comparison, Difference, Outcome
from autotune.records.run import Conditions, Run
from autotune.records.trial import Trial

LEAST_RATE_NOISE = 0.05
# Runs compare when these match. The rest of their conditions is what a comparison judges.
MUST_MATCH = ("workload", "hardware", "evaluation")
INCIDENTAL = {
    "hardware": ("gpu.uuid", "price_per_hour"),
    "workload": ("inputs",),
    "evaluation": ("set", "calibration_hash"),
    "measurement": ("duration", "headroom", "launch", "generator"),
}


def _value(trial: Trial, objective: str) -> float | None:
    return {
        "quality": trial.quality.score,
        "memory": trial.memory_mb,
        "latency": trial.idle_latency_ms,
        "energy": trial.gpu.joules_per_request if trial.gpu else None,
    }.get(objective, trial.throughput_rps)


def difference(new: Trial, old: Trial, objective: str, drift: float) -> Difference:
    objective = "throughput" if objective in BY_RATE else objective
    now, before = _value(new, objective), _value(old, objective)
    if now is None or before is None:
        return Difference(
            objective=objective, before=before, now=now, noise=None, outcome="unknown"
        )
    if objective == "quality":
        widths = [(t.quality.interval or (0.0, 0.0)) for t in (new, old)]
        noise = math.hypot(*((high - low) / 2 for low, high in widths)) + 1e-6 * abs(before)
        gain = (now - before) * (1 if new.quality.higher_is_better else -1)
    elif objective == "throughput":
        widths = [(t.limit_interval_rps or (0.0, 0.0)) for t in (new, old)]
        spread = math.hypot(*((high - low) / 2 for low, high in widths))
        noise, gain = max(before * max(LEAST_RATE_NOISE, 2 * drift), spread), now - before
        # A confirmation steps down on an unlucky schedule, so the limits must agree.
        limits = (new.limit_rps or now) - (old.limit_rps or before)
        gain = min(gain, limits, key=abs) * (gain * limits > 0)
    else:
        noise, gain = before * NOISE[objective], before - now
    outcome: Outcome = "same" if abs(gain) <= noise else "better" if gain > 0 else "worse"
    return Difference(objective=objective, before=before, now=now, noise=noise, outcome=outcome)


def deciding(new: Trial, old: Trial, run: Run) -> Difference | None:
    """The first that is beyond noise, in the order that names a run's winner."""
    order = [name for name in (run.pick, "throughput", *TIE_BREAKS) if name in run.objectives]
    found = (difference(new, old, name, run.drift or 0) for name in order)
    return next((each for each in found if each.outcome in ("better", "worse")), None)


def is_too_lossy(quality: Difference, bar: float) -> bool:
    return quality.outcome == "worse" and abs((quality.now or 0) - (quality.before or 0)) > bar


def changed_conditions(now: Conditions, before: Conditions) -> list[Change]:
    changes = []
    for part, values in now:
        ours, theirs = dict(_flat(values)), dict(_flat(getattr(before, part)))
        changes += [
            Change(
                key=f"{part}.{key}",
                before=theirs.get(key),
                now=ours.get(key),
                comparable=part not in MUST_MATCH,
            )
            for key in ours | theirs
            if ours.get(key) != theirs.get(key) and key not in INCIDENTAL.get(part, ())
        ]
    return changes


def changes_between(now: Run, before: Run) -> list[Change]:
    """List what changed in the conditions, the baseline, and the rules that choose a winner."""
    ours, theirs = _rules(now), _rules(before)
    return changed_conditions(now.conditions, before.conditions) + [
        Change(key=key, before=theirs.get(key), now=ours.get(key), comparable=True)
        for key in ours | theirs
        if ours.get(key) != theirs.get(key)
    ]


def _rules(run: Run) -> dict[str, Any]:
    bar = (run.spec.get("quality") or {}).get("max_drop")
    shown = bar and (f"{bar['amount'] * 100:g}%" if bar["relative"] else bar["amount"])
    limits = _flat(run.spec.get("constraints") or {}, "constraints.")
    baseline = run.baseline and str(run.baseline.config)
    return {"baseline": baseline, "pick": run.pick, "quality.max_drop": shown, **dict(limits)}


def _flat(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        yield from (
            _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]
        )


def compare_runs(now: Run, before: Run) -> Comparison:
    changes, differences = changes_between(now, before), []
    outcome: Outcome = "better" if now.front else "worse" if before.front else "same"
    if now.front and before.front:
        new, old, drift = now.front[0], before.front[0], max(now.drift or 0, before.drift or 0)
        names = dict.fromkeys(
            "throughput" if n in BY_RATE else n for n in (now.pick, *now.objectives, "quality")
        )
        differences = [difference(new, old, name, drift) for name in names]
        outcome = _outcome(differences, new.quality.max_drop or 0)
    return Comparison(
        run=now,
        against=before,
        outcome=outcome if all(change.comparable for change in changes) else "unknown",
        differences=differences,
        changes=changes,
    )


def _outcome(differences: Sequence[Difference], bar: float) -> Outcome:
    """By the pick. A loss of quality counts too, once it is more than a study would allow."""
    quality = next(each for each in differences if each.objective == "quality")
    if is_too_lossy(quality, bar):
        return "worse"
    return "same" if differences[0].outcome == "unknown" else differences[0].outcome
