"""Estimates an LLM config's limit at another target, by replaying its measured steps."""

import numpy as np

from autotune.load.schedule import Pattern
from autotune.records import Run, Trial
from autotune.simulation.token_limit import MOST_REQUESTS, TokenSimulation
from autotune.study.arrays import Array
from autotune.study.lengths import Lengths
from autotune.study.target import Bound

DRAWS = 2000
Goal = tuple[tuple[Bound, ...], Pattern]  # a target, and the traffic under which it is to hold


def stepped_limit(
    run: Run, trial: Trial, measured: Goal, wanted: Goal, slowdown: float
) -> float | None:
    """Return the measured limit, times the ratio of the simulated ones at the two goals; or None if
    the trial has no steps, or they do not explain how it met the run's target."""
    counted = [probe.tokens for probe in trial.probes if probe.tokens and probe.tokens.prompt]
    if not (trial.timing and trial.timing.steps and trial.limit_rps and counted):
        return None
    timing, tokens = trial.timing, counted[-1]
    prompts = _lengths(run, "prompt_tokens", tokens.prompt or 1, seed=0)
    outputs = _lengths(run, "output_tokens", tokens.output, seed=1)

    def limit(goal: Goal, scale: float) -> float:
        bounds, pattern = goal
        schedule = pattern.schedule(1, max(MOST_REQUESTS, pattern.cycle), seed=0)
        simulation = TokenSimulation(schedule, pattern.cycle, bounds, prompts, outputs)
        return simulation.limit(trial.config, timing.but(scale=timing.scale * scale))

    anchor = limit(measured, 1)
    return trial.limit_rps * limit(wanted, slowdown) / anchor if anchor else None


def _lengths(run: Run, key: str, mean: float, seed: int) -> Array:
    """Draw lengths as the study states them. Of real prompts, only the mean is known."""
    stated = run.spec.get("workload", {}).get(key) or max(1, round(mean))
    return Lengths.model_validate(stated).draw(np.random.default_rng(seed), DRAWS)
