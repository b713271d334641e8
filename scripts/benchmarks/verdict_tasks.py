"""For each built-in metric, a made-up task: its labels, a good baseline, and two ways to differ."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from autotune.data.cells import as_objects
from autotune.data.kept import FILE_NAME
from autotune.data.preprocess import CONTEXT
from autotune.quality.outputs import Answers
from tests.judging import answers, rows_of

Random = np.random.Generator
CANDIDATES = 5  # rows for each query of a reranker
TAGS = ("O", "B-PER", "I-PER", "B-LOC", "I-LOC")


@dataclass(frozen=True)
class Task:
    metric: str
    baseline: Answers
    ruined: Any  # each row's output, were it useless
    sound: Any  # each row's output from a variant that only rounds differently
    labels: np.ndarray | None = None
    more: dict[str, Any] = field(default_factory=dict)  # for `judge_of`
    rows_for_each_item: int = 1


def classes(metric: str, count: int, width: int, random: Random, _: Path) -> Task:
    """A classifier that is right in about 90% of the rows. A third of a binary one's are positive.
    A sound variant's noise flips about 0.5% of the answers."""
    labels = random.integers(0, width, count) if width > 2 else (random.random(count) < 1 / 3) * 1
    scores = random.normal(size=(count, width)) + (1.8 if width == 2 else 3) * np.eye(width)[labels]
    sound = scores + random.normal(0, 0.03, scores.shape)
    return Task(metric, answers(scores), -scores, sound, None if metric == "agreement" else labels)


def texts(metric: str, count: int, random: Random, _: Path) -> Task:
    labels = random.integers(0, 4, count)
    scores = random.normal(size=(count, 4)) + 2.5 * np.eye(4)[labels]
    sound, letters = scores + random.normal(0, 0.03, scores.shape), np.array(list("ABCD"))
    said = (letters[each.argmax(axis=1)].astype(object) for each in (scores, -scores, sound))
    return Task(metric, answers(next(said)), *said, letters[labels])


def quantities(metric: str, count: int, random: Random, _: Path) -> Task:
    """A regressor that explains 91% of the variance. A useless answer is another row's."""
    labels = random.normal(size=count)
    values = (labels + random.normal(0, 0.3, count))[:, None]
    sound = values + random.normal(0, 0.01, values.shape)
    return Task(metric, answers(values), random.permutation(values), sound, labels)


def vectors(metric: str, count: int, random: Random, _: Path) -> Task:
    rows = random.normal(size=(count, 32))
    return Task(
        metric, answers(rows), random.permutation(rows), rows + random.normal(0, 0.03, rows.shape)
    )


def retrieval(metric: str, count: int, random: Random, _: Path) -> Task:
    """Queries, each near one of 300 documents."""
    documents, right = random.normal(size=(300, 32)), random.integers(0, 300, count)
    queries = documents[right] + random.normal(0, 1.4, (count, 32))
    corpus = rows_of(300, cells={"id": as_objects(range(300))})
    sound = queries + random.normal(0, 0.03, queries.shape)
    baseline = answers(queries, documents)
    return Task(metric, baseline, -queries, sound, as_objects(right), {"corpus": corpus})


