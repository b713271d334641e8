"""Encodes requests to generate text, for the OpenAI API and for Triton's vLLM backend.

A request's tensors are `prompt`, and `tokens` for a length that is forced or `most_tokens` for one
that is not. Decoding is always greedy. An answer's tensor is `text`. A request with
`top_logprobs` may also get `logprobs`: as JSON, each token with the likeliest in its place.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from autotune.load.access import OPEN, Access
from autotune.load.events import SEPARATOR, Dialect, EventTransport
from autotune.load.transport import Address, Ledger, Wire
from autotune.study.arrays import Array

PATHS = {"chat": "/v1/chat/completions", "completions": "/v1/completions"}
TOP_LOGPROBS, LOGPROBS = "top_logprobs", "logprobs"
VLLM_FLAGS = ("exclude_input_in_output", "return_num_input_tokens", "return_num_output_tokens")


class TextRequest(bytes):
    tokens: int | None  # how many the answer must have, if its length is forced
    plain: bytes | None = None  # the same without log-probabilities, if it asks for them


def without_logprobs(request: dict[str, Array]) -> dict[str, Array]:
    """Return a request that asks for no log-probabilities, whose last digits vary."""
    is_for_text = "most_tokens" in request
    return {k: v for k, v in request.items() if not (is_for_text and k == TOP_LOGPROBS)}


def _prompt_and_sampling(tensors: dict[str, Array]) -> tuple[str, dict[str, Any]]:
    prompt = tensors["prompt"].item()
    text = prompt if isinstance(prompt, str) else prompt.decode(errors="replace")
    if "tokens" in tensors:
        return text, {"temperature": 0, "max_tokens": tensors["tokens"].item(), "ignore_eos": True}
    return text, {"temperature": 0, "max_tokens": tensors["most_tokens"].item()}


def _text_request(payload: bytes, sampling: dict[str, Any]) -> TextRequest:
    request = TextRequest(payload)
    request.tokens = sampling["max_tokens"] if "ignore_eos" in sampling else None
    return request


def _answer(text: bytes) -> dict[str, Array]:
    return {"text": np.array([text.decode(errors="replace")], object)}


def _decode_openai(answer: bytes) -> dict[str, Array]:
    text, _, logprobs = answer.partition(SEPARATOR)
    return _answer(text) | ({LOGPROBS: np.array([logprobs], object)} if logprobs else {})


def _encode_openai(endpoint: str, model: str, tensors: dict[str, Array]) -> bytes:
    text, sampling = _prompt_and_sampling(tensors)
    messages = [{"role": "user", "content": text}]
    prompt = {"messages": messages} if endpoint == "chat" else {"prompt": text}
    body = {**prompt, **sampling, "stream": True, "stream_options": {"include_usage": True}}
    plain = _text_request(json.dumps(body).encode(), sampling)
    if TOP_LOGPROBS not in tensors:
        return plain
    count = tensors[TOP_LOGPROBS].item()
    body |= {"logprobs": True, "top_logprobs": count} if endpoint == "chat" else {"logprobs": count}
    request = _text_request(json.dumps(body).encode(), sampling)
    request.plain = plain
    return request


def openai_wire(
    endpoint: str,
    replicas: Sequence[Address] = (),
    access: Access = OPEN,
    model: str = "",
    forcing: dict[str, Any] | None = None,
) -> Wire:
    """Return the Wire that speaks the OpenAI API. `model` and the fields of `forcing` are added
    only as a request is sent, so all of a study's servers take the same encoded requests."""
    dialect = Dialect(PATHS[endpoint], model, forcing or {})

    def connect(address: Address, ledger: Ledger, expected: int) -> EventTransport:
        return EventTransport(replicas or [address], ledger, access, dialect)

    return Wire("openai", partial(_encode_openai, endpoint), _decode_openai, connect)


def triton_wire(streams: Wire) -> Wire:
    def encode(model: str, tensors: dict[str, Array]) -> bytes:
        text, sampling = _prompt_and_sampling(tensors)
        texts = {"text_input": text, "sampling_parameters": json.dumps(sampling)}
        inputs = {name: np.array([value.encode()], object) for name, value in texts.items()}
        inputs |= dict.fromkeys(("stream", *VLLM_FLAGS), np.array([True]))
        return _text_request(streams.encode(model, inputs), sampling)

    def decode(answer: bytes) -> dict[str, Array]:
        return _answer(b"".join(streams.decode(answer).get("text_output", np.array([])).flat))

    return replace(streams, encode=encode, decode=decode)
