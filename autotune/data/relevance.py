"""Reads which documents of a corpus answer each query: from its labels, or from a qrels file."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from autotune.data.cells import Misfit, as_objects, listed, parse_number
from autotune.data.formats import delimited
from autotune.data.formats.chunk import Wanted, plain_name
from autotune.data.rows import Rows
from autotune.data.text import open_text
from autotune.errors import BadInput
from autotune.study.quality import QualitySpec

QUERY_IDS = ("_id", "query_id", "query-id", "qid", "id")
DOCUMENT_IDS = ("_id", "doc_id", "corpus-id", "docid", "id")
QREL_COLUMNS = (
    ("query-id", "query_id", "qid", "query"),
    ("corpus-id", "corpus_id", "doc_id", "docid", "document"),
    ("score", "grade", "relevance", "label"),
)
QREL_FIX = "give a table with the header query-id, corpus-id, score; or lines of QUERY 0 DOC GRADE"


def corpus_ids(spec: QualitySpec) -> tuple[str, ...]:
    """List the names that the column of a corpus's ids may have, the likeliest first."""
    return (spec.corpus_id,) if spec.corpus_id else DOCUMENT_IDS


def id_text(cell: Any) -> str:
    """Write an id as text, so that it is the same whichever format held it."""
    if isinstance(cell, bytes):
        return cell.decode(errors="replace")
    is_whole = isinstance(cell, float | np.floating) and float(cell).is_integer()
    return str(int(cell) if is_whole else cell).strip()


def ids_of(rows: Rows, names: tuple[str, ...]) -> list[str] | None:
    """Return each row's id, from the first of these columns that was kept."""
    name = next((name for name in names if name in rows.cells), None)
    return None if name is None else list(map(id_text, rows.cell(name)))


def grade(cell: Any) -> int:
    """Return a grade of relevance. As in trec_eval, one of 0 or less is not relevant."""
    value = parse_number(cell, False) if isinstance(cell, str) else cell
    if not isinstance(value, int | float | np.number | np.bool_) or float(value) % 1 != 0:
        raise Misfit(f"the grade {cell} is not a whole number", "give grades such as 0, 1 and 2")
    return max(0, int(value))


def grades(cell: Any, known: set[str]) -> dict[str, int]:
    """Return the grade of each document that a label names: one id, several, or ids with grades."""
    if isinstance(cell, dict):
        return {id_text(name): grade(value) for name, value in cell.items() if value is not None}
    is_one = (
        not isinstance(cell, list | np.ndarray) and id_text(cell) in known
    )  # it may have spaces
    return dict.fromkeys(map(id_text, [cell] if is_one else listed(cell)), 1)


def with_qrels(queries: Rows, path: Path, place: str) -> Rows:
    """Label queries from a file as BEIR or TREC write one, and leave out those that it lacks."""
    if (ids := ids_of(queries, QUERY_IDS)) is None:
        cause = f"{queries.source} has no column of ids for it to name"
        raise BadInput(place, cause, f"name one of its columns {' or '.join(QUERY_IDS)}")
    judged = _read_qrels(path, place)
    labelled = replace(queries, labels=as_objects(judged.get(name, {}) for name in ids))
    if not (is_judged := np.array([name in judged for name in ids])).any():
        cause = f"it has queries such as '{next(iter(judged))}', and {queries.source} '{ids[0]}'"
        raise BadInput(place, cause, "give the qrels of these queries")
    unmatched = {
        (queries.source, path.name): int((~is_judged).sum()),
        (path.name, queries.source): len(judged.keys() - ids),
    }
    notes = (
        f"{a}: {n:,} queries that {b} lacks are not scored" for (a, b), n in unmatched.items() if n
    )
    return replace(labelled, notes=(*labelled.notes, *notes)).take(is_judged)


def _read_qrels(path: Path, place: str) -> dict[str, dict[str, int]]:
    judged: dict[str, dict[str, int]] = {}
    try:
        for line, cells in _qrel_lines(path):
            try:
                if len(cells) != len(QREL_COLUMNS) or not all(cells):
                    raise Misfit("this line lacks a query, a document or a grade", QREL_FIX)
                judged.setdefault(cells[0], {})[cells[1]] = grade(cells[2])
            except Misfit as error:
                raise BadInput(f"{place}: {path.name}:{line}", error.cause, QREL_FIX) from None
    except OSError as error:
        cause = f"cannot read {path}: {error.strerror}"
        raise BadInput(place, cause, "give its path from the study's folder") from None
    if not judged:
        raise BadInput(place, f"{path.name} has no rows", QREL_FIX)
    return judged


def _qrel_lines(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield each line's number, query, document and grade: by a header's names, or by position."""
    with open_text(path) as file:
        words = {*re.split(r'[\s,;"]+', file.read(2000).casefold())}
        if not all(words & set(names) for names in QREL_COLUMNS):
            file.seek(0)
            for number, line in enumerate(file, 1):
                if cells := line.split():  # TREC's second column is not used
                    yield number, [cells[0], *cells[2:]] if len(cells) == 4 else cells
            return
    for chunk in delimited.read(path, Wanted((), [name for own in QREL_COLUMNS for name in own])):
        known = {plain_name(key): cells for key, cells in chunk.columns.items()}
        found = (next((known[n] for n in own if n in known), None) for own in QREL_COLUMNS)
        for line, *cells in zip(chunk.lines, *filter(None, found), strict=True):
            yield line, [cell.strip() for cell in cells]
