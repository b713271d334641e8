"""Finds the trial that came closest, and what to relax, when no config meets the study."""

import math
from collections.abc import Sequence

from autotune.records import MAIN, NearestMiss, Trial
from autotune.study.spec import Study


def nearest_miss(trials: Sequence[Trial], study: Study) -> NearestMiss:
    gaps = {trial.trial: _gap(trial, study) for trial in trials}
    trial = min(trials, key=lambda trial: gaps[trial.trial][0])
    relax = gaps[trial.trial][1]
    lossy = [t for t in trials if t.failure == "quality" and t.quality.delta is not None]
    lossy = [trial for trial in lossy if not trial.quality.cause]  # the bar is not what stops those
    if lossy and trial.failure != "quality":
        best = max(lossy, key=lambda trial: trial.quality.gain)
        part = best.quality.slices.get(best.quality.deciding_slice or "")
        drop = 1.1 * (abs(part.delta or 0) if part else -best.quality.gain)
        relax += f"; or raise quality.max_drop to {drop:.2g}, to let {best.config.label} be tried"
    reason = trial.reason or ""
    return NearestMiss(trial=trial.trial, config=trial.config, reason=reason, relax=relax)


def _gap(trial: Trial, study: Study) -> tuple[float, str]:
    """Return the factor by which a trial missed the study, and the change that would let it in."""
    if trial.failure == "constraint":
        for key, most_mb in study.constraints:
            if most_mb and (used := getattr(trial, key) or 0) > most_mb:
                return used / most_mb, f"raise constraints.{key} to {math.ceil(used * 1.05)}"
    if trial.soak and trial.soak.decay_per_minute:  # any target would fail in the end
        return math.inf, "mend the model, which slows with age"
    if trial.failure == "errors" and trial.error_rate and (most := study.target.max_error_rate):
        return (
            trial.error_rate / most,
            f"raise target.max_error_rate to {1.5 * trial.error_rate:.2g}",
        )
    if trial.failure == "target" and trial.soak and (stalls := trial.soak.stalls):
        words = f"mend the model, which stalls, or allow it {stalls.longest_ms:,.0f} ms more"
        return 1 + stalls.longest_ms / study.goal.watched.ms, words
    if trial.missed_ms:
        name, best = next(iter(trial.missed_ms.items()))
        model, _, key = name.rpartition(".")
        bound = next(b.ms for b in study.goal.bounds if (b.model, b.key) == (model, key))
        place = "" if model == MAIN else f"shared_with.{model}."
        best = max(best, bound)
        enough = math.ceil(2 * best)
        words = f"raise {place}target.{key} above {best:.3g}; about {enough} leaves room to queue"
        return best / bound, words
    if trial.feasible:
        return 0, "raise budget.minutes, so that it can be confirmed"
    return math.inf, "mend that fault in the model, or narrow search_space to avoid it"
