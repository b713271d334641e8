"""A few requests with the answers that a variant gave when it was scored. An export must repeat
them. They are kept in the variant cache, under a hash of their contents."""

import base64
import json
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tritonclient.utils import (
    deserialize_bytes_tensor,
    np_to_triton_dtype,
    serialize_byte_tensor,
    triton_to_np_dtype,
)

from autotune.data.rows import Rows
from autotune.load.sequences import steps
from autotune.records.base import digest
from autotune.records.policy import MEASURE
from autotune.serving.server import ConfigFailed, Deployment
from autotune.study.arrays import Array

FILE = "examples.json"

Tensors = dict[str, Array]


def keep_examples(cache: Path, deployment: Deployment, rows: Mapping[str, Rows]) -> str:
    """Cache each model's rows with their answers, and return the key. Of a model that answers
    differently each time, only the requests are kept."""
    models = []
    for name, first in rows.items():
        requests = list(map(first.request, range(len(first))))
        sequences = None if first.sequences is None else first.sequences.tolist()
        once, again = (_ask(deployment, name, requests, sequences) for _ in "12")
        repeatable = not any(map(_differing, once, again))
        models.append(
            {
                "model": name,
                "sequences": sequences,
                "requests": list(map(_packed, requests)),
                "answers": list(map(_packed, once)) if repeatable else None,
            }
        )
    key = digest(models)[:20]
    (cache / key).mkdir(parents=True, exist_ok=True)
    partial = cache / key / uuid.uuid4().hex
    partial.write_text(json.dumps(models))
    partial.rename(cache / key / FILE)
    return key


def read_examples(cache: Path, key: str) -> list[dict[str, Any]]:
    return list(json.loads((cache / key / FILE).read_text()))


def first_request(examples: Sequence[dict[str, Any]]) -> Tensors:
    return _unpacked(examples[0]["requests"][0])


def check_examples(examples: Sequence[dict[str, Any]], name: str, deployment: Deployment) -> None:
    """Raise ConfigFailed unless the models repeat their answers. The first is served as `name`."""
    for number, model in enumerate(examples):
        requests = list(map(_unpacked, model["requests"]))
        served = model["model"] if number else name
        answers = _ask(deployment, served, requests, model["sequences"])
        for answer, right in zip(answers, model["answers"] or (), strict=False):
            if output := _differing(answer, _unpacked(right)):
                words = f"the output '{output}' of {served} is not what it was when it was scored"
                raise ConfigFailed("quality", words)


def _ask(
    deployment: Deployment, model: str, requests: Sequence[Tensors], sequences: Sequence[int] | None
) -> list[Tensors]:
    wire, count = deployment.wire, len(requests)
    payloads: Sequence[bytes] = [wire.encode(model, request) for request in requests]
    payloads = steps(payloads, np.array(sequences)) if sequences else payloads
    ledger = deployment.client.closed_loop(
        payloads, [1] * count, deployment.patience_s, True
    ).ledger
    if ledger.errors or not ledger.answers:
        raise ConfigFailed("crash", next(iter(ledger.errors.values())))
    return [_unpacked(_packed(wire.decode(ledger.answers[index]))) for index in range(count)]


def _differing(answer: Tensors, right: Tensors) -> str | None:
    def alike(ours: Array | None, theirs: Array) -> bool:
        if ours is None or ours.shape != theirs.shape or theirs.dtype.kind != "f":
            return ours is not None and np.array_equal(ours, theirs)
        ours, theirs = (np.nan_to_num(a.astype(float), posinf=0, neginf=0) for a in (ours, theirs))
        return bool(
            np.linalg.norm(ours - theirs) <= MEASURE.example_tolerance * np.linalg.norm(theirs)
        )

    return next(
        (name for name, theirs in right.items() if not alike(answer.get(name), theirs)), None
    )


def _packed(tensors: Tensors) -> dict[str, Any]:
    def pack(tensor: Array) -> list[Any]:
        kind = np_to_triton_dtype(tensor.dtype)
        text = kind == "BYTES" and tensor.size
        data = serialize_byte_tensor(tensor).item() if text else tensor.tobytes()
        return [kind, tensor.shape, base64.b64encode(data).decode()]

    return {name: pack(tensor) for name, tensor in tensors.items()}


def _unpacked(packed: dict[str, Any]) -> Tensors:
    def unpack(kind: str, shape: list[int], text: str) -> Any:
        data = base64.b64decode(text)
        if kind == "BYTES":
            return deserialize_bytes_tensor(data).reshape(shape)
        return np.frombuffer(data, triton_to_np_dtype(kind)).reshape(shape)

    return {name: unpack(*fields) for name, fields in packed.items()}
