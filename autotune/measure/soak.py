"""Holds the winner at its rate for a long probe, with no early pass, stepping down on a miss."""

from collections.abc import Callable

from autotune.load.evidence import Sequential
from autotune.measure.confirm import informed_rate, passed, proof_seconds
from autotune.measure.prober import Prober
from autotune.measure.sizing import confirm_looks
from autotune.records import MEASURE, Decision, Probe, decided
from autotune.study.target import Target


def soak(
    prober: Prober,
    rate: float,
    target: Target,
    first_seed: int,
    soak_s: float,
    share_s: float,
    seconds_left: Callable[[], float],
    record: Callable[[Decision], None] = lambda _: None,
    floor_rps: float = 0.0,
) -> tuple[list[Probe], Probe | None]:
    """Soak one deployment, from `rate` down. Return the probes, and the one to report, if any.

    Every attempt is of the full length, since a short pass would say nothing of a long miss. It is
    longer, within `share_s`, where a proof or a whole trace takes more requests. It gives up rather
    than step below `floor_rps`, where another config is the better bet.
    """
    made, late, bound = list[Probe](), 0, target.watched
    record(decided("soak", rps=rate, seconds=round(soak_s, 1)))
    for step in (*MEASURE.soak_step_shares, None):
        late += seconds_left() < 0
        least, most_s = max(prober.cycle, round(rate * soak_s)), max(soak_s, share_s)
        requests = confirm_looks(
            rate, target, most_s, proof_seconds(most_s, seconds_left()), least
        )[0]
        most_late = round(MEASURE.soak_hopeless_factor * requests * (1 - bound.quantile))
        most_late = max(most_late, MEASURE.fewest_hopeless_misses)
        rule = Sequential(bound.ms / 1e3, most_late, [], bound.measure == "ttft")
        made.append(probe := prober.probe(rate, requests, first_seed + len(made), "confirm", rule))
        if passed(probe, target):
            return made, probe
        if faster := _missed_no_more(probe, made):
            record(decided("misses_stay", rps=rate, failed_rps=faster.offered_rps))
            break
        if step is None or late >= MEASURE.late_soaks:
            record(decided("out_of_soaks", attempts=len(made)))
            break
        if seconds_left() < soak_s:
            step = max(step, MEASURE.late_soak_step_share)
        # One disturbed probe can drag the estimate far down, so its say is limited.
        informed = max(informed_rate(prober, probe, target, soak_s), rate * (1 - step) ** 2)
        rate = min(rate * (1 - step), informed)
        if rate < floor_rps:
            record(decided("give_way", rps=rate, failed_rps=probe.offered_rps))
            break
        missed = {"missed_share": probe.missed_share, "failed_rps": probe.offered_rps}
        record(decided("soak_again", rps=rate, **missed))
    return made, made[-1] if made[-1].met_target and not made[-1].cut_short else None


def _missed_no_more(probe: Probe, made: list[Probe]) -> Probe | None:
    """Return a whole soak at a clearly higher rate in which no larger share missed, if this one
    missed the target too. The misses are then not those of a queue."""
    if probe.met_target or probe.cut_short:
        return None
    least_rps = probe.offered_rps / (1 - MEASURE.telling_step_share)
    whole = (p for p in made if not (p.cut_short or p.met_target) and p.offered_rps >= least_rps)
    return next((p for p in whole if (p.missed_share or 0) <= (probe.missed_share or 0)), None)
