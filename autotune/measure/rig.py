"""Puts load on one deployment, and tells a slow server from a broken one."""

import contextlib
import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from autotune.load.evidence import Rule
from autotune.load.generator import Timestamps, closed_loop, open_loop
from autotune.load.processes import open_loops
from autotune.load.schedule import Pattern
from autotune.load.summary import Purpose, summarize
from autotune.load.transport import Ledger, Payloads, Wire
from autotune.serving.server import ConfigFailed, Deployment, RequestRefused, Totals
from autotune.simulation.curve import BatchTimes, pooled
from autotune.study.arrays import Array
from autotune.study.spec import Target
from autotune.study.words import Config, Failure, LatencySplit, Probe

WARMUP_SHARE = 0.05
MOST_WARMUP_S = 0.25
# A model may fail this share of requests for reasons of its own. They count as misses.
TOLERATED_ERRORS = 0.02
# A generator that lags while this busy needs more processes. One that lags idle was kept waiting.
BUSY = 0.5
# On a busy host, Triton's HTTP front end has lost answers when 290 or more were ready at once.
SAFE_CONCURRENCY = 256


@dataclass(frozen=True)
class Load:
    wire: Wire
    payloads: Payloads
    pattern: Pattern
    target: Target
    timeout_s: float
    processes: tuple[int, int] = (1, 1)  # the generator's, at first and at most


