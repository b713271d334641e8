"""The search's prior for LLM servers: the fit of a step's time, and continuous batching."""

import numpy as np
import pytest

from autotune.measure.calibration import idle, loaded
from autotune.records import MAIN, Trial
from autotune.records.trial import StepTime
from autotune.search.forecast import forecaster_for
from autotune.simulation.continuous import Scheduler, replay
from autotune.simulation.steps import Answer, fit_steps
from tests.virtual.bench import VirtualBench
from tests.virtual.catalogue import LLM
from tests.virtual.queues import continuous_batches
from tests.virtual.space import baseline_of
from tests.virtual.truth import true_limit

STEP = StepTime(overhead_ms=0, base_ms=10, prompt_token_ms=0.1, request_ms=1)


def two(scheduler, second_prompt=100):
    """Replay a request of 3 tokens, and one of 2 that comes during its first step."""
    found = replay(*map(np.array, ([0, 1], [100, second_prompt], [3, 2])), scheduler, STEP)
    return found.first.tolist(), found.last.tolist()


@pytest.mark.parametrize(
    ("scheduler", "second_prompt", "firsts", "lasts"),
    [
        (Scheduler(2, 1000), 100, [20, 41], [53, 53]),
        (Scheduler(1, 1000), 100, [20, 62], [42, 73]),
        (Scheduler(2, 1000, cache_tokens=200), 100, [20, 62], [42, 73]),
        (Scheduler(2, 101), 300, [20, 82], [62, 93]),
        (Scheduler(2, 101, chunked=False), 300, [20, 61], [73, 73]),
    ],
)
def test_slots_the_cache_and_the_token_budget(scheduler, second_prompt, firsts, lasts):
    assert two(scheduler, second_prompt) == (pytest.approx(firsts), pytest.approx(lasts))


@pytest.mark.parametrize("slots", [1, 3, 64])
def test_steps_taken_together_end_as_those_taken_one_by_one(slots):
    random, stage = np.random.default_rng(slots), LLM.stages[MAIN]
    arrivals, lengths = np.cumsum(random.exponential(300, 200)), random.integers(1, 40, (200, 2))
    part = baseline_of(LLM).but(max_batch_size=slots)
    steps, firsts = continuous_batches(
        arrivals.tolist(), lengths.tolist(), stage, part, lambda start, ms, _: start + ms
    )
    # There a request counts as decoding in its first step too.
    step = STEP.but(
        base_ms=stage.base_ms, prompt_token_ms=stage.prompt_token_ms, request_ms=stage.row_ms
    )
    prompts = lengths[:, 0] + stage.row_ms / stage.prompt_token_ms
    found = replay(arrivals, prompts, lengths[:, 1], Scheduler(slots, 10**6), step)
    ends = np.array(steps)[:, 1]
    assert found.first == pytest.approx(ends[firsts])
    assert found.last == pytest.approx(ends[firsts + lengths[:, 1] - 1])


def profiled(model, config):
    with (bench := VirtualBench(model)).open(config) as session:
        return bench, loaded(session, idle(session).timing)[0]


def test_a_few_loops_give_the_step_time_and_the_limits_of_other_configs():
    bench, timing = profiled(LLM, fitted := baseline_of(LLM).but(max_batch_size=16))
    steps, stage = timing.steps, LLM.stages[MAIN]
    assert (steps.base_ms, steps.request_ms) == pytest.approx(
        (stage.base_ms, stage.row_ms), rel=0.1
    )
    assert steps.prompt_token_ms == pytest.approx(stage.prompt_token_ms, rel=0.25)
    other, anchor = fitted.but(max_batch_size=4), Trial(trial=0, config=fitted, timing=timing)
    forecast = forecaster_for(bench.load).limit(other, anchor)
    assert forecast == pytest.approx(true_limit(LLM, other), rel=0.15)


@pytest.mark.parametrize(("unexplained_ms", "overhead_ms"), [(20, 20), (400, 50)])
def test_only_a_short_wait_is_put_down_to_the_front_end(unexplained_ms, overhead_ms):
    loops = []
    for arrivals in ([0], [0, 1], [0, 1, 2, 3]):
        sent, prompts = np.array(arrivals), np.full(len(arrivals), 100)
        found = replay(sent, prompts, np.full(len(sent), 8), Scheduler(4, 1000), STEP)
        ends = np.cumsum(found.gaps.repeat(np.maximum(1, found.gap_counts // len(sent))))
        parts = [ends[ends > first - 1e-6][:8] + unexplained_ms for first in found.first]
        loops.append([Answer(at, own, 100, 8) for at, own in zip(sent, parts, strict=True)])
    assert fit_steps(loops, 1, 1000).overhead_ms == pytest.approx(overhead_ms, rel=0.2)


def test_a_servers_default_slots_are_seen(monkeypatch):
    monkeypatch.setattr(
        "tests.virtual.server.continuous_batches",
        lambda *given: continuous_batches(*given[:3], given[3].but(max_batch_size=4), given[4]),
    )
    assert profiled(LLM, baseline_of(LLM))[1].steps.default_slots == 4
