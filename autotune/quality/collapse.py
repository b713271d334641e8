"""Finds the classes that a variant has largely lost, which a mean over all rows can hide."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse
from scipy.stats import binom

from autotune.quality.tally import Counts
from autotune.records import MEASURE, CollapsedClass
from autotune.study.arrays import Array

CHANCE = 0.05  # of naming any class of a variant that has lost none


def collapsed(
    ours: Counts, theirs: Counts, units: Array, names: Sequence[str]
) -> list[CollapsedClass]:
    """List the classes of which a variant finds at most half of what the baseline finds, and whose
    loss its losses in the other classes do not explain. The surest come first.

    Rows of one unit are evidence only once. Yet they are traffic, so a loss that only they show is
    still a doubt, and a failure if nothing of the class is left.
    """
    found = {each.label: each for each in _tested(ours, theirs, units, names)}
    if len(np.unique(units)) < len(units):
        for each in _tested(ours, theirs, np.arange(len(units)), names):
            if not each.found:
                found[each.label] = each
            found.setdefault(each.label, each.but(verdict="inconclusive"))
    return sorted(found.values(), key=lambda each: each.verdict != "fail")


def _tested(
    ours: Counts, theirs: Counts, units: Array, names: Sequence[str]
) -> list[CollapsedClass]:
    units = np.unique(units, return_inverse=True)[1]
    by_unit = sparse.csr_array((np.ones(len(units)), (units, np.arange(len(units)))))
    (new, _), (old, classes) = _found(ours, by_unit), _found(theirs, by_unit)
    now, before, both = (np.asarray(side.sum(axis=0)).astype(int) for side in (new, old, new * old))
    lost, gained, found = before - both, now - both, []
    for at in np.flatnonzero((now <= MEASURE.collapse_share * before) & (before > 0)):
        elsewhere = (lost.sum() - lost[at] + 1) / (before.sum() - before[at] + 2)
        by_chance = binom.sf(lost[at] - 1, before[at], elsewhere) * len(classes)
        # McNemar's exact test: were the two alike, a row would as often be gained as lost.
        if_alike = binom.sf(lost[at] - 1, lost[at] + gained[at], 0.5) * len(classes)
        if min(by_chance, if_alike) < CHANCE:
            is_named = classes.dtype.kind in "iu" and 0 <= classes[at] < len(names)
            label = names[classes[at]] if is_named else str(classes[at]).removesuffix(".0")
            counts = {"baseline_found": before[at], "found": now[at]}
            verdict = "fail" if if_alike < CHANCE else "inconclusive"
            found.append((if_alike, CollapsedClass(label=label, verdict=verdict, **counts)))
    return [each for _, each in sorted(found, key=lambda pair: pair[0])]


def _found(counts: Counts, by_unit: Any) -> tuple[Any, Array]:
    """Say for each unit and class whether most of the unit's things of that class were found.
    Return those classes too."""
    present = np.flatnonzero(counts.true.sum(axis=0))
    right, true = (by_unit @ side[:, present] for side in (counts.right, counts.true))
    return (4 * right - 2 * true + (right > 0) > 0).astype(int), counts.classes[present]
