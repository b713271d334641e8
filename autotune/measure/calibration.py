"""Warms a deployment up, and learns from that what the simulation needs to know of it."""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from autotune.load.generator import Timestamps
from autotune.load.summary import quantile, timings
from autotune.measure.rig import SAFE_CONCURRENCY, Rig
from autotune.simulation.batcher import Batcher
from autotune.simulation.curve import ENOUGH_EXECUTIONS, pooled
from autotune.study.arrays import Array
from autotune.study.target import MEASURES, Bound
from autotune.study.words import Timing

IDLE_REQUESTS = (5, 40)
IDLE_S = 0.25
ROUNDS = 3
# Instances that slow each other by less than this factor are simulated as simply slower.
CONTENDING = 1.5
MOST_JITTER = 1.0


@dataclass(frozen=True)
class Idle:
    """Of lone requests."""

    latency_ms: float
    timing: Timing
    medians: dict[str, float]  # of each measure that they have
    missed: tuple[Bound, float] | None  # a bound that even they are over, and their median there


def idle(rig: Rig) -> Idle:
    first = rig.closed([1] * 2, own=True).latency_ms.min()
    rig.batches()
    times = rig.closed([1] * int(np.clip(IDLE_S * 1e3 / first, *IDLE_REQUESTS)), own=True)
    latency = times.latency_ms
    waited = rig.config.queue_delay_us / 1e3 if rig.config.largest_batch > 1 else 0
    executing = max((ms for ms, _ in rig.batches().values()), default=1e-3)
    low, median, high = np.quantile(latency, [0.25, 0.5, 0.75], method="nearest")
    timing = Timing(
        batch_ms={1: (executing, len(latency))},
        overhead_ms=max(0.0, median - waited - executing),
        # Triton reports only means, so the spread is taken from outside, by the quartiles.
        jitter=round(min(MOST_JITTER, (high - low) / (2 * ndtri(0.75)) / executing), 3),
    )
    medians, own = _medians(times), (b for b in rig.load.target.bounds if not b.model)
    missed = [(b, medians[b.measure]) for b in own if medians.get(b.measure, 0) > b.ms]
    return Idle(float(median), timing, medians, min(missed, key=lambda m: m[0].ms, default=None))


def _medians(times: Timestamps) -> dict[str, float]:
    measures, every = (
        MEASURES if times.ledger.streams else MEASURES[:1],
        np.arange(len(times.ended)),
    )
    return {m: quantile(found, 0.5) for m in measures if len(found := timings(times, m, every))}


def ramp(rig: Rig) -> float:
    """Runs batches of growing size on all instances. Returns the best rate that was reached."""
    instances, top = rig.config.instance_count, rig.saturating_concurrency
    parts = rig.config.parts.values()
    searches = any(part.on_gpu and part.backend != "tensorrt" for part in parts)
    if searches and not (rig.warm or rig.config.continuous_batching):
        _meet_each_size(rig)
    watched, best, flat = rig.load.target.watched, 0.0, 0
    gaps = [bound for bound in rig.load.target.bounds if bound.measure in ("tpot", "itl")]
    for level in sorted({min(instances * 2**power, top) for power in range(top.bit_length() + 1)}):
        # An LLM's request is many steps long itself.
        times = rig.closed([level] * (1 if rig.config.continuous_batching else ROUNDS) * level)
        rate = len(times.ended) / float(times.ended.max())
        best, flat = max(best, rate), (flat + 1) * (rate < 1.15 * best)
        if flat == 2 and rig.config.continuous_batching:  # more would only queue, for minutes
            break
        medians = _medians(times)
        if any(
            medians.get(b.measure, 0) > b.ms * (1 if b in gaps else 3) for b in (watched, *gaps)
        ):
            break
    rig.warm = True
    return best


def _meet_each_size(rig: Rig) -> None:
    """cuDNN searches for its kernels at each new shape, which must not fall within a probe. Idle
    instances may each take one request at once, and the rest then merge."""
    instances = rig.config.instance_count
    for size in range(2, min(rig.config.most_merged, SAFE_CONCURRENCY) + 1):
        for _ in range(instances):
            rig.closed([size + instances] * (size + instances))
    rig.batches()


def loaded(rig: Rig, lone: Timing) -> tuple[Timing, float]:
    """The timing of every batch size, given that of lone requests; and the best rate reached."""
    reached_rps = ramp(rig)
    ramped = lone.but(batch_ms=rig.batches())
    instances, lone_ms = rig.config.instance_count, lone.batch_ms[1][0]
    # One request for each instance, too far apart to merge, and all within a lone one's time.
    gap_ms = lone_ms / (4 * instances)
    openers = np.arange(instances) * gap_ms
    contention = rig.simulated and _contention(rig, openers, lone_ms)
    if not contention:
        return ramped, reached_rps

    # Under contention the ramp's times include waits. Behind the openers, a batch runs alone.
    waited_ms, alone = contention * (instances - 1) * lone_ms, lone.batch_ms
    most = rig.config.largest_batch
    sizes = {most, *(m * 2**power for m in (2, 3) for power in range(most.bit_length()))}
    for wanted in sorted(n for n in sizes if 1 < n <= most):
        rig.timed(np.append(openers, [instances * gap_ms] * wanted))
        size, (ms, _) = max(rig.batches().items())
        alone = pooled(alone, {size: (max(lone_ms, ms - waited_ms), ENOUGH_EXECUTIONS)})
        if ms - waited_ms > rig.load.target.longest_ms:
            break
    shared = lone.but(batch_ms=alone, contention=contention)
    explains_ramp = reached_rps <= 1.15 * Batcher(rig.config, shared).capacity_rps
    return shared if explains_ramp else ramped, reached_rps


def _contention(rig: Rig, openers: Array, lone_ms: float) -> float:
    """Batches that take turns on a device end one turn apart. 0 when that does not show clearly
    each time: a machine whose speed swings can feign it once."""
    instances, turns = len(openers), []
    if instances == 1 or rig.config.queue_delay_us:
        return 0.0
    for _ in range(ROUNDS):
        ended_ms = rig.timed(openers).ended * 1e3
        if max(rig.batches(), default=0) == 1:  # none merged
            turns.append(float(np.ptp(ended_ms)) / (instances - 1) / lone_ms)
        if turns and turns[-1] * instances < CONTENDING:
            return 0.0
    return round(min(1.0, *turns), 3) if turns else 0.0
