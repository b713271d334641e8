"""Turns a probe's timestamps into its figures."""

import math
from typing import Any, Literal

import numpy as np

from autotune.load.evidence import allowed_misses
from autotune.load.generator import Timestamps
from autotune.load.stalls import stalls
from autotune.records import MAIN, Percentiles, Probe, Tokens
from autotune.study.arrays import Array
from autotune.study.target import MEASURES, PERCENTILES, Bound, Measure, Target

# The generator is the limit when its own lag uses up this share of the target.
CLIENT_SHARE = 0.25
SHARES = (0, 0.1, 0.25, 0.5, 0.65, 0.8, 0.9, 0.95, 0.98, 0.99, 0.995, 0.998, 0.999)

Purpose = Literal["search", "compare", "confirm", "expected", "measure"]


def quantile(values: Array, share: float) -> float:
    return float(np.quantile(values, share, method="inverted_cdf"))


def percentiles(values: Array) -> Percentiles:
    found = {f"p{p}": quantile(values, p / 100) if len(values) else math.inf for p in PERCENTILES}
    return Percentiles(**{k: round(v, 3) if math.isfinite(v) else None for k, v in found.items()})


def _quantiles(values: Array) -> tuple[tuple[float, float], ...]:
    """Return (quantile, ms) pairs, less those with too few requests or that fall on a failure."""
    found = ((share, quantile(values, share)) for share in SHARES if len(values) * (1 - share) >= 1)
    return tuple((share, round(ms, 3)) for share, ms in found if math.isfinite(ms))


def timings(times: Timestamps, measure: Measure, requests: Array) -> Array:
    """Return one kind of latency, in ms, for each request (for `itl`, each gap). A failure is
    infinite, as is an empty answer's `ttft`. An answer of one token has no `tpot` or `itl`."""
    if measure == "latency":
        return np.asarray(times.latency_ms[requests])
    found: list[float] = []
    for index in requests.tolist():
        stream = times.ledger.streams.get(index)
        if index in times.ledger.errors or not (stream and stream.times):
            found.append(math.inf)
            continue
        due, tokens = times.start + times.scheduled[index], stream.tokens or len(stream.times)
        # Tokens that all come at once were made at some time since the request left.
        parts = [due, *stream.times] if len(stream.times) == 1 < tokens else stream.times
        if measure == "ttft":
            found.append(stream.times[0] - due)
        elif measure == "itl":
            found += np.diff(parts).tolist()
        elif tokens > 1:
            found.append((max(parts[-1], stream.blank) - parts[0]) / (tokens - 1))
    return np.asarray(np.multiply(found, 1e3))


def _token_figures(times: Timestamps, judged: Array, seconds: float) -> dict[str, Any]:
    ledger = times.ledger
    sound = (i for i in judged.tolist() if i not in ledger.errors) if ledger.streams else ()
    streams = {i: stream for i in sound if (stream := ledger.streams.get(i)) and stream.tokens}
    if not streams:
        return {}
    output = sum(stream.tokens or 0 for stream in streams.values())
    prompts = sum(stream.prompt_tokens or 0 for stream in streams.values())
    cached = [s.cached_tokens for s in streams.values() if s.cached_tokens is not None]
    tokens = Tokens(
        prompt=round(prompts / len(streams), 1) or None,
        output=round(output / len(streams), 2),
        per_chunk=round(output / sum(len(s.times) or 1 for s in streams.values()), 2),
        cached_share=round(sum(cached) / prompts, 3) if cached and prompts else None,
    )
    found: dict[str, Any] = {"tokens": tokens, "output_tokens_per_s": round(output / seconds, 2)}
    if any(s.answered > s.times[0] for s in streams.values() if s.times):
        start, due = times.start, times.scheduled
        waits = [s.answered - start - due[i] for i, s in streams.items() if s.answered]
        found["first_answer_ms"] = percentiles(np.multiply(waits, 1e3))
    return found


def _meets(values: Array, bound: Bound) -> bool:
    return not len(values) or quantile(values, bound.quantile) <= bound.ms


def _proves(values: Array, bound: Bound) -> bool:
    if not len(values):
        return bound.measure in ("tpot", "itl")
    return bool((values > bound.ms).sum() <= allowed_misses(len(values), bound.quantile))


def summarize(
    times: Timestamps,
    warmup: int,
    target: Target,
    rate: float,
    seed: int,
    purpose: Purpose,
    models: Array | None = None,
) -> Probe:
    """Return a probe's figures. `models` names each request's model, if several share a device."""
    latency, judged = times.latency_ms[warmup:], np.arange(warmup, len(times.ended))
    requests = {
        name: judged if models is None else judged[models[judged] == name]
        for name in dict.fromkeys(bound.model for bound in target.bounds)
    }
    values = {b: timings(times, b.measure, requests[b.model]) for b in target.bounds}
    streamed = MEASURES[1:] if times.ledger.streams or target.of_streams else ()
    of_streams: dict[str, Any] = {
        f"{measure}_ms": percentiles(timings(times, measure, judged)) for measure in streamed
    }
    latencies = {name: timings(times, "latency", own) for name, own in requests.items()}
    own_latency = latencies.pop(MAIN)
    lag = (times.sent - times.scheduled)[warmup:] * 1e3
    count, answered = len(latency), np.isfinite(latency)
    began = times.scheduled[warmup - 1] if warmup else 0.0
    seconds = float(max(times.scheduled[-1], times.ended[warmup:][answered].max(initial=0)) - began)
    errors = [words for index, words in sorted(times.ledger.errors.items()) if index >= warmup]
    bounds = [(b.quantile, b.ms) for b in target.bounds if b.measure in ("latency", "ttft")]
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
        latency_ms=percentiles(own_latency),
        others_latency_ms={name: percentiles(ms) for name, ms in latencies.items()},
        send_lag_ms=percentiles(lag),
        missed_share=max(
            round(float(np.sum(ms > b.ms)) / max(1, len(ms)), 6) for b, ms in values.items()
        ),
        stalls=stalls(times, target.watched) if purpose == "confirm" else (),
        met_target=all(_meets(ms, bound) for bound, ms in values.items()),
        proven=not times.cut_short and all(_proves(ms, bound) for bound, ms in values.items()),
        cut_short=times.cut_short,
        client_limited=lagged and not swamped,
        client_processes=times.processes,
        client_cpu_us=round(times.cpu_s * 1e6 / len(times.sent), 1),
        latency_quantiles_ms=() if purpose in ("search", "compare") else _quantiles(own_latency),
        **of_streams | _token_figures(times, judged, seconds),
    )
