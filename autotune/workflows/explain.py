"""autotune explain: why a run chose its winner, or what became of one trial."""

from dataclasses import dataclass

from autotune.ops.home import Home
from autotune.ranking import explanation
from autotune.records import Decision, Explanation, Run, Trial


@dataclass(frozen=True)
class Explained:
    run: Run
    explanation: Explanation
    trials: list[Trial]
    trial: Trial | None  # the one that was asked about
    decisions: list[Decision]  # that trial's


def explain(study: str, home: Home, run_number: int | None, number: int | None) -> Explained:
    with home.store() as store:
        run = store.find(study, run_number)
        trials, decisions = store.trials(run), store.decisions(run)
        trial = None if number is None else store.trial(run, number)
    found = explanation.explain(run, trials, decisions)
    if trial is None:
        return Explained(run, found, trials, None, [])
    limited_by, limit = explanation.what_limits(trial, trials) if trial.feasible else (None, None)
    has_won = bool(run.front) and run.front[0].trial == number
    rivals = {key: words for key, words in found.rivals.items() if key == number}
    own = Explanation(
        winner=found.winner if has_won else (),
        limited_by=limited_by,
        limit=limit,
        rivals=rivals,
        skipped=(),
    )
    return Explained(run, own, trials, trial, [each for each in decisions if each.trial == number])
