"""Nightly results in Prometheus's text format, for node_exporter's textfile collector."""

from collections.abc import Iterator, Sequence
from types import SimpleNamespace

from prometheus_client import Metric, generate_latest

from autotune.errors import Regression
from autotune.records import Night
from autotune.report.text import run_target_words, trials_by_role

HELP = {
    "autotune_nightly_needs_attention": "Whether a person should read the summary. Alert on this.",
    "autotune_nightly_success": "Whether the study found a winner, and any export went well.",
    "autotune_nightly_exported": "Whether the deployed model was replaced.",
    "autotune_nightly_held": "Whether the deployed model is on hold.",
    "autotune_nightly_regression": "Whether the run was worse than the one before, beyond noise.",
    "autotune_nightly_duration_seconds": "How long the study took.",
    "autotune_nightly_timestamp_seconds": "When this file was written.",
    "autotune_run_info": "The conditions of the run's figures.",
    "autotune_front_configs": "How many configs are on the front. 0 when none meets the study.",
    "autotune_throughput_requests_per_second": "The rate confirmed at the target.",
    "autotune_quality_score": "The study's metric.",
    "autotune_quality_delta": "The score, less the baseline's.",
    "autotune_memory_bytes": "On the device that the config runs on.",
}
Sample = tuple[str, dict[str, str], float | None]


def _samples(night: Night, now: float) -> Iterator[Sample]:
    regressed = night.comparison is not None and night.comparison.outcome == "worse"
    yield "autotune_nightly_needs_attention", {}, bool(night.attention)
    yield "autotune_nightly_success", {}, night.exit_code in (0, Regression.exit_code)
    yield "autotune_nightly_exported", {}, night.action == "exported"
    yield "autotune_nightly_held", {}, night.hold is not None
    yield "autotune_nightly_regression", {}, regressed
    yield "autotune_nightly_duration_seconds", {}, night.seconds
    yield "autotune_nightly_timestamp_seconds", {}, round(now)
    if not (run := night.run):
        return
    host, model = run.conditions.hardware, run.conditions.model
    labels = {
        "run": str(run.run),
        "model_hash": model["hash"][:12],
        "device": str((host["gpu"] or {}).get("name") or host["cpu"] or host.get("url")),
        "target": run_target_words(run),
        "arrivals": run.conditions.workload["arrivals"],
    }
    yield "autotune_run_info", labels, 1
    yield "autotune_front_configs", {}, len(run.front)
    for role, trial in trials_by_role(run).items():
        yield "autotune_throughput_requests_per_second", {"config": role}, trial.throughput_rps
        yield "autotune_quality_score", {"config": role}, trial.quality.score
        yield "autotune_quality_delta", {"config": role}, trial.quality.delta
        yield "autotune_memory_bytes", {"config": role}, trial.memory_mb and trial.memory_mb * 2**20


def metrics_text(nights: Sequence[Night], now: float) -> str:
    """Return the nights' results as Prometheus gauges. What was not measured is left out."""
    gauges = {name: Metric(name, words, "gauge") for name, words in HELP.items()}
    for night in {night.study: night for night in nights}.values():
        for name, labels, value in _samples(night, now):
            if value is not None:
                gauges[name].add_sample(name, {"study": night.study, **labels}, value)
    filled = [gauge for gauge in gauges.values() if gauge.samples]
    return generate_latest(SimpleNamespace(collect=lambda: filled)).decode()
