"""A decoupled model's responses: each request has a streaming gRPC call to itself."""

from collections.abc import Iterator
from time import perf_counter

from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

from autotune.load.grpc import Call, GrpcTransport
from autotune.load.transport import Stream

PREFIX_BYTES = 5


def messages(data: bytes) -> Iterator[bytes]:
    """Those that are whole."""
    at = 0
    while (end := at + PREFIX_BYTES + int.from_bytes(data[at + 1 : at + PREFIX_BYTES])) <= len(
        data
    ):
        yield data[at + PREFIX_BYTES : end]
        at = end


class GrpcStreamTransport(GrpcTransport):
    method = "ModelStreamInfer"

    def _on_data(self, call: Call, body: bytes) -> None:
        super()._on_data(call, body)
        call.unread += body
        for message in list(messages(call.unread)):
            call.unread = call.unread[PREFIX_BYTES + len(message) :]
            try:
                response = service_pb2.ModelStreamInferResponse.FromString(message)
                words = response.error_message
            except DecodeError as error:
                words = f"the answer is not a ModelStreamInferResponse: {error}"
            if words:  # the call still ends well
                self.ledger.errors[call.index] = self._access.scrubbed(words)[:2000]
                self.ledger.refused.add(call.index)
            elif response.infer_response.outputs:
                self.ledger.streams.setdefault(call.index, Stream()).times.append(perf_counter())
