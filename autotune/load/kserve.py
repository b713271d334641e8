"""Triton's HTTP inference messages, as the bytes on the wire, with tensors in binary."""

import re

from tritonclient import http
from tritonclient.utils import np_to_triton_dtype

from autotune.data.rows import Rows
from autotune.study.arrays import Array

MOST_ROTATION_BYTES = 256 * 2**20
MOST_ROTATION_ROWS = 10_000


def encode_request(model: str, tensors: dict[str, Array]) -> bytes:
    inputs = []
    for name, array in tensors.items():
        inputs.append(http.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)))
        inputs[-1].set_data_from_numpy(array)
    body: bytes
    body, header_length = http.InferenceServerClient.generate_request_body(inputs)
    head = (
        f"POST /v2/models/{model}/infer HTTP/1.1\r\nHost: localhost\r\n"
        f"Inference-Header-Content-Length: {header_length}\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    return head.encode() + body


def encode_rows(model: str, rows: Rows) -> list[bytes]:
    return [encode_request(model, rows.request(row)) for row in range(len(rows))]


def encode_rotation(model: str, rows: Rows) -> list[bytes]:
    """As many of the rows as a probe may keep in memory."""
    fitting = max(1, MOST_ROTATION_BYTES // len(encode_request(model, rows.request(0))))
    return encode_rows(model, rows.take(slice(min(fitting, MOST_ROTATION_ROWS))))


def decode_answer(answer: bytes) -> dict[str, Array]:
    """Raises ValueError when a tensor's bytes do not fill its shape."""
    head, _, body = answer.partition(b"\r\n\r\n")
    length = re.search(rb"(?i)\r\nInference-Header-Content-Length: *(\d+)", head)
    result = http.InferResult.from_response_body(body, header_length=length and int(length[1]))
    names = [output["name"] for output in result.get_response().get("outputs", ())]
    return {name: result.as_numpy(name) for name in names}
