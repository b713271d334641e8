"""Works out the replicas that a load needs, at its peak and by the hour, and their cost."""

import math

import numpy as np

from autotune.data.trace import Trace
from autotune.records import Trial
from autotune.records.sizing import Demand, Fleet, Hour, Option, Throughput

HOUR_S, HOURS_A_MONTH = 3600, 730


def demand_of(trace: Trace, peak_rps: float | None, source: str) -> Demand:
    """Return a trace's busiest rate in each hour. Given `peak_rps`, it is scaled to that peak."""
    traffic = trace.traffic
    scale = peak_rps / traffic.peak_rps if peak_rps else 1.0
    starts, ends = trace.starts_s, trace.starts_s + traffic.peak_over_s
    begin, end = float(starts[0]), float(ends[-1])
    first = int(begin // HOUR_S)
    # A stretch counts in each hour that it covers, but not for a sliver that rounding left there.
    sliver_s = min(traffic.peak_over_s / 2, 30)
    opens = ((starts + sliver_s) // HOUR_S).astype(int) - first
    closes = np.maximum(opens, np.ceil((ends - sliver_s) / HOUR_S).astype(int) - 1 - first)
    peaks = np.full(closes[-1] + 1, np.nan)
    for step in range(int((closes - opens).max()) + 1):
        np.fmax.at(peaks, np.minimum(opens + step, closes), trace.rates_rps * scale)
    if trace.is_gapless:
        peaks[opens[0] :] = np.nan_to_num(peaks[opens[0] :])
    known = np.flatnonzero(~np.isnan(peaks))
    hours = (first + known) * float(HOUR_S)
    covered = np.minimum(hours + HOUR_S, end) - np.maximum(hours, begin)
    return Demand(
        peak_rps=peak_rps or traffic.peak_rps,
        mean_rps=traffic.mean_rps * scale,
        source=source,
        hours=tuple(
            Hour(start_s=start, peak_rps=peak, share=seconds / covered.sum())
            for start, peak, seconds in zip(hours, peaks[known], covered, strict=True)
        ),
        is_dated=trace.is_dated,
        traffic=traffic,
    )


def fleet_for(demand: Demand, rps: float, devices: int, spare: int, price: float | None) -> Fleet:
    """Size a fleet whose replicas each carry `rps`, on so many devices at `price` an hour each."""

    def replicas(load_rps: float) -> int:
        return max(1, math.ceil(round(load_rps / rps, 9))) + spare

    peak, by_hour = replicas(demand.peak_rps), [replicas(hour.peak_rps) for hour in demand.hours]
    mean = sum(count * hour.share for count, hour in zip(by_hour, demand.hours, strict=True))
    fixed, scaled = (count * devices * HOURS_A_MONTH for count in (peak, mean))
    return Fleet(
        replicas=peak,
        devices=peak * devices,
        by_hour=tuple(by_hour),
        device_hours=fixed,
        scaled_device_hours=round(scaled, 1) if by_hour else None,
        cost=price and round(fixed * price, 2),
        scaled_cost=round(scaled * price, 2) if price and by_hour else None,
    )


def option_of(
    trial: Trial,
    throughput: Throughput | None,
    demand: Demand | None,
    spare: int,
    price: float | None,
) -> Option:
    """Return a trial as it would serve a load: at its throughput, and at each end of its range."""
    devices, rps = trial.config.devices, throughput.rps if throughput else 0
    low, high = (throughput and throughput.range_rps) or (0, 0)
    fleet, smallest, largest = (
        fleet_for(demand, each, devices, spare, price) if demand and each and rps else None
        for each in (rps, high, low)
    )
    per_million = float(f"{price * devices / HOUR_S / rps * 1e6:.4g}") if price and rps else None
    return Option(
        trial=trial.trial,
        config=trial.config,
        quality_verdict=trial.quality.worst_verdict,
        throughput=throughput,
        cost_per_million_requests=per_million,
        fleet=fleet,
        smallest_fleet=smallest,
        largest_fleet=largest,
    )
