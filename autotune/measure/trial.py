"""The steps of a trial: score a config, profile it, find its limit, and later confirm it."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from autotune.log import activity
from autotune.measure import findings
from autotune.measure.bench import Bench, has_files
from autotune.measure.burst import burst_seconds, recovery
from autotune.measure.calibration import Ramp, idle, loaded, ramp
from autotune.measure.confirm import confirm
from autotune.measure.drift import drift, widened
from autotune.measure.findings import AtExpectedLoad, Confirmation, LimitSearch, Profile
from autotune.measure.limit import estimate_limit, may_be_brief, next_rate
from autotune.measure.prober import Prober
from autotune.measure.session import Session
from autotune.measure.sizing import search_requests, search_rule
from autotune.records import MEASURE, Config, Decision, ExpectedLoad, Probe, Trial, decided
from autotune.serving.server import ConfigFailed
from autotune.study.spec import Study


@dataclass(frozen=True)
class TrialRunner:
    """Measures configs on a bench. One that fails comes back infeasible, with what was learnt."""

    bench: Bench
    study: Study
    seconds_left: Callable[[], float] = lambda: math.inf
    record: Callable[[Decision], None] = lambda _: None

    def measure(
        self,
        trial: Trial,
        check_batching: bool,
        rate_to_beat: Callable[[Trial], float] = lambda _: 0,
    ) -> Trial:
        """Score and profile a trial's config, and find its limit. `rate_to_beat` gives the limit
        that it must pass to join the front, once its quality, memory and idle latency are known."""
        trial = trial.but(artifact=self.bench.artifact(trial.config))
        try:
            if not (trial := self._scored(trial)).feasible:
                return trial
            with self.bench.open(trial.config) as session:
                profile = _profile(session)
                trial = self._add(trial.but(artifact=self.bench.artifact(trial.config)), profile)
                if trial.feasible and check_batching:
                    trial = self._checked_in_batches(session, trial)
                if trial.feasible:
                    to_beat = rate_to_beat(self._add(trial, session.deployment))
                    trial = self._add(trial, self._find_limit(session, profile, to_beat))
                return self._add(trial, session.deployment)
        except ConfigFailed as error:
            return _failed(trial, error)

    def confirm(
        self, trial: Trial, others: Sequence[Trial], share_s: float, hold_s: float = 0
    ) -> Trial:
        """Confirm a trial's throughput, in probes of up to `share_s` that try to last `hold_s`.
        `others` show the machine's drift."""
        try:
            if not (trial := self._scored(trial)).feasible:  # another worker may have measured it
                return trial
            with self._warm(trial.config, cold=trial.cold_start_s is None) as session:
                trial = trial.but(artifact=self.bench.artifact(trial.config))
                if trial.quality.batched is None:
                    trial = self._checked_in_batches(session, trial)
                if trial.feasible:
                    trial = self._add(trial, self._confirm(session, trial, others, share_s, hold_s))
                if trial.feasible and (rps := self.study.workload.expected_rps):
                    trial = self._add(trial, self._at_expected_load(session, trial, rps))
                return self._add(trial, session.deployment)
        except ConfigFailed as error:
            return _failed(trial, error)

    def stress(self, trial: Trial) -> Trial:
        """Measure how a trial's config recovers from a burst, if there is time for that."""
        rps, most_s = trial.throughput_rps or 0, max(MEASURE.least_patience_s, self.seconds_left())
        burst_s = burst_seconds(rps, self.study.goal.watched.ms)
        if (trial.setup_s or 0) + (1 + MEASURE.least_recovery_bursts) * burst_s <= most_s:
            with suppress(ConfigFailed), self._warm(trial.config) as session:
                activity.debug("timing its recovery from a burst")
                return trial.but(burst=recovery(session, rps, self._seed(98), most_s))
        return trial

    def _add(self, trial: Trial, finding: findings.Finding) -> Trial:
        return findings.assemble(trial, finding, self.study)

    @contextmanager
    def _warm(self, config: Config, cold: bool = False) -> Iterator[Session]:
        with self.bench.open(config, cold) as session:
            if not session.warm:
                activity.debug("warming up")
                ramp(session)
            yield session

    def _scored(self, trial: Trial) -> Trial:
        """Return the trial with this bench's files and their quality score. An earlier check under
        batching is kept only if it was made on the same files."""
        quality = self.bench.score(trial.config)
        if trial.quality.batched and has_files(self.bench, trial):
            quality = quality.but(batched=trial.quality.batched)
        return self._add(trial.but(artifact=self.bench.artifact(trial.config)), quality)

    def _checked_in_batches(self, session: Session, trial: Trial) -> Trial:
        if trial.config.most_merged == 1 or session.load.traits.scored_under_load:
            return trial
        activity.debug("scoring under concurrent load")
        return self._add(trial, self.bench.score_batched(session))

    def _find_limit(self, session: Session, profile: Profile, rate_to_beat: float) -> LimitSearch:
        reached = profile.ramp
        assert reached
        prober, target, probes = Prober(session, profile.timing), self.study.goal, list[Probe]()
        predicted = prober.predicted_limit() if session.simulated else None
        most_s = max(MEASURE.least_allotted_s, self._longest_probe_s)
        allowed_s = math.inf if session.simulated else MEASURE.unsimulated_probe_lengths * most_s
        first = _first_rate(reached, predicted, session.load.senders.most)
        choice = decided("first_rate", rps=first, ramp_rps=reached.rps, rate_to_beat=rate_to_beat)
        while rate := choice.rps:
            self.record(choice)
            activity.debug("probing %.4g requests/s", rate)
            is_losing = rate < MEASURE.losing_share * rate_to_beat
            seconds = MEASURE.losing_probe_s if is_losing else most_s
            requests = search_requests(rate, target, seconds, may_be_brief(probes, rate_to_beat))
            seed, rule = self._seed(len(probes)), search_rule(requests, target)
            probes.append(prober.probe(rate, requests, seed, "search", rule))
            choice = next_rate(probes, rate_to_beat)
            late = sum(probe.seconds for probe in probes) > allowed_s or self.seconds_left() < 0
            late_with_limit = late and estimate_limit(probes).rps > 0
            if choice.rps and (late_with_limit or _too_light(choice.rps, most_s)):
                choice = decided("out_of_time", wanted_rps=choice.rps)
        self.record(choice)
        return LimitSearch(probes, prober.timing, predicted)

    def _confirm(
        self, session: Session, trial: Trial, others: Sequence[Trial], share_s: float, hold_s: float
    ) -> Confirmation:
        assert trial.timing is not None
        activity.debug("confirming on a fresh schedule")
        prober = Prober(session, trial.timing, trial.probes[-1].offered_rps)
        seed, target = self._seed(100 * (trial.trial % 9000 + 1)), self.study.goal

        def headroom(probes: Sequence[Probe]) -> float:
            return widened(target.headroom, drift([probes, *(other.probes for other in others)]))

        timing = share_s, self.seconds_left, hold_s
        made, passed = confirm(prober, trial.probes, target, headroom, seed, *timing, self.record)
        return Confirmation(made, passed)

    def _at_expected_load(self, session: Session, trial: Trial, rps: float) -> AtExpectedLoad:
        replicas = math.ceil(rps / (trial.throughput_rps or rps))
        load = ExpectedLoad(rps=rps, replicas=replicas, rps_per_replica=(rate := rps / replicas))
        if _too_light(rate, self._longest_probe_s):
            return AtExpectedLoad(load, [])
        activity.debug("probing the expected load, %.4g requests/s", rate)
        requests = search_requests(rate, self.study.goal, self._longest_probe_s)
        probe, _ = session.probe(rate, requests, self._seed(99), "expected")
        load = load.but(rps_per_replica=round(rate, 3), latency_ms=probe.latency_ms)
        return AtExpectedLoad(load, [probe])

    @property
    def _longest_probe_s(self) -> float:
        return self.study.budget.minutes * 60 * MEASURE.probe_budget_share

    def _seed(self, offset: int) -> int:
        """Return a schedule's seed. Only search probes share their seeds across configs."""
        return (self.study.seed + 1) * 1_000_000 + offset


