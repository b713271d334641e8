"""Probes a config, and learns its timing from each probe by replaying it in the simulation."""

from collections.abc import Sequence

from autotune.load.evidence import Rule
from autotune.load.generator import Timestamps
from autotune.load.summary import Purpose
from autotune.log import log
from autotune.measure.session import Session
from autotune.measure.steps import step_scale
from autotune.records import MEASURE, Probe, Timing
from autotune.simulation.batcher import Batcher
from autotune.simulation.curve import BatchTimes, pace, pooled
from autotune.simulation.limit import fit_scale, simulated_limit
from autotune.study.target import Bound
from autotune.variants.backends import backend_named


class Prober:
    def __init__(self, session: Session, timing: Timing, probed_rps: float = 0) -> None:
        self._session, self.timing = session, timing
        self._last: tuple[float, BatchTimes] = probed_rps, timing.batch_ms
        pattern = session.load.pattern
        self.cycle = pattern.cycle
        self._schedule = pattern.schedule(1, max(MEASURE.simulated_requests, pattern.cycle), seed=0)
        self._bounds = session.load.target.bounds_ms
        self._tokens = session.load.token_simulation() if timing.steps else None
        self.simulates = session.simulated or self._tokens is not None

    def predicted_limit(self, bounds: Sequence[Bound] = ()) -> float:
        """Return the simulated limit under the target, or under these other bounds."""
        config = self._session.config
        if self._tokens:
            return round(self._tokens.limit(config, self.timing, bounds=bounds), 3)
        allowed = {bound.quantile: bound.ms for bound in bounds} or self._bounds
        return round(simulated_limit(Batcher(config, self.timing), self._schedule, allowed), 2)

    def probe(self, rate: float, requests: int, seed: int, purpose: Purpose, rule: Rule) -> Probe:
        """Probe one rate, and add an estimate of the limit if the simulation reproduces it."""
        session = self._session
        session.batches()
        probe, times = session.probe(rate, requests, seed, purpose, rule)
        outcome = "met" if probe.met_target else "missed"
        log.debug("  %d requests at %.5g a second %s the target", probe.requests, rate, outcome)
        if not self.simulates:
            return probe
        if self._tokens:
            warmup = probe.warmup_requests
            scale, fits = step_scale(self._tokens, session.config, self.timing, times, warmup)
        else:
            probe, (scale, fits) = self._by_batches(probe, times, rate)
        if not fits:
            return probe
        self.timing = self.timing.but(scale=round(scale, 4))
        return probe.but(limit_estimate_rps=self.predicted_limit())

    def _by_batches(
        self, probe: Probe, times: Timestamps, rate: float
    ) -> tuple[Probe, tuple[float, bool]]:
        """Learn the batch times of a probe. Return it with its pace, and the scale that fits it."""
        session = self._session
        # Batch times are of no use where they include waits for the device.
        if not (self.timing.contention or backend_named(session.config.backend).overlaps_batches):
            ran = session.batches()
            (last_rps, before), self._last = self._last, (rate, ran)
            # With several instances, a change of load alone can change how long a batch takes.
            like_load = abs(last_rps / rate - 1) <= MEASURE.like_load_share
            if last_rps and (like_load or session.config.instance_count == 1):
                probe = probe.but(pace=pace(ran, before))
            self.timing = self.timing.but(batch_ms=pooled(self.timing.batch_ms, ran))
        batcher = Batcher(session.config, self.timing)
        warmup = probe.warmup_requests
        return probe, fit_scale(batcher, times.scheduled, times.latency_ms, warmup, self._bounds)
