"""Reads a GGUF file's header. The gguf library would take many seconds over a large vocabulary."""

import os
import struct
from pathlib import Path
from typing import BinaryIO

from autotune.errors import BadInput

PRECISIONS = {0: "f32", 1: "f16", 2: "q4_0", 3: "q4_1", 7: "q8_0", 8: "q5_0", 9: "q5_1"}
PRECISIONS |= {14: "q4_k_s", 15: "q4_k_m", 16: "q5_k_s", 17: "q5_k_m", 18: "q6_k", 32: "bf16"}
VALUE_BYTES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
UINT32, STRING, ARRAY = 4, 8, 9


def read_counts(path: Path, place: str) -> dict[str, int]:
    """Return the header's whole numbers, each by its key without the first part: `file_type` for
    `general.file_type`, and `block_count` for `llama.block_count`."""
    counts = {}
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise BadInput(place, f"{path.name} is not a GGUF file", "give one, a folder or a name")
        try:
            for _ in range(_read(file, "<IQQ")[2]):
                key, (kind,) = file.read(min(_read(file, "<Q")[0], 2**16)), _read(file, "<I")
                if kind == UINT32:
                    counts[key.decode().partition(".")[2]] = _read(file, "<I")[0]
                else:
                    _skip(file, kind)
        except (KeyError, OverflowError, RecursionError, ValueError, struct.error):
            cause = f"{path.name} is cut short or damaged"
            raise BadInput(place, cause, "fetch it again") from None
    return counts


def _read(file: BinaryIO, layout: str) -> tuple[int, ...]:
    return struct.unpack(layout, file.read(struct.calcsize(layout)))


def _skip(file: BinaryIO, kind: int, count: int = 1) -> None:
    if kind == ARRAY:
        for _ in range(count):
            _skip(file, *_read(file, "<IQ"))
    elif kind == STRING:
        for _ in range(count):
            file.seek(_read(file, "<Q")[0], os.SEEK_CUR)
    else:
        file.seek(count * VALUE_BYTES[kind], os.SEEK_CUR)
