"""The names that tables usually give their columns, by which a study's defaults are found."""

import re
from collections.abc import Iterable
from itertools import product

from autotune.data.formats.chunk import plain_name

INDEX = re.compile(r"__index_level_\d+__|unnamed:_0|index|id|idx|row_?id")
TEXT = ("text", "file", "sentence", "tokens", "words", "review", "content")
LABELS = ["label", "labels", "target", "class", "category", "y", "ner_tags", "tags"]
LABELS += ["answers", "answer", "relevance", "relevant", "grade", "score"]
SIMILAR = [(f"{name}1", f"{name}2") for name in ("sentence", "question", "text")]
PAIRS = [
    *product(("query", "question"), ("context", "passage", "document", "candidate")),
    *SIMILAR,
    *(("premise", "hypothesis"), ("text", "text_pair"), ("text_a", "text_b"), ("query", "text")),
]
USUAL = {*TEXT, *LABELS, *(name for pair in PAIRS for name in pair)}


def is_index(column: str) -> bool:
    return bool(INDEX.fullmatch(plain_name(column)))


def first_present(choices: Iterable[tuple[str, ...]], columns: Iterable[str]) -> tuple[str, ...]:
    """Return the first choice of names that a table has all of, as it spells them; or nothing."""
    spelt = {plain_name(column): column for column in columns}
    found = next((names for names in choices if spelt.keys() >= set(names)), ())
    return tuple(spelt[name] for name in found)
