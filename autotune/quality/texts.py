"""Says whether each generated text is right, for the metrics of an LLM."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from decimal import Decimal

import numpy as np

from autotune.quality.evaluation import Evaluation, Scoring
from autotune.quality.outputs import Answers
from autotune.quality.tally import Tally, shares
from autotune.study.arrays import Array

# The choice in a text is a letter that is MARKED as the answer, or else a capital that stands
# ALONE. "A" and "I" before most words are ordinary English, and so are not taken as choices.
MARKED = re.compile(r"(?i)(?:^|answer(?: is)?\b)[\W_]*([a-j])\s*(?:[):*_]|\.(?!\w)|$)")
ALONE = re.compile(
    r"(?<![A-Za-z0-9'\u2019])(?![AI] (?!is |because |since "
    r")[a-z])([A-J])(?![A-Za-z0-9'\u2019\xc0-\u024f])"
)
THOUGHT = re.compile(r"\A\s*<think>.*?(</think>|\Z)", re.DOTALL)
NUMBER = re.compile(r"[-+]?(\d{1,3}(,\d{3})+(\.\d+)?|(\d+\.?\d*|\.\d+)(e[-+]?\d{1,3})?)")


def _texts(values: Array) -> list[str]:
    if values.size != len(values):
        raise ValueError("it needs one text for each row")
    return [v.decode(errors="replace") if isinstance(v, bytes) else str(v) for v in values.flat]


def answers(outputs: Array) -> list[str]:
    """Return each generated text, without any <think> reasoning that the server left in it."""
    return [THOUGHT.sub("", text).strip() for text in _texts(outputs)]


def _plain(text: str) -> str | Decimal:
    words = unicodedata.normalize("NFKC", text).casefold().replace("\u2212", "-")
    words = " ".join(words.split()).rstrip(". \u3002")
    return Decimal(words.replace(",", "")) if NUMBER.fullmatch(words) else words


def exactly(outputs: Array, labels: Array) -> Array:
    """Say which answers equal their labels, ignoring case, spacing, a last dot and number
    format."""
    pairs = zip(answers(outputs), _texts(labels), strict=True)
    return np.array([_plain(answer) == _plain(label) for answer, label in pairs])


def chosen(outputs: Array, labels: Array) -> Array:
    """Say whether each answer picks its label: a letter from A to J, or a number from 0."""
    right = [
        "ABCDEFGHIJ"[int(x)] if x in map(str, range(10)) else x.strip(" ().").upper()
        for x in _texts(labels)
    ]
    if odd := [letter for letter in right if not re.fullmatch("[A-J]", letter)]:
        raise ValueError(f"the label '{odd[0]}' is not a letter from A to J, or a number from 0")
    matches = (MARKED.search(text) or ALONE.search(text) for text in answers(outputs))
    found = (match[1].upper() if match else "" for match in matches)
    return np.array([ours == theirs for ours, theirs in zip(found, right, strict=True)])


def _scoring(
    evaluation: Evaluation, baseline: Answers, is_right: Callable[[Array, Array], Array]
) -> Scoring:
    def tally(found: Answers, _: Answers, truth: Array) -> Tally:
        right = is_right(found.outputs[evaluation.output], truth)
        return shares(right, answers=right)  # so a flip is from right to wrong, or back

    labels = evaluation.labels
    counts = Counter(map(_plain, _texts(labels[: len(baseline)])))
    first = answers(baseline.outputs[evaluation.output])[0][:80]
    words = f"it gives answers such as {first!r}, for the label {_texts(labels[:1])[0][:80]!r}"
    return Scoring(tally, labels, max(counts.values()) / len(baseline), both_sets=words)


def exact_match(evaluation: Evaluation, baseline: Answers) -> Scoring:
    return _scoring(evaluation, baseline, exactly)


def multiple_choice(evaluation: Evaluation, baseline: Answers) -> Scoring:
    return _scoring(evaluation, baseline, chosen)


def counts_from_one(labels: Array) -> bool:
    return labels.size == len(labels) and set(_texts(labels)) <= set("123456789")
