"""What each step of a trial finds, and how that goes into the stored `Trial`."""

from dataclasses import dataclass
from datetime import UTC, datetime

from autotune.measure.calibration import Idle, Ramp
from autotune.measure.limit import estimate_limit
from autotune.measure.stages import bottleneck
from autotune.records import (
    MEASURE,
    BatchedCheck,
    ExpectedLoad,
    Observed,
    Probe,
    Quality,
    Soak,
    Speed,
    Timing,
    Trial,
)
from autotune.serving.server import Deployment
from autotune.study.spec import Study
from autotune.study.target import Target, observed_ms


@dataclass(frozen=True)
class Profile:
    """The idle memory, the timing and the ramp of a warm deployment, from before any probe."""

    idle: Idle
    idle_host_memory_mb: float | None
    idle_gpu_memory_mb: float | None
    timing: Timing
    ramp: Ramp | None = None  # None if even a lone request misses the target
    setup_s: float | None = None
    speed: Speed | None = None


@dataclass(frozen=True)
class LimitSearch:
    probes: list[Probe]
    timing: Timing  # as the probes have corrected it
    calibrated_limit_rps: float | None


@dataclass(frozen=True)
class Confirmation:
    probes: list[Probe]
    passed: Probe | None  # the probe to report, or None if no rate met the target
    soak: Soak | None = None


@dataclass(frozen=True)
class Growth:
    """A deployment's memory, in MB on the host and on the GPU, before and after some probes."""

    before: tuple[float | None, float | None]
    after: tuple[float | None, float | None]
    seconds: float

    def mb(
        self, least_mb: float = MEASURE.growth_mb, least_share: float = MEASURE.growth_share
    ) -> float:
        """Return how much memory grew, or 0 if it was by no more than either of those."""
        grown = (
            after - before
            for before, after in zip(self.before, self.after, strict=True)
            if before and after and after - before > max(least_mb, least_share * before)
        )
        return round(max(grown, default=0), 1)

    def mb_per_minute(self, *least: float) -> float:
        return round(self.mb(*least) / self.seconds * 60, 1)


@dataclass(frozen=True)
class AtExpectedLoad:
    load: ExpectedLoad
    probes: list[Probe]


Finding = (
    Quality
    | BatchedCheck
    | Profile
    | LimitSearch
    | Confirmation
    | Growth
    | AtExpectedLoad
    | Deployment
)


def assemble(trial: Trial, finding: Finding, study: Study) -> Trial:
    """Add a finding to a trial, which comes back infeasible if the finding rules it out."""
    match finding:
        case Quality(verdict="fail"):
            return trial.but(quality=finding).failed("quality", _quality_failure(finding, finding))
        case Quality():
            return trial.but(quality=finding)
        case BatchedCheck():
            trial = trial.but(quality=trial.quality.but(batched=finding))
            if finding.verdict != "fail":
                return trial
            words = _quality_failure(trial.quality, finding)
            return trial.failed("batching", f"in batches of up to {finding.largest_batch}, {words}")
        case Profile():
            return _with_profile(trial, finding)
        case LimitSearch(probes, timing, limit_rps):
            trial = _with_probes(trial.but(timing=timing, calibrated_limit_rps=limit_rps), probes)
            return trial if trial.limit_rps else _never_met(trial, study.goal)
        case Confirmation(probes, passed, soak):
            trial = _with_probes(trial.but(soak=soak), probes)
            return _confirmed(trial, passed, study) if passed else _never_met(trial, study.goal)
        case Growth():  # the latest probes overrule earlier ones
            return trial.but(memory_growth_mb_per_minute=finding.mb_per_minute() or None)
        case AtExpectedLoad(load, probes):
            return trial.but(expected_load=load, probes=(*trial.probes, *probes))
        case Deployment():
            return _with_footprint(trial, finding, study)


def with_limit(trial: Trial, rps: float) -> Trial:
    """Give a trial the limit that a comparison found, with its interval moved along."""
    low, high = (
        round(end * rps / (trial.limit_rps or rps), 2)
        for end in trial.limit_interval_rps or (rps, rps)
    )
    return trial.but(compared_limit_rps=rps, limit_rps=rps, limit_interval_rps=(low, high))


def _with_profile(trial: Trial, profile: Profile) -> Trial:
    trial = trial.but(
        idle_host_memory_mb=profile.idle_host_memory_mb,
        idle_gpu_memory_mb=profile.idle_gpu_memory_mb,
        idle_latency_ms=round(profile.idle.latency_ms, 3),
        timing=profile.timing,
        setup_s=profile.setup_s,
        speed=profile.speed,
    )
    if not profile.idle.missed:
        return trial
    bound, ms = profile.idle.missed
    takes = " takes" if bound.measure == "latency" else f"'s {bound.measure} is"
    trial = trial.but(limit_rps=0.0, limited_by="target", missed_ms={bound.key: round(ms, 3)})
    words = f"it meets the target at no rate: a lone request{takes} {_short(ms)} ms"
    return trial.failed("target", words)


