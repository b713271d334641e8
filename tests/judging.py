"""Judges answers that a test makes up, with no model and no server."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from autotune.data.cells import as_objects
from autotune.data.rows import Rows
from autotune.model.signature import Tensor
from autotune.quality.evaluation import Evaluation
from autotune.quality.judge import Judge
from autotune.quality.metrics import find_metric
from autotune.quality.outputs import Answers
from autotune.quality.setup import settle
from autotune.quality.units import Units
from autotune.study.quality import QualitySpec


def answers(outputs, corpus=None):
    """An array or a list of rows is the output `y`, and a dict names several."""
    if isinstance(outputs, Answers):
        return outputs
    named = outputs if isinstance(outputs, dict) else {"y": outputs}
    ragged = {n: as_objects(o) if isinstance(o, list) else o for n, o in named.items()}
    return Answers(ragged, corpus)


def rows_of(count, inputs=None, **fields):
    requests = np.arange(count) if inputs is None else inputs
    return replace(Rows.of("rows", {"x": requests[:, None]}), **fields)


def judge_of(metric, baseline, labels=None, rows=None, folder=Path(), corpus=None, **keys):
    """Return a judge that is settled on the baseline. `keys` are those of `quality`."""
    baseline, of_texts = answers(baseline), keys.pop("of_texts", False)
    rows = replace(rows or rows_of(len(baseline)), labels=labels)
    keys |= {"labels": "label"} if labels is not None else {}
    keys |= {"corpus": "corpus"} if corpus else {}
    spec = QualitySpec(data="rows", metric=metric, **{"min_rows": len(rows)} | keys)
    outputs = {name: Tensor(name, "FP32", (-1, -1)) for name in baseline.outputs}
    evaluation = Evaluation(spec, rows, outputs, str, spec.classes, corpus, of_texts)
    found = find_metric(metric, folder, "metric", spec.has_labels)
    if spec.higher_is_better is False:
        found = replace(found, higher_is_better=False)
    return settle(Judge(evaluation, found, (), Units(rows)), baseline)


def assessed(metric, ours, baseline, labels=None, **more):
    return judge_of(metric, baseline, labels, **more).assess(answers(ours), answers(baseline))


def scored(metric, outputs, labels=None, **more):
    """Return the score of a baseline, however bad that is."""
    worst = 1e9 if metric in ("mae", "rmse") else -1e9
    return assessed(metric, outputs, outputs, labels, **{"min_score": worst} | more).score
