"""Sends requests as the steps of sequences, for a model that keeps state between them."""

import secrets
from collections import deque
from dataclasses import dataclass, replace
from time import perf_counter

import numpy as np

from autotune.load.generator import closed_loop
from autotune.load.mix import Mix, Traffic
from autotune.load.payloads import OnDemand
from autotune.load.schedule import Pattern
from autotune.load.transport import Address, Ledger, Payloads, Wire
from autotune.study.arrays import Array

ENDING_PATIENCE_S = 10

# Triton pads a text id to this length, and its Python backend then refuses one that is shorter.
TEXT_ID = 128


class Step(bytes):
    """A request that is one step of a sequence. Plain bytes are a whole sequence of one step."""

    sequence: int
    last: bool


def steps(payloads: Payloads, sequences: Array) -> Payloads:
    """Tag each payload with its sequence's number, and with whether it ends that sequence."""
    ends = {number: index for index, number in enumerate(sequences.tolist())}

    def step(index: int) -> Step:
        made = Step(payloads[index])
        made.sequence = int(sequences[index])
        made.last = ends[made.sequence] == index
        return made

    return OnDemand(len(sequences), step)


@dataclass
class Sequences(Mix):
    """Supplies sequences that begin by the arrival pattern, with a fixed gap between their steps. A
    schedule is a window on that traffic, so its first and last sequences are cut short."""

    lengths: Array  # the steps in each sequence; the payloads hold one sequence after another
    gap_s: float

    def traffic(self, pattern: Pattern, rate: float, requests: int, seed: int) -> Traffic:
        longest, mean = int(self.lengths.max()), float(self.lengths.mean())
        lead_s = longest * self.gap_s
        count = int((requests + 2 * rate * lead_s) / self.lengths.min()) + 2
        which = np.arange(count) % len(self.lengths)
        sequence = np.repeat(np.arange(count), self.lengths[which])
        step = np.arange(len(sequence)) - np.searchsorted(sequence, sequence)
        times = pattern.schedule(rate / mean, count, seed)[sequence] + step * self.gap_s - lead_s
        order = np.argsort(times, kind="stable")
        order = order[min(int((times <= 0).sum()), len(order) - requests) :][:requests]
        rows = ((np.cumsum(self.lengths) - self.lengths)[which][sequence] + step)[order]
        times = times[order] - times[order[0]] + 1 / rate
        payloads = steps([self.payloads[row] for row in rows], sequence[order])
        return Traffic(times * (requests / rate / times[-1]), payloads)


class SequenceTransport:
    """Holds a step back until the one before it is answered, since connections keep no order."""

    def __init__(
        self, wire: Wire, text_ids: bool, address: Address, ledger: Ledger, expected: int
    ) -> None:
        self._wire, self._address, self._expected = wire, address, expected
        self._inner, self._stamp = wire.connect(address, ledger, expected), wire.stamp
        self.ledger, self.capacity = ledger, self._inner.capacity
        self._first_id = secrets.randbits(28) << 32 | 1 << 31  # unlike any earlier probe's ids
        self._sending: dict[int, int] = {}  # by sequence, its step in flight
        self._waiting: dict[int, deque[tuple[int, bytes]]] = {}
        self._open: dict[int, bytes] = {}
        self._held, self._text_ids = 0, text_ids

    @property
    def in_flight(self) -> int:
        return self._inner.in_flight + self._held

    def send(self, index: int, payload: bytes) -> None:
        sequence = payload.sequence if isinstance(payload, Step) else -1 - index
        before = self._sending.get(sequence)
        if sequence in self._waiting or (before is not None and not self.ledger.ended[before]):
            self._waiting.setdefault(sequence, deque()).append((index, payload))
            self._held += 1
        else:
            self._send(sequence, index, payload)

    def wait(self, seconds: float) -> None:
        self._inner.wait(seconds)
        for sequence, queue in list(self._waiting.items()):
            while queue and self.ledger.ended[self._sending[sequence]]:
                self._held -= 1
                self._send(sequence, *queue.popleft())
            if not queue:
                del self._waiting[sequence]

    def abandon(self, index: int, reason: str) -> None:
        for queue in self._waiting.values():
            if held := next((held for held in queue if held[0] == index), None):
                queue.remove(held)
                self._held -= 1
                self.ledger.ended[index], self.ledger.errors[index] = perf_counter(), reason
                return
        self._inner.abandon(index, reason)

    def close(self) -> None:
        """Disconnect, and end each open sequence, or it would keep a slot from the next probe."""
        self._inner.close()
        if ends := [self._stamped(n, step, False, True) for n, step in self._open.items()]:
            transport = self._wire.connect(self._address, Ledger([0.0] * len(ends)), self._expected)
            closed_loop(transport, ends, [len(ends)] * len(ends), ENDING_PATIENCE_S)

    def _send(self, sequence: int, index: int, payload: bytes) -> None:
        first, last = sequence not in self._open, getattr(payload, "last", True)
        self._open[sequence], self._sending[sequence] = payload, index
        if last:
            del self._open[sequence]
        self._inner.send(index, self._stamped(sequence, payload, first, last))

    def _stamped(self, sequence: int, payload: bytes, first: bool, last: bool) -> bytes:
        number = self._first_id + sequence
        id_ = str(number).zfill(TEXT_ID) if self._text_ids else number
        flags = {"sequence_id": id_, "sequence_start": first, "sequence_end": last}
        return self._stamp(payload, flags)


def in_sequences(wire: Wire, text_ids: bool) -> Wire:
    return replace(wire, connect=lambda *where: SequenceTransport(wire, text_ids, *where))
