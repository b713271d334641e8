"""Warns of what the soak, the comparison and earlier runs found. Each warning says what to do."""

from collections.abc import Iterator, Sequence

from autotune.measure.confirm import confirming_probe
from autotune.ranking.concerns import counted
from autotune.ranking.faults import errs_more, fault_words
from autotune.records import MEASURE, Caveat, Run, Trial
from autotune.search.warm import UNSURE
from autotune.study.spec import Study
from autotune.tuning.budget import before_proof_s, visit_s
from autotune.tuning.remedies import short_of_time

ADVICE = {
    "stalls": "look for a pause in its code, such as garbage collection or a flush",
    "decay": "find what the model accumulates, since its throughput holds only while it is fresh",
    "memory": "look for a leak, since it will run out if that goes on",
}


def on_soaks(run: Run, trials: Sequence[Trial], study: Study) -> Iterator[Caveat]:
    """Yield a warning for each fault that shows over time, from the first trial that showed it."""
    shown, named = {trial.trial for trial in run.front}, set[str]()
    # The search's probes are too short to tell a leak from buffers, unless it cost the trial.
    seen = (t for t in trials if t.trial not in shown and (t.soak or t.failure == "constraint"))
    for trial in (*(t for t in run.front if t.soak), *seen):
        for fault, words in fault_words(trial).items():
            if fault not in named:
                topic = "memory" if fault == "memory" else "throughput"
                caveat = Caveat(words=words, topic=topic, fix=ADVICE[fault])
                if trial.trial in shown:
                    yield caveat.but(trial=trial.trial)
                else:  # the fault is the model's, so it bears on the winner too
                    yield caveat.but(words=f"trial {trial.trial}: {words}")
            named.add(fault)
    if not (run.front and (probe := confirming_probe(winner := run.front[0]))):
        return
    if errs_more(winner, trials[0]) or (winner.is_baseline and probe.errors):
        words = (
            f"{probe.errors} of its {probe.requests:,} requests failed ({winner.error_rate:.2%})"
        )
        if not winner.is_baseline and trials[0].error_rate is not None:
            words += f", against {trials[0].error_rate:.2%} of the baseline's"
        fix = "mend the model, or set target.max_error_rate to what you can bear"
        if study.target.max_error_rate is not None:
            fix = "lower target.max_error_rate if that is too many"
        words += f". The first said '{probe.first_error}'"
        yield Caveat(words=words, topic="throughput", trial=winner.trial, fix=fix)
    if study.budget.soak_s and not winner.is_soaked:
        words = f"it held its rate for only {probe.seconds:.0f} s, too briefly to show slow faults"
        more_s = study.budget.soak_s + before_proof_s(winner)
        yield short_of_time(words, "throughput", more_s, winner.trial)


def on_overrun(trials: Sequence[Trial], seconds_left: float) -> Iterator[Caveat]:
    """Yield a warning if the proofs took the run past its budget."""
    misses = sum(trial.soak.attempts - trial.soak.passed for trial in trials if trial.soak)
    if -seconds_left > MEASURE.least_patience_s:
        repeated = f"since {counted(misses, 'soak')} did not prove the target"
        why = repeated if misses else "to confirm its results"
        yield short_of_time(f"it ran {-seconds_left:.0f} s past its budget, {why}", None, 0)


def on_remembered(failed: Sequence[Trial]) -> Iterator[Caveat]:
    """Yield a warning if configs were left out for an earlier failure that might not recur."""
    if trial := next((each for each in failed if each.failure in UNSURE), None):
        words = f"configs like {trial.config} were not tried, since it failed in an earlier run"
        fix = "pass --fresh to try them again"
        yield Caveat(words=f"{words} ({trial.failure})", topic="config", fix=fix)


def on_gains(run: Run, study: Study) -> Iterator[Caveat]:
    """Yield a warning for each reason to doubt the winner's gain."""
    total = run.gains and run.gains.total
    if not total:
        return
    winner, baseline = run.front[0], run.baseline
    if (missing := min(2, study.budget.rounds) - total.rounds) > 0:
        met = "ran side by side only once" if total.rounds else "never ran side by side"
        words = f"the gain is rough, since the winner and the baseline {met}"
        round_s = sum(visit_s(trial) for trial in (*run.front, baseline) if trial)
        yield short_of_time(words, "gain", missing * round_s)
    if baseline and baseline.throughput_rps and winner.soak and winner.soak.attempts > 1:
        held = (winner.throughput_rps or 0) / baseline.throughput_rps
        if held < total.interval[0]:
            words = "the gain comes from short tests, and in a long one the winner held only"
            words += f" {held:.2g} times the baseline's throughput"
            yield Caveat(words=words, topic="gain", fix="plan by the throughput, not by the gain")
