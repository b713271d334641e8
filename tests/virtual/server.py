"""One loaded config of a virtual model: what becomes of requests that arrive at given times."""

import math
from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from autotune.records import MAIN
from tests.virtual.queues import continuous_batches, dynamic_batches, paged_batches

TRANSPORT_S = 0.0004
DRIFT_S = 60  # the machine forgets its speed over about this long
DRAWS = 4099  # noise repeats after so many batches, and drift after so many seconds
DEAD, REFUSED = "the model's instance is not healthy", "a rare fault in the model"


@lru_cache(8)
def slowness(drift, seed):
    """Return the machine's factor on every duration, for each second: a walk that reverts to 1."""
    kept, logs = math.exp(-1 / DRIFT_S), np.random.default_rng([seed, 7]).normal(size=DRAWS)
    for second in range(1, DRAWS):
        logs[second] = kept * logs[second - 1] + math.sqrt(1 - kept**2) * logs[second]
    return np.exp(drift * logs).tolist()


@dataclass
class Outcome:
    """What would become of some requests. Times are the clock's."""

    ended: np.ndarray
    batch_size: np.ndarray  # the largest that each request was in
    batches: dict = field(default_factory=dict)  # by stage: rows of start, end and size
    queue_s: dict = field(default_factory=dict)  # by stage, of all the requests together
    errors: dict = field(default_factory=dict)
    token_times: list = field(default_factory=list)  # for each request to an LLM
    crashed: bool = False


class VirtualServer:
    """`play` changes nothing, so a client may try a schedule before it settles on one to `keep`."""

    def __init__(self, model, config, seed=0, loaded_at=0.0):
        self.model, self.parts, self.loaded_at = model, config.parts, loaded_at
        self.is_dead, self.busy_until, self.requests = False, 0.0, 0
        self._calls, self._seed = Counter(), [seed, round(loaded_at * 1e3)]
        self._finishers = {
            name: self._finisher(name, slowness(model.drift, seed), [*self._seed, place])
            for place, name in enumerate(model.stages)
        }

    def play(self, arrivals, lengths=None):
        """Serve requests that arrive in order. An LLM needs their prompts' and answers' lengths."""
        arrivals = np.maximum(arrivals, self.busy_until)
        outcome = self._decode(arrivals, lengths) if self.model.is_llm else self._batch(arrivals)
        outcome.ended += TRANSPORT_S
        if self.model.error_share:
            draws = np.random.default_rng([*self._seed, self.requests]).random(len(arrivals))
            at_risk = outcome.batch_size >= self.model.errors_from_batch
            failed = np.flatnonzero(at_risk & (draws < self.model.error_share))
            outcome.errors = dict.fromkeys(failed.tolist(), REFUSED)
        if (crash := self._crash_time(outcome)) < math.inf:
            lost = outcome.ended > crash
            outcome.ended[lost] = np.maximum(arrivals[lost], crash) + TRANSPORT_S
            outcome.errors |= dict.fromkeys(np.flatnonzero(lost).tolist(), DEAD)
            outcome.crashed = True
        return outcome

    def keep(self, outcome):
        self.is_dead, self.busy_until = outcome.crashed, float(outcome.ended.max())
        self.requests += len(outcome.ended)
        self._calls.update({name: len(batches) for name, batches in outcome.batches.items()})

    def memory_mb(self, now):
        parts, minutes = self.parts, (now - self.loaded_at) / 60
        held = (s.instance_mb * parts[n].instance_count for n, s in self.model.stages.items())
        return sum(held) + self.model.leak_mb_per_minute * min(minutes, self.model.leak_minutes)

    def _batch(self, arrivals):
        outcome = Outcome(arrivals, np.ones(len(arrivals), int))
        for name, stage in self.model.stages.items():
            order = np.argsort(outcome.ended, kind="stable")
            ready, part = outcome.ended[order], self.parts[name]
            batches = np.array(dynamic_batches(ready.tolist(), stage, part, self._finishers[name]))
            starts, ends, sizes = np.repeat(batches, batches[:, 2].astype(int), axis=0).T
            outcome.ended[order] = ends
            outcome.batch_size[order] = np.maximum(outcome.batch_size[order], sizes)
            outcome.batches[name], outcome.queue_s[name] = batches, float((starts - ready).sum())
        return outcome

    def _decode(self, arrivals, lengths):
        stage, part, finish = self.model.stages[MAIN], self.parts[MAIN], self._finishers[MAIN]
        batches = paged_batches if stage.cache_tokens else continuous_batches
        steps, firsts = batches(arrivals.tolist(), lengths, stage, part, finish)
        ends = [end + TRANSPORT_S for _, end, _ in steps]
        times = [ends[first : first + n] for first, (_, n) in zip(firsts, lengths, strict=True)]
        steps, ended = np.array(steps), np.array([own[-1] for own in times]) - TRANSPORT_S
        return Outcome(ended, steps[firsts, 2], {MAIN: steps}, token_times=times)

    def _crash_time(self, outcome):
        if self.is_dead:
            return 0.0
        fatal = (rows[rows[:, 2] >= self.model.crash_at_batch] for rows in outcome.batches.values())
        return min(rows[:, 0].min(initial=math.inf) for rows in fatal)

    def _finisher(self, name, machine, seed):
        """Return the function that tells when a stage's work ends, with all that slows it."""
        model, part, calls, loaded_at = self.model, self.parts[name], self._calls, self.loaded_at
        noise = np.random.default_rng(seed).lognormal(-(model.noise**2) / 2, model.noise, DRAWS)
        scales = (noise / 1e3 / model.stages[name].speed(part)).tolist()
        slow_calls, first_s = model.first_calls * part.instance_count, model.first_call_ms / 1e3
        period, stall_s, decay = model.stall_every_s, model.stall_ms / 1e3, model.decay_per_minute

        def finish(start, ms, call):
            call, age = call + calls[name], start - loaded_at
            seconds = ms * scales[call % DRAWS] * machine[int(start) % DRAWS]
            if age >= period and age % period < stall_s:
                start += stall_s - age % period
            return start + seconds * (1 + decay * age / 60) + (first_s if call < slow_calls else 0)

        return finish
