"""Checks a served model's speed and latency, by the server's own statistics or by sending load."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np
from scipy.special import bdtrc

from autotune.export.manifest import Manifest
from autotune.load.evidence import DOUBT, EarlyEnd, fewest_requests
from autotune.load.mix import Traffic
from autotune.load.schedule import Pattern
from autotune.load.summary import summarize, timings
from autotune.records import Probe
from autotune.records.verification import Check, Outcome
from autotune.report.text import figure
from autotune.report.verification import probe_words
from autotune.serving.live import LiveModel, Statistics
from autotune.serving.server import ConfigFailed, Deployment
from autotune.simulation.curve import curve_ms
from autotune.study.target import Target

FEWEST_REQUESTS = 20  # for a mean in which a slow first request does not count for too much
LEAST_SLOWDOWN_MS = 0.5  # a lone request can lose this much by finding the processor idle
SWAMPED_S = 2.0  # load stops once its misses exceed their allowance by so many seconds of requests


@dataclass(frozen=True)
class StopWhenSwamped:
    """Ends load that the server plainly cannot carry, since it may be serving users too."""

    late_s: float
    to_first: bool
    allowed_share: float
    most_excess: float

    def decide(self, judged: int, late: int) -> EarlyEnd | None:
        # Half as many again are allowed, so that a long, narrow miss is seen to its end.
        return "hopeless" if late - 1.5 * self.allowed_share * judged > self.most_excess else None


def time_one(model: LiveModel, deployment: Deployment, payload: bytes) -> Statistics:
    """Send one request, and return what the model did meanwhile, other clients' work included."""
    before = model.statistics()
    ledger = deployment.client.closed_loop([payload], [1], deployment.patience_s).ledger
    if ledger.errors:
        raise ConfigFailed("crash", ledger.errors[0])
    return model.counted_since(before)


def seen_and_measured_ms(done: Statistics, manifest: Manifest) -> tuple[float, float] | None:
    """Return how long some work took and how long such work took when measured, or None."""
    trial, executed = manifest.measured, done.requests - done.cache_hits
    if executed <= 0 or not done.batches:
        return None
    if manifest.batch_ms:
        sizes = {rows: max(1, round(rows / trial.config.rows_per_request)) for rows in done.batches}
        curve = curve_ms(manifest.batch_ms, max(sizes.values()))
        batches = sum(count for _, count in done.batches.values())
        seen = sum(ms for ms, _ in done.batches.values()) / batches
        measured = sum(curve[sizes[rows]] * n for rows, (_, n) in done.batches.items()) / batches
        if done.requests > 1:  # other traffic may have had every instance busy on one device
            measured *= 1 + manifest.contention * (trial.config.instance_count - 1)
        return seen, float(measured)
    if done.requests == 1 and trial.idle_latency_ms:
        return done.server_ms, trial.idle_latency_ms
    if trial.latency_split_ms:
        return done.compute_ms / executed, trial.latency_split_ms.compute
    if trial.latency_ms and trial.latency_ms.p90:
        return done.server_ms / done.requests, trial.latency_ms.p90
    return None


