"""A metric that is the user's own function."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from autotune.data.cells import as_objects
from autotune.data.kept import numbers_if_all
from autotune.data.rows import Rows
from autotune.errors import BadInput, described
from autotune.quality.evaluation import Evaluation, Metric, Scoring, no_labels
from autotune.quality.outputs import Answers, is_ragged
from autotune.quality.tally import Tally, TooFewRows
from autotune.records import MEASURE
from autotune.study.arrays import Array
from autotune.study.functions import load_function

FURTHER = ("columns", "all_outputs", "baseline", "corpus", "corpus_columns")
CONSTANTS_TRIED = 5


def custom_metric(name: str, folder: Path, place: str, has_labels: bool) -> Metric:
    """Load a function. It gets the outputs and the labels by position, and by name those of FURTHER
    that it has no default for. One that asks for nothing else may leave the first two out."""
    function, path = load_function(name, folder, place, "(outputs, labels), returning a number")
    try:
        every = list(inspect.signature(function).parameters.values())
    except ValueError:  # a built-in
        every = []
    needed = [
        p for p in every if p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
    ]
    leading = [p for p in every if p.kind is not p.KEYWORD_ONLY][:2]
    by_name_alone = bool(needed) and all(p.name in FURTHER for p in (*needed, *leading))
    asked = frozenset(p.name for p in needed if by_name_alone or p not in leading)
    if odd := sorted(asked - set(FURTHER)):
        fix = f"after outputs and labels, it may ask for: {', '.join(FURTHER)}"
        raise BadInput(place, f"{name} has the argument '{odd[0]}', which nothing fills", fix)
    settle = partial(_settle, function, asked, by_name_alone)
    return Metric(name, settle, True, not has_labels, False, file=path, asks_for=asked)


class _Lazy(Mapping[str, Array]):
    """Makes each array only when it is read, since an input's or an output's may be large."""

    def __init__(self, names: list[str], make: Callable[[str], Array]) -> None:
        self._names, self._make, self._made = names, make, dict[str, Array]()

    def __getitem__(self, name: str) -> Array:
        if name not in self._names:
            raise KeyError(f"{name}, which is not among: {', '.join(self._names)}")
        if name not in self._made:
            self._made[name] = self._make(name)
        return self._made[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _copied(rows: Array) -> Array:
    """Copy rows, since the user's function may write to them."""
    return as_objects(map(np.copy, rows)) if is_ragged(rows) else np.array(rows)


def _stacked(cells: list[Any]) -> Array:
    arrays = all(isinstance(cell, np.ndarray | np.generic | str | int | float) for cell in cells)
    is_alike = arrays and len({(np.shape(cell), isinstance(cell, str)) for cell in cells}) == 1
    return np.array(cells) if is_alike else as_objects(cells)


def _columns(rows: Rows) -> Callable[[Array], Mapping[str, Array]]:
    """Return what gives every column of some of the rows. An input has no batch axis."""
    whole = _Lazy(list(rows.cells), lambda n: numbers_if_all(_stacked(list(rows.cell(n))), False))

    def column(items: Array, name: str) -> Array:
        if name in rows.cells:
            return _copied(whole[name][items])
        cells = (rows.columns[name][position] for position in rows.positions[items])
        return _stacked(
            [c[0] if c is not None and c.ndim > 1 and len(c) == 1 else c for c in cells]
        )

    return lambda items: _Lazy(list({**rows.cells, **rows.columns}), partial(column, items))


def _settle(
    function: Callable[..., Any],
    asked: frozenset[str],
    by_name_alone: bool,
    evaluation: Evaluation,
    baseline: Answers,
) -> Scoring:
    name, labels, corpus = evaluation.output, evaluation.rows.labels, evaluation.corpus
    if not (corpus or evaluation.spec.pairs) and (lacking := asked & {"corpus", "corpus_columns"}):
        cause = f"the function asks for '{min(lacking)}', and the study has no corpus"
        raise BadInput(evaluation.place("metric"), cause, "set quality.corpus, or remove that")
    columns = _columns(evaluation.rows)
    of_corpus = _columns(corpus)(np.arange(len(corpus))) if corpus else None

    def given(rows: Array, items: Array) -> Array:
        rows = _copied(rows[items])
        return rows.ravel() if evaluation.of_texts and rows.size == len(rows) else rows

    def outputs(answers: Answers, items: Array) -> Mapping[str, Array]:
        return _Lazy(list(answers.outputs), lambda own: given(answers.outputs[own], items))

    def tally(answers: Answers, reference: Answers, truth: Array) -> Tally:
        def score(items: Array) -> float:
            documents = answers.corpus if "corpus" in asked else None
            if documents is not None:
                documents = _copied(documents[items] if evaluation.spec.pairs else documents)
            further = columns(items), outputs(answers, items), outputs(reference, items), documents
            named = dict(zip(FURTHER, (*further, of_corpus), strict=True))
            sides = answers.outputs[name], reference.outputs[name] if labels is None else truth
            leading = () if by_name_alone else (given(side, items) for side in sides)
            try:
                value = float(function(*leading, **{key: named[key] for key in asked}))
            except Exception as error:
                if len(items) == len(answers):
                    raise
                raise TooFewRows(described(error)) from None
            if not np.isfinite(value) and len(items) < len(answers):
                raise TooFewRows(f"it came out as {value}")
            return value

        return Tally(np.arange(len(answers)), score, ruin=_ruin)

    truth = no_labels(evaluation) if labels is None else labels
    constants, every = [], np.arange(len(baseline))
    for row in every[:CONSTANTS_TRIED]:
        with contextlib.suppress(Exception):  # it need not work on answers that no model gives
            same = baseline.take(np.full(len(every), row))
            constants.append(tally(same, baseline, truth).score(every))
    best = min if evaluation.spec.higher_is_better is False else max
    found = Scoring(tally, truth, best(filter(np.isfinite, constants), default=None))
    return replace(found, shuffle=None) if labels is None or by_name_alone else found


def _ruin(score: float, drop: float) -> float:
    """Take a useless row to cost its share of the score, since nothing says what it costs."""
    return max(drop / abs(score), MEASURE.rarest_fault_share) if score else MEASURE.telling_share
