"""Matches labels to the classes that a model answers with, where there is one way to."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment

from autotune.data.relevance import id_text
from autotune.quality.evaluation import shown
from autotune.study.arrays import Array

MOST_REORDERED_CLASSES, MOST_REORDERED_LABELS, FEWEST_MENDED = 2000, 200_000, 8


def both_sets(labels: Array, classes: Array) -> str:
    return f"the labels are {shown(np.unique(labels))}; the model's classes are {shown(classes)}"


def respelt(words: Sequence[str], names: Sequence[str]) -> list[str]:
    """Give each word the spelling of the one name that differs from it only in case or spacing."""
    alike: dict[str, list[str]] = {}
    for name in dict.fromkeys(names):
        alike.setdefault(_plain(name), []).append(name)
    found = (alike.get(_plain(word), []) for word in words)
    return [own[0] if len(own) == 1 else word for word, own in zip(words, found, strict=True)]


def _plain(name: str) -> str:
    return " ".join(name.casefold().replace("_", " ").split())


def matched(
    labels: Array, predicted: Array, count: int | None, names: Sequence[str]
) -> tuple[Array, tuple[str, ...]]:
    """Return the labels as the model's classes, and a note if they were changed. `predicted` has
    the baseline's classes for the first rows, and `count` their number, if its scores show it."""
    seen, which = np.unique(labels, return_inverse=True)
    which, classes = (
        which.reshape(labels.shape),
        np.arange(count) if count else np.unique(predicted),
    )
    are_words = seen.dtype.kind in "OSU"
    if predicted.dtype.kind == "U":
        is_numbered = not are_words and np.isin(seen, range(len(names))).all()
        words = [names[int(label)] if is_numbered else id_text(label) for label in seen]
        readings = [np.array(respelt(words, classes.tolist()))]
    elif are_words or (seen % 1 != 0).any():
        kind = "text" if are_words else "not whole numbers"
        raise ValueError(f"the labels are {kind}, and so no classes: {both_sets(labels, classes)}")
    elif count and np.isin(seen, classes).all():
        readings = [seen.astype(int)]
    elif count and len(seen) != count:
        odd = seen[~np.isin(seen, classes)][0]
        raise ValueError(f"the label {odd:g} is not a class: {both_sets(labels, classes)}")
    else:  # they may be the same classes in the same order, under other numbers
        readings = [] if count else [seen.astype(int), np.arange(len(seen))]
        readings += [classes] if len(seen) == len(classes) else []
    best = max(readings, key=lambda each: np.mean(each[which[: len(predicted)]] == predicted))
    if not np.isin(best, classes).any():
        raise ValueError(f"no label is one of the answers: {both_sets(labels, classes)}")
    if list(map(id_text, best)) == list(
        map(id_text, seen.astype(int) if seen.dtype == bool else seen)
    ):
        return best[which], ()
    return best[which], (f"the labels {shown(seen)} are read as the model's {shown(best)}",)


def misordered(predicted: Array, truth: Array, names: Sequence[str] = ()) -> str | None:
    """Say how the labels would better be paired with the classes, if that mends most errors.

    The pairing is found on half of the labels and tried on the rest, so that chance finds none.
    """
    sides = [side.ravel()[:MOST_REORDERED_LABELS] for side in (truth, predicted)]
    classes, codes = np.unique(np.concatenate(sides), return_inverse=True)
    if len(classes) > MOST_REORDERED_CLASSES:
        return None
    (label, said), table = codes.reshape(2, -1), np.eye(len(classes)) / 2
    np.add.at(table, (label[::2], said[::2]), 1)
    better = linear_sum_assignment(table, maximize=True)[1]
    before, after = (int((each[1::2] != said[1::2]).sum()) for each in (label, better[label]))
    if after > before / 2 or before - after < FEWEST_MENDED:
        return None
    moved = np.where(better != np.arange(len(classes)), table[range(len(classes)), better], 0)
    is_named = classes.dtype.kind != "U" and np.isin(classes, range(len(names))).all()
    words = [shown([names[int(each)] if is_named else each]) for each in classes]
    given, answered = words[moved.argmax()], words[better[moved.argmax()]]
    return f"the labels are not in the model's order: where they say {given}, it answers {answered}"
