"""The metrics of a detector: COCO's mean average precision, and boxes matched to the baseline's."""

import contextlib
import io
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.stats import binom

from autotune.data.coco import Annotations, read_annotations
from autotune.quality.boxes import overlaps, reader_for
from autotune.quality.evaluation import Evaluation, Scoring, no_labels, shown
from autotune.quality.labels import respelt
from autotune.quality.outputs import Answers
from autotune.quality.tally import Counts, Tally, TooFewRows
from autotune.records import MEASURE
from autotune.study.arrays import Array

SAME_BOX = 0.5  # the intersection over union at which two boxes are one
ONE_WAY_CHANCE = 0.001
MOST_BOXES = 100  # of one class in an image, as COCO counts them
RECALLS = np.linspace(0, 1, 101)
NO_CATEGORY = -(10**9)


def matched_boxes(evaluation: Evaluation, baseline: Answers) -> Scoring:
    """Score by the F1 of a variant's boxes, with the baseline's as the right ones. A confident box
    may match one of half that confidence, so that a box near the threshold is no difference; unless
    boxes cross it one way more often than chance explains."""
    read = reader_for(evaluation, baseline)
    seen = np.concatenate(read(baseline))
    are_boxes = bool((seen[:, 2:4] >= seen[:, :2]).all() and (seen[:, 5] % 1 == 0).all())
    least = read.keys.min_confidence if are_boxes else -np.inf

    def matches(ours: Array, theirs: Array) -> tuple[Array, Array]:
        if are_boxes:
            alike = (overlaps(ours, theirs) >= SAME_BOX) & (ours[:, None, 5] == theirs[:, 5])
        else:
            apart = np.linalg.norm(ours[:, None] - theirs, axis=-1)
            alike = apart <= MEASURE.moved_length_share * np.linalg.norm(theirs, axis=-1)
        alike |= (ours[:, None] == theirs).all(axis=-1)
        sure = (ours[:, None, 4] >= least).astype(int) + (theirs[:, 4] >= least)
        new, old = linear_sum_assignment(alike * sure, maximize=True)
        return new[alike[new, old]], old[alike[new, old]]

    def tally(answers: Answers, reference: Answers, __: Array) -> Tally:
        true, said, right = (list[tuple[int, float]]() for _ in range(3))
        rows, crossings = [], np.zeros(3, int)  # of boxes that fall below it, stay, and rise
        for tables in zip(read(answers), read(reference), strict=True):
            ours, theirs = (table[table[:, 4] >= least / 2] for table in tables)
            new, old = matches(ours, theirs)
            ways = 1 + (ours[new, 4] >= least).astype(int) - (theirs[old, 4] >= least)
            rows.append((ours, theirs, new, old, ways == 1))
            crossings += np.bincount(ways, minlength=3)
        fell, _, rose = crossings
        is_one_way = binom.cdf(min(fell, rose), fell + rose, 0.5) < ONE_WAY_CHANCE
        for row, (ours, theirs, new, old, stays) in enumerate(rows):
            new, old = (new[stays], old[stays]) if is_one_way else (new, old)
            found = theirs[old][theirs[old, 4] >= least]
            extra = np.delete(ours, new, axis=0)
            for side, table in ((true, theirs), (right, found), (said, found), (said, extra)):
                side += [(row, box[5] * are_boxes) for box in table if box[4] >= least]
        counts = _counts(len(answers), true, said, right)
        return Tally(np.arange(len(answers)), counts.pooled_f1, counts.pooled_stakes, counts=counts)

    words = (
        f"the rows of '{read.keys.boxes}' are not a box, a score and a class, so they are matched "
        "by their distance: see quality.detection"
    )
    return Scoring(tally, no_labels(evaluation), notes=() if are_boxes else (words,))


def _counts(rows: int, *sides: list[tuple[int, Any]]) -> Counts:
    classes = np.unique([kind for side in sides for _, kind in side])
    things = [(np.array([r for r, _ in side]), np.array([k for _, k in side])) for side in sides]
    return Counts.of(classes, rows, things)


def mean_average_precision(evaluation: Evaluation, baseline: Answers) -> Scoring:
    assert evaluation.spec.annotations
    place, read = evaluation.place("annotations"), reader_for(evaluation, baseline)
    truth = read_annotations(evaluation.spec.annotations, evaluation.rows, place)
    scales = _scales(evaluation, truth, read.keys.units)

    def in_pixels(answers: Answers) -> list[Array]:
        return [t * [*s, *s, 1, 1] for t, s in zip(read(answers), scales, strict=False)]

    categories, notes = _categories(evaluation, truth, in_pixels(baseline))

    def tally(answers: Answers, _: Answers, __: Array) -> Tally:
        return _precision(
            _evaluated(in_pixels(answers), truth, categories), truth, len(answers), least
        )

    least, tables = read.keys.min_confidence, [t for t in in_pixels(baseline) if len(t)]
    box = tables[0][tables[0][:, 4].argmax(), :4].round(1).tolist() if tables else "missing"
    words = (
        f"read as {read.keys.format} in {read.keys.units} units, its first box is {box} in pixels"
    )
    sets = f"{words}: see quality.detection and quality.classes"
    floor = MEASURE.chance_overlap_share
    return Scoring(tally, no_labels(evaluation), floor, None, both_sets=sets, notes=notes)


