"""Lists a reader for each format. A reader yields chunks of rows, and holds one at a time."""

from collections.abc import Callable, Iterator
from pathlib import Path

from autotune.data.formats import arrays, delimited, folder, json_rows, parquet
from autotune.data.formats.chunk import Chunk, Wanted

Reader = Callable[[Path, Wanted], Iterator[Chunk]]
READERS: dict[str, Reader] = {
    ".npz": arrays.read_npz,
    ".npy": arrays.read_npy,
    ".csv": delimited.read,
    ".tsv": delimited.read,
    ".parquet": parquet.read,
    ".jsonl": json_rows.read_lines,
    ".ndjson": json_rows.read_lines,
    ".json": json_rows.read_document,
}


def reader_of(path: Path) -> Reader | None:
    return folder.read if path.is_dir() else READERS.get(path.suffix.lower())
