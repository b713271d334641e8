"""Reads Parquet, a few rows at a time."""

from collections.abc import Iterator
from pathlib import Path

from autotune.data.formats.chunk import CHUNK_BYTES, CHUNK_ROWS, Chunk, Wanted
from autotune.errors import BadInput, require


def read(path: Path, wanted: Wanted) -> Iterator[Chunk]:
    require("pyarrow", "data", path)
    import pyarrow
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path, buffer_size=2**20) as file:
            about = file.metadata
            size = sum(about.row_group(n).total_byte_size for n in range(about.num_row_groups))
            step = min(CHUNK_ROWS, max(1, CHUNK_BYTES * about.num_rows // max(1, 8 * size)))
            for batch in file.iter_batches(step, use_threads=False):
                yield Chunk(batch.to_pydict(), batch.num_rows)
    except pyarrow.ArrowException as error:
        raise BadInput(path, f"this is not readable Parquet: {error}", "write it again") from None
