"""Learns what the simulation needs to know of a deployment, from a second or two of requests."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from autotune.load.generator import Timestamps
from autotune.load.summary import quantile, timings
from autotune.measure.session import Session
from autotune.measure.steps import with_steps
from autotune.measure.warmup import warm_up
from autotune.records import MEASURE, Timing
from autotune.simulation.batcher import Batcher
from autotune.simulation.curve import ENOUGH_EXECUTIONS, BatchTimes, pooled
from autotune.study.arrays import Array
from autotune.study.target import MEASURES, Bound
from autotune.variants.backends import backend_named


@dataclass(frozen=True)
class Idle:
    """The latency and timing of requests that were sent one at a time."""

    latency_ms: float
    timing: Timing
    medians: dict[str, float]  # in ms, by measure: latency, and for a stream ttft and the like
    missed: tuple[Bound, float] | None  # a bound that even their median is over, and that median


@dataclass(frozen=True)
class Ramp:
    """The best rate that a closed loop reached, and whether the generator held that down."""

    rps: float
    client_limited: bool
    concurrency: int  # the requests in flight at that rate
    loops: tuple[Timestamps, ...] = ()  # one for each level


def idle(session: Session) -> Idle:
    """Warm a deployment, and time lone requests on it."""
    warm_up(session)
    config, (count, most) = session.config, session.load.traits.lone_requests
    if count < most:
        first_ms = session.closed([1], own=True).latency_ms[0]
        count = int(np.clip(MEASURE.lone_requests_s * 1e3 / first_ms, count, most))
    session.batches()
    times = session.closed([1] * count, own=True)
    waited = config.queue_delay_us / 1e3 if config.largest_batch > 1 else 0
    executing = max((ms for ms, _ in session.batches().values()), default=1e-3)
    low, median, high = np.quantile(times.latency_ms, [0.25, 0.5, 0.75], method="nearest")
    timing = Timing(
        batch_ms={1: (executing, count)},
        overhead_ms=max(0.0, median - waited - executing),
        # Triton reports only means, so the spread is taken from outside, by the quartiles.
        jitter=round(min(MEASURE.most_jitter, (high - low) / (2 * ndtri(0.75)) / executing), 3),
    )
    timing = with_steps(timing, session, [times])
    medians, own = _medians(times), (b for b in session.load.target.bounds if not b.model)
    missed = [(b, medians[b.measure]) for b in own if medians.get(b.measure, 0) > b.ms]
    return Idle(float(median), timing, medians, min(missed, key=lambda m: m[0].ms, default=None))


def _medians(times: Timestamps) -> dict[str, float]:
    measures = MEASURES if times.ledger.streams else MEASURES[:1]
    every = np.arange(len(times.ended))
    return {m: quantile(found, 0.5) for m in measures if len(found := timings(times, m, every))}


def ramp(session: Session) -> Ramp:
    """Warm a deployment, and raise the requests in flight to find the best rate that it reaches."""
    warm_up(session)
    instances, top = session.config.instance_count, session.saturating_concurrency
    target, traits, best, flat, saturated = session.load.target, session.load.traits, 0.0, 0, False
    # It ends when the watched latency is far over its bound, or a gap between tokens is over.
    ceilings = [(target.watched.measure, MEASURE.ramp_latency_factor * target.watched.ms)]
    ceilings += [(b.measure, b.ms) for b in target.bounds if b.measure in ("tpot", "itl")]
    best_level, loops = instances, []
    for level in sorted({min(instances * 2**power, top) for power in range(top.bit_length() + 1)}):
        loops.append(times := session.closed([level] * traits.ramp_rounds * level))
        rate, medians = len(times.ended) / float(times.ended.max()), _medians(times)
        saturated = times.cpu_s > MEASURE.busy_client_share * times.ended.max()
        best_level = level if rate > best else best_level
        best, flat = max(best, rate), flat + 1 if rate < MEASURE.ramp_gain_factor * best else 0
        if flat >= traits.flat_levels or any(medians.get(m, 0) > ms for m, ms in ceilings):
            break
    return Ramp(best, saturated, best_level, tuple(loops))


def loaded(session: Session, lone: Timing) -> tuple[Timing, Ramp]:
    """Ramp the load on a deployment, and return its time for each batch size and its best rate."""
    reached = ramp(session)
    ramped = with_steps(lone, session, reached.loops).but(batch_ms=session.batches())
    instances, lone_ms = session.config.instance_count, lone.batch_ms[1][0]
    # One request for each instance, too far apart to merge, and all within a lone one's time.
    openers = np.arange(instances) * lone_ms / (4 * instances)
    contention = _contention(session, openers, lone_ms) if session.simulated else 0.0
    if session.simulated and backend_named(session.config.backend).overlaps_batches:
        return lone.but(batch_ms=_timed_alone(session, lone), contention=contention), reached
    if not contention:
        return ramped, reached
    batch_ms = _timed_behind(session, openers, lone, contention)
    shared = lone.but(batch_ms=batch_ms, contention=contention)
    capacity_rps = Batcher(session.config, shared).capacity_rps
    explains_ramp = reached.rps <= MEASURE.ramp_gain_factor * capacity_rps
    return shared if explains_ramp else ramped, reached


def _sample_sizes(most: int) -> list[int]:
    sizes = {most, *(m * 2**power for m in (2, 3) for power in range(most.bit_length()))}
    return sorted(n for n in sizes if 1 < n <= most)


def _timed_alone(session: Session, lone: Timing) -> BatchTimes:
    """Time a sample of batch sizes with nothing else running, so that none waits for another."""
    times = lone.batch_ms
    for requests in _sample_sizes(session.config.largest_batch):
        for _ in range(math.ceil(ENOUGH_EXECUTIONS / session.config.instance_count)):
            session.run_batches(requests * session.config.rows_per_request, alone=True)
        ran = session.batches()
        times = pooled(times, ran)
        if max((ms for ms, _ in ran.values()), default=0) > session.load.target.longest_ms:
            break
    return times


def _timed_behind(session: Session, openers: Array, lone: Timing, contention: float) -> BatchTimes:
    """Time a sample of batch sizes on instances that share a device.

    The ramp's timings include waiting for the device. So first occupy each instance with one
    request; the batch queued behind them then waits a known time, and is timed cleanly.
    """
    instances, lone_ms, times = len(openers), lone.batch_ms[1][0], lone.batch_ms
    waited_ms = contention * (instances - 1) * lone_ms
    for wanted in _sample_sizes(session.config.largest_batch):
        session.timed(np.append(openers, [instances * openers[1]] * wanted))
        size, (ms, _) = max(session.batches().items())
        times = pooled(times, {size: (max(lone_ms, ms - waited_ms), ENOUGH_EXECUTIONS)})
        if ms - waited_ms > session.load.target.longest_ms:
            break
    return times


def _contention(session: Session, openers: Array, lone_ms: float) -> float:
    """Return the share of a batch's time for which it keeps other instances off the device. Batches
    that take turns end one turn apart. Noise can feign that once, so every round must show it."""
    instances, turns = len(openers), []
    if instances == 1 or session.config.queue_delay_us:
        return 0.0
    for _ in range(MEASURE.contention_rounds):
        times = session.timed(openers)
        sent, ended = np.ptp([times.sent, times.ended], axis=1) * 1e3 / (instances - 1) / lone_ms
        merged = max(session.batches(), default=0) != 1
        # A quick model can answer in less than a send takes, which would look like taking turns.
        if not merged and sent * instances < MEASURE.contending_factor / 2:
            turns.append(float(ended))
        if turns and turns[-1] * instances < MEASURE.contending_factor:
            return 0.0
    return round(min(1.0, *turns), 3) if turns else 0.0