def _confirmed(trial: Trial, passed: Probe, study: Study) -> Trial:
    trial = trial.but(error_rate=round(error_rate := passed.errors / passed.requests, 6))
    if (most := study.target.max_error_rate) is not None and error_rate > most:
        words = f"{passed.errors} of {passed.requests:,} requests failed ({error_rate:.2%})"
        over = f"over the {most:.2%} of target.max_error_rate"
        return trial.failed("errors", f"{words}, {over}: {passed.first_error}")
    rate, rounded = passed.offered_rps, round(passed.offered_rps, 2)
    low, high = trial.limit_interval_rps or (rate, rate)
    tokens = passed.tokens.output * rate if passed.tokens else None
    hourly = (study.server.price_per_hour or 0) * trial.config.devices
    copied = (*Observed.model_fields, "latency_ms", "latency_split_ms", "gpu")
    limited_by = "client" if passed.client_limited else trial.limited_by
    return trial.but(**{name: getattr(passed, name) for name in copied}).but(
        status="confirmed",
        confirmed_at=datetime.now(UTC),
        throughput_rps=rounded,
        output_tokens_per_s=tokens and round(tokens, 1),
        cost_per_million_requests=_per_million(hourly, rate),
        cost_per_million_tokens=_per_million(hourly, tokens),
        limit_rps=max(trial.limit_rps or 0, rounded),
        limit_interval_rps=(max(low, rounded), max(high, rounded)),
        limited_by=limited_by if passed.proven else "budget",
    )


def _with_footprint(trial: Trial, deployment: Deployment, study: Study) -> Trial:
    trial = trial.but(
        host_memory_mb=deployment.memory_mb(),
        gpu_memory_mb=deployment.meter.peak_mb() if deployment.meter else None,
        cold_start_s=trial.cold_start_s or deployment.cold_start_s,
    )
    for key, most in study.constraints:
        if trial.feasible and most and (used := getattr(trial, key) or 0) > most:
            words = f"it takes {used:.0f} MB, over the {most:g} of constraints.{key}"
            if rate := trial.memory_growth_mb_per_minute:
                words += f", and its memory grows by {rate:,.0f} MB a minute under load"
            return trial.failed("constraint", words)
    return trial


def _never_met(trial: Trial, target: Target) -> Trial:
    soaks = trial.probes[-trial.soak.attempts :] if trial.soak else ()
    slowest = min(soaks or trial.probes, key=lambda probe: probe.offered_rps)
    seen, missed = f"requests failed ({slowest.first_error})", {}
    found = {bound: ms for bound in target.bounds if (ms := observed_ms(slowest, bound))}
    if len(found) == len(target.bounds) or (found and not slowest.errors):
        worst = max(found, key=lambda bound: found[bound] / bound.ms)
        seen = f"{str(worst).partition(' <=')[0]} was {_short(found[worst])} ms"
        least = min(filter(None, (observed_ms(probe, worst) for probe in soaks or trial.probes)))
        missed = {".".join(filter(None, (worst.model, worst.key))): least}
    words = "it missed the target in each soak" if soaks else "it met the target at no rate"
    words += f": at {_short(slowest.offered_rps)} requests/s, {seen}"
    trial = trial.but(limit_rps=0.0, limit_interval_rps=None, missed_ms=missed)
    return trial.failed("target", words)


def _short(value: float) -> str:
    """Format a figure with three digits or more, and never with an exponent for its thousands."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _quality_failure(quality: Quality, found: Quality | BatchedCheck) -> str:
    if found.cause:
        return found.cause
    if found.deciding_slice is None:
        change = f"{quality.metric} changes by {found.delta:+.3g}"
        return f"{change}, and the study allows a loss of {quality.max_drop:.3g}"
    name = found.deciding_slice
    words = f"in the slice '{name}', {quality.metric}"
    if isinstance(found, BatchedCheck):
        return f"{words} loses more than the study allows"
    part = found.slices[name]
    allowed = f"the study allows a loss of {part.max_drop:.3g}"
    return f"{words} changes by {part.delta:+.3g}, and {allowed}"


def _with_probes(trial: Trial, more: list[Probe]) -> Trial:
    probes = (*trial.probes, *more)
    limit = estimate_limit(probes)
    if paired := trial.compared_limit_rps:  # it ranks configs better than probes at other times
        return trial.but(probes=probes, limit_rps=paired)
    overloaded = min(probes, key=lambda p: (p.met_target, abs(p.offered_rps - limit.rps)))
    return trial.but(
        probes=probes,
        limit_rps=limit.rps,
        limit_interval_rps=limit.interval if limit.rps else None,
        limited_by=limit.limited_by,
        bottleneck=bottleneck(overloaded, trial.config),
        gpu=min(probes, key=lambda probe: abs(probe.offered_rps - limit.rps)).gpu,
    )


def _per_million(hourly: float, per_s: float | None) -> float | None:
    return float(f"{hourly / 3600 / per_s * 1e6:.4g}") if hourly and per_s else None
