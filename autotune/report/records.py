"""Trials as flat rows, each with its run's conditions, for CSV and for a DataFrame."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Any

from autotune.records import Config, Percentiles, Run, Trial
from autotune.report.text import conditions_words, front_gain, printable, run_target_words

VARIANT = ("backend", "runtime", "device", "precision", "quantization")
BATCHING = ("max_batch_size", "dynamic_batching", "queue_delay_us")
KNOBS = (*VARIANT, *BATCHING, "instance_count", "threads_per_instance")
FIGURES = ("throughput_rps", "limit_rps", "limited_by", "gpu_memory_mb", "host_memory_mb")
QUALITY = ("metric", "score", "delta", "verdict")
COSTS = ("cost_per_million_tokens", "cost_per_million_requests")
MORE = ("output_tokens_per_s", *COSTS, "cold_start_s", "status", "failure", "reason")


def _row(run: Run, trial: Trial, conditions: dict[str, str]) -> dict[str, Any]:
    quality, ranks = trial.quality, {entry.trial: rank for rank, entry in enumerate(run.front, 1)}
    low, high = quality.interval or (None, None)
    gain = front_gain(trial, run)
    tokens = {"ttft_": trial.ttft_ms, "tpot_": trial.tpot_ms, "itl_": trial.itl_ms}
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
            for prefix, spread in {"": trial.latency_ms, **tokens}.items()
            for name in Percentiles.model_fields
        },
        **{f"quality_{name}": getattr(quality, name) for name in QUALITY},
        "quality_delta_low": low,
        "quality_delta_high": high,
        "joules_per_request": trial.joules_per_request,
        **{name: getattr(trial, name) for name in MORE},
        "target": run_target_words(run),
        **conditions,
        "gain": gain and gain.stated,
        "gain_low": gain and gain.interval[0],
        "gain_high": gain.interval[1] if gain and not gain.at_least else None,
    }


def records(run: Run, trials: Sequence[Trial]) -> tuple[list[str], list[dict[str, Any]]]:
    """Return the column names, which are the same for every run, and a row for each trial."""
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
    """Put an apostrophe before text that a spreadsheet would run as a formula. Do so after each
    semicolon too, since some spreadsheets split cells there."""
    if not isinstance(value, str):
        return value
    return re.sub(r"(^|;)(?=[\s\"]*[=+@-])", r"\1'", printable(value).replace("\n", " "))
