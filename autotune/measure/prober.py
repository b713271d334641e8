"""Probes a config, and learns its timing from each probe by replaying it in the simulation."""

from autotune.load.evidence import Rule
from autotune.load.summary import Purpose
from autotune.measure.rig import Rig
from autotune.simulation.batcher import Batcher
from autotune.simulation.curve import BatchTimes, pace, pooled
from autotune.simulation.limit import Bounds, fit_scale, simulated_limit
from autotune.study.words import Probe, Timing

SIMULATED_REQUESTS = 30_000
LIKE_LOAD = 0.2


class Prober:
    def __init__(self, rig: Rig, timing: Timing, probed_rps: float = 0) -> None:
        self._rig, self.timing = rig, timing
        self._last: tuple[float, BatchTimes] = probed_rps, timing.batch_ms
        pattern = rig.load.pattern
        self.cycle = pattern.cycle
        self._schedule = pattern.schedule(1, max(SIMULATED_REQUESTS, pattern.cycle), seed=0)
        self._bounds = rig.load.target.bounds_ms

    def predicted_limit(self, bounds: Bounds | None = None) -> float:
        batcher = Batcher(self._rig.config, self.timing)
        return round(simulated_limit(batcher, self._schedule, bounds or self._bounds), 2)

    def probe(self, rate: float, requests: int, seed: int, purpose: Purpose, rule: Rule) -> Probe:
        """Its `limit_estimate_rps` is None when the simulation cannot reproduce it."""
        rig = self._rig
        rig.batches()
        probe, times = rig.probe(rate, requests, seed, purpose, rule)
        if not rig.simulated:
            return probe
        # Otherwise the batches' times include waits for the device.
        if not (self.timing.contention or rig.config.overlaps_batches):
            ran = rig.batches()
            (last_rps, before), self._last = self._last, (rate, ran)
            # With several instances, a change of load alone can change how long a batch takes.
            alike = rig.config.instance_count == 1 or abs(last_rps / rate - 1) <= LIKE_LOAD
            if last_rps and alike:
                probe = probe.but(pace=pace(ran, before))
            self.timing = self.timing.but(batch_ms=pooled(self.timing.batch_ms, ran))
        batcher = Batcher(rig.config, self.timing)
        scale, fits = fit_scale(
            batcher, times.scheduled, times.latency_ms, probe.warmup_requests, self._bounds
        )
        if not fits:
            return probe
        self.timing = self.timing.but(scale=round(scale, 4))
        return probe.but(limit_estimate_rps=self.predicted_limit())
