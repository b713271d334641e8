"""A run's last phase: its front, its conditions and its warnings."""

from collections.abc import Sequence

from autotune.measure.confirm import confirming_probe
from autotune.ranking.gains import gain, gains
from autotune.ranking.nearest_miss import nearest_miss
from autotune.records import MEASURE, SEARCH, Rejected, Run, Trial
from autotune.search.sampler import GuidedSampler
from autotune.tuning.caveats import caveats
from autotune.tuning.findings import on_overrun, on_remembered
from autotune.tuning.remedies import with_remedies
from autotune.tuning.standings import Standings
from autotune.tuning.task import Task


def with_result(run: Run, task: Task, standings: Standings, sampler: GuidedSampler) -> Run:
    trials, drift = standings.trials, standings.drift
    front = [
        trial if trial.is_baseline else trial.but(gain=gain(trial, trials[0], drift))
        for trial in standings.confirmed_front
    ]
    stopped_by = run.stopped_by or "converged"
    policies = {"measure": MEASURE, "search": SEARCH}
    run = run.but(
        front=front,
        baseline=trials[0],
        stopped_by=stopped_by,
        drift=drift,
        gains=gains(front[0], trials, run.deployed, drift) if front else None,
        deployed_from=task.deployed_from,
        policy={name: policy.model_dump(mode="json") for name, policy in policies.items()},
        untried=() if stopped_by == "converged" else sampler.untried(trials),
        nearest_miss=None if front else nearest_miss(trials, task.study),
        rejected=_rejected(trials),
        conditions=task.conditions(_durations([*front, trials[0]]), standings.headroom),
    )
    doubtful = [trial for trial in standings.unconfirmed if trial.status == "measured"]
    found = caveats(run, trials, doubtful, task.study, task.pattern.cycle, standings.headroom)
    late = on_overrun(trials, standings.seconds_left)
    every = (*task.notes, *found, *late, *on_remembered(sampler.warm.failed))
    spent_s = max(run.search_seconds, task.study.budget.minutes * 60 - standings.seconds_left)
    return run.but(caveats=with_remedies(every, task.study, spent_s))


def _rejected(trials: Sequence[Trial]) -> list[Rejected]:
    """List the variants that failed on quality, but for any that passed with other knobs."""
    passed = {t.config.variants for t in trials if t.quality and t.quality.worst_verdict == "pass"}
    failed = (t for t in reversed(trials) if t.failure == "quality")
    first = {t.config.answers: t for t in failed if t.config.variants not in passed}
    return [
        Rejected(trial=t.trial, config=t.config, quality=t.quality, reason=str(t.reason))
        for t in sorted(first.values(), key=lambda trial: trial.trial)
    ]


def _durations(trials: Sequence[Trial]) -> str:
    probes = [probe for trial in trials if (probe := confirming_probe(trial))]
    if not probes:
        return "nothing was confirmed"

    def span(values: list[int]) -> str:
        return " to ".join(f"{value:,}" for value in sorted({min(values), max(values)}))

    requests, seconds = span([p.requests for p in probes]), span([round(p.seconds) for p in probes])
    return f"each throughput confirmed on {requests} requests over {seconds} s"