def _scales(evaluation: Evaluation, truth: Annotations, units: str) -> Array:
    """Return the factors that take each row's x and y to the pixels of its image."""
    if units != "input":
        return truth.sizes if units == "share" else np.ones_like(truth.sizes)
    rows = evaluation.rows
    column = next((c for c in rows.columns.values() if len(c.shapes[0]) >= 3), None)
    if column is None:  # the model decodes the file itself
        return np.ones_like(truth.sizes)
    shapes = (column.shapes[column.kinds[position]][-3:] for position in rows.positions)
    seen = [(s[1], s[0]) if s[2] in (1, 3) else (s[2], s[1]) for s in shapes]
    return np.asarray(truth.sizes / seen)


def _categories(
    evaluation: Evaluation, truth: Annotations, baseline: list[Array]
) -> tuple[dict[int, int], tuple[str, ...]]:
    """Return the category of each of the model's classes: by its name, or else by the numbering
    under which most of the baseline's boxes have the category of the box that they cover."""
    ids, names = sorted(truth.categories), list(truth.categories.values())
    if classes := evaluation.classes:
        by_name = {name: number for number, name in truth.categories.items()}
        named = {n: by_name[w] for n, w in enumerate(respelt(classes, names)) if w in by_name}
        if not named:
            raise ValueError(f"the categories are {shown(names)}; the classes are {shown(classes)}")
        lacking = [truth.categories[number] for number in ids if number not in named.values()]
        return named, (f"no class is named as the categories {shown(lacking)}",) if lacking else ()
    pairs = list[tuple[int, int]]()
    for table, right in zip(baseline, truth.boxes, strict=False):
        corners = np.hstack([right[:, :2], right[:, :2] + right[:, 2:4]])
        scores = (overlaps(table, corners) >= SAME_BOX) * (1 + table[:, 4:5])
        covered = np.flatnonzero(scores.any(axis=0))
        pairs += [(round(table[scores[:, at].argmax(), 5]), int(right[at, 4])) for at in covered]
    readings = {
        "": {number: number for number in ids},
        "counted from 0": dict(enumerate(ids)),
        "counted from 1": dict(enumerate(ids, 1)),
        "by their ids less 1": {number - 1: number for number in ids},
    }
    best = max(readings, key=lambda way: sum(readings[way].get(a) == b for a, b in pairs))
    return readings[best], (
        f"the model's classes are read as the categories {best}",
    ) if best else ()


def _evaluated(tables: list[Array], truth: Annotations, categories: dict[int, int]) -> list[Any]:
    """Return pycocotools' matches of boxes, for each image and category that has any."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    def as_coco(boxes: list[dict[str, Any]]) -> Any:
        made, images = COCO(), [{"id": row} for row in range(len(tables))]
        numbered = [box | {"id": n, "area": 1} for n, box in enumerate(boxes, 1)]
        kinds = [{"id": number} for number in truth.categories]
        made.dataset = {"images": images, "categories": kinds, "annotations": numbered}
        made.createIndex()
        return made

    right = [
        {"image_id": row, "bbox": box[:4], "category_id": int(box[4]), "iscrowd": int(box[5])}
        for row in range(len(tables))
        for box in truth.boxes[row].tolist()
    ]
    said = [
        {"image_id": row, "bbox": [x, y, x2 - x, y2 - y], "score": score, "category_id": category}
        for row, table in enumerate(tables)
        for x, y, x2, y2, score, kind in table.tolist()
        if (category := categories.get(round(kind), NO_CATEGORY)) != NO_CATEGORY
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        found = COCOeval(as_coco(right), as_coco(said), "bbox")
        found.params.areaRng, found.params.maxDets = found.params.areaRng[:1], [MOST_BOXES]
        found.evaluate()
    return list(filter(None, found.evalImgs))


def _precision(matches: list[Any], truth: Annotations, rows: int, least: float) -> Tally:
    """Tally the mean average precision. pycocotools takes seconds for each set of images."""
    by_name: dict[str, list[Any]] = {}
    true, found = list[tuple[int, str]](), list[tuple[int, str]]()
    for each in matches:
        row, name = int(each["image_id"]), truth.categories[each["category_id"]]
        scores, hits, ignored = np.array(each["dtScores"]), each["dtMatches"] > 0, each["dtIgnore"]
        by_name.setdefault(name, []).append((np.full(len(scores), row), scores, hits, ignored))
        true += [(row, name)] * int((each["gtIgnore"] == 0).sum())
        found += [(row, name)] * int((hits[0] & ~ignored[0] & (scores >= least)).sum())
    counts, curves = _counts(rows, true, found, found), []
    for name in counts.classes:
        at, scores, hits, ignored = (
            np.concatenate(side, -1) for side in zip(*by_name[name], strict=True)
        )
        order, counted = np.argsort(-scores, kind="stable"), ~ignored.astype(bool)
        curves.append((at[order], (hits & counted)[:, order], (~hits & counted)[:, order]))

    def score(items: Array) -> float:
        times, areas = np.bincount(items, minlength=rows), []
        for (at, hits, misses), objects in zip(curves, counts.totals(items)[0], strict=True):
            if objects:
                kept = np.repeat(np.arange(len(at)), times[at])
                areas.append(_average_precision(hits[:, kept], misses[:, kept], objects))
        if not areas:
            raise TooFewRows("these images have no annotated box")
        return float(np.mean(areas))

    return Tally(np.arange(rows), score, counts.class_stakes, counts=counts)


def _average_precision(hits: Array, misses: Array, objects: float) -> float:
    """Return the mean of the precision at RECALLS, over a row of boxes for each overlap."""
    right, wrong = hits.cumsum(axis=1), misses.cumsum(axis=1)
    precision = np.pad(right / np.maximum(right + wrong, 1), ((0, 0), (0, 1)))
    precision = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
    curves = zip(precision, right / objects, strict=True)
    return float(np.mean([own[np.searchsorted(recall, RECALLS)] for own, recall in curves]))
