"""Defines what a file's reader is asked for, and the chunks of rows that it yields."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from autotune.model.signature import Tensor

CHUNK_ROWS, CHUNK_BYTES = 1024, 2**24
SEQUENCE = "sequence_id"  # the column that numbers sequences, unless the study names another
Record = tuple[int | None, dict[str, Any], int]  # a row's line number, cells, and size in bytes


@dataclass(frozen=True)
class Wanted:
    inputs: Sequence[Tensor]
    others: Sequence[str] = ()  # columns that the study names
    notes: list[str] = field(default_factory=list)  # for the reader to add to
    usual: Collection[str] = ()  # columns that it may be expected to have

    @property
    def names(self) -> set[str]:
        return {plain_name(name) for name in (*(t.name for t in self.inputs), *self.others)}


@dataclass(frozen=True)
class Chunk:
    """Holds some rows by column. A column is an array, or a list of cells with None for empty."""

    columns: dict[str, Any]
    rows: int
    lines: Sequence[int] = ()  # each row's line number, if the file has lines
    names: Sequence[str] = ()  # each row's file name, if each row is a file
    decimal_comma: bool = False


def plain_name(name: str) -> str:
    """Normalise a column's name, so that names match whatever their letter case and spacing."""
    return "_".join(name.casefold().split())


def as_columns(rows: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names}


def chunked(records: Iterable[Record], decimal_comma: bool = False) -> Iterator[Chunk]:
    """Group rows into chunks, each of about CHUNK_BYTES or CHUNK_ROWS at most."""
    lines, rows, held = [], [], 0
    for line, row, size in records:
        if line is not None:
            lines.append(line)
        rows.append(row)
        if len(rows) == CHUNK_ROWS or (held := held + size) >= CHUNK_BYTES:
            yield Chunk(as_columns(rows), len(rows), lines, decimal_comma=decimal_comma)
            lines, rows, held = [], [], 0
    if rows:
        yield Chunk(as_columns(rows), len(rows), lines, decimal_comma=decimal_comma)
