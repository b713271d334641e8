"""Runs, with their journals of trials, their fronts, their workers and their exports."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def _trial_columns() -> list[sa.Column[Any]]:
    words = ("runtime", "device", "precision", "quantization")
    counts = ("max_batch_size", "queue_delay_us", "instance_count")
    figures = ("throughput_rps", "p99_ms", "quality_delta", "gpu_memory_mb", "host_memory_mb")
    return [
        sa.Column("run", sa.Integer, sa.ForeignKey("autotune_runs.run"), primary_key=True),
        sa.Column("trial", sa.Integer, primary_key=True),
        sa.Column("config_id", sa.String(64), nullable=False),
        sa.Column("backend", sa.String(50), nullable=False),
        *(sa.Column(name, sa.String(20)) for name in words),
        *(sa.Column(name, sa.Integer) for name in counts),
        *(sa.Column(name, sa.Float) for name in figures),
        sa.Column("quality_verdict", sa.String(20), nullable=False),
        sa.Column("record", sa.JSON, nullable=False),
    ]


def upgrade() -> None:
    op.create_table(
        "autotune_runs",
        sa.Column("run", sa.Integer, primary_key=True),
        sa.Column("study", sa.String(200), nullable=False),
        sa.Column("fingerprint", sa.String(64), nullable=False),
        sa.Column("status", sa.String(20), nullable=False),
        sa.Column("started_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("finished_at", sa.DateTime(timezone=True)),
        sa.Column("conditions", sa.JSON, nullable=False),
        sa.Column("record", sa.JSON, nullable=False),
        sqlite_autoincrement=True,
    )
    op.create_index("autotune_runs_by_study", "autotune_runs", ["study", "run"])
    op.create_table(
        "autotune_trials",
        *_trial_columns(),
        sa.Column("status", sa.String(20), nullable=False),
        sa.Column("reason", sa.Text),
        sa.UniqueConstraint("run", "config_id", name="autotune_trials_one_per_config"),
    )
    op.create_table(
        "autotune_front", *_trial_columns(), sa.Column("rank", sa.Integer, nullable=False)
    )
    op.create_table(
        "autotune_workers",
        sa.Column("worker", sa.String(32), primary_key=True),
        sa.Column("run", sa.Integer, sa.ForeignKey("autotune_runs.run"), nullable=False),
        sa.Column("machine", sa.String(100), nullable=False),
        sa.Column("pid", sa.Integer, nullable=False),
        sa.Column("beat_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("trial", sa.Integer),
        sa.Column("record", sa.JSON),
    )
    op.create_table(
        "autotune_exports",
        sa.Column("export", sa.Integer, primary_key=True),
        sa.Column("run", sa.Integer, sa.ForeignKey("autotune_runs.run"), nullable=False),
        sa.Column("trial", sa.Integer, nullable=False),
        sa.Column("path", sa.Text, nullable=False),
        sa.Column("canary", sa.Boolean, nullable=False),
        sa.Column("exported_at", sa.DateTime(timezone=True), nullable=False),
    )
