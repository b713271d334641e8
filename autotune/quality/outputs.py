"""Checks that answers are well formed, before any metric sees them."""

from collections.abc import Sequence

import numpy as np

from autotune.model.signature import Tensor
from autotune.study.arrays import Array

Outputs = dict[str, Array]  # by name, a row for each request; the dtype is object if shapes vary


class BadOutputs(Exception):
    row: int | None = None  # the first row that shows the fault, if only some do


def gather(
    answers: Sequence[dict[str, Array]], declared: Sequence[Tensor], reference: Outputs | None
) -> Outputs:
    outputs = {}
    for tensor in declared:
        rows = [answer.get(tensor.name) for answer in answers]
        present = [row for row in rows if row is not None]
        if len(present) < len(rows):
            raise BadOutputs(f"the output '{tensor.name}' is missing from an answer")
        if wrong := next((row.shape for row in present if not tensor.fits(row.shape)), None):
            shapes = f"{list(wrong)}, not {list(tensor.shape)}"
            raise BadOutputs(f"the output '{tensor.name}' has the shape {shapes}")
        expected = None if reference is None else reference[tensor.name]
        _check_numbers(tensor.name, present, expected)
        stacked = outputs[tensor.name] = _stack(present, tensor)
        if expected is not None and expected.ndim > 1 and stacked.shape[1:] != expected.shape[1:]:
            raise BadOutputs(f"the output '{tensor.name}' does not have the baseline's shape")
    return outputs


def joined(parts: Sequence[Outputs]) -> Outputs:
    def rows_of(name: str) -> Array:
        own = [part[name] for part in parts]
        if len({rows.shape[1:] for rows in own}) == 1:
            return np.concatenate(own)
        return np.fromiter((row for rows in own for row in rows), object)

    return {name: rows_of(name) for name in parts[0]}


def _check_numbers(name: str, rows: list[Array], expected: Array | None) -> None:
    """Refuse NaN, and an infinity where the baseline has none (masked logits may mean one)."""
    if rows[0].dtype.kind != "f":
        return
    if spoilt := [index for index, row in enumerate(rows) if np.isnan(row).any()]:
        fault = BadOutputs(f"the output '{name}' holds NaN in {len(spoilt)} of {len(rows)} rows")
        fault.row = spoilt[0] if len(spoilt) < len(rows) else None
        raise fault
    pairs = () if expected is None else zip(rows, expected, strict=False)
    if any(np.isinf(row).any() and not np.isinf(right).any() for row, right in pairs):
        raise BadOutputs(f"the output '{name}' holds an infinity where the baseline has none")


def _stack(rows: list[Array], tensor: Tensor) -> Array:
    if tensor.shape[0] in (1, -1) and all(row.ndim > 1 and len(row) == 1 for row in rows):
        rows = [row[0] for row in rows]  # drop the batch axis
    return np.stack(rows) if len({row.shape for row in rows}) == 1 else np.fromiter(rows, object)
