"""The metrics of extractive question answering: SQuAD's F1 of the words in the best span."""

import ast
import contextlib
import re
import string
from collections import Counter
from typing import Any

import numpy as np

from autotune.data.cells import as_objects, listed
from autotune.data.preprocess import CONTEXT
from autotune.quality.evaluation import Evaluation, Scoring, no_labels, shown
from autotune.quality.outputs import Answers
from autotune.quality.tally import Tally, shares
from autotune.study.arrays import Array

LONGEST_ANSWER = 30  # in tokens, as in the evaluation of BERT on SQuAD
PUNCTUATION = str.maketrans("", "", string.punctuation)


def span_outputs(evaluation: Evaluation) -> list[str]:
    """Name the outputs that score each token as an answer's start, and as its end."""
    found = [
        next((n for n in evaluation.outputs if end in n.lower()), "") for end in ("start", "end")
    ]
    return found if all(found) else list(evaluation.outputs)[:2]


def answer_f1(evaluation: Evaluation, baseline: Answers) -> Scoring:
    truth = as_objects(map(_right_answers, evaluation.labels))
    may_abstain = any(right == [""] for right in truth)

    def tally(answers: Answers, _: Answers, right: Array) -> Tally:
        said = _spans(evaluation, answers, may_abstain)
        best = [
            max(word_f1(ours, each) for each in own) for ours, own in zip(said, right, strict=True)
        ]
        return shares(np.array(best), answers=said)

    constant = float(np.mean([right == [""] for right in truth[: len(baseline)]]))
    labels, said = (right[0] for right in truth[:3]), _spans(evaluation, baseline, may_abstain)[:3]
    return Scoring(tally, truth, constant, both_sets=f"for {shown(labels)} it says {shown(said)}")


def matched_answers(evaluation: Evaluation, baseline: Answers) -> Scoring:
    def tally(answers: Answers, reference: Answers, _: Array) -> Tally:
        ours, theirs = (_spans(evaluation, side, False) for side in (answers, reference))
        return shares(np.array(list(map(word_f1, ours, theirs))), answers=ours)

    return Scoring(tally, no_labels(evaluation))


def word_f1(said: str, right: str) -> float:
    """Return the F1 of two answers' words, less case, punctuation and English articles."""
    plain = (text.lower().translate(PUNCTUATION) for text in (said, right))
    ours, theirs = (Counter(re.sub(r"\b(a|an|the)\b", " ", text).split()) for text in plain)
    words = ours.total() + theirs.total()
    return 2 * (ours & theirs).total() / words if words else 1.0


def _right_answers(cell: Any) -> list[str]:
    """Read a label: an answer, a list of them, or SQuAD's record of them under `text`."""
    if isinstance(cell, str) and cell.startswith("{"):
        if printed := re.search(r"'text': array\((\[.*?\]),\s*dtype", cell, re.DOTALL):  # by pandas
            cell = printed[1]
        with contextlib.suppress(ValueError, SyntaxError):
            cell = ast.literal_eval(cell)
    cell = cell.get("text") if isinstance(cell, dict) else cell
    if isinstance(cell, str) and not re.fullmatch(r"\[(['\"].*['\"])?\]", cell, re.DOTALL):
        return [cell]
    return [str(each["text"] if isinstance(each, dict) else each) for each in listed(cell)] or [""]


def _spans(evaluation: Evaluation, answers: Answers, may_abstain: bool) -> Array:
    """Return the text of each row's best span. It is empty where the first token scores higher."""
    names, rows = span_outputs(evaluation), evaluation.rows
    if CONTEXT not in rows.cells or len(names) < 2:
        raise ValueError("it needs a tokenizer, a question with its context, and two outputs")
    found, sides = [], (answers.outputs[name] for name in names)
    for starts, ends, (text, first, offsets) in zip(*sides, rows.cell(CONTEXT), strict=False):
        starts, ends, inside = starts.ravel(), ends.ravel(), slice(first, first + len(offsets))
        lengths = np.arange(len(offsets)) - np.arange(len(offsets))[:, None]
        is_span = (lengths >= 0) & (lengths < LONGEST_ANSWER)
        scores = np.where(is_span, starts[inside, None] + ends[inside], -np.inf)
        if not scores.size or (may_abstain and starts[0] + ends[0] > scores.max()):
            found.append("")
            continue
        start, end = np.unravel_index(scores.argmax(), scores.shape)
        found.append(text[offsets[start][0] : offsets[end][1]])
    return np.array(found, str)
