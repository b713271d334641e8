"""Requests for text, over the OpenAI API and to Triton's vLLM backend.

A request's tensors are `prompt`, and `tokens` for a length that is forced or `most_tokens` for one
that is not. Decoding is always greedy. An answer's one tensor is `text`.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from autotune.load.access import OPEN, Access
from autotune.load.events import Dialect, EventTransport
from autotune.load.transport import Address, Wire
from autotune.study.arrays import Array

PATHS = {"chat": "/v1/chat/completions", "completions": "/v1/completions"}


class Asking(bytes):
    tokens: int | None  # that the answer must have


def _parts(tensors: dict[str, Array]) -> tuple[str, dict[str, Any]]:
    prompt, forced = tensors["prompt"].item(), "tokens" in tensors
    sampling = {
        "temperature": 0,
        "max_tokens": tensors["tokens" if forced else "most_tokens"].item(),
    }
    text = prompt if isinstance(prompt, str) else prompt.decode(errors="replace")
    return text, sampling | ({"ignore_eos": True} if forced else {})


def _asking(payload: bytes, sampling: dict[str, Any]) -> Asking:
    asking = Asking(payload)
    asking.tokens = sampling["max_tokens"] if "ignore_eos" in sampling else None
    return asking


def _answer(text: bytes) -> dict[str, Array]:
    return {"text": np.array([text.decode(errors="replace")], object)}


def _encode_openai(endpoint: str, model: str, tensors: dict[str, Array]) -> bytes:
    text, sampling = _parts(tensors)
    prompt = (
        {"messages": [{"role": "user", "content": text}]}
        if endpoint == "chat"
        else {"prompt": text}
    )
    body = {**prompt, **sampling, "stream": True, "stream_options": {"include_usage": True}}
    return _asking(json.dumps(body).encode(), sampling)


def openai_wire(
    endpoint: str,
    replicas: Sequence[Address] = (),
    access: Access = OPEN,
    model: str = "",
    forcing: dict[str, Any] | None = None,
) -> Wire:
    """All of a study's servers take the same encoded requests, to which each one's wire adds."""
    dialect = Dialect(PATHS[endpoint], model, forcing or {})
    return Wire(
        "openai",
        partial(_encode_openai, endpoint),
        _answer,
        lambda address, ledger, _: EventTransport(replicas or [address], ledger, access, dialect),
    )


def triton_wire(streams: Wire) -> Wire:
    def encode(model: str, tensors: dict[str, Array]) -> bytes:
        text, sampling = _parts(tensors)
        texts = {"text_input": text, "sampling_parameters": json.dumps(sampling)}
        switches = (
            "stream",
            "exclude_input_in_output",
            "return_num_input_tokens",
            "return_num_output_tokens",
        )
        inputs = {name: np.array([value.encode()], object) for name, value in texts.items()}
        return _asking(
            streams.encode(model, inputs | dict.fromkeys(switches, np.array([True]))), sampling
        )

    def decode(answer: bytes) -> dict[str, Array]:
        return _answer(b"".join(streams.decode(answer).get("text_output", np.array([])).flat))

    return replace(streams, encode=encode, decode=decode)
