"""Chooses a trial from a run's front by another objective than the study's own."""

import math

from autotune.errors import BadInput, suggest
from autotune.ranking.pareto import front_trials
from autotune.records import Run, Trial
from autotune.records.objectives import OBJECTIVES
from autotune.study.spec import MOST_RPS


def picked(run: Run, objective: str, rps: float | None) -> Trial:
    """Return the best trial of a run's front by that objective. Given a rate, return the one that
    needs the fewest devices to carry it; of several, the best in quality and then in memory."""
    objective, front = objective.strip().lower(), run.front
    if objective not in OBJECTIVES:
        cause = f"'{objective}' is not an objective"
        raise BadInput("--pick", cause, suggest(objective, OBJECTIVES))
    if rps is not None and (objective != "cost" or not 0 < rps <= MOST_RPS):
        cause = "it is the load that a config is the cheapest for"
        raise BadInput("--rate", cause, "write --pick cost --rate 300")
    if all(OBJECTIVES[objective].read(trial) is None for trial in front):
        raise BadInput("--pick", f"run {run.run} did not measure {objective}", "pick by another")
    if not rps:
        return front_trials(front, (objective, *run.objectives), objective, 0)[0]
    devices = {t.trial: math.ceil(rps / (t.throughput_rps or 1)) * t.config.devices for t in front}
    fewest = [t.but(throughput_rps=rps) for t in front if devices[t.trial] == min(devices.values())]
    number = front_trials(fewest, ("quality", "memory"), "quality", 0)[0].trial
    return next(trial for trial in front if trial.trial == number)