def check_speed(samples: Sequence[Statistics], manifest: Manifest, most_slowdown: float) -> Check:
    """Compare the time that the model takes with the time that it took, by the middle sample."""
    pairs = [pair for done in samples if (pair := seen_and_measured_ms(done, manifest))]
    if not (pairs := [pair for pair in pairs if pair[1] > 0]):
        words = "the server counted no execution of the model"
        if any(done.cache_hits for done in samples):
            words += ", since its cache answered"
        elif any(done.batches for done in samples):
            words = "the manifest has no time to compare with"
        else:
            words += ": if --url is a load balancer, give one replica's address"
        return Check(name="speed", outcome="unchecked", words=words)
    seen, measured = sorted(pairs, key=lambda pair: pair[0] / pair[1])[(len(pairs) - 1) // 2]
    ratio = seen / measured
    is_slower = ratio > most_slowdown and seen - measured > LEAST_SLOWDOWN_MS
    words = f"it takes {figure(seen)} ms, and took {figure(measured)} ms when it was measured"
    if is_slower:
        words += f": {ratio:.1f} times as long"
    elif ratio > most_slowdown:
        words += f": under {LEAST_SLOWDOWN_MS} ms more, which only --rate can tell from noise"
    figures = {"ms": round(seen, 3), "measured_ms": round(measured, 3), "ratio": round(ratio, 3)}
    outcome: Outcome = "differs" if is_slower else "ok"
    return Check(name="speed", outcome=outcome, words=words, figures=figures)


def check_latency(samples: Sequence[Statistics], target: Target, span: str) -> Check:
    """Compare the time that requests spend in the server with the target. Triton's statistics hold
    only means, so this finds a target that is plainly missed. `span` says when they were taken."""
    means = [done.mean_ms for done in samples if done.mean_ms is not None]
    if not target.bounds_ms:
        words = "Triton's statistics do not time the parts of a stream"
        return Check(name="latency", outcome="unchecked", words=words)
    if not means:
        words = f"the server answered no request {span}"
        return Check(name="latency", outcome="unchecked", words=words)
    mean_ms, requests = median(means), sum(done.requests for done in samples)
    bound = max((b for b in target.bounds if b.measure == "latency"), key=lambda b: b.ms)
    taken = f"a {'median' if len(means) > 1 else 'mean'} of {figure(mean_ms)} ms in the server"
    words = f"{requests:,} requests {span} took {taken}"
    figures = {"ms": round(mean_ms, 3), "requests": requests}
    if mean_ms > bound.ms:
        words += f", which misses {bound}"
        return Check(name="latency", outcome="differs", words=words, figures=figures)
    return Check(name="latency", outcome="ok", words=words, figures=figures)


def send_load(
    deployment: Deployment, payloads: Sequence[bytes], manifest: Manifest, rps: float, count: int
) -> tuple[Probe, Check]:
    """Send open-loop load and judge it by the target. It stops early if the server is swamped."""
    target, watched = manifest.target, manifest.target.watched
    timeout_s = manifest.conditions.workload.get("timeout_ms", 10 * target.longest_ms) / 1e3
    late_s, excess = watched.ms / 1e3, max(FEWEST_REQUESTS, SWAMPED_S * rps)
    rule = StopWhenSwamped(late_s, watched.measure == "ttft", 1 - watched.quantile, excess)
    traffic = Traffic(_pattern(manifest).schedule(rps, count, 0), payloads)
    in_flight = min(64, math.ceil(rps * watched.ms / 1e3))
    times = deployment.client.open_loop(traffic, timeout_s, rule, 0, 1, in_flight)
    probe = summarize(times, 0, target, rps, 0, "measure")
    chances = []  # of so many misses, if the server only just met the bound
    for bound in target.bounds:
        ms = timings(times, bound.measure, np.arange(probe.requests))
        chances.append(bdtrc(int((ms > bound.ms).sum()) - 1, len(ms), 1 - bound.quantile))
    return probe, judge_load(probe, manifest, is_sure=min(chances) < DOUBT)


def judge_load(probe: Probe, manifest: Manifest, is_sure: bool) -> Check:
    """Word a probe as a check. `is_sure` says that it has too many misses to be chance."""
    target, rps = manifest.target, probe.offered_rps
    words = f"{probe.requests:,} requests at {figure(rps)}/s: {probe_words(probe, target)}"
    if probe.errors:
        words += f", and {probe.errors:,} failed ({probe.first_error})"
    outcome: Outcome = "unchecked"
    if probe.met_target:
        outcome = "ok"
        fewest = max(fewest_requests(bound.quantile) for bound in target.bounds)
        if probe.requests < fewest:
            words += f". To prove the target, use --seconds {math.ceil(fewest / rps)}"
    elif probe.client_limited and not probe.errors:
        words += ". This machine could not send them on time, so the delay may be its own"
    elif not is_sure:
        words += f". That misses {target}, but by so few that it may be chance: raise --seconds"
    else:
        outcome, words = "differs", f"{words}. That misses {target}"
        if manifest.promised_rps and rps > manifest.promised_rps:
            words += f", which was promised only up to {figure(manifest.promised_rps)}/s"
        if probe.cut_short:
            words += "; the load was stopped early"
    return Check(name="load", outcome=outcome, words=words)


def _pattern(manifest: Manifest) -> Pattern:
    """Return the arrivals that the promise was made for. A trace is not exported, so is Poisson."""
    match str(manifest.conditions.workload["arrivals"]).split():
        case ["constant"]:
            return Pattern(0)
        case ["burstiness", value]:
            return Pattern(float(value))
    return Pattern()