def _profile(session: Session) -> Profile:
    """Warm a deployment, and learn its idle memory, its timing and the rate that a ramp reaches."""
    activity.debug("warming up")
    up, load = session.deployment, session.load
    if not load.traits.warms_itself:  # each instance allocates much at its first call
        session.one_by_one(load.mix.for_each_model(session.config.most_instances))
    memory = up.memory_mb(), up.meter.held_mb() if up.meter else None
    if (lone := idle(session)).missed:
        return Profile(lone, *memory, lone.timing)
    timing, reached = loaded(session, lone.timing)
    return Profile(lone, *memory, timing, reached, round(session.load_s + session.warmup_s, 2))


def _first_rate(reached: Ramp, predicted: float | None, most_senders: int) -> float:
    if predicted is None:
        return MEASURE.unsimulated_start_share * reached.rps
    senders = most_senders if reached.client_limited else 1  # a ramp has one; a probe, several
    reachable = reached.rps * MEASURE.ramp_shortfall_factor * senders
    aimed = min(predicted, reachable) * MEASURE.aim_share
    return aimed or MEASURE.hopeless_start_share * reached.rps


def _too_light(rate: float, most_s: float) -> bool:
    """Say whether even the fewest useful requests would take far longer than a probe may."""
    return MEASURE.fewest_requests / rate > MEASURE.patience_factor * most_s


def _failed(trial: Trial, error: ConfigFailed) -> Trial:
    return trial.failed(error.failure, str(error)).but(cause=next(iter(error.causes), None))
