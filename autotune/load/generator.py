"""Sends load: open loop to measure, and closed loop to warm up and to collect answers."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from time import perf_counter, process_time

import numpy as np

from autotune.load.evidence import EarlyEnd, Rule
from autotune.load.promptness import punctual_wakeups
from autotune.load.transport import Ledger, Payloads, Transport
from autotune.study.arrays import Array

REVIEW_EVERY_S = 0.02
# The server and the kernel never have to hold more than this, however great the overload.
MOST_BYTES_IN_FLIGHT = 256 * 2**20


@dataclass(frozen=True)
class Timestamps:
    """The times at which each request was due, was sent and ended, in seconds from the start."""

    scheduled: Array
    sent: Array
    ended: Array
    ledger: Ledger
    start: float = 0.0  # perf_counter() at the start, since the ledger's times are on that clock
    decision: EarlyEnd | None = None  # why it ended early
    held_back: bool = False  # some requests waited for room among those in flight
    cpu_s: float = 0.0
    processes: int = 1

    @property
    def cut_short(self) -> bool:
        return self.decision == "hopeless"

    @property
    def latency_ms(self) -> Array:
        # Measure from when the request was due. Timing from the send would hide every delay that
        # held the generator back, and a struggling server causes most of those.
        latency: Array = (self.ended - self.scheduled) * 1e3
        latency[list(self.ledger.errors)] = np.inf
        return latency


def open_loop(
    transport: Transport,
    payloads: Payloads,
    schedule: Array,
    timeout_s: float,
    rule: Rule | None = None,
    warmup: int = 0,
    start: float | None = None,
    share: float = 1,
) -> Timestamps:
    """Send each request at its scheduled time, whether or not earlier ones have returned.

    The rule sees the requests from `warmup` on. One of several processes is given their common
    `start`, and its `share` of the bound on requests in flight.
    """
    ledger, send, wait = transport.ledger, transport.send, transport.wait
    ended, errors, rotation = ledger.ended, ledger.errors, len(payloads)
    fitting = min(transport.capacity, MOST_BYTES_IN_FLIGHT // max(1, *map(len, payloads)))
    room, count = max(1, int(fitting * share)), len(schedule)
    sent = [0.0] * count
    overdue = f"no answer within {timeout_s * 1e3:g} ms"
    following = oldest = judged = late = 0
    decision, held_back = None, False
    with closing(transport), punctual_wakeups():
        start = review = start or perf_counter() + 0.005 + count * 1e-7
        due, cpu_before = (schedule + start).tolist(), process_time()
        while following < count or (transport.in_flight and oldest < following):
            now = perf_counter()
            may_send = following < count and transport.in_flight < room
            if may_send and due[following] <= now:
                sent[following] = now
                send(following, payloads[following % rotation])
                following += 1
                if following & 7:  # even when behind, stop to read answers as they come
                    continue
                wait(0)
            else:
                wait((min(due[following], review) if may_send else review) - now)
            if now < review:
                continue

            review, room = now + REVIEW_EVERY_S, min(room, transport.capacity)
            held_back |= transport.in_flight >= room
            # An overdue request keeps its place in flight, as it does in the server's queue. One
            # that is overdue before there is room for it is never sent.
            while following < count and due[following] + timeout_s < now:
                sent[following] = ended[following] = now
                errors[following] = overdue
                ledger.unsent.add(following)
                following += 1
            while oldest < following and (ended[oldest] or due[oldest] + timeout_s < now):
                oldest += 1
            if rule is None or decision:
                continue
            while judged < count and due[judged] + rule.late_s < now:
                stream = rule.to_first and ledger.streams.get(judged)
                heard = stream.times[0] if stream and stream.times else ended[judged]
                missed = not 0 < heard <= due[judged] + rule.late_s or judged in errors
                late += missed and judged >= warmup
                judged += 1
            if following < count and (decision := rule.decide(max(0, judged - warmup), late)):
                for unsent in range(following, judged):
                    sent[unsent] = ended[unsent] = now
                    errors[unsent] = "the server was too far behind to be sent it"
                    ledger.unsent.add(unsent)
                count = following = max(following, judged)
        cpu_s = process_time() - cpu_before
        for stuck in (index for index in range(count) if not ended[index]):
            transport.abandon(stuck, overdue)

    end = np.array(ended[:count]) - start
    ledger.late = set(np.flatnonzero(end - schedule[:count] > timeout_s).tolist()) - errors.keys()
    errors.update(dict.fromkeys(ledger.late, overdue))
    left = np.array(sent[:count]) - start
    return Timestamps(schedule[:count], left, end, ledger, start, decision, held_back, cpu_s)


def closed_loop(
    transport: Transport, payloads: Payloads, concurrency: Sequence[int], stall_s: float
) -> Timestamps:
    """Send request i once fewer than `concurrency[i]` are in flight, and return the times. Give up
    when nothing at all comes back for `stall_s`."""
    ledger, count = transport.ledger, len(concurrency)
    sent: list[float] = []
    decision: EarlyEnd | None = None
    with closing(transport), punctual_wakeups():
        start = heard = perf_counter()
        cpu_before = process_time()
        while len(sent) < count or transport.in_flight:
            index, waiting = len(sent), transport.in_flight
            if index < count and waiting < min(concurrency[index], transport.capacity):
                payload = payloads[index % len(payloads)]
                sent.append(perf_counter())
                transport.send(index, payload)
                continue
            transport.wait(stall_s)
            if transport.in_flight < waiting:
                heard = perf_counter()
            elif perf_counter() - heard >= stall_s:
                for stuck in (i for i in range(index) if not ledger.ended[i]):
                    transport.abandon(stuck, f"no answer within {stall_s * 1e3:g} ms")
                decision = "hopeless"
                break
        cpu_s = process_time() - cpu_before
    times = np.array(sent) - start
    ended = np.array(ledger.ended[: len(sent)]) - start
    return Timestamps(times, times, ended, ledger, start, decision, cpu_s=cpu_s)
