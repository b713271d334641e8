"""Sends load: open loop to measure, and closed loop to warm up and to collect answers."""

import gc
import math
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from time import perf_counter

import numpy as np

from autotune.load.transport import Ledger, Payloads, Transport
from autotune.study.arrays import Array

REVIEW_EVERY_S = 0.02


@dataclass(frozen=True)
class Timestamps:
    """Seconds from the start, for each request that was sent."""

    scheduled: Array
    sent: Array
    ended: Array
    ledger: Ledger
    cut_short: bool

    @property
    def latency_ms(self) -> Array:
        # From when the request should have left. Timing from the send would hide every delay that
        # held the generator back, and a struggling server causes most of those.
        latency: Array = (self.ended - self.scheduled) * 1e3
        latency[list(self.ledger.errors)] = np.inf
        return latency


@contextmanager
def _undisturbed(transport: Transport) -> Iterator[None]:
    collecting = gc.isenabled()
    gc.disable()
    try:
        with closing(transport):
            yield
    finally:
        if collecting:
            gc.enable()


def open_loop(
    transport: Transport,
    payloads: Payloads,
    schedule: Array,
    timeout_s: float,
    late_s: float = math.inf,
    most_late: int = 0,
    counted_from: int = 0,
) -> Timestamps:
    """Sends each request at its time, whether or not earlier ones have returned.

    Stops sending once more than `most_late` requests, from `counted_from` on, have failed or taken
    longer than `late_s`.
    """
    ledger, send, wait = transport.ledger, transport.send, transport.wait
    ended, errors, rotation = ledger.ended, ledger.errors, len(payloads)
    count = len(schedule)
    sent = [0.0] * count
    overdue = f"no answer within {timeout_s * 1e3:g} ms"
    following = oldest = judged = late = 0
    with _undisturbed(transport):
        start = review = perf_counter() + 0.005 + count * 1e-7
        due = (schedule + start).tolist()
        while following < count or transport.in_flight:
            now = perf_counter()
            may_send = following < count and transport.in_flight < transport.capacity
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

            review = now + REVIEW_EVERY_S
            while oldest < following and (ended[oldest] or due[oldest] + timeout_s < now):
                if not ended[oldest]:
                    transport.abandon(oldest, overdue)
                oldest += 1
            while judged < following and due[judged] + late_s < now:
                missed = not 0 < ended[judged] <= due[judged] + late_s or judged in errors
                late += missed and judged >= counted_from
                judged += 1
            if late > most_late:
                count = following

    end = np.array(ended[:count]) - start
    for index in np.flatnonzero(end - schedule[:count] > timeout_s):
        errors.setdefault(int(index), overdue)
    return Timestamps(
        schedule[:count], np.array(sent[:count]) - start, end, ledger, count < len(schedule)
    )


def closed_loop(
    transport: Transport, payloads: Payloads, concurrency: Sequence[int], stall_s: float
) -> Timestamps:
    """Sends request i once fewer than `concurrency[i]` are in flight.

    Gives up when nothing at all comes back for `stall_s`.
    """
    ledger, count = transport.ledger, len(concurrency)
    sent: list[float] = []
    with _undisturbed(transport):
        start = heard = perf_counter()
        while len(sent) < count or transport.in_flight:
            index, waiting = len(sent), transport.in_flight
            if index < count and waiting < min(concurrency[index], transport.capacity):
                sent.append(perf_counter())
                transport.send(index, payloads[index % len(payloads)])
                continue
            transport.wait(stall_s)
            if transport.in_flight < waiting:
                heard = perf_counter()
            elif perf_counter() - heard >= stall_s:
                for stuck in (i for i in range(index) if not ledger.ended[i]):
                    transport.abandon(stuck, f"no answer within {stall_s * 1e3:g} ms")
                stalled = True
                break
        else:
            stalled = False
    times = np.array(sent) - start
    return Timestamps(times, times, np.array(ledger.ended[: len(sent)]) - start, ledger, stalled)
