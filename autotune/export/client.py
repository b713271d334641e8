"""Writes the folder of an export that its clients need: an example request, the code that sends
it, and the tokenizer, image settings and labels that the model was evaluated with."""

import contextlib
import json
import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tritonclient.utils import np_to_triton_dtype, serialize_byte_tensor

from autotune.measure.examples import first_request, read_examples
from autotune.model import pbtxt
from autotune.model.source import CLIENT
from autotune.study.arrays import Array

MOST_JSON_VALUES = 10_000
CURL = """#!/bin/sh
# Sends the example request to this model: curl.sh [HOST:PORT]
cd "$(dirname "$0")" || exit
url="${1:-localhost:8000}/v2/models/$(basename "$(dirname "$PWD")")/infer"
"""
AS_JSON = 'curl --silent --show-error "$url" --data-binary @request.json\n'
AS_BYTES = """length="Inference-Header-Content-Length: $(($(wc -c <request.json)))"
cat request.json request.bin | curl --silent --show-error "$url" --header "$length" --data-binary @-
"""


def write_client(cache: Path, examples: str, folder: Path) -> None:
    """Write the folder, if the cache has its files. An LLM has none, nor a run of version 0.1.0."""
    if not (kept := cache / examples / CLIENT).is_dir():
        return
    shutil.copytree(kept, folder)
    about = json.loads((folder / "preprocess.json").read_text(encoding="utf-8"))
    inputs, tail = [], b""
    for name, tensor in first_request(read_examples(cache, examples)).items():
        own = {"name": name, "datatype": np_to_triton_dtype(tensor.dtype), "shape": tensor.shape}
        if (values := _as_json(tensor)) is None:
            data = (
                serialize_byte_tensor(tensor).item() if tensor.dtype == object else tensor.tobytes()
            )
            own, tail = own | {"parameters": {"binary_data_size": len(data)}}, tail + data
        inputs.append(own if values is None else own | {"data": values})
    request: dict[str, Any] = {"inputs": inputs, "outputs": list(_outputs(folder.parent, about))}
    if "sequence_id" in about:
        whole = {"sequence_start": True, "sequence_end": True}
        request["parameters"] = {"sequence_id": about["sequence_id"], **whole}
    (folder / "request.json").write_text(json.dumps(request, ensure_ascii=False) + "\n", "utf-8")
    if tail:
        (folder / "request.bin").write_bytes(tail)
    if not about["streams"]:  # Triton streams over gRPC alone
        (folder / "curl.sh").write_text(CURL + (AS_BYTES if tail else AS_JSON))
        (folder / "curl.sh").chmod(0o755)


def _as_json(tensor: Array) -> list[Any] | None:
    """Return a tensor's values for JSON, or None if it cannot hold them or they are too many."""
    if tensor.dtype == object:
        with contextlib.suppress(UnicodeDecodeError):
            return [item.decode() for item in tensor.flat]
        return None
    is_plain = tensor.dtype.kind in "biu" or (tensor.itemsize > 2 and np.isfinite(tensor).all())
    return tensor.ravel().tolist() if is_plain and tensor.size <= MOST_JSON_VALUES else None


def _outputs(model: Path, about: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the outputs to ask for. Where Triton has the labels, it is asked for the best one."""
    outputs = list(pbtxt.read(model / "config.pbtxt").output)
    has_label = about["served"] and pbtxt.is_text(outputs[0])
    for output in outputs[:2] if has_label else outputs:
        parameters: dict[str, Any] = {"classification": 1} if output.label_filename else {}
        if not parameters and output.data_type in pbtxt.HALVES:  # JSON cannot hold them
            parameters = {"binary_data": True}
        yield {"name": output.name} | ({"parameters": parameters} if parameters else {})


def usage_words(model: Path) -> Iterator[str]:
    """Say what an exported model takes and gives, what its clients must do, and how to try it."""
    if not (folder := model / CLIENT).is_dir():
        return
    about = json.loads((folder / "preprocess.json").read_text(encoding="utf-8"))
    takes = ", ".join(entry.name for entry in pbtxt.read(model / "config.pbtxt").input)
    yield f"It takes {takes}, and gives {', '.join(about['outputs'])}."
    left = {
        "text": "tokenize their text",
        "image": "scale their images",
        "function": "call your function",
        "columns": "put the features in order",
        "pooling": "pool the vectors",
        "classes": "name the classes",
    }
    duties = [words for key, words in left.items() if key in about]
    if about["served"]:
        duties = [left["pooling"]] if "pooling" in about else []
    if duties:
        yield f"Its clients must {' and '.join(duties)}, as in {folder}."
    if not about["served"] and about.keys() & {"text", "image"}:
        yield "To have the server do that, run the study with 'preprocess.serve: true'."
    script = ["python", f"{folder}/client.py"] if about["streams"] else [f"{folder}/curl.sh"]
    yield f"To try it, once it is served: {shlex.join(script)}"
