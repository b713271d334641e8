"""An LLM: a GGUF file, a checkpoint's folder, or a name that its server knows."""

import os
from pathlib import Path

from autotune.errors import BadInput
from autotune.kinds.llm.gguf import PRECISIONS, read_counts
from autotune.model import pbtxt
from autotune.model.files import files_under
from autotune.model.signature import Tensor
from autotune.model.source import Model, safe_name

VLLM_BACKEND = "vllm"  # Triton's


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
            files = {f"1/{safe_name(path.name)}": path}
            precision = PRECISIONS.get(read_counts(path, place).get("file_type", -1))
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
