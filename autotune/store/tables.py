"""The tables. Optuna owns `studies`, `trials` and `alembic_version`, so ours have a prefix.

A change here needs a migration, and REVISION set to it.
"""

from typing import Any

import sqlalchemy as sa
from sqlalchemy import JSON, Column, DateTime, Float, ForeignKey, Integer, String, Table

REVISION = "0002"
VERSION_TABLE = "autotune_alembic_version"

metadata = sa.MetaData()

runs = Table(
    "autotune_runs",
    metadata,
    Column("run", Integer, primary_key=True),
    Column("study", String(200), nullable=False),
    Column("fingerprint", String(64), nullable=False),
    Column("status", String(20), nullable=False),
    Column("started_at", DateTime(timezone=True), nullable=False),
    Column("finished_at", DateTime(timezone=True)),
    Column("conditions", JSON, nullable=False),
    Column("record", JSON, nullable=False),
    sa.Index("autotune_runs_by_study", "study", "run"),
    sqlite_autoincrement=True,  # a pruned run's number is never used again
)


def _trial_columns() -> list[Column[Any]]:
    """List a trial's columns: `record` holds all of it, and the rest repeat parts for queries."""
    return [
        Column("run", Integer, ForeignKey(runs.c.run), primary_key=True),
        Column("trial", Integer, primary_key=True),
        Column("config_id", String(64), nullable=False),
        Column("backend", String(50), nullable=False),
        Column("runtime", String(20)),
        Column("device", String(20)),
        Column("precision", String(20)),
        Column("quantization", String(20)),
        Column("max_batch_size", Integer),
        Column("queue_delay_us", Integer),
        Column("instance_count", Integer),
        Column("throughput_rps", Float),
        Column("p99_ms", Float),
        Column("quality_delta", Float),
        Column("quality_verdict", String(20), nullable=False),
        Column("gpu_memory_mb", Float),
        Column("host_memory_mb", Float),
        Column("record", JSON, nullable=False),
    ]


# A run's journal: all of its trials.
trials = Table(
    "autotune_trials",
    metadata,
    *_trial_columns(),
    Column("status", String(20), nullable=False),
    Column("reason", sa.Text),
    sa.UniqueConstraint("run", "config_id", name="autotune_trials_one_per_config"),
)

# Whole copies of trials, so that a front outlives its journal when that is pruned.
front = Table(
    "autotune_front", metadata, *_trial_columns(), Column("rank", Integer, nullable=False)
)

# A row for each process that is on a run, or was when it died.
workers = Table(
    "autotune_workers",
    metadata,
    Column("worker", String(32), primary_key=True),
    Column("run", Integer, ForeignKey(runs.c.run), nullable=False),
    Column("machine", String(100), nullable=False),
    Column("pid", Integer, nullable=False),
    Column("beat_at", DateTime(timezone=True), nullable=False),
    Column("trial", Integer),
    Column("record", JSON(none_as_null=True)),
)

decisions = Table(
    "autotune_decisions",
    metadata,
    Column("decision", Integer, primary_key=True),
    Column("run", Integer, ForeignKey(runs.c.run), nullable=False, index=True),
    Column("write", String(32), nullable=False),  # the same for those that were stored together
    Column("phase", String(20), nullable=False),
    Column("trial", Integer),
    Column("code", String(50), nullable=False),
    Column("figures", JSON, nullable=False),
)

exports = Table(
    "autotune_exports",
    metadata,
    Column("export", Integer, primary_key=True),
    Column("run", Integer, ForeignKey(runs.c.run), nullable=False),
    Column("trial", Integer, nullable=False),
    Column("path", sa.Text, nullable=False),
    Column("canary", sa.Boolean, nullable=False),
    Column("exported_at", DateTime(timezone=True), nullable=False),
)
