"""Confirms a throughput on fresh schedules, stepping down until one passes."""

import math
from collections.abc import Callable
from dataclasses import replace

from autotune.load.evidence import allowed_misses
from autotune.measure.prober import Prober
from autotune.measure.sizing import confirm_looks, confirm_rule, fewest_to_prove
from autotune.records import MEASURE, Decision, Probe, Trial, decided
from autotune.study.target import Target


def passed(probe: Probe, target: Target) -> bool:
    """Say whether a probe proved the target, or met it with too few requests for a proof."""
    too_few = probe.requests < fewest_to_prove(target) and not probe.cut_short
    return probe.proven or (too_few and probe.met_target)


def confirming_probe(trial: Trial) -> Probe | None:
    """Return the probe whose figures a confirmed trial reports."""
    made = [p for p in trial.probes if p.purpose == "confirm" and p.latency_ms == trial.latency_ms]
    return made[-1] if made and trial.status == "confirmed" else None


def lacks_margin(trial: Trial, headroom: float) -> bool:
    """Say whether a trial was confirmed closer to its limit than this headroom allows."""
    safe_rps = (trial.limit_rps or 0) * (1 - headroom)
    return (trial.throughput_rps or 0) > safe_rps * MEASURE.revision_factor


def proof_seconds(share_s: float, left_s: float) -> float:
    """Return how long a probe may last where it takes that to prove the percentile at all."""
    overrun_s = max(MEASURE.least_patience_s, MEASURE.longest_overrun_s + min(0, left_s))
    return min(_patience_s(share_s, left_s), max(left_s, overrun_s))


def _patience_s(share_s: float, left_s: float) -> float:
    return max(MEASURE.patience_factor * share_s, left_s, MEASURE.least_patience_s)


def confirm(
    prober: Prober,
    rate: float,
    target: Target,
    first_seed: int,
    share_s: float,
    seconds_left: Callable[[], float],
    record: Callable[[Decision], None] = lambda _: None,
) -> tuple[list[Probe], Probe | None]:
    """Probe on fresh schedules, from `rate` down, until one passes. Return the probes, and the one
    to report: when none passed, the fastest that met the target below every miss."""
    made: list[Probe] = []

    def attempt(rate: float) -> Probe:
        proof_s = proof_seconds(share_s, seconds_left())
        looks = confirm_looks(rate, target, share_s, proof_s, prober.cycle)
        seed = first_seed + len(made)
        made.append(prober.probe(rate, looks[-1], seed, "confirm", confirm_rule(looks, target)))
        return made[-1]

    if passed(probe := attempt(rate), target):
        return made, probe
    steps = MEASURE.step_down_shares
    for _ in steps:
        # A probe that met the target, and only fell short of proving it, calls for no larger step.
        kept = 1 - steps[min(len(steps) - 1, sum(not p.met_target for p in made[1:]))]
        informed = informed_rate(prober, probe, target, share_s)
        # One disturbed probe can drag the estimate far down, so its say is limited.
        rate = max(rate * kept**MEASURE.most_steps_at_once, min(rate * kept, informed))
        if MEASURE.fewest_requests / rate > _patience_s(share_s, seconds_left()):
            break
        record(decided("step_down", rps=rate, failed_rps=probe.offered_rps))
        if passed(probe := attempt(rate), target):
            return made, probe
    missed = min((p.offered_rps for p in made if not p.met_target), default=math.inf)
    unproven = (p for p in made if p.met_target and p.offered_rps < missed)
    return made, max(unproven, key=lambda p: p.offered_rps, default=None)


def informed_rate(prober: Prober, failed: Probe, target: Target, share_s: float) -> float:
    """Return the rate at which a replay of a failed probe has few enough late requests for a probe
    of `share_s` seconds to prove the target. It is infinite if the replay did not fit."""
    if not failed.limit_estimate_rps:
        return math.inf
    requests = confirm_looks(failed.offered_rps, target, share_s, share_s)[-1]
    stricter = []
    for bound in target.bounds:
        misses = MEASURE.provable_share * max(1, allowed_misses(requests, bound.quantile))
        share = misses / max(requests, 1 / (1 - bound.quantile))
        stricter.append(replace(bound, quantile=1 - share))
    return prober.predicted_limit(stricter)
