"""Sends a virtual server its requests, as `autotune.load.generator` would. It never lags."""

import numpy as np

from autotune.load.generator import REVIEW_EVERY_S, Timestamps
from autotune.load.transport import Ledger, Stream

SEND_S = 2e-5  # between two requests of a closed loop


def encode_prompt(prompt, tokens):
    """Make an LLM's request, which holds only the lengths of its prompt and its answer."""
    return b"%d %d" % (prompt.count(" ") + 1, tokens)


class VirtualClient:
    def __init__(self, server, clock, on_served):
        self._server, self._clock, self._on_served = server, clock, on_served

    def open_loop(self, traffic, timeout_s, rule, warmup, processes, in_flight):
        start, schedule = self._clock.now(), traffic.schedule
        lengths = self._lengths(traffic.payloads, len(schedule))
        outcome, decision = self._server.play(start + schedule, lengths), None
        if rule:
            decision, count = _early_end(rule, warmup, schedule, start, outcome)
        if decision:
            schedule, lengths = schedule[:count], lengths[:count]
            outcome = self._server.play(start + schedule, lengths)
        ended = outcome.ended - start
        left_at = np.minimum(ended, schedule + timeout_s).max()
        ledger = self._keep(outcome, lengths, left_at)
        for index in np.flatnonzero(ended > schedule + timeout_s).tolist():
            if index not in ledger.errors:
                ledger.errors[index] = f"no answer within {timeout_s * 1e3:g} ms"
                if ended[index] <= left_at:
                    ledger.late.add(index)
        return Timestamps(schedule, schedule, np.minimum(ended, left_at), ledger, start, decision)

    def closed_loop(self, payloads, concurrency, stall_s, keep=False):
        """A request cannot change what ended before it was sent. So play those that have been sent,
        let the next answer release more, and repeat."""
        start, sent, ends, count = self._clock.now(), [], [], len(concurrency)
        lengths = self._lengths(payloads, count)
        while (index := len(sent)) < count:
            freeing = index - concurrency[index]  # it waits for this answer, counted by their ends
            now = ends[freeing] if freeing >= 0 else 0.0
            answered = np.searchsorted(ends, now, side="right")
            while len(sent) < count and len(sent) - answered < concurrency[len(sent)]:
                sent.append(max(now, sent[-1] + SEND_S) if sent else now)
            outcome = self._server.play(start + np.array(sent), lengths[: len(sent)])
            ends = np.sort(outcome.ended - start)
        ledger = self._keep(outcome, lengths, ends[-1])
        if keep:  # the model echoes
            sound = (index for index in range(count) if index not in ledger.errors)
            ledger.answers = {index: payloads[index % len(payloads)] for index in sound}
        return Timestamps(np.array(sent), np.array(sent), outcome.ended - start, ledger, start)

    def _lengths(self, payloads, count):
        if not self._server.model.is_llm:
            return []
        return [tuple(map(int, payloads[i % len(payloads)].split())) for i in range(count)]

    def _keep(self, outcome, lengths, seconds):
        """Make an outcome happen, in so many seconds, and return its ledger."""
        self._server.keep(outcome)
        self._on_served(outcome)
        self._clock.sleep(float(seconds))
        streams = {
            index: Stream(times, answered=times[0], tokens=output, prompt_tokens=prompt)
            for index, (times, (prompt, output)) in enumerate(
                zip(outcome.token_times, lengths, strict=True)
            )
        }
        errors = dict(outcome.errors)
        return Ledger(outcome.ended.tolist(), errors, refused=set(errors), streams=streams)


def _early_end(rule, warmup, schedule, start, outcome):
    """Ask the rule at each of the generator's reviews. Return its decision, and the number of
    requests that have been sent by then."""
    heard = outcome.ended
    if rule.to_first and outcome.token_times:
        heard = np.array([times[0] for times in outcome.token_times])
    missed = heard - start > schedule + rule.late_s
    missed[list(outcome.errors)] = True
    missed[:warmup] = False
    reviews = np.arange(0, schedule[-1], REVIEW_EVERY_S)
    judged, firsts = np.unique(np.searchsorted(schedule + rule.late_s, reviews), return_index=True)
    late = np.append(0, np.cumsum(missed))[judged]
    for now, count, misses in zip(reviews[firsts], judged.tolist(), late.tolist(), strict=True):
        if decision := rule.decide(max(0, count - warmup), misses):
            return decision, int(np.searchsorted(schedule, now, side="right"))
    return None, len(schedule)
