"""Timestamps in, a probe's figures out."""

import math
from typing import Literal

import numpy as np

from autotune.load.evidence import allowed_misses
from autotune.load.generator import Timestamps
from autotune.study.arrays import Array
from autotune.study.spec import Target
from autotune.study.words import Percentiles, Probe

# The generator is the limit when its own lag uses up this share of the target.
CLIENT_SHARE = 0.25

Purpose = Literal["search", "confirm", "expected", "measure"]


def quantile(values: Array, share: float) -> float:
    return float(np.quantile(values, share, method="inverted_cdf"))


def percentiles(values: Array) -> Percentiles:
    found = {f"p{p}": quantile(values, p / 100) for p in (50, 90, 95, 99)}
    return Percentiles(**{k: round(v, 3) if math.isfinite(v) else None for k, v in found.items()})


def summarize(
    times: Timestamps, warmup: int, target: Target, rate: float, seed: int, purpose: Purpose
) -> Probe:
    latency = times.latency_ms[warmup:]
    lag = (times.sent - times.scheduled)[warmup:] * 1e3
    count, answered = len(latency), np.isfinite(latency)
    began = times.scheduled[warmup - 1] if warmup else 0.0
    seconds = float(max(times.scheduled[-1], times.ended[warmup:][answered].max(initial=0)) - began)
    errors = [words for index, words in sorted(times.ledger.errors.items()) if index >= warmup]
    bounds = target.bounds_ms.items()
    lagged = any(quantile(lag, q) > CLIENT_SHARE * ms for q, ms in bounds)
    # Requests that waited for room behind a slow server were held back by the server.
    swamped = times.held_back and any(quantile(latency - lag, q) > ms for q, ms in bounds)
    return Probe(
        purpose=purpose,
        seed=seed,
        offered_rps=round(rate, 3),
        achieved_rps=round(int(answered.sum()) / seconds, 3),
        requests=count,
        warmup_requests=warmup,
        seconds=round(seconds, 3),
        errors=len(errors),
        first_error=errors[0] if errors else None,
        late_answers=sum(index >= warmup for index in times.ledger.late),
        unsent=sum(index >= warmup for index in times.ledger.unsent),
        latency_ms=percentiles(latency),
        send_lag_ms=percentiles(lag),
        met_target=all(quantile(latency, q) <= ms for q, ms in bounds),
        proven=not times.cut_short
        and all((latency > ms).sum() <= allowed_misses(count, q) for q, ms in bounds),
        cut_short=times.cut_short,
        client_limited=lagged and not swamped,
        client_processes=times.processes,
        client_cpu_us=round(times.cpu_s * 1e6 / len(times.sent), 1),
    )
