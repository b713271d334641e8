"""Makes unary gRPC calls on one HTTP/2 connection, and does the framing itself.

grpcio costs several times as much CPU per request, in threads that delay the schedule. A call's
headers never change, so sending one is two frames around bytes that were encoded beforehand.
"""

import select
import socket
import struct
from collections import deque
from time import perf_counter
from urllib.parse import unquote

import hpack

from autotune.load.access import OPEN, Access
from autotune.load.transport import Address, Ledger

# RFC 9113: frame types, flags and settings.
DATA, HEADERS, RESET, SETTINGS, PING, GOAWAY, WINDOW_UPDATE, CONTINUATION = 0, 1, 3, 4, 6, 7, 8, 9
END_STREAM = ACK = 1
END_HEADERS, PADDED, PRIORITY = 4, 8, 32
MAX_STREAMS, INITIAL_WINDOW, MAX_FRAME = 3, 4, 5
PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DEFAULT_WINDOW, DEFAULT_FRAME, LARGEST_WINDOW = 65_535, 16_384, 2**31 - 1
CANCEL = 8
UNAVAILABLE = "14"

MOST_STREAMS = 4096
BUFFER_BYTES = 2**18
HEAD = struct.Struct(">IBI")  # a frame's length and type, its flags, its stream


def _frame(kind: int, flags: int, stream: int, body: bytes = b"") -> bytes:
    return HEAD.pack(len(body) << 8 | kind, flags, stream) + body


class Call:
    __slots__ = ("index", "parts", "stream", "unread", "unsent", "window")

    def __init__(self, index: int, stream: int, payload: bytes) -> None:
        self.index, self.stream, self.unsent = index, stream, memoryview(payload)
        self.window = 0  # relative to the connection's initial window, which may change
        self.parts: list[bytes] = []
        self.unread = b""


