"""Runs trials: deploys a config, scores it, finds its limit, and later confirms it."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from autotune.measure.confirm import confirm
from autotune.measure.drift import drift, widened
from autotune.measure.limit import estimate_limit, next_rate
from autotune.measure.prober import Prober
from autotune.measure.rig import Load, Rig
from autotune.measure.scoring import Scorer
from autotune.measure.sizing import FEWEST_USEFUL, search_requests
from autotune.model import pbtxt
from autotune.model.source import Model
from autotune.serving.server import ConfigFailed, Server
from autotune.study.spec import Study
from autotune.study.words import (
    Artifact,
    Config,
    ExpectedLoad,
    Probe,
    Quality,
    Timing,
    Trial,
    Variant,
)
from autotune.variants.cache import Built

# No search probe takes more than this share of the budget.
PROBE_SHARE = 1 / 30


@dataclass
class Lab:
    study: Study
    model: Model
    server: Server
    load: Load
    scorer: Scorer
    built: dict[Variant, Built]
    announce: Callable[[str], None] = lambda activity: None
    seconds_left: Callable[[], float] = lambda: math.inf
    _scores: dict[Variant, Quality] = field(default_factory=dict)

    def artifact(self, config: Config) -> Artifact:
        built = self.built[config.variant]
        return Artifact(
            variant_key=built.key,
            files=built.files,
            requirements=built.requirements,
            config_pbtxt=pbtxt.render(self.model.config, config),
        )

    @contextmanager
    def deployed(self, config: Config) -> Iterator[Rig]:
        self.announce("loading")
        folder, text = self.built[config.variant].folder, self.artifact(config).config_pbtxt
        with self.server.deploy(self.model.name, folder, text, self.load.payloads[0]) as deployment:
            yield Rig(deployment, config, self.load)

    def quality(self, config: Config) -> Quality:
        """Of the config's variant, scored once. The baseline's must be asked for first."""
        if config.variant not in self._scores:
            with self.deployed(config.but(dynamic_batching=False, queue_delay_us=0)) as rig:
                self.announce(f"scoring {len(self.scorer.rows)} rows")
                self._scores[config.variant] = self.scorer.alone(rig)
        return self._scores[config.variant]

    def measure(self, trial: Trial, check_batching: bool) -> Trial:
        """A config that fails comes back infeasible, with what was learnt before it did."""
        trial = trial.but(artifact=self.artifact(trial.config))
        try:
            trial = trial.but(quality=self.quality(trial.config))
            if trial.quality.verdict == "fail":
                return trial.failed("quality", _over_the_bar(trial.quality, trial.quality.delta))
            with self.deployed(trial.config) as rig:
                trial, reached_rps = self._warm_up(rig, trial)
                if trial.feasible and check_batching:
                    trial = self._check_batching(rig, trial)
                if trial.feasible:
                    trial = self._find_limit(rig, trial, reached_rps)
                return self._weigh(rig, trial)
        except ConfigFailed as error:
            return trial.failed(error.failure, str(error))

    def confirm(self, trial: Trial, others: Sequence[Trial], share_s: float) -> Trial:
        """`others` show the machine's drift. `share_s` is the time for one confirming probe."""
        try:
            self.quality(trial.config)  # a resumed run has not scored it yet
            with self.deployed(trial.config) as rig:
                self.announce("warming up")
                rig.ramp()
                if trial.quality.batched is None:
                    trial = self._check_batching(rig, trial)
                if trial.feasible:
                    trial = self._confirm_throughput(rig, trial, others, share_s)
                if trial.feasible and self.study.workload.expected_rps:
                    trial = self._at_expected_load(rig, trial, self.study.workload.expected_rps)
                return self._weigh(rig, trial)
        except ConfigFailed as error:
            return trial.failed(error.failure, str(error))

    def _warm_up(self, rig: Rig, trial: Trial) -> tuple[Trial, float]:
        self.announce("warming up")
        idle_ms, overhead_ms = rig.idle()
        idle_mb = rig.deployment.memory_mb()
        trial = trial.but(idle_latency_ms=round(idle_ms, 3), idle_host_memory_mb=idle_mb)
        too_slow = idle_ms > min(self.study.target.bounds_ms.values())
        if too_slow:
            waited = trial.config.queue_delay_us / 1e3 if trial.config.largest_batch > 1 else 0
            seen, reached_rps = {1: (max(1e-3, idle_ms - waited - overhead_ms), 1)}, 0.0
            words = f"it meets the target at no rate: a lone request takes {idle_ms:.3g} ms"
            trial = trial.failed("target", words).but(limit_rps=0.0, limited_by="target")
        else:
            reached_rps, seen = rig.ramp(), rig.batches()
        return trial.but(timing=Timing(batch_ms=seen, overhead_ms=overhead_ms)), reached_rps

    def _check_batching(self, rig: Rig, trial: Trial) -> Trial:
        if trial.config.largest_batch == 1:
            return trial
        self.announce("scoring under concurrent load")
        check = self.scorer.batched(rig)
        trial = trial.but(quality=trial.quality.but(batched=check))
        if check.verdict != "fail":
            return trial
        words = _over_the_bar(trial.quality, check.delta)
        return trial.failed("batching", f"in batches of up to {check.largest_batch}, {words}")

    def _find_limit(self, rig: Rig, trial: Trial, reached_rps: float) -> Trial:
        assert trial.timing is not None
        prober, target = Prober(rig, trial.timing), self.study.target
        predicted = trial.predicted_limit_rps
        own = prober.predicted_limit()
        most_s = max(2.0, self.study.budget.minutes * 60 * PROBE_SHARE)
        rate: float | None = min(own, reached_rps) * 0.95 or reached_rps / 4
        probes: list[Probe] = []
        while rate:
            self.announce(f"probing {rate:.4g} requests/s")
            requests = search_requests(rate, target, most_s)
            probes.append(prober.probe(rate, requests, self._seed(len(probes)), "search"))
            rate = next_rate(probes)
            if rate and FEWEST_USEFUL / rate > 3 * most_s:
                break
            if self.seconds_left() < 0 and estimate_limit(probes).rps:
                break
        trial = trial.but(timing=prober.timing, predicted_limit_rps=predicted or own)
        trial = _with_probes(trial, probes)
        return trial if trial.limit_rps else _never_met(trial)

    def _confirm_throughput(
        self, rig: Rig, trial: Trial, others: Sequence[Trial], share_s: float
    ) -> Trial:
        assert trial.timing is not None
        self.announce("confirming on a fresh schedule")
        prober, seed = Prober(rig, trial.timing), self._seed(100 * (trial.trial + 1))
        target = self.study.target

        def headroom(probes: Sequence[Probe]) -> float:
            return widened(target.headroom, drift([probes, *(other.probes for other in others)]))

        made, passed = confirm(
            prober, trial.probes, target, headroom, seed, share_s, self.seconds_left
        )
        trial = _with_probes(trial, made)
        if passed is None:
            return _never_met(trial)
        rate = passed.offered_rps
        low, high = trial.limit_interval_rps or (rate, rate)
        short = not passed.proven
        return trial.but(
            status="confirmed",
            throughput_rps=round(rate, 2),
            latency_ms=passed.latency_ms,
            limit_rps=max(trial.limit_rps or 0, round(rate, 2)),
            limit_interval_rps=(max(low, round(rate, 2)), max(high, round(rate, 2))),
            limited_by="budget"
            if short
            else "client"
            if passed.client_limited
            else trial.limited_by,
        )

    def _at_expected_load(self, rig: Rig, trial: Trial, rps: float) -> Trial:
        assert trial.throughput_rps
        replicas = math.ceil(rps / trial.throughput_rps)
        rate = rps / replicas
        self.announce(f"probing the expected load, {rate:.4g} requests/s")
        most_s = self.study.budget.minutes * 60 * PROBE_SHARE
        if FEWEST_USEFUL / rate > 3 * most_s:  # too light a load to measure in the time
            return trial.but(
                expected_load=ExpectedLoad(rps=rps, replicas=replicas, rps_per_replica=rate)
            )
        requests = search_requests(rate, self.study.target, most_s)
        probe, _ = rig.probe(rate, requests, self._seed(99), "expected")
        expected = ExpectedLoad(
            rps=rps, replicas=replicas, rps_per_replica=round(rate, 3), latency_ms=probe.latency_ms
        )
        return trial.but(expected_load=expected, probes=(*trial.probes, probe))

    def _weigh(self, rig: Rig, trial: Trial) -> Trial:
        used, most = rig.deployment.memory_mb(), self.study.constraints.host_memory_mb
        trial = trial.but(host_memory_mb=used)
        if trial.feasible and used and most and used > most:
            words = f"it takes {used:.0f} MB, over the {most:g} of constraints.host_memory_mb"
            return trial.failed("constraint", words)
        return trial

    def _seed(self, offset: int) -> int:
        """Search probes share their schedules across configs; each confirmation has its own."""
        return (self.study.seed + 1) * 1_000_000 + offset


def _with_probes(trial: Trial, more: list[Probe]) -> Trial:
    probes = (*trial.probes, *more)
    limit = estimate_limit(probes)
    return trial.but(
        probes=probes,
        limit_rps=limit.rps,
        limit_interval_rps=limit.interval if limit.rps else None,
        limited_by=limit.limited_by,
    )


def _never_met(trial: Trial) -> Trial:
    slowest = min(trial.probes, key=lambda probe: probe.offered_rps)
    p99 = slowest.latency_ms.p99
    seen = f"p99 was {p99:.3g} ms" if p99 else f"requests failed ({slowest.first_error})"
    words = f"it met the target at no rate: at {slowest.offered_rps:.3g} requests/s, {seen}"
    return trial.failed("target", words).but(limit_rps=0.0, limit_interval_rps=None)


def _over_the_bar(quality: Quality, delta: float | None) -> str:
    return f"{quality.metric} changes by {delta:+.3g}, and the bar is {quality.max_drop:.3g}"
