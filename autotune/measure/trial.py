"""A config's first trial: score it, profile it, and find its limit."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from autotune.log import activity
from autotune.measure import findings
from autotune.measure.bench import Bench, has_files
from autotune.measure.calibration import Ramp, idle, loaded
from autotune.measure.drift import read_speed, speed_for
from autotune.measure.findings import Growth, LimitSearch, Profile
from autotune.measure.limit import estimate_limit, may_be_brief, next_rate
from autotune.measure.prober import Prober
from autotune.measure.session import Session
from autotune.measure.sizing import is_too_light, search_requests, search_rule
from autotune.records import MEASURE, Decision, Probe, Speed, Trial, decided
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
        that it must pass to join the front, once its quality, memory and idle latency are known.
        A trial that comes with an earlier run's quality is not scored."""
        trial = trial.but(artifact=self.bench.artifact(trial.config))
        try:
            if not (trial.quality.from_run or (trial := self.scored(trial)).feasible):
                return trial
            with self.bench.open(trial.config) as session:
                profile = _profile(session, trial.speed)
                trial = self.add(trial.but(artifact=self.bench.artifact(trial.config)), profile)
                if trial.feasible and check_batching:
                    trial = self.checked_in_batches(session, trial, brief=True)
                if trial.feasible:
                    to_beat = rate_to_beat(self.add(trial, session.deployment))
                    memory, began = session.memory_mb(), session.clock.now()
                    trial = self.add(trial, self._find_limit(session, profile, to_beat))
                    grown = Growth(memory, session.memory_mb(), session.clock.now() - began)
                    trial = self.add(trial, grown)
                return self.add(trial, session.deployment)
        except ConfigFailed as error:
            return failed(trial, error)

    def add(self, trial: Trial, finding: findings.Finding) -> Trial:
        return findings.assemble(trial, finding, self.study)

    def scored(self, trial: Trial) -> Trial:
        """Return the trial with this bench's files and their quality score. An earlier check under
        batching is kept only if it was made on the same files."""
        quality = self.bench.score(trial.config)
        if trial.quality.batched and has_files(self.bench, trial):
            quality = quality.but(batched=trial.quality.batched)
        return self.add(trial.but(artifact=self.bench.artifact(trial.config)), quality)

    def checked_in_batches(self, session: Session, trial: Trial, brief: bool = False) -> Trial:
        if trial.config.most_merged == 1 or session.load.traits.scored_under_load:
            return trial
        activity.debug("scoring under concurrent load")
        return self.add(trial, self.bench.score_batched(session, brief))

    def _find_limit(self, session: Session, profile: Profile, rate_to_beat: float) -> LimitSearch:
        reached = profile.ramp
        assert reached
        prober, target, probes = Prober(session, profile.timing), self.study.goal, list[Probe]()
        predicted = prober.predicted_limit() if prober.simulates else None
        most_s = self.allotted_s
        allowed_s = math.inf if session.simulated else MEASURE.unsimulated_probe_lengths * most_s
        first = _first_rate(reached, predicted, session.load.senders.most)
        choice = decided("first_rate", rps=first, ramp_rps=reached.rps, rate_to_beat=rate_to_beat)
        while rate := choice.rps:
            self.record(choice)
            activity.debug("probing %.4g requests/s", rate)
            is_losing = rate < MEASURE.losing_share * rate_to_beat
            seconds = MEASURE.losing_probe_s if is_losing else most_s
            requests = search_requests(rate, target, seconds, may_be_brief(probes, rate_to_beat))
            seed, rule = self.seed(len(probes)), search_rule(requests, target)
            probes.append(prober.probe(rate, requests, seed, "search", rule))
            choice = next_rate(probes, rate_to_beat)
            late = sum(probe.seconds for probe in probes) > allowed_s or self.seconds_left() < 0
            late_with_limit = late and estimate_limit(probes).rps > 0
            if choice.rps and (late_with_limit or is_too_light(choice.rps, most_s)):
                choice = decided("out_of_time", wanted_rps=choice.rps)
        self.record(choice)
        return LimitSearch(probes, prober.timing, predicted)

    @property
    def longest_probe_s(self) -> float:
        return self.study.budget.minutes * 60 * MEASURE.probe_budget_share

    @property
    def allotted_s(self) -> float:
        """Return the seconds that a probe near a config's limit may take."""
        return max(MEASURE.least_allotted_s, self.longest_probe_s)

    def seed(self, offset: int) -> int:
        """Return a schedule's seed. Configs share theirs in the search, and in each round."""
        return (self.study.seed + 1) * 1_000_000 + offset


def _profile(session: Session, speed: Speed | None) -> Profile:
    """Warm a deployment, and learn its idle memory, its timing and the rate that a ramp reaches."""
    activity.debug("warming up")
    load = session.load
    if not load.traits.warms_itself:  # each instance allocates much at its first call
        session.one_by_one(load.mix.for_each_model(session.config.most_instances))
    memory = session.memory_mb()
    if (lone := idle(session)).missed:
        return Profile(lone, *memory, lone.timing)
    timing, reached = loaded(session, lone.timing)
    speed = speed or speed_for(reached, load.traits.ramp_rounds)
    speed = read_speed(session, speed.but(readings_rps=(), gaps=(), pairs=()))
    setup_s = round(session.load_s + session.warmup_s, 2)
    return Profile(lone, *memory, timing, reached, setup_s, speed)


def _first_rate(reached: Ramp, predicted: float | None, most_senders: int) -> float:
    if predicted is None:
        return MEASURE.unsimulated_start_share * reached.rps
    senders = most_senders if reached.client_limited else 1  # a ramp has one; a probe, several
    reachable = reached.rps * MEASURE.ramp_shortfall_factor * senders
    aimed = min(predicted, reachable) * MEASURE.aim_share
    return aimed or MEASURE.hopeless_start_share * reached.rps


def failed(trial: Trial, error: ConfigFailed) -> Trial:
    return trial.failed(error.failure, str(error)).but(cause=next(iter(error.causes), None))
