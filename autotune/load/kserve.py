"""Triton's inference messages over HTTP and gRPC, as the bytes on the wire."""

import re
from functools import partial

from google.protobuf.message import DecodeError
from tritonclient import grpc, http
from tritonclient.grpc import service_pb2
from tritonclient.utils import np_to_triton_dtype, serialize_byte_tensor

from autotune.load.access import OPEN, Access
from autotune.load.grpc import GrpcTransport
from autotune.load.http import HttpTransport
from autotune.load.transport import Wire
from autotune.study.arrays import Array

GRPC_PREFIX_BYTES = 5


def _encode_http(access: Access, model: str, tensors: dict[str, Array]) -> bytes:
    inputs = []
    for name, array in tensors.items():
        inputs.append(http.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)))
        inputs[-1].set_data_from_numpy(array)
    body: bytes
    body, header_length = http.InferenceServerClient.generate_request_body(inputs)
    headers = "".join(f"{name}: {value}\r\n" for name, value in access.headers)
    head = (
        f"POST {access.prefix}/v2/models/{model}/infer HTTP/1.1\r\n"
        f"Host: {access.authority}\r\n{headers}"
        f"Inference-Header-Content-Length: {header_length}\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    return head.encode() + body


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
    message: bytes = request.SerializeToString()
    return len(message).to_bytes(GRPC_PREFIX_BYTES) + message  # its first byte: not compressed


def _decode_grpc(answer: bytes) -> dict[str, Array]:
    try:
        response = service_pb2.ModelInferResponse.FromString(answer[GRPC_PREFIX_BYTES:])
    except DecodeError as error:
        raise ValueError(f"the answer is not a ModelInferResponse: {error}") from None
    result = grpc.InferResult(response)
    return {output.name: result.as_numpy(output.name) for output in response.outputs}


def http_wire(access: Access) -> Wire:
    connect = partial(HttpTransport, access=access)
    return Wire("http", partial(_encode_http, access), _decode_http, connect)


def grpc_wire(access: Access) -> Wire:
    return Wire("grpc", _encode_grpc, _decode_grpc, partial(GrpcTransport, access=access))


HTTP, GRPC = http_wire(OPEN), grpc_wire(OPEN)
WIRES = {wire.name: wire for wire in (HTTP, GRPC)}
