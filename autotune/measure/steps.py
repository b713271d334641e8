"""Learns an LLM server's step time from the requests that have been sent to it."""

from collections.abc import Sequence

import numpy as np

from autotune.load.generator import Timestamps
from autotune.load.summary import timings
from autotune.measure.session import Session
from autotune.records import Config, Timing
from autotune.simulation.limit import matching_scale, tail_ratio
from autotune.simulation.steps import Answer, fit_steps, most_decoding
from autotune.simulation.token_limit import Times, TokenSimulation, step_tokens
from autotune.study.target import MEASURES


def with_steps(timing: Timing, session: Session, loops: Sequence[Timestamps]) -> Timing:
    """Add the step time that these closed loops show, if the model is simulated by its steps."""
    simulation, config = session.load.token_simulation(), session.config
    answers = [own for times in loops if simulation and (own := _answers(times, simulation))]
    if not (steps := fit_steps(answers, config.schedulers, step_tokens(config))):
        return timing
    widest = max(answers, key=len)
    if not config.max_batch_size and (seen := most_decoding(widest)) < _most_in_flight(widest):
        steps = steps.but(default_slots=max(1, seen // config.schedulers))
    return timing.but(steps=steps)


def step_scale(
    simulation: TokenSimulation, config: Config, timing: Timing, times: Timestamps, warmup: int
) -> tuple[float, bool]:
    """Return the factor on step time that reproduces a probe's tail, and whether the simulation
    then resembles the probe. It replays the probe's own schedule and lengths."""
    answers, judged = _answers(times, simulation), np.arange(warmup, len(times.ended))
    if len(answers) < len(times.ended):  # some failed, and their lengths are not known
        return timing.scale, False
    prompts, outputs = np.array([(each.prompt_tokens, each.tokens) for each in answers]).T

    def figures(found: Times) -> tuple[float, float]:
        known = (bound for bound in simulation.bounds if len(found[bound.measure]))
        tail = max(tail_ratio(found[b.measure], {b.quantile: b.ms}) for b in known)
        return tail, float(np.median(found["latency"]))

    def replay(scale: float) -> tuple[float, float]:
        scaled = timing.but(scale=scale)
        return figures(simulation.times(config, scaled, times.scheduled, prompts, outputs, warmup))

    measured = figures({measure: timings(times, measure, judged) for measure in MEASURES})
    return matching_scale(replay, *measured) or (timing.scale, False)


def _answers(times: Timestamps, simulation: TokenSimulation) -> list[Answer]:
    return [
        Answer(
            times.sent[index] * 1e3,
            (np.array(stream.times) - times.start) * 1e3,
            stream.prompt_tokens or round(simulation.prompts.mean()),
            stream.tokens or len(stream.times),
        )
        for index, stream in sorted(times.ledger.streams.items())
        if stream.times and index not in times.ledger.errors
    ]


def _most_in_flight(loop: Sequence[Answer]) -> int:
    return max(sum(other.sent <= each.sent < other.parts[-1] for other in loop) for each in loop)