class Rig:
    def __init__(self, deployment: Deployment, config: Config, load: Load) -> None:
        self.deployment, self.config, self.load = deployment, config, load
        self.warm = False
        self._totals = deployment.totals().batches
        self._processes = load.processes[0]

    @property
    def saturating_concurrency(self) -> int:
        """Enough for each instance to run a full batch while another waits."""
        instances, batch = self.config.instance_count, self.config.largest_batch
        return min((instances + 1) * batch, max(SAFE_CONCURRENCY, batch + instances))

    def batches(self) -> BatchTimes:
        """The batches that ran since the last call, by their size in requests."""
        before, self._totals = self._totals, self.deployment.totals().batches
        ran: BatchTimes = {}
        for size, (total_ms, total) in self._totals.items():
            earlier_ms, earlier = before.get(size, (0.0, 0))
            if total > earlier:
                times = (total_ms - earlier_ms) / (total - earlier), total - earlier
                requests = max(1, round(size / self.config.rows_per_request))
                ran = pooled(ran, {requests: times})
        return ran

    def closed(self, concurrency: Sequence[int]) -> Timestamps:
        """Of the workload's requests: number i leaves once under `concurrency[i]` are in flight."""
        return self._closed(self.load.payloads, concurrency)

    def timed(self, schedule_ms: Array) -> Timestamps:
        """A few of the workload's requests, each at its time."""
        load, ledger = self.load, Ledger([0.0] * len(schedule_ms))
        transport = load.wire.connect(self.deployment.address, ledger, len(schedule_ms))
        times = open_loop(transport, load.payloads, schedule_ms / 1e3, load.timeout_s)
        if ledger.errors:
            self._check_errors(ledger, len(schedule_ms))
            self.closed([1])  # finds a hang
        return times

    def probe(
        self, rate: float, requests: int, seed: int, purpose: Purpose, rule: Rule | None = None
    ) -> tuple[Probe, Timestamps]:
        """One that the GPU's state disturbs is made again, once, and then flagged."""
        probe, times = self._attempt(rate, requests, seed, purpose, rule)
        if probe.disturbed:
            probe, times = self._attempt(rate, requests, seed, purpose, rule)
            return probe.but(repeated=True), times
        return probe, times

    def send(
        self, schedule: Array, rule: Rule | None, warmup: int = 0, checked: bool = True
    ) -> Timestamps:
        load, bound_s = self.load, max(self.load.target.bounds_ms.values()) / 1e3
        in_flight = len(schedule) * bound_s / max(float(schedule[-1]), bound_s)
        expected = 8 + min(500, int(in_flight)) // self._processes
        times = open_loops(
            self._processes,
            lambda ledger: load.wire.connect(self.deployment.address, ledger, expected),
            load.payloads,
            schedule,
            load.timeout_s,
            copy.deepcopy(rule),
            warmup,
        )
        if times.ledger.errors and checked:
            self._check_errors(times.ledger, len(times.ended))
            self.closed([1])  # waits out any backlog, or finds the hang
        return times

    def _attempt(
        self, rate: float, requests: int, seed: int, purpose: Purpose, rule: Rule | None
    ) -> tuple[Probe, Timestamps]:
        """One that the generator cannot keep up with is made again, by twice the processes."""
        load, bound_s = self.load, max(self.load.target.bounds_ms.values()) / 1e3
        warmup = math.ceil(min(requests * WARMUP_SHARE, rate * max(MOST_WARMUP_S, 3 * bound_s)))
        schedule, meter = (
            load.pattern.schedule(rate, warmup + requests, seed),
            self.deployment.meter,
        )
        before = self._totals_if_alive()
        with contextlib.ExitStack() as stack:
            readings = stack.enter_context(meter.sampling()) if meter else []
            times = self.send(schedule, rule, warmup, checked=purpose != "measure")
        probe = summarize(times, warmup, load.target, rate, seed, purpose)
        busy = times.cpu_s / times.processes > BUSY * times.sent.max()
        if probe.client_limited and busy and self._processes < load.processes[1]:
            self._processes = min(2 * self._processes, load.processes[1])
            return self._attempt(rate, requests, seed, purpose, rule)
        gpu = meter.use(readings, probe.achieved_rps) if meter else None
        split = _split(before, self._totals_if_alive(), times)
        return probe.but(latency_split_ms=split, gpu=gpu, disturbed=gpu and gpu.disturbance), times

    def _totals_if_alive(self) -> Totals | None:
        """The requests themselves tell better how a server has ended."""
        try:
            return self.deployment.totals()
        except ConfigFailed:
            return None

    def answers(self, payloads: Payloads, concurrency: Sequence[int]) -> list[bytes]:
        """One for each payload. A request that a full queue sheds, or that fails, is sent again."""
        answers: dict[int, bytes] = {}
        ledger = self._closed(payloads, concurrency, answers, checked=False).ledger
        self._check_alive(ledger.errors)
        for row in sorted(ledger.errors):
            answers[row] = self._answer_alone(payloads, row)
        self._check_errors(ledger, len(payloads))
        return [answers[row] for row in range(len(payloads))]

    def _answer_alone(self, payloads: Payloads, row: int) -> bytes:
        answers: dict[int, bytes] = {}
        errors = self._closed([payloads[row]], [1, 1], answers, checked=False).ledger.errors
        if answers:
            return next(iter(answers.values()))
        self._check_alive(errors)
        refusal = RequestRefused("crash", errors[0])
        refusal.row = row
        raise refusal

    def _closed(
        self,
        payloads: Payloads,
        concurrency: Sequence[int],
        answers: dict[int, bytes] | None = None,
        checked: bool = True,
    ) -> Timestamps:
        ledger = Ledger([0.0] * len(concurrency), answers=answers)
        transport = self.load.wire.connect(self.deployment.address, ledger, max(concurrency))
        stall_s = self.load.timeout_s + self.config.queue_delay_us / 1e6
        times = closed_loop(transport, payloads, concurrency, stall_s)
        if times.cut_short:
            raise self._failure("hang", f"nothing was answered for {stall_s:g} s")
        if checked and ledger.errors:
            self._check_errors(ledger, len(concurrency))
        return times

    def _check_errors(self, ledger: Ledger, requests: int) -> None:
        self._check_alive(ledger.errors)
        failed = [ledger.errors[index] for index in sorted(ledger.refused - ledger.shed)]
        if len(failed) > max(1, TOLERATED_ERRORS * requests):
            words = f"{len(failed)} of {requests} requests failed: {failed[0]}"
            raise ConfigFailed("crash", words)

    def _check_alive(self, errors: dict[int, str]) -> None:
        # A dead instance is never restarted, though the others may answer nearly everything.
        for words in errors.values():
            if "not healthy" in words or "cannot connect" in words:
                raise self._failure("crash", words)

    def _failure(self, failure: Failure, words: str) -> ConfigFailed:
        return ConfigFailed(failure, "; ".join(filter(None, (words, self.deployment.last_words()))))


def _split(before: Totals | None, after: Totals | None, times: Timestamps) -> LatencySplit | None:
    """Triton's statistics are running totals, so they give means and no percentiles."""
    latency = times.latency_ms
    answered = latency[np.isfinite(latency)]
    if not (before and after and after.requests > before.requests and len(answered)):
        return None
    count = after.requests - before.requests
    queue = (after.queue_ms - before.queue_ms) / count
    compute = (after.compute_ms - before.compute_ms) / count
    other = max(0.0, float(answered.mean()) - queue - compute)
    return LatencySplit(queue=round(queue, 3), compute=round(compute, 3), other=round(other, 3))
