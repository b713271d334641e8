"""Reads a detector's outputs as boxes, whichever way it lays them out."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, softmax

from autotune.quality.evaluation import Evaluation
from autotune.quality.outputs import Answers
from autotune.study.arrays import Array
from autotune.study.quality import Detection

PACKED = 6  # a lone output has four coordinates, a score and a class for each box


def box_outputs(evaluation: Evaluation) -> list[str]:
    """List the outputs that hold a detector's findings, the boxes first."""
    keys = evaluation.spec.detection or Detection()
    return [keys.boxes or evaluation.output, *filter(None, (keys.scores, keys.classes, keys.count))]


@dataclass(frozen=True)
class BoxReader:
    """Reads each row's boxes as a table: left, top, right, bottom, score and class."""

    keys: Detection
    are_logits: bool = False  # the scores are not yet probabilities
    has_background: bool = False  # they are a softmax's, whose last class is "no object"

    def __call__(self, answers: Answers) -> list[Array]:
        return [self._row(answers, row) for row in range(len(answers))]

    def _row(self, answers: Answers, row: int) -> Array:
        def read(name: str | None) -> Array:
            return np.asarray(answers.outputs[str(name)][row], float)

        keys = self.keys
        given = read(keys.boxes)
        if given.shape[-1:] != ((4,) if keys.scores else (PACKED,)):
            raise ValueError(
                f"a row of '{keys.boxes}' has the shape {list(given.shape)}. A box is 6 numbers, "
                "with its score and class; or 4, where quality.detection.scores names an output"
            )
        given = given.reshape(-1, given.shape[-1])
        if not len(given):
            return np.zeros((0, PACKED))
        scores, classes = given[:, 4:5], given[:, -1]
        if keys.scores:
            scores = read(keys.scores).reshape(len(given), -1)
            if self.are_logits:
                scores = softmax(scores, axis=1) if self.has_background else expit(scores)
            scores = scores[:, :-1] if self.has_background else scores
            classes = read(keys.classes).ravel() if keys.classes else scores.argmax(axis=1)
        table = np.column_stack([_corners(given[:, :4], keys.format), scores.max(axis=1), classes])
        return table[: int(read(keys.count).item())] if keys.count else table


def reader_for(evaluation: Evaluation, baseline: Answers) -> BoxReader:
    """Choose how to read the scores, from the baseline's. In a softmax such as DETR's, the last
    class is the highest for most boxes."""
    keys = evaluation.spec.detection or Detection()
    keys = keys.model_copy(update={"boxes": box_outputs(evaluation)[0]})
    if not keys.scores:
        return BoxReader(keys)
    rows = zip(baseline.outputs[keys.scores], baseline.outputs[str(keys.boxes)], strict=True)
    found = [
        np.reshape(own, (np.size(boxes) // 4, -1)) for own, boxes in rows if np.size(boxes) > 3
    ]
    scores = np.concatenate(found[:1000] or [np.zeros((1, 1))])
    are_logits = bool(scores.min() < -1 or scores.max() > 1.05)  # some models pad with -1
    is_last = np.mean(scores.argmax(axis=1) == scores.shape[1] - 1) > 0.5
    return BoxReader(keys, are_logits, bool(scores.shape[1] > 1 and is_last))


def _corners(boxes: Array, written: str) -> Array:
    first, second = boxes[:, :2], boxes[:, 2:]
    if written == "cxcywh":
        return np.hstack([first - second / 2, first + second / 2])
    if written == "xywh":
        return np.hstack([first, first + second])
    return boxes[:, [1, 0, 3, 2]] if written == "yxyx" else boxes


def overlaps(first: Array, second: Array) -> Array:
    """Return the intersection over union of each box of one table with each of another."""
    a, b = first[:, None, :4], second[None, :, :4]
    sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
    shared = np.maximum(sides, 0).prod(axis=-1)
    areas = sum((box[..., 2:] - box[..., :2]).prod(axis=-1) for box in (a, b))
    return np.asarray(shared / np.maximum(areas - shared, 1e-300))
