"""Ratios of limits, from rounds in which configs took turns on the machine.

Whatever the machine's speed was in a round, it was about the same for each config. So it cancels
in a ratio within the round, and the spread of those ratios gives the interval.
"""

import math
from collections.abc import Sequence
from statistics import fmean, geometric_mean

import numpy as np
from scipy.special import ndtri, stdtrit

from autotune.measure.limit import estimate_limit, searched
from autotune.ranking.faults import fell_short
from autotune.records import DEPLOYED, MEASURE, SEARCH, Gain, Gains, Trial


def paired_limits(trials: Sequence[Trial]) -> dict[int, float]:
    """Return each visited trial's limit at the machine's usual speed. A log limit is fitted, by
    least squares, as the sum of the trial's term and the round's."""
    seen = [(trial.trial, visit) for trial in trials for visit in trial.visits]
    numbers, rounds = sorted({n for n, _ in seen}), sorted({visit.round for _, visit in seen})
    rows = [[*(n == own for n in numbers), *(r == v.round for r in rounds)] for own, v in seen]
    rows.append([False] * len(numbers) + [True] * len(rounds))  # the rounds' terms sum to 0
    logs = [*(math.log(visit.limit_rps) for _, visit in seen), 0.0]
    level = _usual_speed(trials)
    terms = np.linalg.lstsq(np.array(rows, float), logs, rcond=None)[0]
    return {
        number: round(level * math.exp(term), 2)
        for number, term in zip(numbers, terms, strict=False)
    }


def _usual_speed(trials: Sequence[Trial]) -> float:
    """Return the machine's mean speed over the search, the rounds and any watch, as a multiple of
    its speed in the rounds."""
    before, after = list[float](), list[float]()
    for trial in trials:
        if (speed := trial.speed) and trial.visits:
            visited = geometric_mean(visit.speed_rps for visit in trial.visits)
            logs = [math.log(rps / visited) for rps in speed.readings_rps]
            before += logs[:1] * len(trial.visits)
            after += [each for each, n in zip(logs, speed.pairs_of_each, strict=True) if n > 1]
    watched = sum(after) / SEARCH.watches_per_phase
    return math.exp((fmean(before or [0]) + watched) / (2 + len(after) / SEARCH.watches_per_phase))


def is_lower_bound(trial: Trial) -> bool:
    """Say whether a trial's true limit may be any amount higher than the one that was found."""
    if not (probes := searched(trial.probes)):
        return trial.limited_by != "target"
    found = estimate_limit(probes)
    return (
        "client" in (found.limited_by, trial.limited_by) or found.interval[0] == found.interval[1]
    )


def gain(new: Trial, old: Trial, drift: float | None) -> Gain | None:
    """Return one trial's limit over another's. There is none if either has no limit that lasts,
    or if the second's is only a lower bound."""
    have_limits = all(t.feasible and t.limit_rps and not fell_short(t) for t in (new, old))
    if not have_limits or is_lower_bound(old):
        return None
    logs, lasting = _log_ratios(new, old, drift or 0)
    assumed = 2 * (SEARCH.visit_error_share**2 + (SEARCH.round_drift_share * (drift or 0)) ** 2)
    freedom, centre = len(logs) - 1 + SEARCH.assumed_freedom, float(np.mean(logs))
    variance = (np.var(logs) * len(logs) + SEARCH.assumed_freedom * assumed) / freedom
    margin = stdtrit(freedom, 0.975) * math.sqrt(variance / len(logs) + lasting)
    low, ratio, high = (round(math.exp(centre + side * margin), 3) for side in (-1, 0, 1))
    rounds = len({visit.round for visit in new.visits} & {visit.round for visit in old.visits})
    return Gain(ratio=ratio, interval=(low, high), rounds=rounds, at_least=is_lower_bound(new))


def lasting_margin(new: Trial, old: Trial, drift: float | None) -> float:
    """Return the margin of a gain, as the log of a ratio, that any number of rounds would leave."""
    return float(ndtri(0.975)) * math.sqrt(_log_ratios(new, old, drift or 0)[1])


def _log_ratios(new: Trial, old: Trial, drift: float) -> tuple[list[float], float]:
    """Return the log of a gain in each round, and the variance of an error common to them all."""
    theirs = {visit.round: visit for visit in old.visits}
    pairs = [(ours, theirs[ours.round]) for ours in new.visits if ours.round in theirs]
    logs = [math.log(ours.limit_rps / other.limit_rps) for ours, other in pairs]
    if pairs and all(ours.probed and other.probed for ours, other in pairs):
        return logs, 2 * MEASURE.simulation_error_share**2
    if pairs and _read_alike(new, old):
        return [math.log(ours.speed_rps / other.speed_rps) for ours, other in pairs], 0.0
    searches = _search_variance(new) + _search_variance(old) + 2 * drift**2
    return logs or [math.log((new.limit_rps or 1) / (old.limit_rps or 1))], searches


def _read_alike(first: Trial, second: Trial) -> bool:
    """Say whether a deployed model and a trial have the same knobs, and one way to read a speed.
    Their speeds then stand for their limits, without the error of each one's search."""
    levels = {trial.speed and trial.speed.concurrency for trial in (first, second)}
    is_twin = DEPLOYED in (first.trial, second.trial) and first.config.sizes == second.config.sizes
    return is_twin and len(levels) == 1


def _search_variance(trial: Trial) -> float:
    """Return the variance of the log of the limit that a trial's search found."""
    if not (probes := searched(trial.probes)):
        low, high = trial.limit_interval_rps or (1, 1)
        return (math.log(high / low) / 2) ** 2
    low, high = estimate_limit(probes).interval
    bracket = math.log(high / low) / 2 if low else MEASURE.most_trusted_distance
    return bracket**2 + 1 / max(probe.requests for probe in probes)


def reference(trials: Sequence[Trial]) -> Trial | None:
    """Return the fastest trial, other than the baseline, that keeps the baseline's variants."""
    tuned = (t for t in trials[1:] if t.feasible and t.config.variants == trials[0].config.variants)
    return max(tuned, key=lambda t: (bool(t.visits), t.limit_rps or 0), default=None)


def twin_of(deployed: Trial, trials: Sequence[Trial]) -> Trial | None:
    """Return the fastest trial that has a deployed model's batch sizes, delays and instances.
    One that has taken turns with it comes first."""
    twins = (t for t in trials if t.feasible and t.config.sizes == deployed.config.sizes)
    rounds = {visit.round for visit in deployed.visits}

    def rank(trial: Trial) -> tuple[bool, float]:
        return any(visit.round in rounds for visit in trial.visits), trial.limit_rps or 0

    return max(twins, key=rank, default=None)


def gains(
    winner: Trial, trials: Sequence[Trial], deployed: Trial | None, drift: float | None
) -> Gains:
    """Return the winner's gain, and its parts from serving knobs and from the variant."""
    baseline, found = trials[0], Gains()
    if deployed and deployed.trial != winner.trial:
        found = found.but(over_deployed=gain(winner, deployed, drift))
    if deployed and deployed.trial == DEPLOYED and (twin := twin_of(deployed, trials)):
        found = found.but(twin_over_deployed=gain(twin, deployed, drift))
    if winner.is_baseline:
        return found
    found = found.but(total=gain(winner, baseline, drift))
    if winner.config.variants == baseline.config.variants:
        return found.but(serving=found.total, reference=winner.trial)
    if (tuned := reference(trials)) is None:
        return found
    serving, precision = gain(tuned, baseline, drift), gain(winner, tuned, drift)
    return found.but(serving=serving, precision=precision, reference=tuned.trial)
