"""A few requests with the answers that a variant gave when it was scored. An export must repeat
them. They are kept in the variant cache, under a hash of their contents."""

import base64
import hashlib
import json
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tritonclient.utils as triton

from autotune.data.rows import Rows
from autotune.load.generating import without_logprobs
from autotune.load.sequences import steps
from autotune.model.source import CLIENT
from autotune.records import MEASURE, digest
from autotune.serving.server import ConfigFailed, Deployment
from autotune.study.arrays import Array

FILE = "examples.json"
Tensors = dict[str, Array]


def keep_examples(
    cache: Path,
    up: Deployment,
    rows: Mapping[str, Rows],
    stall_s: float,
    client: Mapping[str, bytes],
) -> str:
    """Send each model its rows, cache them with the answers, and return their key. Only the
    requests are kept for a model that answers differently each time. The `client` files are kept
    beside them."""
    models = []
    for name, first in rows.items():
        requests = [without_logprobs(first.request(row)) for row in range(len(first))]
        sequences = None if first.sequences is None else first.sequences.tolist()
        once, again = (ask_each(up, name, requests, sequences, stall_s) for _ in range(2))
        answers = None if any(map(differing_output, once, again)) else list(map(_packed, once))
        asked = {"model": name, "sequences": sequences, "requests": list(map(_packed, requests))}
        models.append(asked | {"answers": answers})
    key = digest([models, {n: hashlib.sha256(data).hexdigest() for n, data in client.items()}])[:20]
    files = {f"{CLIENT}/{name}": data for name, data in client.items()}
    for name, data in (files | {FILE: json.dumps(models).encode()}).items():
        (cache / key / name).parent.mkdir(parents=True, exist_ok=True)
        partial = cache / key / uuid.uuid4().hex
        partial.write_bytes(data)
        partial.rename(cache / key / name)
    return key


def read_examples(cache: Path, key: str) -> list[dict[str, Any]]:
    return list(json.loads((cache / key / FILE).read_text()))


def first_request(examples: Sequence[dict[str, Any]]) -> Tensors:
    return unpacked(examples[0]["requests"][0])


def check_examples(examples: Sequence[dict[str, Any]], name: str, deployment: Deployment) -> None:
    """Resend the kept requests, and raise ConfigFailed unless each model gives its kept answers.
    The first model is served under `name`."""
    for number, model in enumerate(examples):
        requests = list(map(unpacked, model["requests"]))
        served = model["model"] if number else name
        answers = ask_each(deployment, served, requests, model["sequences"], deployment.patience_s)
        for answer, right in zip(answers, model["answers"] or (), strict=False):
            if output := differing_output(answer, unpacked(right)):
                words = f"the output '{output}' of {served} is not what it was when it was scored"
                raise ConfigFailed("quality", words)


def ask_each(
    up: Deployment, model: str, requests: list[Tensors], sequences: list[int] | None, stall_s: float
) -> list[Tensors]:
    wire, count = up.wire, len(requests)
    payloads: Sequence[bytes] = [wire.encode(model, request) for request in requests]
    payloads = steps(payloads, np.array(sequences)) if sequences else payloads
    ledger = up.client.closed_loop(payloads, [1] * count, stall_s, keep=True).ledger
    if ledger.errors or ledger.answers is None:
        raise ConfigFailed("crash", next(iter(ledger.errors.values())))
    return [unpacked(_packed(wire.decode(ledger.answers[index]))) for index in range(count)]


def differing_output(answer: Tensors, right: Tensors) -> str | None:
    """Name the first output in which an answer differs from the right one, beyond rounding."""
    return next((name for name in right if not _alike(answer.get(name), right[name])), None)


def _alike(ours: Array | None, theirs: Array) -> bool:
    if ours is None or ours.shape != theirs.shape or theirs.dtype.kind != "f":
        return ours is not None and np.array_equal(ours, theirs)
    ours, theirs = (np.nan_to_num(a.astype(float), posinf=0, neginf=0) for a in (ours, theirs))
    return bool(np.linalg.norm(ours - theirs) <= MEASURE.example_tolerance * np.linalg.norm(theirs))


def _packed(tensors: Tensors) -> dict[str, Any]:
    packed = {}
    for name, tensor in tensors.items():
        kind = triton.np_to_triton_dtype(tensor.dtype)
        text = kind == "BYTES" and tensor.size
        data = triton.serialize_byte_tensor(tensor).item() if text else tensor.tobytes()
        packed[name] = [kind, tensor.shape, base64.b64encode(data).decode()]
    return packed


def unpacked(packed: dict[str, Any]) -> Tensors:
    def unpack(kind: str, shape: list[int], text: str) -> Any:
        data = base64.b64decode(text)
        if kind == "BYTES":
            return triton.deserialize_bytes_tensor(data).reshape(shape)
        return np.frombuffer(data, triton.triton_to_np_dtype(kind)).reshape(shape)

    return {name: unpack(*fields) for name, fields in packed.items()}
