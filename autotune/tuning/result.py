"""A run's last phase: its front, its conditions and its warnings."""

from collections.abc import Sequence

from autotune.measure.confirm import confirming_probe
from autotune.ranking.nearest_miss import nearest_miss
from autotune.records import MEASURE, SEARCH, Run, Trial
from autotune.search.searcher import Searcher
from autotune.tuning.caveats import caveats
from autotune.tuning.standings import Standings
from autotune.tuning.task import Task


def with_result(run: Run, task: Task, standings: Standings, searcher: Searcher) -> Run:
    trials, front = standings.trials, standings.confirmed_front
    stopped_by = run.stopped_by or "converged"
    policies = {"measure": MEASURE, "search": SEARCH}
    run = run.but(
        front=front,
        baseline=trials[0],
        stopped_by=stopped_by,
        drift=standings.drift,
        policy={name: policy.model_dump(mode="json") for name, policy in policies.items()},
        untried=() if stopped_by == "converged" else searcher.untried(trials),
        nearest_miss=None if front else nearest_miss(trials, task.study),
        conditions=task.conditions(_durations([*front, trials[0]]), standings.headroom),
    )
    doubtful = [trial for trial in standings.unconfirmed if trial.status == "measured"]
    found = caveats(run, trials, doubtful, task.study, task.pattern.cycle)
    return run.but(caveats=(*task.notes, *found))


def _durations(trials: Sequence[Trial]) -> str:
    probes = [probe for trial in trials if (probe := confirming_probe(trial))]
    if not probes:
        return "nothing was confirmed"

    def span(values: list[int]) -> str:
        return " to ".join(f"{value:,}" for value in sorted({min(values), max(values)}))

    requests, seconds = span([p.requests for p in probes]), span([round(p.seconds) for p in probes])
    return f"each throughput confirmed on {requests} requests over {seconds} s"
