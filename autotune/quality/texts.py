"""Whether each generated text is right, for the metrics of an LLM."""

import re

import numpy as np

from autotune.study.arrays import Array

# A capital letter that stands alone. "A" and "I" before a word are English, and no choice.
CHOICE = re.compile(r"(?<![\w'\u2019])(?![AI] [a-z]|I['\u2019])([A-J])(?![\w'\u2019])")


def _texts(values: Array) -> list[str]:
    if values.size != len(values):
        raise ValueError("it needs one text for each row")
    return [v.decode(errors="replace") if isinstance(v, bytes) else str(v) for v in values.flat]


def _plain(text: str) -> str | float:
    words = " ".join(text.casefold().split()).rstrip(".")
    return float(words) if re.fullmatch(r"[-+]?\d{1,15}(\.\d+)?", words) else words


def exactly(outputs: Array, labels: Array) -> Array:
    """But for letter case, spacing, a full stop at the end, and how a number is written."""
    return np.array(
        [_plain(a) == _plain(b) for a, b in zip(_texts(outputs), _texts(labels), strict=True)]
    )


def chosen(outputs: Array, labels: Array) -> Array:
    """A label is a letter from A to J, or a choice's number from 0."""
    right = [
        chr(65 + int(x)) if x in map(str, range(10)) else x.strip(" ().").upper()
        for x in _texts(labels)
    ]
    if odd := [letter for letter in right if not re.fullmatch("[A-J]", letter)]:
        raise ValueError(f"the label '{odd[0]}' is not a letter from A to J, or a number from 0")
    texts = (text.upper() if len(text.strip(" \n().")) == 1 else text for text in _texts(outputs))
    found = (match[1] if (match := CHOICE.search(text)) else "" for text in texts)
    return np.array([ours == theirs for ours, theirs in zip(found, right, strict=True)])
