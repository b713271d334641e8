"""Trials as flat rows, each with its conditions: for CSV, Markdown and a DataFrame."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Any

from autotune.records.config import Config
from autotune.records.probe import Percentiles
from autotune.records.run import Run
from autotune.records.trial import Trial
from autotune.report.text import conditions_words, printable, target_words

KNOBS = (
    *("backend", "runtime", "device", "precision", "quantization"),
    *(
        "max_batch_size",
        "dynamic_batching",
        "queue_delay_us",
        "instance_count",
        "threads_per_instance",
    ),
)
FIGURES = ("throughput_rps", "limit_rps", "limited_by", "gpu_memory_mb", "host_memory_mb")
MORE = (
    "output_tokens_per_s",
    "cost_per_million_tokens",
    "cost_per_million_requests",
    "cold_start_s",
    "status",
    "failure",
    "reason",
)


def _row(run: Run, trial: Trial, conditions: dict[str, str]) -> dict[str, Any]:
    quality, ranks = trial.quality, {entry.trial: rank for rank, entry in enumerate(run.front, 1)}
    low, high = quality.interval or (None, None)
    spreads = {
        "": trial.latency_ms,
        "ttft_": trial.ttft_ms,
        "tpot_": trial.tpot_ms,
        "itl_": trial.itl_ms,
    }
    return {
        "study": run.study,
        "run": run.run,
        "trial": trial.trial,
        "rank": ranks.get(trial.trial),
        "config_id": trial.config_id,
        "config": str(trial.config),
        **{name: None if trial.config.members else getattr(trial.config, name) for name in KNOBS},
        **{name: getattr(trial, name) for name in FIGURES},
        **{
            f"{prefix}{name}_ms": getattr(spread, name, None)
            for prefix, spread in spreads.items()
            for name in Percentiles.model_fields
        },
        **{
            f"quality_{name}": getattr(quality, name)
            for name in ("metric", "score", "delta", "verdict")
        },
        "quality_delta_low": low,
        "quality_delta_high": high,
        "joules_per_request": trial.gpu.joules_per_request if trial.gpu else None,
        **{name: getattr(trial, name) for name in MORE},
        "target": target_words(run.conditions.workload["target"]),
        **conditions,
    }


def records(run: Run, trials: Sequence[Trial]) -> tuple[list[str], list[dict[str, Any]]]:
    """The columns, which are the same for every run, and the rows."""
    conditions = conditions_words(run.conditions)
    blank = Config(
        backend="", max_batch_size=0, dynamic_batching=False, queue_delay_us=0, instance_count=0
    )
    columns = list(_row(run, Trial(trial=0, config=blank), conditions))
    return columns, [_row(run, trial, conditions) for trial in trials]


def csv_text(run: Run, trials: Sequence[Trial]) -> str:
    columns, rows = records(run, trials)
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerows([columns, *(map(_inert, row.values()) for row in rows)])
    return text.getvalue()


def _inert(value: object) -> object:
    """A spreadsheet runs text that begins like a formula. One that splits cells at semicolons
    may find such a beginning after any of those."""
    if not isinstance(value, str):
        return value
    return re.sub(r"(^|;)(?=[\s\"]*[=+@-])", r"\1'", printable(value).replace("\n", " "))
