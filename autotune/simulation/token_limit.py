"""Finds the rate at which a simulated LLM server just meets its target."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from autotune.records import Config, Timing
from autotune.records.knobs import USUAL_STEP_TOKENS
from autotune.simulation.continuous import Scheduler, replay
from autotune.simulation.limit import highest_rate
from autotune.study.arrays import Array
from autotune.study.target import Bound, Measure

# A simulation has so many requests for each that can run at once, so that its queue settles.
REQUESTS_FOR_EACH_SLOT, FEWEST_REQUESTS, MOST_REQUESTS = 12, 1500, 12_000
MOST_GAPS = 20_000  # stand for all the gaps between tokens
# The settings whose effect it simulates.
MODELLED = frozenset({"max_batched_tokens", "chunked_prefill", "memory_share", "context"})

Times = dict[Measure, Array]


def step_tokens(config: Config) -> int:
    return config.max_batched_tokens or USUAL_STEP_TOKENS


@dataclass(frozen=True)
class TokenSimulation:
    """Simulates one study's traffic, given a sample of its requests' lengths in tokens."""

    schedule: Array  # at one request a second, of MOST_REQUESTS or a whole trace
    cycle: int  # the requests in that trace
    bounds: Sequence[Bound]
    prompts: Array
    outputs: Array
    cache_tokens: Callable[[Config], float] = lambda _: np.inf  # of each of its schedulers

    def limit(
        self, config: Config, timing: Timing, above: float = 0, bounds: Sequence[Bound] = ()
    ) -> float:
        """Return the highest simulated rate that meets the target, or these other bounds; or 0 if
        none from `above` up does."""
        assert timing.steps
        scheduler, step = self._scheduler(config, timing), timing.steps.scaled(timing.scale)
        prompt, output = self.prompts.mean(), self.outputs.mean()
        running = max(1, min(scheduler.slots, scheduler.cache_tokens / (prompt + output)))
        steps = (prompt + output) / scheduler.step_tokens if scheduler.chunked else 0
        request_ms = step.base_ms * max(output / running, steps) + step.prompt_token_ms * prompt
        capacity = 1e3 * config.schedulers / (request_ms + step.request_ms * (output - 1))
        count = np.clip(REQUESTS_FOR_EACH_SLOT * running, FEWEST_REQUESTS, MOST_REQUESTS)
        schedule = self.schedule[: max(int(count), self.cycle)]
        prompts, outputs = (np.resize(own, len(schedule)) for own in (self.prompts, self.outputs))

        def slack(rate: float) -> float:
            times = self.times(config, timing, schedule / rate, prompts, outputs)
            known = [b for b in bounds or self.bounds if len(times[b.measure])]
            ratios = (b.ms / np.quantile(times[b.measure], b.quantile) for b in known)
            return float(min(ratios, default=2)) - 1

        return highest_rate(slack, float(capacity), above)

    def times(
        self,
        config: Config,
        timing: Timing,
        schedule: Array,
        prompts: Array,
        outputs: Array,
        warmup: int = 0,
    ) -> Times:
        """Replay requests at these seconds. Return the times in ms of those from `warmup` on."""
        assert timing.steps
        scheduler, step = self._scheduler(config, timing), timing.steps.scaled(timing.scale)
        arrivals, count = schedule * 1e3, min(config.schedulers, len(schedule))
        first, last, replays = np.empty(len(schedule)), np.empty(len(schedule)), []
        for own in (slice(turn, None, count) for turn in range(count)):
            replays.append(replay(arrivals[own], prompts[own], outputs[own], scheduler, step))
            first[own], last[own] = replays[-1].first, replays[-1].last
        times: Times = {
            "latency": (last - arrivals)[warmup:] + step.overhead_ms,
            "ttft": (first - arrivals)[warmup:] + step.overhead_ms,
            "tpot": ((last - first) / np.maximum(1, outputs - 1))[warmup:][outputs[warmup:] > 1],
        }
        if any(bound.measure == "itl" for bound in self.bounds):
            gaps = np.concatenate([each.gaps for each in replays])
            totals = np.cumsum(np.concatenate([each.gap_counts for each in replays]))
            picked = np.linspace(1, totals[-1], min(MOST_GAPS, totals[-1]))
            times["itl"] = gaps[np.searchsorted(totals, picked)]
        return times

    def _scheduler(self, config: Config, timing: Timing) -> Scheduler:
        default_slots = timing.steps and timing.steps.default_slots
        return Scheduler(
            slots=config.max_batch_size or default_slots or config.batch_rows,
            step_tokens=step_tokens(config),
            chunked=str(config.settings.get("chunked_prefill")).lower() != "false",
            cache_tokens=self.cache_tokens(config),
        )
