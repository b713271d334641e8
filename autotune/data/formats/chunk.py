"""What a reader is told, and what it yields."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from autotune.model.signature import Tensor

CHUNK_ROWS, CHUNK_BYTES = 1024, 2**24
SEQUENCE = "sequence_id"  # the column that numbers sequences, unless the study names another


@dataclass(frozen=True)
class Wanted:
    inputs: Sequence[Tensor]
    others: Sequence[str] = ()  # columns that the study names
    notes: list[str] = field(default_factory=list)  # for the reader to add to

    @property
    def names(self) -> set[str]:
        return {plain_name(name) for name in (*(t.name for t in self.inputs), *self.others)}


@dataclass(frozen=True)
class Chunk:
    """A column is an array with a row for each, or a list of cells, of which None is empty."""

    columns: dict[str, Any]
    rows: int
    lines: Sequence[int] | None = None
    names: Sequence[str] | None = None  # of files, where each is a row
    decimal_comma: bool = False


def plain_name(name: str) -> str:
    """Columns are matched whatever their letter case and spaces."""
    return "_".join(name.casefold().split())


def chunked(
    records: Iterable[tuple[int | None, dict[str, Any], int]], decimal_comma: bool = False
) -> Iterator[Chunk]:
    """From each row's line, cells, and size in bytes."""
    lines: list[Any] = []
    rows: list[dict[str, Any]] = []

    def chunk() -> Chunk:
        names = dict.fromkeys(name for row in rows for name in row)
        columns = {name: [row.get(name) for row in rows] for name in names}
        return Chunk(columns, len(rows), lines if lines[0] else None, None, decimal_comma)

    held = 0
    for line, row, size in records:
        lines.append(line)
        rows.append(row)
        if len(rows) == CHUNK_ROWS or (held := held + size) >= CHUNK_BYTES:
            yield chunk()
            lines, rows, held = [], [], 0
    if rows:
        yield chunk()
