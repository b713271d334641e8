"""Measures how far an output lies from another's, with no metric: so that none goes unchecked."""

import math
from collections.abc import Iterator

import numpy as np

from autotune.quality.outputs import Answers, is_ragged
from autotune.quality.spool import blocks, paired_blocks
from autotune.records import MEASURE, Movement, Verdict
from autotune.study.arrays import Array

FP32_NOISE = 1e-5  # of a typical value


def movement(ours: Array, theirs: Array) -> Movement:
    """Return the share of the rows whose output changed grossly, and the drift of all of them."""
    is_float = np.asarray(theirs[0]).dtype.kind == "f"
    typical, spread = _scales(theirs) if is_float else (0.0, 0.0)
    by_column = _column_limits(theirs, typical) if is_float else None
    moved, apart, whole, changed, values = 0, 0.0, 0.0, 0, 0
    for new, old in paired_blocks(ours, theirs):
        if new.shape != old.shape:
            moved += len(old)
        elif old.size and is_float:
            new, old = _numbers(new), _numbers(old)
            gaps, sizes = (np.sqrt(np.square(side).mean(axis=1)) for side in (new - old, old))
            most = MEASURE.moved_length_share * np.maximum(sizes, typical)
            # Where all rows lie near one value, another row's answer is near too.
            most = np.minimum(
                most, np.maximum(spread or math.inf, MEASURE.least_moved_share * sizes)
            )
            has_moved = gaps > most
            if by_column is not None and new.shape[1] % len(by_column) == 0:
                columns = np.square(new - old).reshape(len(old), -1, len(by_column))
                has_moved |= (np.sqrt(columns.mean(axis=1)) > by_column).any(axis=1)
            moved += int(has_moved.sum())
            apart, whole = apart + np.square(new - old).sum(), whole + np.square(old).sum()
        elif old.size:
            new, old = new.reshape(len(new), -1), old.reshape(len(old), -1)
            filled = (new.astype(bool) | old.astype(bool)).sum(axis=1)  # a mask is mostly zeros
            differing = (new != old).sum(axis=1)
            moved += int((differing > MEASURE.moved_length_share * filled).sum())
            changed, values = changed + int(differing.sum()), values + int(filled.sum())
    drift = float(f"{math.sqrt(apart / whole):.3g}") if whole else None
    return Movement(
        moved_share=round(moved / len(theirs), 6),
        drift=drift,
        changed_values=changed,
        changed_share=round(changed / max(1, values), 6),
    )


def _numbers(rows: Array) -> Array:
    return np.nan_to_num(rows.reshape(len(rows), -1).astype(float), posinf=0, neginf=0)


def _scales(rows: Array) -> tuple[float, float]:
    """Return the root mean square of an output's values, and of how they vary between rows."""
    first = rows[next(blocks(rows))]
    if is_ragged(rows):
        first = np.concatenate([row.ravel() for row in first[:256]])
    if not first.size:
        return 0.0, 0.0
    values = _numbers(first)
    return math.sqrt(np.square(values).mean()), math.sqrt(values.var(axis=0).mean())


def _column_limits(rows: Array, typical: float) -> Array | None:
    """Return how far each place along a short last axis may change: by as much as it varies. A
    box's corners would otherwise hide any change in the confidence beside them."""
    first = rows[next(blocks(rows))]
    if is_ragged(rows):
        if len({row.shape[1:] for row in first}) > 1 or first[0].ndim < 2:
            return None
        first = np.concatenate(list(first[:256]))
    if first.ndim < 2 or len(first) < 2 or not 1 < first.shape[-1] <= MEASURE.most_columns:
        return None
    if not first.size:
        return None
    values = _numbers(first.reshape(-1, first.shape[-1]))
    least = MEASURE.least_moved_share * np.sqrt(np.square(values).mean(axis=0))
    return np.asarray(np.maximum(np.maximum(values.std(axis=0), least), FP32_NOISE * typical))


def verdict_of(found: Movement) -> Verdict:
    changed = found.changed_share if found.changed_values >= MEASURE.fewest_changed_values else 0
    is_ruined = max(found.drift or 0, changed) > MEASURE.ruined_drift_share
    if is_ruined or found.moved_share > MEASURE.moved_rows_share:
        return "fail"
    is_doubtful = (
        found.moved_share > MEASURE.telling_share or changed > MEASURE.changed_values_share
    )
    return "inconclusive" if is_doubtful else "pass"


def moved_outputs(ours: Answers, theirs: Answers) -> Iterator[str]:
    """Name the outputs in which any row changed grossly."""
    for name, rows in ours.outputs.items():
        if movement(rows, theirs.outputs[name][: len(rows)]).moved_share:
            yield name


def are_equal(ours: Array, theirs: Array) -> bool:
    """Say whether two outputs are equal but for fp32 rounding."""
    for new, old in paired_blocks(ours, theirs):
        if new.shape != old.shape or old.dtype.kind != "f":
            if not np.array_equal(new, old):
                return False
        elif old.size:
            typical = float(np.abs(_numbers(old)).mean())
            if not np.allclose(new, old, rtol=1e-4, atol=1e-4 * typical):
                return False
    return True


def answer_alike(ours: Answers, theirs: Answers, names: list[str]) -> bool:
    """Say whether these outputs, and a corpus's, are equal on the rows that the first has."""
    pairs = [(ours.outputs[name], theirs.outputs[name]) for name in names]
    if ours.corpus is not None and theirs.corpus is not None:
        pairs.append((ours.corpus, theirs.corpus))
    return all(are_equal(new, old[: len(new)]) for new, old in pairs)


def flipped_share(ours: Array, theirs: Array) -> float:
    """Return the share of the rows in which any class differs."""
    changed = 0
    for new, old in paired_blocks(ours, theirs):
        same = new.shape == old.shape
        changed += int((new != old).reshape(len(old), -1).any(axis=1).sum()) if same else len(old)
    return round(changed / len(theirs), 6)
