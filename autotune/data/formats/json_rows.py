"""Reads JSON Lines, and a JSON file that is a list of rows or Perf Analyzer's input data."""

import base64
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from autotune.data.formats.chunk import SEQUENCE, Chunk, Wanted, chunked, plain_name
from autotune.data.text import open_text
from autotune.errors import BadInput, described
from autotune.model.signature import Tensor
from autotune.study.arrays import Array

MOST_DOCUMENT_BYTES = 2**30
ROW_FIX = 'write each row as an object, like {"text": "hello", "label": 3}'


def _parse(text: str, place: str) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            raise BadInput(place, "an object here has a key twice", "keep one")
        return found

    try:
        return json.loads(text, object_pairs_hook=unique)
    except (ValueError, RecursionError) as error:
        fix = "a file with an object on each line is .jsonl" if "Extra" in str(error) else ROW_FIX
        raise BadInput(place, f"this is not JSON: {error}", fix) from None


def _row(value: Any, place: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise BadInput(place, "this row is not an object", ROW_FIX)
    return value


def read_lines(path: Path, wanted: Wanted) -> Iterator[Chunk]:
    with open_text(path) as file:
        yield from chunked(
            (number, _row(_parse(line, f"{path}:{number}"), f"{path}:{number}"), len(line))
            for number, line in enumerate(file, 1)
            if line.strip()
        )


def read_document(path: Path, wanted: Wanted) -> Iterator[Chunk]:
    if path.stat().st_size > MOST_DOCUMENT_BYTES:
        raise BadInput(path, "a JSON file is read whole, and this is over 1 GB", "use JSON Lines")
    with open_text(path) as file:
        document = _parse(file.read(), str(path))
    rows = document.get("data") if isinstance(document, dict) else document
    if not isinstance(rows, list):
        fix = 'give a list of rows, or {"data": [...]} as for Perf Analyzer'
        raise BadInput(path, "there is no list of rows in it", fix)
    if rows and all(isinstance(row, list) for row in rows):  # each is a sequence's steps
        rows = [
            _row(step, f"{path}: sequence {number}") | {SEQUENCE: number}
            for number, steps in enumerate(rows)
            for step in steps
        ]
    tensors = {plain_name(tensor.name): tensor for tensor in wanted.inputs}

    def cells(number: int, row: Any) -> dict[str, Any]:
        place = f"{path}: row {number}"
        try:
            return {
                name: _tensor(cell, own) if (own := tensors.get(plain_name(name))) else cell
                for name, cell in _row(row, place).items()
            }
        except (KeyError, TypeError, ValueError) as error:
            fix = 'give values, {"content": VALUES, "shape": [...]} or {"b64": TEXT}'
            raise BadInput(place, f"a tensor cannot be read: {described(error)}", fix) from None

    yield from chunked((None, cells(number, row), 0) for number, row in enumerate(rows))


def _tensor(cell: Any, tensor: Tensor) -> Any:
    if not isinstance(cell, dict):
        return cell
    content = cell.get("content", cell)
    if not isinstance(content, dict):
        values = np.array(content, object if tensor.datatype == "BYTES" else None)
    elif tensor.datatype == "BYTES":
        values = _elements(base64.b64decode(content["b64"], validate=True))
    else:
        values = np.frombuffer(base64.b64decode(content["b64"], validate=True), tensor.dtype)
    return values.reshape(cell.get("shape", -1))


def _elements(data: bytes) -> Array:
    """Split bytes into elements that each follow their 4-byte length, as Triton packs them. Bytes
    that are not packed so, such as a plain file's, are one element."""
    elements, at = [], 0
    while at + 4 <= len(data):
        start, at = at + 4, at + 4 + int.from_bytes(data[at : at + 4], "little")
        elements.append(data[start:at])
    return np.array(elements if elements and at == len(data) else [data], object)
