"""Writes a tabular model as ONNX, and checks it against the original's answers. Runs in the
converter's process."""

from collections import defaultdict
from typing import Any

import numpy as np
import onnx
import onnxruntime
import pandas as pd

from autotune.converters.estimators import BY_HAND, FEATURES, Estimator, load
from autotune.converters.job import MOST_DIFFERENCE, Job, Unconvertible
from autotune.model.conversion import ONNX, Conversion
from autotune.study.arrays import Array

ROWS = 1000
MISSING_SHARE = 0.1
# A value that rounds across a split changes a whole row, so a few rows may differ.
MOST_DIFFERING_SHARE = 0.005


def convert(job: Job) -> Conversion:
    estimator = load(job)
    model, classes = estimator.graph, estimator.classes
    model.graph.name = "model"  # the converters make up a new name each time
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    outputs = [value.name for value in model.graph.output]
    onnx.save(model, job.into / ONNX)
    session = onnxruntime.InferenceSession(job.into / ONNX, providers=["CPUExecutionProvider"])

    def compared(rows: pd.DataFrame) -> tuple[str, Array]:
        """Return the output that the original's answers match, and each row's difference."""
        theirs = estimator.predict(rows)
        found = dict(zip(outputs, session.run(None, _feed(rows, estimator, model)), strict=True))
        if len(classes) and theirs.ndim == 1:  # it has no probabilities
            return outputs[0], (found[outputs[0]].ravel() != theirs).astype(float)
        name = outputs[-1] if len(classes) else outputs[0]
        ours, theirs = (side.reshape(ROWS, -1) for side in (found[name], theirs))
        return name, np.abs(ours - theirs).max(axis=1) / max(np.abs(theirs).max(), 1e-12)

    rows = _made_up(estimator, model)
    output, changes = compared(rows)
    if (share := np.mean(~(changes <= MOST_DIFFERENCE))) > MOST_DIFFERING_SHARE:
        cause = f"converted to ONNX, it answers {share:.1%} of made-up rows unlike the original"
        raise Unconvertible(cause, f"upgrade onnxmltools and skl2onnx, or {BY_HAND}")
    try:
        with_gaps = compared(_with_gaps(rows, estimator))[1]
    except ValueError:
        if estimator.takes_nan:
            raise
        with_gaps = None
    nan_fault = "the original takes no missing values" if with_gaps is None else None
    if with_gaps is not None and np.mean(~(with_gaps <= MOST_DIFFERENCE)) > MOST_DIFFERING_SHARE:
        nan_fault = "converted to ONNX, it reads a missing value unlike the original"
    return Conversion(
        library=estimator.library,
        task="classification" if len(classes) else "regression",
        output=output,
        classes=[_name(each) for each in classes],
        is_tabular=True,
        columns=estimator.columns if model.graph.input[0].name == FEATURES else (),
        categories={n: list(map(_name, own)) for n, own in estimator.categories.items()},
        no_missing=nan_fault,
        difference=float(np.quantile(changes, 1 - MOST_DIFFERING_SHARE)),
    )


def _name(value: Any) -> str:
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _feed(rows: pd.DataFrame, estimator: Estimator, model: Any) -> dict[str, Array]:
    if model.graph.input[0].name == FEATURES:
        return {FEATURES: rows.to_numpy(np.float32)}
    # The converter writes _ for what may not be in a name, and leaves out a column that is unused.
    plain = {"".join(filter(str.isalnum, name)): name for name in estimator.columns}
    feed = {}
    for value in model.graph.input:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        name = value.name if value.name in rows else plain["".join(filter(str.isalnum, value.name))]
        feed[value.name] = rows[[name]].to_numpy(dtype)
    return feed


def _made_up(estimator: Estimator, model: Any) -> pd.DataFrame:
    """Make up rows that take many branches: each value lies near a split, or is of any size."""
    random, splits = np.random.default_rng(0), defaultdict(list)
    for node in (node for node in model.graph.node if node.input[:1] == [FEATURES]):
        tree = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
        parts = (tree.get(f"nodes_{key}", ()) for key in ("featureids", "values", "modes"))
        for feature, value, mode in zip(*parts, strict=False):
            if mode != b"LEAF" and abs(value) < 1e30:
                splits[feature].append((value, mode in (b"BRANCH_EQ", b"BRANCH_NEQ")))
    width = len(estimator.columns) or model.graph.input[0].type.tensor_type.shape.dim[1].dim_value
    table = {}
    for at, name in enumerate(estimator.columns or range(width)):
        values = random.normal(size=ROWS) * 10.0 ** random.integers(-1, 3, ROWS)
        if splits[at]:
            near, are_codes = np.array(splits[at]).T
            step = 0 if are_codes.any() else (np.ptp(near) or 1) / 100 + np.abs(near).max() * 1e-4
            values = random.choice(near, ROWS) + step * random.choice(
                [-1, 1], ROWS
            ) * random.uniform(0.5, 1, ROWS)
        if name in estimator.categories:
            values = random.integers(0, len(estimator.categories[name]), ROWS)
        table[name] = values.astype(np.float32)
        if name in estimator.choices:
            table[name] = random.choice(
                pd.Series(estimator.choices[name]).dropna().to_numpy(), ROWS
            )
    return pd.DataFrame(table)


def _with_gaps(rows: pd.DataFrame, estimator: Estimator) -> pd.DataFrame:
    gaps = np.random.default_rng(1).random(rows.shape) < MISSING_SHARE
    return rows.mask(gaps & ~rows.columns.isin(list(estimator.choices)))
