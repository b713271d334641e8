"""Sends one schedule from several processes, each taking every n-th request."""

import ctypes
import math
import mmap
import multiprocessing
import os
import signal
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from time import perf_counter

import numpy as np

from autotune.errors import AutotuneError
from autotune.load.evidence import EarlyEnd, Rule
from autotune.load.generator import Timestamps, open_loop
from autotune.load.transport import Ledger, Payloads, Transport
from autotune.study.arrays import Array

PR_SET_PDEATHSIG = 1
EARLY_ENDS: tuple[EarlyEnd | None, ...] = (None, "enough", "hopeless")
# A generator that lags while this busy needs more processes. One that lags idle was kept waiting.
BUSY = 0.5


@dataclass
class Senders:
    """Chooses the number of processes for a rate, by what earlier probes of the run have cost."""

    fewest: int = 1
    most: int = 1
    _rps_each: float = math.inf

    def needed(self, rps: float) -> int:
        return max(self.fewest, min(self.most, math.ceil(rps / self._rps_each)))

    def learn(self, times: Timestamps) -> None:
        """Note the rate that one process can send, if a probe kept it busy enough to tell."""
        if times.cpu_s / times.processes > BUSY * times.sent.max():
            self._rps_each = BUSY * len(times.sent) / times.cpu_s


class _SharedRule:
    """Applies a rule to the counts of all processes. The first to decide does so for all."""

    def __init__(self, rule: Rule, tallies: Array, own: int) -> None:
        self.rule, self.late_s, self.to_first = rule, rule.late_s, rule.to_first
        self.tallies = tallies  # in shared memory, a row for each process: judged, late, early end
        self.own = own

    def decide(self, judged: int, late: int) -> EarlyEnd | None:
        tallies = self.tallies
        tallies[self.own, :2] = judged, late
        decided = EARLY_ENDS[tallies[:, 2].max()] or self.rule.decide(*tallies[:, :2].sum(axis=0))
        tallies[self.own, 2] = EARLY_ENDS.index(decided)
        return decided


def open_loops(
    processes: int,
    connect: Callable[[Ledger], Transport],
    payloads: Payloads,
    schedule: Array,
    timeout_s: float,
    rule: Rule | None = None,
    warmup: int = 0,
) -> Timestamps:
    processes = min(processes, len(schedule))
    if processes == 1:
        transport = connect(Ledger([0.0] * len(schedule)))
        return open_loop(transport, payloads, schedule, timeout_s, rule, warmup)

    tallies = np.frombuffer(mmap.mmap(-1, processes * 3 * 8), np.int64).reshape(processes, 3)
    parent = os.getpid()

    def work(own: int, pipe: Connection) -> None:
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        if os.getppid() != parent:
            return
        indices = range(own, len(schedule), processes)
        rotation = [payloads[index % len(payloads)] for index in indices[: len(payloads)]]
        transport = connect(Ledger([0.0] * len(indices)))
        shared = rule and _SharedRule(rule, tallies, own)
        warming, share = len(range(own, warmup, processes)), 1 / processes
        pipe.send("ready")
        times, start = schedule[own::processes], pipe.recv()
        pipe.send(open_loop(transport, rotation, times, timeout_s, shared, warming, start, share))

    # Forked, so that all of them share one copy of the payloads. They take no lock that another
    # thread might hold, which is what Python warns of.
    context = multiprocessing.get_context("fork")
    workers, pipes = [], []
    try:
        for own in range(processes):
            ours, theirs = context.Pipe()
            worker = context.Process(target=work, args=(own, theirs), daemon=True)
            with theirs, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                worker.start()
            workers.append(worker)
            pipes.append(ours)
        for pipe in pipes:
            pipe.recv()
        start = perf_counter() + 0.02 + len(schedule) * 2e-7  # one clock serves the whole machine
        for pipe in pipes:
            pipe.send(start)
        return _merged([pipe.recv() for pipe in pipes], schedule)
    except (EOFError, ConnectionError):
        cause = "one of its processes died"
        raise AutotuneError("the load generator", cause, "check the free memory") from None
    finally:
        for worker in workers:
            worker.kill()
            worker.join()


def _merged(parts: list[Timestamps], schedule: Array) -> Timestamps:
    """Merge the processes' timestamps. After an early end, stop at the first unsent request."""
    step = len(parts)
    count = min(len(schedule), *(own + len(part.sent) * step for own, part in enumerate(parts)))
    sent, ended, ledger = np.empty(count), np.empty(count), Ledger([])
    for own, part in enumerate(parts):
        indices = range(own, count, step)
        kept = len(indices)
        sent[own::step], ended[own::step] = part.sent[:kept], part.ended[:kept]
        ledger.errors |= {indices[i]: words for i, words in part.ledger.errors.items() if i < kept}
        ledger.streams |= {indices[i]: own for i, own in part.ledger.streams.items() if i < kept}
        for kind in ("refused", "shed", "late", "unsent"):
            getattr(ledger, kind).update(indices[i] for i in getattr(part.ledger, kind) if i < kept)
    decision = max((part.decision for part in parts), key=EARLY_ENDS.index)
    held_back, cpu_s = any(part.held_back for part in parts), sum(part.cpu_s for part in parts)
    due, start = schedule[:count], parts[0].start
    return Timestamps(due, sent, ended, ledger, start, decision, held_back, cpu_s, step)
