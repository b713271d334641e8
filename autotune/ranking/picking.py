"""Another point of a run's front than its winner."""

import math

from autotune.errors import BadInput, suggest
from autotune.ranking.pareto import front_trials
from autotune.records.objectives import OBJECTIVES
from autotune.records.run import Run
from autotune.records.trial import Trial
from autotune.study.spec import MOST_RPS


def picked(run: Run, objective: str, rps: float | None) -> Trial:
    """For a given rate, the cheapest is the one that needs the fewest devices; of those, the
    best in quality and then in memory."""
    objective, front = objective.strip().lower(), run.front
    if objective not in OBJECTIVES:
        raise BadInput(
            "--pick", f"'{objective}' is not an objective", suggest(objective, OBJECTIVES)
        )
    if rps is not None and (objective != "cost" or not 0 < rps <= MOST_RPS):
        raise BadInput(
            "--rate",
            "it is the load that a config is the cheapest for",
            "write --pick cost --rate 300",
        )
    known: dict[str, list[object]] = {
        "quality": [t.quality.score for t in front],
        "memory": [t.memory_mb for t in front],
        "energy": [t.gpu and t.gpu.joules_per_request for t in front],
    }
    if all(value is None for value in known.get(objective, [0])):
        raise BadInput("--pick", f"run {run.run} did not measure {objective}", "pick by another")
    if rps:
        replicas = {
            t.trial: math.ceil(rps / (t.throughput_rps or 1)) * t.config.devices for t in front
        }
        fewest = (t for t in front if replicas[t.trial] == min(replicas.values()))
        level = [t.but(throughput_rps=rps) for t in fewest]
        number = front_trials(level, ("quality", "memory"), "quality", 0)[0].trial
        return next(trial for trial in front if trial.trial == number)
    return front_trials(front, (objective, *run.objectives), objective, 0)[0]
