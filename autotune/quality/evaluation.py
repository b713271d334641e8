"""What a metric is given, and what it gives back. Each task's file builds on these."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from autotune.data.rows import Rows
from autotune.model.signature import Tensor
from autotune.quality.outputs import Answers
from autotune.quality.tally import Tally
from autotune.study.arrays import Array
from autotune.study.quality import QualitySpec

MOST_SHOWN = 8


@dataclass(frozen=True)
class Evaluation:
    """A study's evaluation set, with what is known of the model before it has answered."""

    spec: QualitySpec
    rows: Rows
    outputs: dict[str, Tensor]
    place: Callable[[str], str]  # gives the place in the study of a key under `quality`
    classes: tuple[str, ...] = ()  # their names, in the model's order
    corpus: Rows | None = None
    of_texts: bool = False  # the outputs are an LLM's texts

    @property
    def output(self) -> str:
        """Return the name of the output that is judged."""
        boxes = self.spec.detection and self.spec.detection.boxes
        return self.spec.output or boxes or next(iter(self.outputs))

    @property
    def labels(self) -> Array:
        assert self.rows.labels is not None
        return self.rows.labels


@dataclass(frozen=True)
class Scoring:
    """A metric whose choices, such as a threshold, have been settled on the baseline's answers."""

    # Given a variant's answers to the first rows, and the baseline's answers and labels for them.
    tally: Callable[[Answers, Answers, Array], Tally]
    labels: Array  # for every row, as `tally` reads them
    constant: float | None = None  # the score of the best answer that ignores the request
    # Gives an order of the first so many labels that parts them from their rows, if one can.
    shuffle: Callable[[np.random.Generator, int], Array] | None = np.random.Generator.permutation
    doubt: str | None = None  # a sign that the labels are not the model's
    both_sets: str | None = None  # the labels and the baseline's answers, for an error to show
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Metric:
    """A way to score answers. `settle` and its tally raise ValueError where data does not fit."""

    name: str
    settle: Callable[[Evaluation, Answers], Scoring]
    higher_is_better: bool = True
    against_baseline: bool = False  # it reads no labels
    is_bounded: bool = True  # its best score is 1
    ignores_scale: bool = False  # its score is the same for an output that is ten times larger
    task: str | None = None  # ranking, spans, answers or boxes: each reads labels in its own way
    library: str | None = None  # a module of the `metrics` extra
    file: Path | None = None  # of the user's own function
    asks_for: frozenset[str] = frozenset()  # that function's further arguments


def no_labels(evaluation: Evaluation) -> Array:
    """Return what stands for the labels of a metric that reads none."""
    return np.zeros(len(evaluation.rows))


def shown(values: Iterable[object]) -> str:
    """Write out a set of labels or answers, or the first and the last of many."""
    words = [f"{v:g}" if isinstance(v, float | np.number) else repr(str(v)[:30]) for v in values]
    if len(words) > MOST_SHOWN:
        return f"{', '.join(words[: MOST_SHOWN - 2])}, ... {words[-1]} ({len(words):,} in all)"
    return ", ".join(words)
