"""Names the faults that a config showed only over time."""

from autotune.records import SEARCH, Trial


def errs_more(trial: Trial, baseline: Trial) -> bool:
    """Say whether a larger share of a trial's requests failed than of the baseline's."""
    return (trial.error_rate or 0) > (baseline.error_rate or 0)


def is_faulty(trial: Trial) -> bool:
    """Say whether a soak found what the machine cannot explain: decay, or periodic stalls."""
    soak = trial.soak
    return bool(soak and (soak.decay_per_minute or (soak.stalls and soak.stalls.period_s)))


def fell_short(trial: Trial) -> bool:
    """Say whether a soak showed that a trial's limit, found by short probes, does not last."""
    if not (trial.soak and trial.throughput_rps and trial.soak.attempts > 1):
        return False
    soaks = [probe for probe in trial.probes if probe.purpose == "confirm"][-trial.soak.attempts :]
    return is_faulty(trial) or trial.throughput_rps < SEARCH.lasting_share * soaks[0].offered_rps


def fault_words(trial: Trial) -> dict[str, str]:
    """Describe a trial's stalls, decay and growth of memory, by fault, as far as it had them."""
    found, soak = {}, trial.soak
    if soak and (stalls := soak.stalls):
        period = f", every {stalls.period_s:g} s" if stalls.period_s else ""
        times = "once" if stalls.count == 1 else f"{stalls.count} times"
        words = f"it stalled {times} in {soak.seconds:.0f} s{period}"
        found["stalls"] = f"{words}, answering nothing for up to {stalls.longest_ms:,.0f} ms"
    if soak and (decay := soak.decay_per_minute):
        words = f"the model slows with age, by {decay:.0%} a minute"
        found["decay"] = f"{words}, and is as quick as before when loaded anew"
    if growth := trial.memory_growth_mb_per_minute:
        found["memory"] = f"its memory grows by {growth:,.0f} MB a minute under load"
    elif soak and (grown := soak.grown_once_mb):
        words = f"its memory grew by {grown:,.0f} MB in its soak"
        found["memory"] = f"{words}, though not under a little more load"
    return found
