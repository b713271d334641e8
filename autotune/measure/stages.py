"""Where a request's time goes, from Triton's statistics: running totals, and so only means."""

from collections import Counter

import numpy as np

from autotune.load.generator import Timestamps
from autotune.records import MAIN, Config, LatencySplit, Probe, Stage
from autotune.serving.server import Totals


def with_server_side(
    probe: Probe, config: Config, before: Totals | None, after: Totals | None, times: Timestamps
) -> Probe:
    """Add to a probe the batches that formed and where the time went, from the server's totals."""
    latency = times.latency_ms
    answered = latency[np.isfinite(latency)]
    if not (before and after and after.requests > before.requests and len(answered)):
        return probe
    count, span_ms = after.requests - before.requests, float(times.ended.max()) * 1e3
    ran = Counter[int]()  # batches by size, over all of the config's models
    for name, totals in (after.models or {MAIN: after}).items():
        earlier = before.models.get(name, before).batches
        if config.members.get(name, config).executes:
            new = {n: each - earlier.get(n, (0, 0))[1] for n, (_, each) in totals.batches.items()}
            ran += Counter(new)
    probe = probe.but(batch_sizes=dict(sorted(ran.items())))
    if config.response_cache:
        probe = probe.but(cache_hit_share=round((after.cache_hits - before.cache_hits) / count, 3))
    if config.members:
        stages = {}
        for name, totals in after.models.items():
            if (part := config.members.get(name, config)).executes:
                stages[name] = _stage(before.models[name], totals, part, len(answered), span_ms)
        return probe.but(stages=stages)
    queue = (after.queue_ms - before.queue_ms) / count
    compute = (after.compute_ms - before.compute_ms) / count
    other = max(0.0, float(answered.mean()) - queue - compute)
    split = LatencySplit(queue=round(queue, 3), compute=round(compute, 3), other=round(other, 3))
    return probe.but(latency_split_ms=split)


def _stage(before: Totals, after: Totals, part: Config, requests: int, span_ms: float) -> Stage:
    began, ended = (sum(ms for ms, _ in side.batches.values()) for side in (before, after))
    return Stage(
        queue_ms=round((after.queue_ms - before.queue_ms) / requests, 3),
        compute_ms=round((after.compute_ms - before.compute_ms) / requests, 3),
        busy=round(min(1.0, (ended - began) / span_ms / part.instance_count), 3),
    )


def bottleneck(probe: Probe, config: Config) -> str | None:
    """Name the pipeline's stage where requests queued longest, not counting its queue delay."""

    def queued_ms(name: str) -> float:
        delay_ms = config.members.get(name, config).queue_delay_us / 1e3
        return max(0.0, probe.stages[name].queue_ms - delay_ms)

    return max(probe.stages, key=lambda n: (queued_ms(n), probe.stages[n].busy), default=None)
