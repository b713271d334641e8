"""An LLM: a GGUF file, a checkpoint's folder, or a name that its server knows."""

import os
import struct
from pathlib import Path
from typing import BinaryIO

from autotune.errors import BadInput
from autotune.model import pbtxt
from autotune.model.files import files_under
from autotune.model.source import Model, safe_name

GGUF_TYPES = {0: "f32", 1: "f16", 2: "q4_0", 3: "q4_1", 7: "q8_0", 8: "q5_0", 9: "q5_1"}
GGUF_TYPES |= {14: "q4_k_s", 15: "q4_k_m", 16: "q5_k_s", 17: "q5_k_m", 18: "q6_k", 32: "bf16"}
VALUE_BYTES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
STRING, ARRAY = 8, 9


def open_llm(source: str, folder: Path, place: str) -> Model:
    path, config = folder / os.path.expanduser(source), pbtxt.empty()  # noqa: PTH111
    name = source.removeprefix("hf://")
    config.name = safe_name(name.rstrip("/").rpartition("/")[2].removesuffix(".gguf"))
    if name.startswith("-") or "{" in name or not name.isprintable():
        raise BadInput(place, "a server would take this for a flag or a template", "rename it")
    try:
        if os.path.isfile(path):  # noqa: PTH113, since a name may be too long for a path
            files, precision = {f"1/{safe_name(path.name)}": path}, _gguf_precision(path, place)
        elif os.path.isdir(path):  # noqa: PTH112
            files, precision = files_under(path), None
        elif source.endswith(".gguf") or source.startswith((".", "/", "~")):
            raise BadInput(place, f"{path} does not exist", "give its path from the study's folder")
        else:
            files, precision = {}, None
        model = Model(
            name, path, None, 1, config, files, given_precision=precision, generative=True
        )
        _ = model.hash
    except OSError as error:
        raise BadInput(
            place, f"cannot read {error.filename}: {error.strerror}", "make it readable"
        ) from None
    return model


def _gguf_precision(path: Path, place: str) -> str | None:
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise BadInput(place, f"{path.name} is not a GGUF file", "give one, a folder or a name")
        try:
            for _ in range(_read(file, "<IQQ")[2]):
                key = file.read(min(_read(file, "<Q")[0], 2**16))
                kind = _read(file, "<I")[0]
                if key == b"general.file_type":
                    return GGUF_TYPES.get(_read(file, "<I")[0])
                _skip(file, kind)
        except (KeyError, OverflowError, RecursionError, ValueError, struct.error):
            raise BadInput(
                place, f"{path.name} is cut short or damaged", "fetch it again"
            ) from None
    return None


def _read(file: BinaryIO, layout: str) -> tuple[int, ...]:
    return struct.unpack(layout, file.read(struct.calcsize(layout)))


def _skip(file: BinaryIO, kind: int) -> None:
    if kind != ARRAY:
        file.seek(_read(file, "<Q")[0] if kind == STRING else VALUE_BYTES[kind], os.SEEK_CUR)
        return
    inner, count = _read(file, "<IQ")
    if inner in VALUE_BYTES:
        file.seek(count * VALUE_BYTES[inner], os.SEEK_CUR)
    for _ in range(count * (inner not in VALUE_BYTES)):
        _skip(file, inner)
