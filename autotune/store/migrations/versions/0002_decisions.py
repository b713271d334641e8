"""The decisions of each run."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "autotune_decisions",
        sa.Column("decision", sa.Integer, primary_key=True),
        sa.Column(
            "run", sa.Integer, sa.ForeignKey("autotune_runs.run"), nullable=False, index=True
        ),
        sa.Column("write", sa.String(32), nullable=False),
        sa.Column("phase", sa.String(20), nullable=False),
        sa.Column("trial", sa.Integer),
        sa.Column("code", sa.String(50), nullable=False),
        sa.Column("figures", sa.JSON, nullable=False),
    )
