"""Reads which documents of a corpus answer each query: from its labels, or from a qrels file."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from autotune.data.cells import Misfit, as_objects, listed, parse_number
from autotune.data.rows import Rows
from autotune.data.text import open_text
from autotune.errors import BadInput
from autotune.study.quality import QualitySpec

QUERY_IDS = ("_id", "query_id", "query-id", "qid", "id")
DOCUMENT_IDS = ("_id", "doc_id", "corpus-id", "docid", "id")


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
    if left := int((~is_judged).sum()):
        note = f"{queries.source}: {left:,} queries that {path.name} lacks are not scored"
        labelled = replace(labelled, notes=(*labelled.notes, note))
    return labelled.take(is_judged)


def _read_qrels(path: Path, place: str) -> dict[str, dict[str, int]]:
    judged: dict[str, dict[str, int]] = {}
    fix = "write each line as QUERY DOCUMENT GRADE, or as QUERY 0 DOCUMENT GRADE"
    try:
        with open_text(path) as file:
            lines = [(n, line.strip()) for n, line in enumerate(file, 1) if line.strip(",;\t \r\n")]
    except OSError as error:
        cause = f"cannot read {path}: {error.strerror}"
        raise BadInput(place, cause, "give its path from the study's folder") from None
    for at, (number, line) in enumerate(lines):
        mark = next((mark for mark in "\t;," if line.count(mark) >= 2), None)
        cells = [cell.strip(' "') for cell in line.split(mark)]
        if at == 0 and not re.search(r"\d", cells[-1]):  # a header
            continue
        try:
            if len(cells) not in (3, 4):
                raise Misfit(f"this line has {len(cells)} cell(s)", fix)
            judged.setdefault(cells[0], {})[cells[-2]] = grade(cells[-1])
        except Misfit as error:
            raise BadInput(f"{place}: {path.name}:{number}", error.cause, fix) from None
    if not judged:
        raise BadInput(place, f"{path.name} has no rows", fix)
    return judged
