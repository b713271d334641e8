"""What a converter is asked to do, and how it checks its result."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np

from autotune.records import Record

MOST_DIFFERENCE = 1e-3  # of an output's length: two libraries' fp32 differ by about 1e-6


class Trust(Record):
    """What a study allows a model's files to do."""

    remote_code: bool = False
    pickle: bool = False


class Job(Record):
    kind: Literal["checkpoint", "tokenizer", "xgboost", "lightgbm", "skops", "pickle"]
    source: Path
    trust: Trust
    into: Path


class Unconvertible(Exception):
    """A model cannot be converted. Its arguments are the cause and the fix."""


def difference(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> float:
    """Return the largest change in any tensor, as a share of the original's length."""
    shares = []
    for name in theirs:
        own, right = (np.asarray(side[name], float) for side in (ours, theirs))
        if own.shape != right.shape or not np.isfinite(own).all():
            return np.inf
        shares.append(np.linalg.norm(own - right) / max(float(np.linalg.norm(right)), 1e-12))
    return float(max(shares))
