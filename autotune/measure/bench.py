"""Runs trials: deploys a config, scores it, finds its limit, and later confirms it."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from autotune.measure import burst, calibration
from autotune.measure.confirm import confirm
from autotune.measure.deployer import Deployer
from autotune.measure.drift import drift, widened
from autotune.measure.examples import EXAMPLES, keep_examples
from autotune.measure.limit import estimate_limit, may_be_brief, next_rate
from autotune.measure.prober import Prober
from autotune.measure.scoring import Scorer
from autotune.measure.session import Session
from autotune.measure.sizing import search_requests, search_rule
from autotune.measure.stages import bottleneck
from autotune.records.config import Config
from autotune.records.policy import MEASURE
from autotune.records.probe import Observed, Probe
from autotune.records.quality import BatchedCheck, Quality
from autotune.records.trial import ExpectedLoad, Trial
from autotune.serving.server import ConfigFailed
from autotune.study.spec import Study
from autotune.study.target import Target, observed_ms

# Given a trial's quality, memory and idle latency: the limit that it must pass to join the front.
Bar = Callable[[Trial], float]


@dataclass
class Lab:
    study: Study
    deployer: Deployer
    scorer: Scorer
    neighbours: dict[str, Scorer] = field(default_factory=dict)  # of those that share the device
    cache: Path | None = None  # for the examples
    batcher_is_forced: bool = False  # the server adds a dynamic batcher to a config that has none
    announce: Callable[[str], None] = lambda activity: None
    seconds_left: Callable[[], float] = lambda: math.inf
    _examples: dict[object, str | None] = field(default_factory=dict)
    _scores: dict[object, Quality] = field(default_factory=dict)

    @contextmanager
    def deployed(self, config: Config, cold: bool = False) -> Iterator[Session]:
        self.announce("loading")
        with self.deployer.deployed(config, cold) as session:
            yield session

    def quality(self, config: Config) -> Quality:
        """Of the config's variant, scored once. The baseline's must be asked for first."""
        if config.answers not in self._scores:
            with self.deployed(self._for_scoring(config)) as session:
                self.announce(f"scoring {len(self.scorer.rows)} rows")
                self._ask_neighbours(Scorer.alone, session)
                found = self.scorer.alone(session)
                if found.verdict != "fail" and not config.continuous_batching:
                    self._examples[config.answers] = self._keep_examples(session)
                self._scores[config.answers] = found
        return self._scores[config.answers]

    def measure(self, trial: Trial, check_batching: bool, bar: Bar = lambda _: 0) -> Trial:
        """A config that fails comes back infeasible, with what was learnt before it did."""
        trial = trial.but(artifact=self.deployer.artifact(trial.config))
        try:
            trial = self._scored(trial)
            if trial.quality.verdict == "fail":
                return trial.failed("quality", _over_the_bar(trial.quality, trial.quality))
            with self.deployed(trial.config) as session:
                trial, reached = self._warm_up(session, self._with_own_examples(session, trial))
                if trial.feasible and check_batching:
                    trial = self._check_batching(session, trial)
                if trial.feasible:
                    rate_to_beat = bar(_weighed(session, trial))
                    trial = self._find_limit(session, trial, reached, rate_to_beat)
                return self._weigh(session, trial)
        except ConfigFailed as error:
            return trial.failed(error.failure, str(error))

    def confirm(
        self, trial: Trial, others: Sequence[Trial], share_s: float, hold_s: float = 0
    ) -> Trial:
        """Confirm a trial's throughput, in probes of up to `share_s` that try to last `hold_s`.
        `others` show the machine's drift."""
        try:
            trial = self._scored(trial)  # another worker may have measured it
            if trial.quality.verdict == "fail":
                return trial.failed("quality", _over_the_bar(trial.quality, trial.quality))
            with self._warm(trial.config, cold=trial.cold_start_s is None) as session:
                trial = self._with_own_examples(session, trial)
                if trial.quality.batched is None:
                    trial = self._check_batching(session, trial)
                if trial.feasible:
                    trial = self._confirm_throughput(session, trial, others, share_s, hold_s)
                if trial.feasible and self.study.workload.expected_rps:
                    trial = self._at_expected_load(session, trial, self.study.workload.expected_rps)
                return self._weigh(session, trial)
        except ConfigFailed as error:
            return trial.failed(error.failure, str(error))

    def stress(self, trial: Trial) -> Trial:
        """With its recovery from a burst, unless its rate is too low to see that in the time."""
        assert trial.throughput_rps
        rps, most_s = trial.throughput_rps, max(MEASURE.least_patience_s, self.seconds_left())
        if 3 * burst.burst_seconds(rps, self.study.goal.watched.ms) > most_s:
            return trial
        with suppress(ConfigFailed), self._warm(trial.config) as session:
            self.announce("timing its recovery from a burst")
            return trial.but(burst=burst.recovery(session, rps, self._seed(98), most_s))
        return trial

    @contextmanager
    def _warm(self, config: Config, cold: bool = False) -> Iterator[Session]:
        with self.deployed(config, cold) as session:
            if not session.warm:
                self.announce("warming up")
                calibration.ramp(session)
            yield session

    def _for_scoring(self, config: Config) -> Config:
        """Choose the config on which to score a variant with no requests merging.

        Without a batcher, all its instances can score at once. With one, rows go one at a time,
        which on a GPU is still quicker than loading the variant a second time.
        """
        parts = config.parts.values()
        if config.uses_gpu and not any(p.queue_delay_us or p.response_cache for p in parts):
            return config
        if self.batcher_is_forced:
            return config.unbatched.but(dynamic_batching=config.dynamic_batching)
        return config.unbatched

    def _scored(self, trial: Trial) -> Trial:
        """With this worker's own files, and their quality."""
        quality, config = self.quality(trial.config), trial.config
        batched = (trial.quality.batched if self.deployer.has(trial) else None) or quality.batched
        artifact = self.deployer.artifact(config).but(examples=self._examples.get(config.answers))
        return trial.but(artifact=artifact, quality=quality.but(batched=batched))

    def _keep_examples(self, session: Session) -> str | None:
        most = 2 if session.config.continuous_batching else EXAMPLES  # an LLM's each take seconds
        rows = {s.name: s.rows.take(slice(most)) for s in (self.scorer, *self.neighbours.values())}
        where = session.load.wire, session.deployment.address
        return keep_examples(self.cache, *where, rows, session.patience_s) if self.cache else None

    def _with_own_examples(self, session: Session, trial: Trial) -> Trial:
        """Any of an LLM's knobs may change its kernels, and with them its greedy text."""
        if not (trial.config.continuous_batching and trial.artifact):
            return trial
        if trial.config not in self._examples:
            self._examples[trial.config] = self._keep_examples(session)
        return trial.but(artifact=trial.artifact.but(examples=self._examples[trial.config]))

    def _ask_neighbours(self, check: Callable[[Scorer, Session], object], session: Session) -> None:
        for name, scorer in self.neighbours.items():
            try:
                check(scorer, session)
            except ConfigFailed as error:
                raise ConfigFailed(error.failure, f"{name}: {error}") from None

    def _warm_up(self, session: Session, trial: Trial) -> tuple[Trial, calibration.Ramp]:
        self.announce("warming up")
        if not trial.config.continuous_batching:  # each instance allocates much at its first call
            session.one_by_one(session.load.mix.for_each_model(trial.config.most_instances))
        trial = trial.but(
            idle_host_memory_mb=session.deployment.memory_mb(),
            idle_gpu_memory_mb=meter.held_mb() if (meter := session.deployment.meter) else None,
        )
        idle = calibration.idle(session)
        trial = trial.but(idle_latency_ms=round(idle.latency_ms, 3), timing=idle.timing)
        if idle.missed:
            bound, ms = idle.missed
            takes = " takes" if bound.measure == "latency" else f"'s {bound.measure} is"
            words = f"it meets the target at no rate: a lone request{takes} {ms:.3g} ms"
            trial = trial.but(missed_ms={bound.key: round(ms, 3)})
            trial = trial.failed("target", words).but(limit_rps=0.0, limited_by="target")
            return trial, calibration.Ramp(0.0, False)
        timing, reached = calibration.loaded(session, idle.timing)
        return trial.but(
            timing=timing, setup_s=round(session.load_s + session.warmup_s, 2)
        ), reached

    def _check_batching(self, session: Session, trial: Trial) -> Trial:
        if trial.config.most_merged == 1 or trial.config.continuous_batching:
            return trial
        self.announce("scoring under concurrent load")
        self._ask_neighbours(Scorer.batched, session)
        check = self.scorer.batched(session)
        trial = trial.but(quality=trial.quality.but(batched=check))
        if check.verdict != "fail":
            return trial
        words = _over_the_bar(trial.quality, check)
        return trial.failed("batching", f"in batches of up to {check.largest_batch}, {words}")

    def _find_limit(
        self, session: Session, trial: Trial, reached: calibration.Ramp, rate_to_beat: float
    ) -> Trial:
        assert trial.timing is not None
        prober, target = Prober(session, trial.timing), self.study.goal
        own = prober.predicted_limit() if session.simulated else None
        most_s = max(2.0, self.study.budget.minutes * 60 * MEASURE.probe_budget_share)
        rate: float | None = MEASURE.unsimulated_start_share * reached.rps
        if own is not None:
            # A ramp has one process, and a probe may have more.
            senders = session.load.senders.most if reached.client_limited else 1
            rate = (
                min(own, reached.rps * MEASURE.ramp_shortfall_factor * senders) * MEASURE.aim_share
                or reached.rps / 4
            )
        probes: list[Probe] = []
        while rate:
            self.announce(f"probing {rate:.4g} requests/s")
            seconds = (
                MEASURE.losing_probe_s if rate < MEASURE.losing_share * rate_to_beat else most_s
            )
            requests = search_requests(rate, target, seconds, may_be_brief(probes, rate_to_beat))
            seed, rule = self._seed(len(probes)), search_rule(requests, target)
            probes.append(prober.probe(rate, requests, seed, "search", rule))
            rate = next_rate(probes, rate_to_beat)
            if rate and MEASURE.fewest_requests / rate > 3 * most_s:
                break
            long = (
                not session.simulated
                and sum(probe.seconds for probe in probes)
                > MEASURE.unsimulated_probe_lengths * most_s
            )
            if (long or self.seconds_left() < 0) and estimate_limit(probes).rps:
                break
        trial = trial.but(timing=prober.timing, calibrated_limit_rps=own)
        trial = _with_probes(trial, probes)
        return trial if trial.limit_rps else _never_met(trial, target)

    def _confirm_throughput(
        self, session: Session, trial: Trial, others: Sequence[Trial], share_s: float, hold_s: float
    ) -> Trial:
        assert trial.timing is not None
        self.announce("confirming on a fresh schedule")
        prober = Prober(session, trial.timing, trial.probes[-1].offered_rps)
        seed, target = self._seed(100 * (trial.trial % 9000 + 1)), self.study.goal

        def headroom(probes: Sequence[Probe]) -> float:
            return widened(target.headroom, drift([probes, *(other.probes for other in others)]))

        made, passed = confirm(
            prober, trial.probes, target, headroom, seed, share_s, self.seconds_left, hold_s
        )
        trial = _with_probes(trial, made)
        if passed is None:
            return _never_met(trial, target)
        rate = passed.offered_rps
        low, high = trial.limit_interval_rps or (rate, rate)
        short, tokens = not passed.proven, passed.tokens.output * rate if passed.tokens else None
        hourly = (self.study.server.price_per_hour or 0) * trial.config.devices
        observed = {name: getattr(passed, name) for name in Observed.model_fields}
        return trial.but(
            status="confirmed",
            confirmed_at=datetime.now(UTC),
            throughput_rps=round(rate, 2),
            latency_ms=passed.latency_ms,
            latency_split_ms=passed.latency_split_ms,
            gpu=passed.gpu,
            **observed | {"output_tokens_per_s": tokens and round(tokens, 1)},
            cost_per_million_requests=_per_million(hourly, rate),
            cost_per_million_tokens=_per_million(hourly, tokens),
            limit_rps=max(trial.limit_rps or 0, round(rate, 2)),
            limit_interval_rps=(max(low, round(rate, 2)), max(high, round(rate, 2))),
            limited_by="budget"
            if short
            else "client"
            if passed.client_limited
            else trial.limited_by,
        )

    def _at_expected_load(self, session: Session, trial: Trial, rps: float) -> Trial:
        assert trial.throughput_rps
        replicas = math.ceil(rps / trial.throughput_rps)
        rate = rps / replicas
        self.announce(f"probing the expected load, {rate:.4g} requests/s")
        most_s = self.study.budget.minutes * 60 * MEASURE.probe_budget_share
        if MEASURE.fewest_requests / rate > 3 * most_s:  # too light a load to measure in the time
            return trial.but(
                expected_load=ExpectedLoad(rps=rps, replicas=replicas, rps_per_replica=rate)
            )
        requests = search_requests(rate, self.study.goal, most_s)
        probe, _ = session.probe(rate, requests, self._seed(99), "expected")
        expected = ExpectedLoad(
            rps=rps, replicas=replicas, rps_per_replica=round(rate, 3), latency_ms=probe.latency_ms
        )
        return trial.but(expected_load=expected, probes=(*trial.probes, probe))

    def _weigh(self, session: Session, trial: Trial) -> Trial:
        trial = _weighed(session, trial)
        for key, most in self.study.constraints:
            if trial.feasible and most and (used := getattr(trial, key) or 0) > most:
                words = f"it takes {used:.0f} MB, over the {most:g} of constraints.{key}"
                return trial.failed("constraint", words)
        return trial

    def _seed(self, offset: int) -> int:
        """Search probes share their schedules across configs; each confirmation has its own."""
        return (self.study.seed + 1) * 1_000_000 + offset


