"""The metrics of retrieval and reranking: NDCG, recall and MRR by query, as trec_eval has them."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from autotune.data.cells import Misfit, as_objects
from autotune.data.relevance import corpus_ids, grade, grades, ids_of
from autotune.errors import BadInput
from autotune.quality.embeddings import vectors
from autotune.quality.evaluation import Evaluation, Scoring, shown
from autotune.quality.outputs import Answers, is_ragged
from autotune.quality.tally import Tally, TooFewRows, shares
from autotune.study.arrays import Array

TREC_NAMES = {"ndcg": "ndcg_cut.{k}", "recall": "recall.{k}", "mrr": "recip_rank"}
DEEPEST = 1000  # ranks are read to this depth, unless the metric names another
SIMILARITIES_AT_ONCE = 2**24
Ranked = dict[int, tuple[Array, dict[str, int]]]  # by a query's row: its order, and its grades


def ranking(evaluation: Evaluation, baseline: Answers, measure: str, k: int) -> Scoring:
    """Score each query's order of a corpus; or without one, the order of each group's rows."""

    def tallied(ranked: Ranked) -> Tally:
        import pytrec_eval

        judged = {row: own for row, own in ranked.items() if any(own[1].values())}
        if not judged:
            raise TooFewRows("no query has a document that is relevant")
        qrels = {str(row): right for row, (_, right) in judged.items()}
        run = {
            str(row): _as_run(order[:k], right, measure) for row, (order, right) in judged.items()
        }
        found = pytrec_eval.RelevanceEvaluator(qrels, {TREC_NAMES[measure].format(k=k)}).evaluate(
            run
        )
        values = np.array([next(iter(found[query].values())) for query in qrels])
        best = np.array([order[0] for order, _ in judged.values()])
        return shares(values, rows=np.array(list(judged)), answers=best)

    return (
        _retrieval(evaluation, k, tallied) if evaluation.corpus else _reranking(evaluation, tallied)
    )


def _as_run(order: Array, right: dict[str, int], measure: str) -> dict[str, float]:
    """Score documents by their rank, so that trec_eval has no ties to break."""
    run = {}
    for rank, name in enumerate(map(str, order.tolist())):
        run[name] = -float(rank)
        if measure == "mrr" and right.get(name):  # it reads no further
            break
    return run


def _by_row(evaluation: Evaluation, read: Callable[[object], object]) -> list[object]:
    found = []
    for row, cell in enumerate(evaluation.labels):
        try:
            found.append(read(cell))
        except Misfit as error:
            place = f"{evaluation.place('labels')}: {evaluation.rows.place(row)}"
            raise BadInput(place, error.cause, error.fix) from None
    return found


def _unscored(queries: int) -> tuple[str, ...]:
    return (
        (f"{queries:,} queries have no relevant document, and are not scored",) if queries else ()
    )


def _retrieval(evaluation: Evaluation, k: int, tallied: Callable[[Ranked], Tally]) -> Scoring:
    corpus, spec = evaluation.corpus, evaluation.spec
    assert corpus is not None
    if (ids := ids_of(corpus, corpus_ids(spec))) is None:
        cause = f"{corpus.source} has no column {' or '.join(corpus_ids(spec))}"
        raise BadInput(evaluation.place("corpus_id"), cause, "name the column that the labels name")
    positions: dict[str, list[str]] = {}
    for position, name in enumerate(ids):
        positions.setdefault(name, []).append(str(position))
    known = set(positions)
    named = as_objects(_by_row(evaluation, lambda cell: grades(cell, known)))
    every = {name for own in named for name in own}
    sets = f"the labels name {shown(sorted(every))}; the corpus has {shown(sorted(known))}"
    notes = _unscored(sum(not any(own.values()) for own in named))
    if len(lacking := every - known) > len(every) / 2:
        raise ValueError(f"most relevant documents are not in the corpus: {sets}")
    if lacking:
        notes += (f"the corpus lacks {shown(sorted(lacking))}, which count as never found",)

    def tally(answers: Answers, _: Answers, truth: Array) -> Tally:
        assert answers.corpus is not None
        queries = vectors(answers.outputs[evaluation.output], spec.normalize)
        orders = _nearest(queries, vectors(answers.corpus, spec.normalize), k)
        right = (
            {at: value for name, value in own.items() for at in positions.get(name, [f"-{name}"])}
            for own in truth
        )
        return tallied(dict(enumerate(zip(orders, right, strict=True))))

    return Scoring(tally, named, both_sets=sets, notes=notes)


def _nearest(queries: Array, documents: Array, k: int) -> Array:
    """Return the positions of the k documents that are most like each query, the nearest first."""
    step, k, found = max(1, SIMILARITIES_AT_ONCE // len(documents)), min(k, len(documents)), []
    for start in range(0, len(queries), step):
        distances = -(queries[start : start + step] @ documents.T)
        best = np.sort(np.argpartition(distances, k - 1, axis=1)[:, :k], axis=1)
        order = np.argsort(np.take_along_axis(distances, best, 1), axis=1, kind="stable")
        found.append(np.take_along_axis(best, order, 1))
    return np.concatenate(found)


def _reranking(evaluation: Evaluation, tallied: Callable[[Ranked], Tally]) -> Scoring:
    groups, labels = evaluation.rows.groups, np.array(_by_row(evaluation, grade))
    assert groups is not None
    is_first = np.diff(groups, prepend=-1) != 0
    starts = np.flatnonzero(is_first)
    if len(starts) == len(groups):
        raise ValueError(
            "each group has one row, so there is nothing to rank: check quality.group_by"
        )

    def tally(answers: Answers, _: Answers, truth: Array) -> Tally:
        outputs = answers.outputs[evaluation.output]
        if is_ragged(outputs) or outputs.dtype.kind in "OSU" or outputs[0].size > 2:
            raise ValueError("it needs one score for each row, or a quality.corpus to search")
        scores = outputs.reshape(len(outputs), -1).astype(float)
        scores = scores[:, 1] - scores[:, 0] if scores.shape[1] == 2 else scores[:, 0]
        ranked = {}
        for start, end in pairwise([*starts[starts < len(truth)], len(truth)]):
            right = {str(at): int(value) for at, value in enumerate(truth[start:end])}
            ranked[int(start)] = np.argsort(-scores[start:end], kind="stable"), right
        return tallied(ranked)

    def within_queries(random: np.random.Generator, rows: int) -> Array:
        return np.asarray(np.lexsort((random.random(rows), np.cumsum(is_first)[:rows])))

    unscored = int((np.add.reduceat(labels, starts) == 0).sum())
    return Scoring(tally, labels, shuffle=within_queries, notes=_unscored(unscored))
