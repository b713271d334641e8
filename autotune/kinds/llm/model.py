"""An LLM: a GGUF file, a checkpoint's folder, or a name that its server knows."""

import os
import struct
from pathlib import Path
from typing import BinaryIO

from autotune.errors import BadInput
from autotune.model import pbtxt
from autotune.model.files import files_under
from autotune.model.signature import Tensor
from autotune.model.source import Model, safe_name

VLLM_BACKEND = "vllm"  # Triton's
GGUF_TYPES = {0: "f32", 1: "f16", 2: "q4_0", 3: "q4_1", 7: "q8_0", 8: "q5_0", 9: "q5_1"}
GGUF_TYPES |= {14: "q4_k_s", 15: "q4_k_m", 16: "q5_k_s", 17: "q5_k_m", 18: "q6_k", 32: "bf16"}
VALUE_BYTES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
STRING, ARRAY = 8, 9


class LanguageModel(Model):
    """A model that takes prompts and answers with text, whatever its server's tensors are."""

    decoupled = True
    inputs = (Tensor("prompt", "BYTES", (1,)),)
    outputs = (Tensor("text", "BYTES", (1,)),)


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
        model = LanguageModel(name, path, None, 1, config, files, given_precision=precision)
        _ = model.hash  # reads every file now, so that an unreadable one is reported here
    except OSError as error:
        cause = f"cannot read {error.filename}: {error.strerror}"
        raise BadInput(place, cause, "make it readable") from None
    return model


def _gguf_precision(path: Path, place: str) -> str | None:
    """Read a GGUF file's type. The gguf library would take many seconds over a large vocabulary."""
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise BadInput(place, f"{path.name} is not a GGUF file", "give one, a folder or a name")
        try:
            for _ in range(_read(file, "<IQQ")[2]):
                key, (kind,) = file.read(min(_read(file, "<Q")[0], 2**16)), _read(file, "<I")
                if key == b"general.file_type":
                    return GGUF_TYPES.get(_read(file, "<I")[0])
                _skip(file, kind)
        except (KeyError, OverflowError, RecursionError, ValueError, struct.error):
            cause = f"{path.name} is cut short or damaged"
            raise BadInput(place, cause, "fetch it again") from None
    return None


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
