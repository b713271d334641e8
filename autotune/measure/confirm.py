"""Confirms a throughput on fresh schedules, stepping down until one passes."""

import math
from collections.abc import Callable, Sequence
from typing import Protocol

from autotune.load.evidence import Rule, allowed_misses
from autotune.load.summary import Purpose
from autotune.measure.limit import estimate_limit
from autotune.measure.sizing import confirm_looks, confirm_rule, fewest_to_prove
from autotune.records.decision import Decision, decided
from autotune.records.policy import MEASURE
from autotune.records.probe import Probe
from autotune.records.trial import Trial
from autotune.simulation.limit import Bounds
from autotune.study.target import Target


class Probes(Protocol):
    cycle: int

    def probe(
        self, rate: float, requests: int, seed: int, purpose: Purpose, rule: Rule
    ) -> Probe: ...

    def predicted_limit(self, bounds: Bounds | None = None) -> float: ...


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
    return (trial.throughput_rps or 0) > (trial.limit_rps or 0) * (
        1 - headroom
    ) * MEASURE.revision_factor


def confirm(
    prober: Probes,
    earlier: Sequence[Probe],
    target: Target,
    headroom: Callable[[Sequence[Probe]], float],
    first_seed: int,
    share_s: float,
    seconds_left: Callable[[], float],
    hold_s: float = 0,
    record: Callable[[Decision], None] = lambda _: None,
) -> tuple[list[Probe], Probe | None]:
    """Probe on fresh schedules until a rate passes. Return the probes, and the one to report:
    when none passed, the fastest that met the target below every miss.

    `headroom` gives the margin below the limit, in the light of this config's probes so far.
    A probe does not pass before `hold_s`, unless `share_s` or the time that is left is less.
    """
    made: list[Probe] = []

    def below_limit() -> float:
        return estimate_limit([*earlier, *made]).rps * (1 - headroom([*earlier, *made]))

    def patience_s() -> float:
        return max(3 * share_s, seconds_left(), MEASURE.least_patience_s)

    def attempt(code: str, rate: float, **figures: float) -> Probe:
        record(decided(code, rps=rate, **figures))
        left_s = seconds_left()
        overrun_s = max(MEASURE.least_patience_s, MEASURE.longest_overrun_s + min(0, left_s))
        proof_s = min(patience_s(), max(left_s, overrun_s))
        held = round(rate * min(hold_s, max(0, left_s)))
        looks = confirm_looks(rate, target, share_s, proof_s, max(prober.cycle, held))
        seed = first_seed + len(earlier) + len(made)
        made.append(prober.probe(rate, looks[-1], seed, "confirm", confirm_rule(looks, target)))
        return made[-1]

    rate = below_limit()
    probe = attempt("below_limit", rate, headroom=round(headroom(earlier), 3))
    if passed(probe, target):
        revised = below_limit()
        moved = max(revised / rate, rate / revised) if revised else 1
        if moved <= MEASURE.revision_factor or seconds_left() < 2 * probe.seconds:
            return made, probe
        if passed(second := attempt("revised", revised), target):
            return made, second
        if revised > rate:
            return made, probe
        rate, probe = revised, second  # a miss at a lower rate undoes the pass

    for _ in MEASURE.step_down_shares:
        # A probe that met the target, and only fell short of proving it, calls for no larger step.
        step = MEASURE.step_down_shares[
            min(len(MEASURE.step_down_shares) - 1, sum(not p.met_target for p in made[1:]))
        ]
        informed = [below_limit()]
        if probe.limit_estimate_rps:
            informed.append(prober.predicted_limit(_provable(target, rate, share_s)))
        # One disturbed probe can drag the estimates far down, so their say is limited.
        rate = max(rate * (1 - step) ** 3, min(rate * (1 - step), *informed))
        if MEASURE.fewest_requests / rate > patience_s():
            break
        if passed(probe := attempt("step_down", rate, failed_rps=probe.offered_rps), target):
            return made, probe
    missed = min((p.offered_rps for p in made if not p.met_target), default=math.inf)
    unproven = (p for p in made if p.met_target and p.offered_rps < missed)
    return made, max(unproven, key=lambda p: p.offered_rps, default=None)


def _provable(target: Target, rate: float, share_s: float) -> Bounds:
    """Return stricter quantiles, at which the misses to be expected are few enough to pass."""
    requests = confirm_looks(rate, target, share_s, share_s)[-1]
    return {
        1 - 0.6 * max(1, allowed_misses(requests, quantile)) / max(requests, 1 / (1 - quantile)): ms
        for quantile, ms in target.bounds_ms.items()
    }
