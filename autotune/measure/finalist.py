"""What is done to a config after the search: visits in a comparison, its proof, and a burst."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from autotune.load.stalls import stalls_finding
from autotune.log import activity
from autotune.measure.burst import burst_seconds, recovery
from autotune.measure.calibration import ramp
from autotune.measure.confirm import confirm
from autotune.measure.drift import decay_noise, long_pairs, read_speed, speed_for
from autotune.measure.findings import AtExpectedLoad, Confirmation, Growth
from autotune.measure.limit import distance, estimate_limit, searched, trusted
from autotune.measure.prober import Prober
from autotune.measure.session import Session
from autotune.measure.sizing import is_too_light, search_requests, search_rule
from autotune.measure.soak import soak
from autotune.measure.trial import TrialRunner, failed
from autotune.measure.warmup import warm_up
from autotune.records import MEASURE, ExpectedLoad, Probe, Soak, Trial, Visit, decided
from autotune.serving.server import ConfigFailed


@dataclass(frozen=True)
class Proof:
    """How to confirm one trial."""

    headroom: Callable[[Trial], float]  # the margin below its limit, given its latest speed
    share_s: float  # for each probe
    soak_s: float = 0.0  # 0 for all but the leader
    drift: float = 0.0
    floor_rps: float = 0.0  # the soak steps no lower


@dataclass(frozen=True)
class FinalistRunner(TrialRunner):
    def visit(self, trial: Trial, round_number: int) -> Trial:
        """Read a config's speed, and its limit where one probe can tell that, for one round."""
        try:
            with self._read(trial) as (session, trial):
                assert trial.speed and trial.timing
                first, *_, now = trial.speed.readings_rps
                limit = estimate_limit(searched(trial.probes)).rps * now / first
                probes, probed = trial.probes, False
                if trusted(probes):
                    rate = self._latest_limit(trial, limit) * MEASURE.aim_share
                    activity.debug("probing %.4g requests/s", rate)
                    goal = self.study.goal
                    requests = search_requests(rate, goal, self.allotted_s, brief=True)
                    seed, rule = self.seed(20 + round_number % 70), search_rule(requests, goal)
                    probe = Prober(session, trial.timing).probe(
                        rate, requests, seed, "compare", rule
                    )
                    probes, probed = (
                        (*probes, probe),
                        distance(probe) <= MEASURE.most_trusted_distance,
                    )
                    limit = (probe.limit_estimate_rps or limit) if probed else limit
        except ConfigFailed as error:
            return failed(trial, error)
        self.record(decided("visit", speed_rps=now, limit_rps=limit))
        visit = Visit(round=round_number, speed_rps=now, limit_rps=round(limit, 3), probed=probed)
        return trial.but(probes=probes, visits=(*trial.visits, visit))

    def watch(self, trial: Trial) -> Trial:
        """Load a config anew, and take a long reading of its speed, to learn the drift."""
        assert trial.speed
        self.bench.unload()
        try:
            with self._read(trial, pairs=long_pairs(trial.speed)) as (_, trial):
                return trial
        except ConfigFailed as error:
            return failed(trial, error)

    def confirm(self, trial: Trial, proof: Proof) -> Trial:
        """Confirm a trial's throughput below its limit: by a soak, or by a shorter probe."""
        try:
            if not (trial := self.scored(trial)).feasible:  # another worker may have measured it
                return trial
            with self._read(trial, cold=trial.cold_start_s is None) as (session, trial):
                read_at = session.clock.now()
                trial = trial.but(artifact=self.bench.artifact(trial.config))
                if not trial.quality.is_checked_in_batches:
                    trial = self.checked_in_batches(session, trial)
                if trial.feasible:
                    trial = self._proved(session, trial, proof)
                if trial.feasible and (rps := self.study.workload.expected_rps):
                    trial = self.add(trial, self._at_expected_load(session, trial, rps))
                trial = self.add(trial, session.deployment)
                if not (trial.soak and trial.speed):
                    return trial
                first_rps, aged = trial.speed.readings_rps[-1], read_speed(session, trial.speed)
                noise = decay_noise(aged, proof.drift)
                if first_rps > aged.readings_rps[-1] * noise:
                    aged = read_speed(session, aged, long_pairs(aged))
                if first_rps <= aged.readings_rps[-1] * noise:
                    return trial.but(speed=aged)
                age_s = session.clock.now() - read_at
            return self._with_decay(trial, aged.readings_rps[-1], age_s, noise)
        except ConfigFailed as error:
            return failed(trial, error)

    def stress(self, trial: Trial) -> Trial:
        """Measure how a trial's config recovers from a burst, if there is time for that."""
        rps, most_s = trial.throughput_rps or 0, max(MEASURE.least_patience_s, self.seconds_left())
        burst_s = burst_seconds(rps, self.study.goal.watched.ms)
        if (trial.setup_s or 0) + (1 + MEASURE.least_recovery_bursts) * burst_s <= most_s:
            with suppress(ConfigFailed), self.bench.open(trial.config) as session:
                warm_up(session)
                activity.debug("timing its recovery from a burst")
                watch_s = min(most_s, self.seconds_left() - 2 * burst_s)
                return trial.but(burst=recovery(session, rps, self.seed(98), watch_s))
        return trial

    @contextmanager
    def _read(
        self, trial: Trial, cold: bool = False, pairs: int = 1
    ) -> Iterator[tuple[Session, Trial]]:
        """Deploy and warm a config, and give its trial with a new reading of its speed."""
        with self.bench.open(trial.config, cold) as session:
            activity.debug("warming up")
            if (speed := trial.speed) is None:  # it was stored by a version that read none
                speed = speed_for(ramp(session), session.load.traits.ramp_rounds)
                speed = read_speed(session, speed)
            elif not session.warm:
                warm_up(session)
                session.closed([speed.concurrency] * speed.concurrency)
            yield session, trial.but(speed=read_speed(session, speed, pairs))

    def _latest_limit(self, trial: Trial, scaled_rps: float) -> float:
        """Return the best guess at a config's limit now, from its last visit if it has had one."""
        assert trial.speed
        if not trial.visits:
            return scaled_rps
        last = trial.visits[-1]
        return last.limit_rps * trial.speed.readings_rps[-1] / last.speed_rps

    def _proved(self, session: Session, trial: Trial, proof: Proof) -> Trial:
        assert trial.timing
        prober, goal = Prober(session, trial.timing, trial.probes[-1].offered_rps), self.study.goal
        seed = self.seed(100 * (trial.trial % 9000 + 1) + len(trial.probes))
        rate = (trial.limit_rps or 0) * (1 - (headroom := proof.headroom(trial)))
        self.record(decided("below_limit", rps=rate, headroom=round(headroom, 3)))
        allowed = proof.share_s, self.seconds_left, self.record
        if not proof.soak_s:
            activity.debug("confirming on a fresh schedule")
            return self.add(trial, Confirmation(*confirm(prober, rate, goal, seed, *allowed)))
        activity.debug("soaking for %.0f s", proof.soak_s)
        memory, began = session.memory_mb(), session.clock.now()
        made, passed = soak(prober, rate, goal, seed, proof.soak_s, *allowed, proof.floor_rps)
        found = Soak(
            seconds=round(sum(probe.seconds for probe in made), 1),
            attempts=len(made),
            passed=passed is not None,
            stalls=stalls_finding([each for probe in made for each in probe.stalls], goal.watched),
        )
        grown = Growth(memory, session.memory_mb(), session.clock.now() - began)
        if grown.mb_per_minute() and not self._goes_on(session, grown, made[-1]):
            found = found.but(grown_once_mb=grown.mb(least_share=MEASURE.one_growth_share) or None)
            grown = Growth(grown.after, grown.after, grown.seconds)
        return self.add(self.add(trial, grown), Confirmation(made, passed, found))

    def _goes_on(self, session: Session, grown: Growth, last: Probe) -> bool:
        """Say whether more of a soak's load adds to its growth in memory. An allocator's caches
        fill up once, where a leak goes on."""
        activity.debug("checking whether its memory goes on growing")
        began, requests = session.clock.now(), math.ceil(MEASURE.regrowth_share * last.requests)
        session.probe(last.offered_rps, requests, self.seed(97), "confirm")
        later = Growth(grown.after, session.memory_mb(), session.clock.now() - began)
        return later.mb_per_minute(0, 0) >= MEASURE.regrowth_share * grown.mb_per_minute()

    def _with_decay(self, trial: Trial, aged_rps: float, age_s: float, noise: float) -> Trial:
        """Tell whether a config that slowed during its soak did so with its age. It is loaded anew:
        that cures a model's decay, and not the machine's drift."""
        assert trial.soak and trial.speed
        first_rps, soaked = trial.speed.readings_rps[-1], trial.soak
        self.record(decided("fresh_load", first_rps=first_rps, aged_rps=aged_rps))
        self.bench.unload()
        with self._read(trial) as (_, trial):
            assert trial.speed
            slowdown = min(first_rps, trial.speed.readings_rps[-1]) / aged_rps
        if slowdown <= noise:
            return trial
        return trial.but(soak=soaked.but(decay_per_minute=round((slowdown - 1) / age_s * 60, 3)))

    def _at_expected_load(self, session: Session, trial: Trial, rps: float) -> AtExpectedLoad:
        replicas = math.ceil(rps / (trial.throughput_rps or rps))
        load = ExpectedLoad(rps=rps, replicas=replicas, rps_per_replica=(rate := rps / replicas))
        if is_too_light(rate, self.longest_probe_s):
            return AtExpectedLoad(load, [])
        activity.debug("probing the expected load, %.4g requests/s", rate)
        requests = search_requests(rate, self.study.goal, self.longest_probe_s)
        probe, _ = session.probe(rate, requests, self.seed(99), "expected")
        load = load.but(rps_per_replica=round(rate, 3), latency_ms=probe.latency_ms)
        return AtExpectedLoad(load, [probe])
