"""Says whether one confirmed config, or one run, is better than another beyond noise."""

import math
from collections.abc import Iterator
from typing import Any

from autotune.ranking.faults import fell_short
from autotune.ranking.gains import gain
from autotune.ranking.pareto import TIE_BREAKS
from autotune.records import DEPLOYED, SEARCH, Change, Comparison, Difference, Gain, Run, Trial
from autotune.records.changes import Outcome
from autotune.records.objectives import OBJECTIVES

ITSELF = Gain(ratio=1, interval=(1, 1), rounds=0)
# A change of this share matters, so one that noise could hide is not called "no change".
TELLING_SHARE = 0.15
# Two runs can be compared only if these match. Other changes are what a comparison judges.
MUST_MATCH = ("workload", "hardware", "evaluation")
# Changes in these are not reported.
INCIDENTAL = {
    *("hardware.gpu.uuid", "hardware.price_per_hour", "workload.inputs"),
    *("evaluation.set", "evaluation.calibration_hash", "evaluation.corpus.set"),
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
        lead = now - before if new.quality.higher_is_better else before - now
    elif name == "throughput":
        margin = _joint_margin(new.limit_interval_rps, old.limit_interval_rps)
        noise = max(before * max(SEARCH.least_rate_noise_share, 2 * drift), margin)
        # An unlucky schedule lowers a confirmed rate, so a change counts only if the limits agree.
        leads = now - before, (new.limit_rps or now) - (old.limit_rps or before)
        lead = min(leads, key=abs) if math.prod(leads) > 0 else 0
        if fell_short(new) != fell_short(old):  # but a fault that comes or goes is no bad luck
            lead = now - before
    else:
        noise, lead = before * OBJECTIVES[name].noise, before - now
    outcome: Outcome = "same" if abs(lead) <= noise else "better" if lead > 0 else "worse"
    return Difference(objective=name, before=before, now=now, noise=noise, outcome=outcome)


def _by_ratio(found: Difference, ratio: Gain) -> Difference:
    """Judge a difference in throughput by a ratio: its whole interval must lie to one side of 1."""
    (low, high), least = ratio.interval, 1 + SEARCH.least_rate_noise_share
    is_better, is_worse = low > 1 and ratio.ratio > least, high < 1 and ratio.ratio < 1 / least
    outcome = "better" if is_better else "worse" if is_worse and not ratio.at_least else "same"
    noise = (found.before or 0) * max(least - 1, ratio.ratio / low - 1)
    return found.but(outcome=outcome, gain=ratio, noise=noise)


def _flagged(found: Difference, max_drop: float | None) -> Difference:
    """Mark a difference as too noisy if it is within noise, yet it or the noise is large enough to
    matter. For quality, that is a change of more than the study allows."""
    if found.outcome != "same" or found.before is None or found.now is None:
        return found
    moved = abs(found.now - found.before)
    if found.objective == "quality":
        return found.but(too_noisy=moved > (max_drop or 0) + 1e-6 * abs(found.before))
    return found.but(too_noisy=max(moved, found.noise or 0) > TELLING_SHARE * found.before)


def rate_difference(new: Trial, old: Trial, run: Run) -> Difference:
    """Compare the throughputs of two trials of one run, by their ratio if measured in turns."""
    found, ratio = difference(new, old, "throughput", run.drift or 0), gain(new, old, run.drift)
    return _flagged(_by_ratio(found, ratio) if ratio and ratio.rounds else found, None)


def deciding(new: Trial, old: Trial, run: Run) -> Difference | None:
    """Return the first difference beyond noise between two trials of one run, in the order that
    picks the winner. Their rates are judged by their ratio, if they were measured in turns."""
    for name in (n for n in (run.pick, "throughput", *TIE_BREAKS) if n in run.objectives):
        found = difference(new, old, name, run.drift or 0)
        if found.objective == "throughput":
            found = rate_difference(new, old, run)
            if found.outcome == "better" and (found.now or 0) < (found.before or 0):
                continue  # a higher limit is no use until a higher rate has been proven
        if found.outcome in ("better", "worse"):
            return found
    return None


def _over_export(run: Run, export: tuple[int, int]) -> tuple[Gain | None, Gain | None]:
    """Return two gains over an exported trial, where a run had both sides at one time: that of its
    winner, and that of its own config with the export's knobs."""
    served = run.deployed if run.deployed_from == export else None
    gains = run.gains if served else None
    winner, twin = (
        found if found and found.rounds and not found.at_least else None
        for found in (gains and gains.over_deployed, gains and gains.twin_over_deployed)
    )
    # The run's own trials that have the export's very files.
    own = {export[1]} if export[0] == run.run else set()
    own |= {served.trial} if served and served.trial != DEPLOYED else set()
    return ITSELF if run.front[0].trial in own else winner, ITSELF if own else twin


def _divided(first: Gain, second: Gain) -> Gain:
    ratio = first.ratio / second.ratio
    margin = math.hypot(*(math.log(each.interval[1] / each.ratio) for each in (first, second)))
    interval = round(ratio / math.exp(margin), 3), round(ratio * math.exp(margin), 3)
    return Gain(ratio=round(ratio, 3), interval=interval, rounds=first.rounds)


def _between_runs(found: Difference, now: Run, before: Run) -> Difference:
    """Judge a difference in two runs' throughputs again. Where both winners were set against one
    deployed model, those ratios decide, since the machine's speed on each night cancels in them."""
    drift, export = max(now.drift or 0, before.drift or 0), now.deployed_from
    if fell_short(now.front[0]) or fell_short(before.front[0]):
        return found
    # Other software would slow the deployed model too, and hide in the ratio.
    if not export or now.conditions.software != before.conditions.software:
        return found
    (ours, twin), (theirs, twin_before) = _over_export(now, export), _over_export(before, export)
    if not (ours and theirs):
        return found
    ratio = (quotient := _divided(ours, theirs)).ratio
    judged = _by_ratio(found, quotient)
    # A ratio between like configs is known more closely. A fall in it stands, unless the winner is
    # shown to make up for it.
    if judged.outcome == "same" and twin and twin_before:
        by_twin = _by_ratio(found, fall := _divided(twin, twin_before))
        if by_twin.outcome == "worse" and quotient.interval[0] < fall.ratio:
            judged = by_twin
    # So would a change in what the model depends on, so a fall that no drift explains still counts.
    moved = math.log((now.front[0].limit_rps or 1) / (before.front[0].limit_rps or 1) / ratio)
    most = 3 * SEARCH.least_rate_noise_share + SEARCH.machine_deviations * drift
    return found if found.outcome == "worse" and moved < -most else judged


def is_too_lossy(quality: Difference, bar: float) -> bool:
    return quality.outcome == "worse" and abs((quality.now or 0) - (quality.before or 0)) > bar


def may_have_fallen(found: Difference, winner: Trial) -> bool:
    """Say whether a difference that is too noisy to tell is, at face value, a loss that matters."""
    lead = (found.now or 0) - (found.before or 0)
    if found.objective == "quality":
        return (lead < 0) == winner.quality.higher_is_better
    loss = -lead if found.objective == "throughput" else lead
    return loss > TELLING_SHARE * (found.before or 0)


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
    rules["target.max_error_rate"] = (run.spec.get("target") or {}).get("max_error_rate")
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
        if "throughput" in found:
            found["throughput"] = _between_runs(found["throughput"], now, before)
        found = {name: _flagged(each, new.quality.max_drop) for name, each in found.items()}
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
