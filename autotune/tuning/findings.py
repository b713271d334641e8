"""Warns of what the soak, the comparison and earlier runs found. Each warning says what to do."""

from collections.abc import Iterator, Sequence

from autotune.measure.confirm import confirming_probe
from autotune.ranking.faults import errs_more, fault_words
from autotune.records import MEASURE, Caveat, Run, Trial
from autotune.search.warm import UNSURE
from autotune.study.spec import Study

ADVICE = {
    "stalls": "look for a pause in its code, such as garbage collection or a flush",
    "decay": "its throughput holds only just after a load, so find what it accumulates",
    "memory": "if that goes on it will run out, so look for a leak",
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
                words += f": {ADVICE[fault]}"
                if trial.trial in shown:
                    yield Caveat(words=words, topic=topic, trial=trial.trial)
                else:  # the fault is the model's, so it bears on the winner too
                    yield Caveat(words=f"trial {trial.trial}: {words}", topic=topic)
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
        words += f". The first said '{probe.first_error}': {fix}"
        yield Caveat(words=words, topic="throughput", trial=winner.trial)
    if study.budget.soak_s and not winner.is_soaked:
        words = f"it held its rate for only {probe.seconds:.0f} s, with no time for a soak"
        yield Caveat(words=f"{words}: raise budget.minutes", topic="throughput", trial=winner.trial)


def on_overrun(trials: Sequence[Trial], seconds_left: float) -> Iterator[Caveat]:
    """Yield a warning if the proofs took the run past its budget."""
    misses = sum(trial.soak.attempts - trial.soak.passed for trial in trials if trial.soak)
    if -seconds_left > MEASURE.least_patience_s:
        cause = f"since {misses} soak(s) missed" if misses else "to finish its proofs"
        words = f"it ran {-seconds_left:.0f} s past its budget, {cause}"
        yield Caveat(words=f"{words}: raise budget.minutes, or lower budget.soak_seconds")


def on_remembered(failed: Sequence[Trial]) -> Iterator[Caveat]:
    """Yield a warning if configs were left out for an earlier failure that might not recur."""
    if trial := next((each for each in failed if each.failure in UNSURE), None):
        words = f"{trial.config} failed in an earlier run ({trial.failure}), so its like was not"
        yield Caveat(words=f"{words} tried: pass --fresh to try it again", topic="config")


def on_gains(run: Run, study: Study) -> Iterator[tuple[str, str]]:
    """Yield a topic and a warning for each reason to doubt the winner's gain."""
    total = run.gains and run.gains.total
    if not total:
        return
    if total.rounds < min(2, study.budget.rounds):
        rounds = "one round" if total.rounds else "no round"
        words = f"{rounds} of comparison fitted in the time, so the gain is only roughly known"
        yield "gain", f"{words}: raise budget.minutes"
    winner, baseline = run.front[0], run.baseline
    if baseline and baseline.throughput_rps and winner.soak and winner.soak.attempts > 1:
        held = (winner.throughput_rps or 0) / baseline.throughput_rps
        if held < total.interval[0]:
            words = (
                f"the gain is from short probes, and in its soak the winner held {held:.2g} times"
            )
            yield "gain", f"{words} the baseline's throughput: plan by the throughput"
