"""Made-up records, for the parts that need no server."""

from datetime import UTC, datetime

from autotune.records import Conditions, Config, Percentiles, Probe, Quality, Run, Trial
from autotune.study.spec import Study

CONDITIONS = Conditions(
    model={"name": "m", "version": 1, "source": "m", "revision": None, "origin": None, "hash": "0"},
    hardware={"cpu": "a CPU", "cores": 2, "memory_gb": 8, "gpu": None, "price_per_hour": None},
    software={"triton": "2.51.0"},
    workload={"inputs": "generated", "rows": 9, "shapes": {}, "arrivals": "poisson"}
    | {
        "target": {"p99_ms": 50},
        "tokens": None,
        "repeats": None,
        "sequences": None,
        "shared_with": {},
    },
    measurement=dict.fromkeys(
        ("load", "protocol", "generator", "launch", "warmup", "duration"), "-"
    ),
    evaluation={"set": None},
)


def study(**keys):
    return Study.model_validate({"name": "s", "model": "m", "target": {"p99_ms": 50}} | keys)


def config(batch=8, delay=0, instances=1, **keys):
    knobs = {
        "backend": "onnxruntime",
        "precision": "fp32",
        "max_batch_size": batch,
        "dynamic_batching": batch > 1,
        "queue_delay_us": delay,
        "instance_count": instances,
        "threads_per_instance": 1,
    }
    return Config(**knobs | keys)


def trial(number, rps=100.0, memory=100.0, delta=0.0, margin=0.0, verdict="pass", **knobs):
    interval = (delta - margin, delta + margin)
    return Trial(
        trial=number,
        config=config(**{"delay": number} | knobs),
        status="confirmed",
        throughput_rps=rps,
        limit_rps=rps / 0.92,
        host_memory_mb=memory,
        quality=Quality(score=0.9 + delta, delta=delta, interval=interval, verdict=verdict),
    )


def probe(rate, met=True, estimate=None, **keys):
    latency = Percentiles(p50=1, p90=2, p95=3, p99=40 if met else 90)
    fields = {
        "purpose": "search",
        "seed": 0,
        "offered_rps": rate,
        "achieved_rps": rate,
        "requests": 1000,
        "warmup_requests": 50,
        "seconds": 1000 / rate,
        "errors": 0,
        "first_error": None,
        "latency_ms": latency,
        "send_lag_ms": latency,
        "met_target": met,
        "proven": met,
        "cut_short": False,
        "client_limited": False,
        "limit_estimate_rps": estimate,
    }
    return Probe(**fields | keys)


def run(name="s", **keys):
    fields = {
        "study": name,
        "fingerprint": "f",
        "model_path": "/nowhere/model.onnx",
        "spec": {},
        "started_at": datetime(2026, 1, 1, tzinfo=UTC),
        "objectives": ("throughput",),
        "pick": "throughput",
        "conditions": CONDITIONS,
    }
    return Run(**fields | keys)