def _per_million(hourly: float, per_s: float | None) -> float | None:
    return float(f"{hourly / 3600 / per_s * 1e6:.4g}") if hourly and per_s else None


def _weighed(session: Session, trial: Trial) -> Trial:
    deployment = session.deployment
    return trial.but(
        host_memory_mb=deployment.memory_mb(),
        gpu_memory_mb=deployment.meter.peak_mb() if deployment.meter else None,
        cold_start_s=trial.cold_start_s or deployment.cold_start_s,
    )


def _with_probes(trial: Trial, more: list[Probe]) -> Trial:
    probes = (*trial.probes, *more)
    limit = estimate_limit(probes)
    return trial.but(
        probes=probes,
        limit_rps=limit.rps,
        limit_interval_rps=limit.interval if limit.rps else None,
        limited_by=limit.limited_by,
        bottleneck=bottleneck(
            min(probes, key=lambda p: (p.met_target, abs(p.offered_rps - limit.rps))), trial.config
        ),
        gpu=min(probes, key=lambda probe: abs(probe.offered_rps - limit.rps)).gpu,
    )


def _never_met(trial: Trial, target: Target) -> Trial:
    slowest = min(trial.probes, key=lambda probe: probe.offered_rps)
    seen, missed = f"requests failed ({slowest.first_error})", {}
    found = {bound: ms for bound in target.bounds if (ms := observed_ms(slowest, bound))}
    if len(found) == len(target.bounds) or (found and not slowest.errors):
        worst = max(found, key=lambda bound: found[bound] / bound.ms)
        seen = f"{str(worst).partition(' <=')[0]} was {found[worst]:.3g} ms"
        least = min(filter(None, (observed_ms(probe, worst) for probe in trial.probes)))
        missed = {".".join(filter(None, (worst.model, worst.key))): least}
    words = f"it met the target at no rate: at {slowest.offered_rps:.3g} requests/s, {seen}"
    return trial.failed("target", words).but(
        limit_rps=0.0, limit_interval_rps=None, missed_ms=missed
    )


def _over_the_bar(quality: Quality, found: Quality | BatchedCheck) -> str:
    if found.deciding_slice is None:
        return (
            f"{quality.metric} changes by {found.delta:+.3g}, and the bar is {quality.max_drop:.3g}"
        )
    name = found.deciding_slice
    words = f"in the slice '{name}', {quality.metric}"
    if isinstance(found, BatchedCheck):
        return f"{words} is beyond the bar"
    part = found.slices[name]
    return f"{words} changes by {part.delta:+.3g}, and the bar is {part.max_drop:.3g}"
