"""Encodes and decodes Triton's inference messages, for HTTP and for gRPC."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from google.protobuf.message import DecodeError
from tritonclient import grpc, http
from tritonclient.grpc import service_pb2
from tritonclient.utils import np_to_triton_dtype, serialize_byte_tensor

from autotune.load.access import OPEN, Access
from autotune.load.grpc import GrpcTransport
from autotune.load.grpc_stream import PREFIX_BYTES, GrpcStreamTransport, messages
from autotune.load.http import HttpTransport
from autotune.load.transport import Wire
from autotune.study.arrays import Array


def _encode_http(access: Access, model: str, tensors: dict[str, Array]) -> bytes:
    inputs = []
    for name, array in tensors.items():
        inputs.append(http.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)))
        inputs[-1].set_data_from_numpy(array)
    body: bytes
    body, header_length = http.InferenceServerClient.generate_request_body(inputs)
    return _posted(access, model, body, header_length)


def _posted(access: Access, model: str, body: bytes, header_length: int) -> bytes:
    headers = "".join(f"{name}: {value}\r\n" for name, value in access.headers)
    head = (
        f"POST {access.prefix}/v2/models/{model}/infer HTTP/1.1\r\n"
        f"Host: {access.authority}\r\n{headers}"
        f"Inference-Header-Content-Length: {header_length}\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    return head.encode() + body


def _stamp_http(payload: bytes, parameters: Mapping[str, int | str]) -> bytes:
    head, _, body = payload.partition(b"\r\n\r\n")
    start, header, _ = head.rsplit(b"\r\n", 2)
    length = int(header.partition(b":")[2])
    request = json.loads(body[:length])
    request["parameters"] |= parameters
    text = json.dumps(request).encode()
    sizes = b"Inference-Header-Content-Length: %d\r\nContent-Length: %d"
    sizes %= len(text), len(text) + len(body) - length
    return b"".join((start, b"\r\n", sizes, b"\r\n\r\n", text, body[length:]))


def _decode_http(answer: bytes) -> dict[str, Array]:
    head, _, body = answer.partition(b"\r\n\r\n")
    length = re.search(rb"(?i)\r\nInference-Header-Content-Length: *(\d+)", head)
    result = http.InferResult.from_response_body(body, header_length=length and int(length[1]))
    names = [output["name"] for output in result.get_response().get("outputs", ())]
    return {name: result.as_numpy(name) for name in names}


def _encode_grpc(model: str, tensors: dict[str, Array]) -> bytes:
    request = service_pb2.ModelInferRequest(model_name=model)
    for name, array in tensors.items():
        datatype = np_to_triton_dtype(array.dtype)
        request.inputs.add(name=name, datatype=datatype, shape=array.shape)
        raw = serialize_byte_tensor(array).item() if datatype == "BYTES" else array.tobytes()
        request.raw_input_contents.append(raw)
    return _framed(request.SerializeToString())


def _framed(message: bytes) -> bytes:
    return len(message).to_bytes(PREFIX_BYTES) + message  # a first byte of 0: not compressed


def _stamp_grpc(payload: bytes, parameters: Mapping[str, int | str]) -> bytes:
    more = service_pb2.ModelInferRequest()
    for name, value in parameters.items():
        kind = {bool: "bool_param", int: "int64_param", str: "string_param"}[type(value)]
        setattr(more.parameters[name], kind, value)
    return _framed(payload[PREFIX_BYTES:] + more.SerializeToString())  # protobuf merges the two


def _tensors(response: service_pb2.ModelInferResponse) -> dict[str, Array]:
    result = grpc.InferResult(response)
    return {output.name: result.as_numpy(output.name) for output in response.outputs}


def _decode_grpc(answer: bytes) -> dict[str, Array]:
    try:
        return _tensors(service_pb2.ModelInferResponse.FromString(answer[PREFIX_BYTES:]))
    except DecodeError as error:
        raise ValueError(f"the answer is not a ModelInferResponse: {error}") from None


def _decode_stream(answer: bytes) -> dict[str, Array]:
    """Merge a stream's responses: join text, and concatenate numbers along their last axis."""
    parts: dict[str, list[Array]] = {}
    for message in messages(answer):
        response = service_pb2.ModelStreamInferResponse.FromString(message).infer_response
        for name, tensor in _tensors(response).items():
            parts.setdefault(name, []).append(tensor)
    return {
        name: np.sum(each, axis=0) if each[0].dtype.kind == "O" else np.concatenate(each, axis=-1)
        for name, each in parts.items()
    }


@dataclass(frozen=True)
class Placed:
    """Where a tensor lies in shared memory. An output of no `size` is not put there."""

    name: str
    offset: int
    size: int
    datatype: str = ""
    shape: tuple[int, ...] = ()


def encode_placed(
    protocol: str, model: str, region: str, inputs: Sequence[Placed], outputs: Sequence[Placed]
) -> bytes:
    """Encode a request whose tensors are in a region that the server knows."""
    client = grpc if protocol == "grpc" else http
    given = [client.InferInput(each.name, list(each.shape), each.datatype) for each in inputs]
    asked = [client.InferRequestedOutput(each.name) for each in outputs]
    for tensor, placed in zip((*given, *asked), (*inputs, *outputs), strict=True):
        if placed.size:
            tensor.set_shared_memory(region, placed.size, placed.offset)
    if protocol == "grpc":
        sides = ([tensor._get_tensor() for tensor in side] for side in (given, asked))
        request = service_pb2.ModelInferRequest(
            model_name=model, inputs=next(sides), outputs=next(sides)
        )
        return _framed(request.SerializeToString())
    body = http.InferenceServerClient.generate_request_body(given, asked)[0]
    return _posted(OPEN, model, body, len(body))


def http_wire(access: Access) -> Wire:
    connect = partial(HttpTransport, access=access)
    return Wire("http", partial(_encode_http, access), _decode_http, connect, _stamp_http)


def grpc_wire(access: Access, streaming: bool = False) -> Wire:
    connect = partial(GrpcStreamTransport if streaming else GrpcTransport, access=access)
    decode = _decode_stream if streaming else _decode_grpc
    return Wire("grpc", _encode_grpc, decode, connect, _stamp_grpc)


HTTP, GRPC = http_wire(OPEN), grpc_wire(OPEN)
