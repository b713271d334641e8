"""Gathers a variant's answers, and checks that they are well formed before a metric sees them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from autotune.model.signature import Tensor
from autotune.study.arrays import Array

Outputs = dict[str, Array]  # by name, a row for each request; the dtype is object if shapes vary


@dataclass(frozen=True)
class Answers:
    """A variant's outputs for the first rows of an evaluation set."""

    outputs: Outputs
    corpus: Array | None = None  # the judged output for each document, or each pair's second text

    def __len__(self) -> int:
        return len(next(iter(self.outputs.values())))

    def take(self, rows: slice | Array) -> Self:
        return replace(self, outputs={name: own[rows] for name, own in self.outputs.items()})


def is_ragged(rows: Array) -> bool:
    return rows.ndim == 1 and len(rows) > 0 and isinstance(rows[0], np.ndarray)


class BadOutputs(Exception):
    row: int | None = None  # the first row that shows the fault, if only some do


def gather(
    answers: Sequence[dict[str, Array]],
    declared: Sequence[Tensor],
    reference: Outputs | None,
    varying: Collection[str] = (),
) -> Outputs:
    """Stack answers by output, or raise BadOutputs. Those named in `varying` list things that were
    found, so they need not have the baseline's shape."""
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
        stacked = outputs[tensor.name] = _stack(present)
        if expected is None or expected.ndim == 1 or tensor.name in varying:
            continue
        if stacked.shape[1:] != expected.shape[1:]:
            fix = "for boxes, set quality.detection; or list it in quality.ignore_outputs"
            raise BadOutputs(
                f"the output '{tensor.name}' does not have the baseline's shape: {fix}"
            )
    return outputs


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


def _stack(rows: list[Array]) -> Array:
    return np.stack(rows) if len({row.shape for row in rows}) == 1 else np.fromiter(rows, object)


def has_batch_axis(rows: Array, tensor: Tensor) -> bool:
    """Say whether each row of an output is a batch of one."""
    shapes = {row.shape for row in rows} if is_ragged(rows) else {rows.shape[1:]}
    return tensor.shape[0] in (1, -1) and all(len(shape) > 1 and shape[0] == 1 for shape in shapes)


def without_batch_axis(rows: Array) -> Array:
    if is_ragged(rows):
        return np.fromiter((row[0] if len(row) == 1 else row for row in rows), object)
    return rows[:, 0] if rows.shape[1] == 1 else rows
