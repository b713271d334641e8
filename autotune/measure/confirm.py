"""Confirms a throughput on fresh schedules, stepping down until one passes."""

import math
from collections.abc import Callable, Sequence

from autotune.load.evidence import allowed_misses
from autotune.measure.limit import estimate_limit
from autotune.measure.prober import Prober
from autotune.measure.sizing import confirm_looks, confirm_rule, fewest_to_prove
from autotune.records import MEASURE, Decision, Probe, Trial, decided
from autotune.simulation.limit import Bounds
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


def confirm(
    prober: Prober,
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
        return max(MEASURE.patience_factor * share_s, seconds_left(), MEASURE.least_patience_s)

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
        needed_s = MEASURE.repeat_time_factor * probe.seconds
        if moved <= MEASURE.revision_factor or seconds_left() < needed_s:
            return made, probe
        if passed(second := attempt("revised", revised), target):
            return made, second
        if revised > rate:
            return made, probe
        rate, probe = revised, second  # a miss at a lower rate undoes the pass

    steps = MEASURE.step_down_shares
    for _ in steps:
        # A probe that met the target, and only fell short of proving it, calls for no larger step.
        kept = 1 - steps[min(len(steps) - 1, sum(not p.met_target for p in made[1:]))]
        informed = [below_limit()]
        if probe.limit_estimate_rps:
            informed.append(prober.predicted_limit(_provable(target, rate, share_s)))
        # One disturbed probe can drag the estimates far down, so their say is limited.
        rate = max(rate * kept**MEASURE.most_steps_at_once, min(rate * kept, *informed))
        if MEASURE.fewest_requests / rate > patience_s():
            break
        if passed(probe := attempt("step_down", rate, failed_rps=probe.offered_rps), target):
            return made, probe
    missed = min((p.offered_rps for p in made if not p.met_target), default=math.inf)
    unproven = (p for p in made if p.met_target and p.offered_rps < missed)
    return made, max(unproven, key=lambda p: p.offered_rps, default=None)


def _provable(target: Target, rate: float, share_s: float) -> Bounds:
    """Return the target's bounds at higher quantiles. A rate that meets these should have few
    enough late requests for a probe of `share_s` seconds to prove the real target."""
    requests = confirm_looks(rate, target, share_s, share_s)[-1]
    stricter = {}
    for quantile, ms in target.bounds_ms.items():
        misses = MEASURE.provable_share * max(1, allowed_misses(requests, quantile))
        stricter[1 - misses / max(requests, 1 / (1 - quantile))] = ms
    return stricter
