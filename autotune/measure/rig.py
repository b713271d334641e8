"""Puts load on one deployment, and tells a slow server from a broken one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from autotune.load.evidence import allowed_misses
from autotune.load.generator import Timestamps, closed_loop, open_loop
from autotune.load.http import HttpTransport
from autotune.load.schedule import schedule
from autotune.load.summary import Purpose, summarize
from autotune.load.transport import Ledger, Payloads
from autotune.serving.server import ConfigFailed, Deployment, RequestRefused
from autotune.serving.triton import server_words
from autotune.simulation.curve import BatchTimes
from autotune.study.spec import Arrivals, Target
from autotune.study.words import Config, Failure, Probe

WARMUP_SHARE = 0.05
IDLE_REQUESTS = 12
# A search probe is hopeless once its misses are this many times what the target allows.
HOPELESS = 8
# A model may fail this share of requests for reasons of its own. They count as misses.
TOLERATED_ERRORS = 0.02


@dataclass(frozen=True)
class Load:
    payloads: Payloads
    arrivals: Arrivals
    target: Target
    timeout_s: float


class Rig:
    def __init__(self, deployment: Deployment, config: Config, load: Load) -> None:
        self.deployment, self.config, self.load = deployment, config, load
        self._totals = deployment.batch_totals()

    @property
    def saturating_concurrency(self) -> int:
        """Enough for each instance to run a full batch while another waits."""
        return (self.config.instance_count + 1) * self.config.largest_batch

    def batches(self) -> BatchTimes:
        """The batches that ran since the last call."""
        before, self._totals = self._totals, self.deployment.batch_totals()
        ran = {}
        for size, (total_ms, total) in self._totals.items():
            earlier_ms, earlier = before.get(size, (0.0, 0))
            if total > earlier:
                ran[size] = ((total_ms - earlier_ms) / (total - earlier), total - earlier)
        return ran

    def idle(self) -> tuple[float, float]:
        """The median latency of a lone request, and the part outside the queue and the model."""
        self._closed(self.load.payloads, [1] * 3)
        self.batches()
        latency = self._closed(self.load.payloads, [1] * IDLE_REQUESTS).latency_ms
        waited = self.config.queue_delay_us / 1e3 if self.config.largest_batch > 1 else 0
        executing = max((ms for ms, _ in self.batches().values()), default=0.0)
        median = float(np.median(latency))
        return median, max(0.0, median - waited - executing)

    def ramp(self) -> float:
        """Warms up through batches of every size, and returns the best rate that was reached."""
        top, best = self.saturating_concurrency, 0.0
        slowest = max(self.load.target.bounds_ms.values())
        for level in sorted({min(2**power, top) for power in range(top.bit_length() + 1)}):
            times = self._closed(self.load.payloads, [level] * max(16, 4 * level))
            best = max(best, len(times.ended) / float(times.ended.max()))
            if np.median(times.latency_ms) > 3 * slowest:
                break
        return best

    def probe(
        self, rate: float, requests: int, seed: int, purpose: Purpose
    ) -> tuple[Probe, Timestamps]:
        load, warmup = self.load, math.ceil(requests * WARMUP_SHARE)
        quantile, bound_ms = max(load.target.bounds_ms.items())
        most_late = requests
        if purpose == "search":
            most_late = max(10, round(requests * min(0.6, HOPELESS * (1 - quantile))))
        elif purpose == "confirm":
            most_late = max(10, allowed_misses(requests, quantile))
        ledger = Ledger([0.0] * (warmup + requests))
        times = open_loop(
            HttpTransport(
                self.deployment.address, ledger, 8 + min(500, int(rate * bound_ms / 1e3))
            ),
            load.payloads,
            schedule(load.arrivals, rate, warmup + requests, seed),
            load.timeout_s,
            bound_ms / 1e3,
            most_late,
            counted_from=warmup,
        )
        if ledger.errors and purpose != "measure":
            self._check_errors(ledger, len(times.ended))
            self._closed(load.payloads, [1])  # waits out any backlog, or finds the hang
        return summarize(times, warmup, load.target, rate, seed, purpose), times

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
        refusal = RequestRefused("crash", server_words(errors[0]))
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
        transport = HttpTransport(self.deployment.address, ledger, max(concurrency))
        stall_s = self.load.timeout_s + self.config.queue_delay_us / 1e6
        times = closed_loop(transport, payloads, concurrency, stall_s)
        if times.cut_short:
            raise self._failure("hang", f"nothing was answered for {stall_s:g} s")
        if checked and ledger.errors:
            self._check_errors(ledger, len(concurrency))
        return times

    def _check_errors(self, ledger: Ledger, requests: int) -> None:
        self._check_alive(ledger.errors)
        failed = [
            words
            for index, words in ledger.errors.items()
            if words.startswith("HTTP") and index not in ledger.rejected
        ]
        if len(failed) > max(1, TOLERATED_ERRORS * requests):
            words = f"{len(failed)} of {requests} requests failed: {server_words(failed[0])}"
            raise ConfigFailed("crash", words)

    def _check_alive(self, errors: dict[int, str]) -> None:
        # A dead instance is never restarted, though the others may answer nearly everything.
        for words in errors.values():
            if "not healthy" in words or "cannot connect" in words:
                raise self._failure("crash", server_words(words))

    def _failure(self, failure: Failure, words: str) -> ConfigFailed:
        return ConfigFailed(failure, "; ".join(filter(None, (words, self.deployment.last_words()))))