def reranking(metric: str, count: int, random: Random, _: Path) -> Task:
    count *= CANDIDATES
    labels = (np.arange(count) % CANDIDATES == 0) * 1
    scores = (2.5 * labels + random.normal(size=count))[:, None]
    more = {"rows": rows_of(count, groups=np.arange(count) // CANDIDATES), "group_by": "query"}
    sound = scores + random.normal(0, 0.03, scores.shape)
    return Task(metric, answers(scores), -scores, sound, labels, more, CANDIDATES)


def spans(metric: str, count: int, random: Random, _: Path) -> Task:
    """Sentences of 12 words, with up to three entities of two words."""
    tags = np.zeros((count, 12), int)
    for start in (0, 4, 8):
        kind = random.choice([0, 1, 3], count)
        tags[:, start], tags[:, start + 1] = kind, np.where(kind, kind + 1, 0)
    scores = random.normal(size=(count, 12, 5)) + 4 * np.eye(5)[tags]
    sound = scores + random.normal(0, 0.03, scores.shape)
    nothing = np.broadcast_to(np.eye(5)[0], scores.shape)
    return Task(metric, answers(scores), nothing, sound, as_objects(tags), {"classes": TAGS})


def boxes(metric: str, count: int, random: Random, folder: Path) -> Task:
    """Images with two objects of three classes. A detector finds each, a little off."""
    corners = random.uniform(0, 100, (count, 2, 2))
    true = np.concatenate([corners, corners + 40, np.ones((count, 2, 1))], axis=2)
    true = np.concatenate([true, random.integers(0, 3, (count, 2, 1))], axis=2)
    found = true + random.normal(0, 1, true.shape) * [2, 2, 2, 2, 0, 0]
    found[..., 4] = random.uniform(0.2, 1, (count, 2))
    sound = found + random.normal(0, 1, true.shape) * [0.05, 0.05, 0.05, 0.05, 0.005, 0]
    more: dict[str, Any] = {"detection": {"units": "image"}}
    if metric == "map":
        document = {
            "images": [{"id": n, "width": 140, "height": 140} for n in range(count)],
            "categories": [{"id": n, "name": str(n)} for n in range(3)],
            "annotations": [
                {"image_id": n, "bbox": [*box[:2], 40, 40], "category_id": int(box[5])}
                for n, own in enumerate(true.tolist())
                for box in own
            ],
        }
        (folder / "coco.json").write_text(json.dumps(document))
        rows = rows_of(count, cells={FILE_NAME: as_objects(range(count))})
        more |= {"annotations": folder / "coco.json", "rows": rows}
    return Task(metric, answers(found), found + np.array([500] * 4 + [0, 0]), sound, None, more)


def answered(metric: str, count: int, random: Random, _: Path) -> Task:
    """Contexts of 12 words, one of which is the answer. The two outputs are one, seen twice.
    A sound variant's noise changes about 0.3% of the answers."""
    words, right = [f"w{n:02}" for n in range(12)], random.integers(0, 12, count)
    context = " ".join(words), 0, np.array([(4 * n, 4 * n + 3) for n in range(12)])
    scores = random.normal(size=(count, 12)) + 3 * np.eye(12)[right]
    labels = as_objects(words[n] for n in right) if metric == "answer_f1" else None
    more = {"rows": rows_of(count, cells={CONTEXT: as_objects([context] * count)})}
    sound = scores + random.normal(0, 0.015, scores.shape)
    return Task(metric, answers({"y": scores, "z": scores}), -scores, sound, labels, more)


Maker = Callable[[int, Random, Path], Task]
TASKS: dict[str, Maker] = {
    "accuracy": lambda n, *more: classes("accuracy", n, 10, *more),
    "top_2": lambda n, *more: classes("top_2", n, 10, *more),
    "f1, of two classes": lambda n, *more: classes("f1", n, 2, *more),
    "f1, of ten": lambda n, *more: classes("f1", n, 10, *more),
    "roc_auc": lambda n, *more: classes("roc_auc", n, 2, *more),
    "agreement": lambda n, *more: classes("agreement", n, 2, *more),
    "exact_match": lambda *each: texts("exact_match", *each),
    "multiple_choice": lambda *each: texts("multiple_choice", *each),
    "mae": lambda *each: quantities("mae", *each),
    "rmse": lambda *each: quantities("rmse", *each),
    "cosine": lambda *each: vectors("cosine", *each),
    "spearman": lambda *each: quantities("spearman", *each),
    "recall@10": lambda *each: retrieval("recall@10", *each),
    "mrr": lambda *each: retrieval("mrr", *each),
    "ndcg@10": lambda *each: retrieval("ndcg@10", *each),
    "ndcg@10, reranking": lambda *each: reranking("ndcg@10", *each),
    "span_f1": lambda *each: spans("span_f1", *each),
    "map": lambda *each: boxes("map", *each),
    "matched_boxes": lambda *each: boxes("matched_boxes", *each),
    "answer_f1": lambda *each: answered("answer_f1", *each),
    "matched_answers": lambda *each: answered("matched_answers", *each),
}
