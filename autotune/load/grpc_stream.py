"""Streams a decoupled model's responses, with one streaming gRPC call for each request."""

from collections.abc import Iterator
from time import perf_counter

from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

from autotune.load.grpc import Call, GrpcTransport
from autotune.load.transport import Stream

PREFIX_BYTES = 5


def messages(data: bytes) -> Iterator[bytes]:
    """Yield each complete length-prefixed gRPC message in the data."""
    at, size = 0, len(data)
    while (end := at + PREFIX_BYTES + int.from_bytes(data[at + 1 : at + PREFIX_BYTES])) <= size:
        yield data[at + PREFIX_BYTES : end]
        at = end


class GrpcStreamTransport(GrpcTransport):
    method = "ModelStreamInfer"

    def send(self, index: int, payload: bytes) -> None:
        self.ledger.streams[index] = Stream(wanted=getattr(payload, "tokens", None))
        super().send(index, payload)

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
            if words:  # the request has failed, though its call will end with status OK
                self.ledger.errors[call.index] = self._access.scrubbed(words)[:2000]
                self.ledger.refused.add(call.index)
            elif response.infer_response.outputs:
                _count(self.ledger.streams[call.index], response.infer_response)

    def _end(self, call: Call, error: str | None, reset: bool = False) -> None:
        failed = error or call.index in self.ledger.errors
        if not failed and (error := self.ledger.streams[call.index].fault):
            self.ledger.refused.add(call.index)
        super()._end(call, error, reset)


def _count(stream: Stream, response: service_pb2.ModelInferResponse) -> None:
    """Record a response's arrival time and tokens in its stream. Triton's vLLM backend reports the
    tokens of each response; any other response counts as one."""
    now, names = perf_counter(), (output.name for output in response.outputs)
    raw = dict(zip(names, response.raw_output_contents, strict=False))
    if "num_output_tokens" not in raw or "text_output" not in raw:
        stream.times.append(now)
        return
    stream.tokens = (stream.tokens or 0) + int.from_bytes(raw["num_output_tokens"][:4], "little")
    stream.prompt_tokens = int.from_bytes(raw.get("num_input_tokens", b"")[:4], "little") or None
    if any(raw["text_output"][:4]):  # the text is not empty: these four bytes are its length
        stream.times.append(now)
