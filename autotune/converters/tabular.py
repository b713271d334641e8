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
    if _is_unlike(changes):
        share = np.mean(~(changes <= MOST_DIFFERENCE))
        cause = f"converted to ONNX, it answers {share:.1%} of made-up rows unlike the original"
        raise Unconvertible(cause, f"upgrade onnxmltools and skl2onnx, or {BY_HAND}")
    if estimator.spans and _is_unlike(compared(_in_64_bits(rows, estimator))[1]):
        cause = "it tells values apart that are one in ONNX's 32 bits, as it may with large times"
        raise Unconvertible(cause, "subtract an offset from such a feature, and train it again")
    no_missing, by_input = {}, _columns_by_input(estimator, model, rows)
    for name, columns in by_input.items():
        gaps = np.random.default_rng(1).random(rows.shape) < MISSING_SHARE
        try:
            if _is_unlike(compared(rows.mask(gaps & rows.columns.isin(columns)))[1]):
                no_missing[name] = "converted to ONNX, the model reads that unlike the original"
        except Exception:  # scikit-learn's ValueError, or one of ONNX Runtime's own
            no_missing[name] = "the original takes no missing values there"
    return Conversion(
        library=estimator.library,
        task="classification" if len(classes) else "regression",
        output=output,
        classes=() if isinstance(classes, range) else [_name(each) for each in classes],
        is_tabular=True,
        columns=estimator.columns if FEATURES in by_input else (),
        categories={n: list(map(_name, own)) for n, own in estimator.categories.items()},
        choices={
            name: [own for own in estimator.choices.get(columns[0], ()) if isinstance(own, str)]
            for name, columns in by_input.items()
        },
        no_missing=no_missing,
        difference=float(np.quantile(changes, 1 - MOST_DIFFERING_SHARE)),
    )


def _is_unlike(changes: Array) -> bool:
    return bool(np.mean(~(changes <= MOST_DIFFERENCE)) > MOST_DIFFERING_SHARE)


def _name(value: Any) -> str:
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _columns_by_input(estimator: Estimator, model: Any, rows: pd.DataFrame) -> dict[str, list[Any]]:
    names = [value.name for value in model.graph.input]
    if names == [FEATURES]:
        return {FEATURES: list(rows.columns)}
    # The converter writes _ for what may not be in a name, and leaves out a column that is unused.
    plain = {"".join(filter(str.isalnum, name)): name for name in estimator.columns}
    return {n: [n if n in rows else plain["".join(filter(str.isalnum, n))]] for n in names}


def _feed(rows: pd.DataFrame, estimator: Estimator, model: Any) -> dict[str, Array]:
    feed, columns = {}, _columns_by_input(estimator, model, rows)
    for value in model.graph.input:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        own = rows[columns[value.name]]
        feed[value.name] = (own.fillna("") if dtype.kind == "O" else own).to_numpy(dtype)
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
        values[::2] = np.abs(values[::2]).round()  # as counts are, which may lie right on a split
        if splits[at]:
            near, are_codes = np.array(splits[at]).T
            step = 0 if are_codes.any() else (np.ptp(near) or 1) / 100 + np.abs(near).max() * 1e-4
            aside = random.choice([-1, 1], ROWS) * random.uniform(0.5, 1, ROWS)
            values = random.choice(near, ROWS) + step * aside
        if name in estimator.categories:
            values = random.integers(0, len(estimator.categories[name]), ROWS)
        table[name] = values.astype(np.float32)
        if name in estimator.choices:
            known = np.asarray(estimator.choices[name])
            drawn = random.choice(known[~pd.isna(known)], ROWS)
            table[name] = pd.Series(drawn, dtype=drawn.dtype)
    return pd.DataFrame(table)


def _in_64_bits(rows: pd.DataFrame, estimator: Estimator) -> pd.DataFrame:
    """Return rows whose values lie anywhere in the range that the model was trained on."""
    random, wide = np.random.default_rng(2), rows.astype(float)
    for at, span in estimator.spans.items():
        wide.iloc[:, at] = random.uniform(*span, ROWS)
    return wide