class GrpcTransport:
    method = "ModelInfer"

    def __init__(
        self, address: Address, ledger: Ledger, expected: int, access: Access = OPEN
    ) -> None:
        self.ledger = ledger
        self.in_flight = 0
        self.capacity = MOST_STREAMS
        self._address, self._access = address, access
        self._socket: socket.socket | None = None
        self._calls: dict[int, Call] = {}
        self._streams: dict[int, int] = {}
        self._uploading: deque[Call] = deque()
        self._connect()

    def _connect(self) -> str | None:
        try:
            self._socket = self._access.connect(self._address, "h2")
        except OSError as error:
            return f"cannot connect: {error}"
        access, path = self._access, f"/inference.GRPCInferenceService/{self.method}"
        call: dict[bytes | str, bytes | str] = {":method": "POST"}
        call |= {":scheme": "https" if access.tls else "http", ":path": path}
        call |= {":authority": access.authority, "content-type": "application/grpc"}
        call["te"] = "trailers"
        call |= {name.lower(): value for name, value in access.headers}
        # The first call puts its headers in the server's table, and later ones refer to them.
        encoder, self._decoder = hpack.Encoder(), hpack.Decoder(max_header_list_size=2**24)
        self._headers, self._later_headers = encoder.encode(call), encoder.encode(call)
        self._next_stream, self._largest_frame = 1, DEFAULT_FRAME
        self._window = self._initial_window = DEFAULT_WINDOW
        self._in, self._block, self._block_ends_call = bytearray(), b"", False
        self._unacknowledged = 0
        self._out = bytearray(PREFACE)
        self._out += _frame(SETTINGS, 0, 0, struct.pack(">HI", INITIAL_WINDOW, LARGEST_WINDOW))
        self._out += _frame(WINDOW_UPDATE, 0, 0, (LARGEST_WINDOW - DEFAULT_WINDOW).to_bytes(4))
        return None

    def send(self, index: int, payload: bytes) -> None:
        if self._socket is None and (fault := self._connect()):
            self.ledger.ended[index], self.ledger.errors[index] = perf_counter(), fault
            return
        stream = self._streams[index] = self._next_stream
        self._next_stream += 2
        call = self._calls[stream] = Call(index, stream, payload)
        self.in_flight += 1
        self._out += _frame(HEADERS, END_HEADERS, stream, self._headers)
        self._headers = self._later_headers
        self._uploading.append(call)
        self._exchange(False)

    def wait(self, seconds: float) -> None:
        open_ones = [self._socket] if self._socket else []
        writing = open_ones if open_ones and self._out else []
        readable, writable, _ = select.select(open_ones, writing, (), max(0, seconds))
        if readable or writable:
            self._exchange(bool(readable))

    def abandon(self, index: int, reason: str) -> None:
        self._end(self._calls[self._streams[index]], reason, reset=True)

    def close(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket = None

    def _exchange(self, readable: bool) -> None:
        assert self._socket is not None
        try:
            if readable:
                self._read(self._socket.recv(BUFFER_BYTES))
            while self._fill() or self._out:
                del self._out[: self._socket.send(self._out)]
        except BlockingIOError:
            pass
        except (OSError, struct.error, hpack.HPACKError) as error:
            for call in list(self._calls.values()):
                self._end(call, f"the connection failed: {error}")
            self._uploading.clear()
            self.close()

    def _fill(self) -> bool:
        """Queue as much waiting data as the flow-control windows allow, and say whether there was
        any. It is framed a little at a time, so that no payload is held in memory twice."""
        before, waiting = len(self._out), self._uploading
        for _ in range(len(waiting)):
            if len(self._out) >= BUFFER_BYTES or self._window <= 0:
                break
            call = waiting.popleft()
            while call.unsent and len(self._out) < BUFFER_BYTES:
                allowed = min(self._window, self._initial_window + call.window, self._largest_frame)
                if allowed <= 0:
                    waiting.append(call)
                    break
                size = min(allowed, BUFFER_BYTES, len(call.unsent))
                part, call.unsent = call.unsent[:size], call.unsent[size:]
                self._out += HEAD.pack(size << 8, 0 if call.unsent else END_STREAM, call.stream)
                self._out += part
                self._window -= size
                call.window -= size
            else:
                if call.unsent:
                    waiting.appendleft(call)
        return len(self._out) > before

    def _read(self, data: bytes) -> None:
        if not data:
            raise ConnectionError("the server closed it")
        received, at = self._in, 0
        received += data
        while len(received) - at >= HEAD.size:
            word, flags, stream = HEAD.unpack_from(received, at)
            end = at + HEAD.size + (word >> 8)
            if end > len(received):
                break
            self._on_frame(word & 255, flags, stream, bytes(received[at + HEAD.size : end]))
            at = end
        del received[:at]

    def _on_frame(self, kind: int, flags: int, stream: int, body: bytes) -> None:
        call = self._calls.get(stream)
        if kind == DATA:
            self._unacknowledged += len(body)
            if self._unacknowledged > LARGEST_WINDOW // 2:
                self._out += _frame(WINDOW_UPDATE, 0, 0, self._unacknowledged.to_bytes(4))
                self._unacknowledged = 0
            if call:
                self._on_data(call, _unpadded(body, flags))
        elif kind in (HEADERS, CONTINUATION):
            if kind == HEADERS:
                self._block_ends_call = bool(flags & END_STREAM)
                body = _unpadded(body, flags)[5 if flags & PRIORITY else 0 :]
            self._block += body
            if flags & END_HEADERS:
                self._on_headers(call)
        elif kind == WINDOW_UPDATE:
            if call:
                call.window += int.from_bytes(body)
            elif not stream:
                self._window += int.from_bytes(body)
        elif kind == SETTINGS and not flags & ACK:
            settings = dict(struct.iter_unpack(">HI", body))
            self._initial_window = settings.get(INITIAL_WINDOW, self._initial_window)
            self._largest_frame = settings.get(MAX_FRAME, self._largest_frame)
            self.capacity = max(1, min(self.capacity, settings.get(MAX_STREAMS, MOST_STREAMS)))
            self._out += _frame(SETTINGS, ACK, 0)
        elif kind == PING and not flags & ACK:
            self._out += _frame(PING, ACK, 0, body)
        elif kind == RESET and call:
            self._end(call, f"the server reset the call, with code {int.from_bytes(body)}")
        elif kind == GOAWAY:
            raise ConnectionError(f"the server is going away: {body[8:].decode(errors='replace')}")

    def _on_data(self, call: Call, body: bytes) -> None:
        if self.ledger.answers is not None:
            call.parts.append(body)

    def _on_headers(self, call: Call | None) -> None:
        # Each block is decoded, wanted or not, since it may add to the table that later ones use.
        block, self._block = self._block, b""
        headers = self._decoder.decode(block, raw=True)
        if not call or not self._block_ends_call:
            return
        trailers = dict(headers)
        status = trailers.get(b"grpc-status", b"2").decode(errors="replace")
        if status == "0":
            if self.ledger.answers is not None and call.index not in self.ledger.errors:
                self.ledger.answers[call.index] = b"".join(call.parts)
            self._end(call, None, reset=bool(call.unsent))
            return
        self.ledger.refused.add(call.index)
        if status == UNAVAILABLE:
            self.ledger.shed.add(call.index)
        words = self._access.scrubbed(unquote(trailers.get(b"grpc-message", b"")))[:2000]
        self._end(call, f"gRPC {status}: {words}", reset=bool(call.unsent))

    def _end(self, call: Call, error: str | None, reset: bool = False) -> None:
        self.ledger.ended[call.index] = perf_counter()
        if error:
            self.ledger.errors[call.index] = error
        if reset:
            self._out += _frame(RESET, 0, call.stream, CANCEL.to_bytes(4))
        call.unsent = memoryview(b"")
        del self._calls[call.stream], self._streams[call.index]
        self.in_flight -= 1


def _unpadded(body: bytes, flags: int) -> bytes:
    return body[1 : len(body) - body[0]] if flags & PADDED else body
