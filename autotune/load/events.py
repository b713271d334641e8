"""Reads the OpenAI API's streamed answers, which are server-sent events over HTTP/1.1."""

import json
import re
import select
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from time import perf_counter
from typing import Any

import h11

from autotune.load.access import Access
from autotune.load.http import READ_BYTES, connection_limit, error_message
from autotune.load.transport import Address, Ledger, Stream

LINE_END = re.compile(rb"\r\n|\n|\r(?=.)", re.DOTALL)
SEPARATOR = b"\xff"  # between an answer's text and its log-probabilities; no UTF-8 has it
_turns = count()


@dataclass(frozen=True)
class Dialect:
    """What one server needs in a request besides the prompt and the answer's length."""

    path: str
    model: str
    forcing: dict[str, Any] = field(default_factory=dict)


@dataclass
class _Call:
    index: int
    payload: bytes
    address: Address
    socket: socket.socket
    reused: bool
    stream: Stream
    parser: h11.Connection = field(default_factory=lambda: h11.Connection(h11.CLIENT))
    unsent: bytes = b""
    status: int = 0
    unread: bytes = b""
    data: list[bytes] = field(default_factory=list)
    text: list[str] = field(default_factory=list)
    logprobs: list[Any] = field(default_factory=list)
    finished: bool = False


class EventTransport:
    """Sends requests to the replicas in turn, and times the events of each answer. Only TLS
    connections are reused, because llama.cpp spends a thread on each idle one."""

    def __init__(
        self, addresses: Sequence[Address], ledger: Ledger, access: Access, dialect: Dialect
    ) -> None:
        self.ledger, self.capacity = ledger, connection_limit()
        self._addresses, self._access, self._dialect = addresses, access, dialect
        self._epoll, self._calls = select.epoll(), dict[int, _Call]()
        self._idle: list[socket.socket] = []

    @property
    def in_flight(self) -> int:
        return len(self._calls)

    def send(self, index: int, payload: bytes) -> None:
        self._send(index, payload, self._addresses[next(_turns) % len(self._addresses)], True)

    def _send(self, index: int, payload: bytes, address: Address, reuse: bool) -> None:
        access, dialect, reused = self._access, self._dialect, reuse and bool(self._idle)
        stream = self.ledger.streams[index] = Stream(wanted=getattr(payload, "tokens", None))
        try:
            connection = self._idle.pop() if reused else access.connect(address, "http/1.1")
        except OSError as error:
            self.ledger.ended[index] = perf_counter()
            self.ledger.errors[index] = f"cannot connect: {error}"
            return
        more = {"model": dialect.model} | (dialect.forcing if stream.wanted else {})
        body = b"%b, %b" % (payload[:-1], json.dumps(more).encode()[1:])
        headers = [("Host", access.authority), ("Content-Type", "application/json")]
        headers += [*access.headers, ("Content-Length", str(len(body)))]
        if not access.tls:
            headers.append(("Connection", "close"))
        call = _Call(index, payload, address, connection, reused, stream)
        request = h11.Request(method="POST", target=access.prefix + dialect.path, headers=headers)
        events = (request, h11.Data(data=body), h11.EndOfMessage())
        call.unsent = b"".join(call.parser.send(event) or b"" for event in events)
        self._calls[connection.fileno()] = call
        self._epoll.register(connection, select.EPOLLIN | select.EPOLLOUT)
        self._serve(call, select.EPOLLOUT)

    def wait(self, seconds: float) -> None:
        # epoll rounds a timeout up to a millisecond, and select does not.
        if seconds <= 0 or select.select([self._epoll], (), (), seconds)[0]:
            ready = [(self._calls[number], events) for number, events in self._epoll.poll(0)]
            for call, events in ready:
                self._serve(call, events)

    def abandon(self, index: int, reason: str) -> None:
        self._end(next(call for call in self._calls.values() if call.index == index), reason)

    def close(self) -> None:
        for connection in (*self._idle, *(call.socket for call in self._calls.values())):
            connection.close()
        self._epoll.close()

    def _serve(self, call: _Call, events: int) -> None:
        try:
            if events == select.EPOLLOUT:
                call.unsent = call.unsent[call.socket.send(call.unsent) :]
                if not call.unsent:
                    self._epoll.modify(call.socket, select.EPOLLIN)
            else:
                self._read(call, call.socket.recv(READ_BYTES))
        except BlockingIOError:
            pass
        except _Failed as error:
            if (plain := getattr(call.payload, "plain", None)) and "logprob" in str(error).lower():
                self._release(call)
                self._send(call.index, plain, call.address, reuse=False)
            else:
                self.ledger.refused.add(call.index)
                self._end(call, str(error))
        except (OSError, h11.ProtocolError) as error:
            if call.reused and not call.status:  # the server had closed it while it was idle
                self._release(call)
                self._send(call.index, call.payload, call.address, reuse=False)
            else:
                self._end(call, None if call.finished else f"the stream was cut off: {error}")

    def _read(self, call: _Call, data: bytes) -> None:
        now = perf_counter()
        call.parser.receive_data(data)
        while (event := call.parser.next_event()) is not h11.NEED_DATA:
            if isinstance(event, h11.Response):
                call.status = event.status_code
            elif isinstance(event, h11.Data):
                call.unread += event.data
                if call.status == 200:
                    _read_lines(call, now)
            elif not isinstance(event, h11.InformationalResponse):
                self._ended(call, now)
                return

    def _ended(self, call: _Call, now: float) -> None:
        if call.status != 200:
            if call.status in (429, 503):
                self.ledger.shed.add(call.index)
            raise _Failed(f"HTTP {call.status}: {error_message(call.unread)}")
        rest, call.unread = call.unread, call.unread + b"\n\n"
        _read_lines(call, now)
        if not call.finished:
            if rest and not call.stream.times:
                raise _Failed(f"it did not stream: {rest[:200]!r}")
            raise _Failed("the stream was cut off")
        self._end(call, None)

    def _end(self, call: _Call, error: str | None) -> None:
        ledger = self.ledger
        ledger.ended[call.index] = perf_counter()
        if not error and (error := call.stream.fault):
            ledger.refused.add(call.index)
        if error:
            ledger.errors[call.index] = self._access.scrubbed(error)[:2000]
        elif ledger.answers is not None:
            logprobs = SEPARATOR + json.dumps(call.logprobs).encode() if call.logprobs else b""
            ledger.answers[call.index] = "".join(call.text).encode(errors="replace") + logprobs
        self._release(call)

    def _release(self, call: _Call) -> None:
        del self._calls[call.socket.fileno()]
        self._epoll.unregister(call.socket)
        if self._access.tls and call.parser.their_state is h11.DONE and not call.unsent:
            self._idle.append(call.socket)
        else:
            call.socket.close()


class _Failed(Exception):
    """Raised when the server's own answer shows that the request failed."""


def _read_lines(call: _Call, now: float) -> None:
    """Handle the whole events received so far: a read may end within a line or a character."""
    *lines, call.unread = LINE_END.split(call.unread)
    for line in lines:
        name, _, value = line.partition(b":")
        if name == b"error":
            raise _Failed(f"the stream has an error: {error_message(value)}")
        if name == b"data":
            call.data.append(value.strip())
        elif not line and call.data:
            data, call.data = b"\n".join(call.data), []
            if data == b"[DONE]":
                call.finished = True
            elif data:
                try:
                    _read_chunk(call, json.loads(data.decode(errors="replace")), now)
                except (AttributeError, KeyError, TypeError, ValueError):
                    raise _Failed(f"the stream has a malformed event: {data[:200]!r}") from None


def _positions(logprobs: dict[str, Any]) -> list[Any]:
    """List each token of a chunk with the likeliest in its place, and their log-probabilities.
    Chat and completions write them in two ways, and llama.cpp answers both in the first."""
    if "content" in logprobs:
        found = [
            (
                each["token"],
                [(top["token"], top["logprob"]) for top in each.get("top_logprobs") or ()],
            )
            for each in logprobs["content"] or ()
        ]
    else:
        pairs = zip(logprobs.get("tokens") or (), logprobs.get("top_logprobs") or (), strict=False)
        found = [(token, list((top or {}).items())) for token, top in pairs]
    # JSON has no minus infinity, so a token of no chance may have null.
    known = (
        (token, [(t, min(0.0, float(p))) for t, p in top if p is not None]) for token, top in found
    )
    return [(token, top) for token, top in known if top]


def _read_chunk(call: _Call, chunk: dict[str, Any], now: float) -> None:
    stream = call.stream
    if chunk.get("error") or chunk.get("object") == "error":
        raise _Failed(f"the stream has an error: {error_message(json.dumps(chunk).encode())}")
    if (usage := chunk.get("usage")) and usage.get("completion_tokens") is not None:
        stream.tokens = int(usage["completion_tokens"])
        stream.prompt_tokens = usage.get("prompt_tokens") and int(usage["prompt_tokens"])
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        stream.cached_tokens = cached and int(cached)
    if choices := chunk.get("choices"):
        choice = choices[0]
        delta = choice.get("delta") or {}
        answer = delta.get("content") or choice.get("text") or ""
        answer += "".join(
            (tool.get("function") or {}).get(key) or ""
            for tool in delta.get("tool_calls") or ()
            for key in ("name", "arguments")
        )
        # A role, a finish reason or usage is not a token. Reasoning under both names counts once.
        if answer or delta.get("reasoning") or delta.get("reasoning_content"):
            stream.times.append(now)
        elif not choice.get("finish_reason") and "" in (delta.get("content"), choice.get("text")):
            stream.blank = now
        if answer:
            stream.answered = stream.answered or now
            call.text.append(answer)
        if logprobs := choice.get("logprobs"):
            call.logprobs += _positions(logprobs)
        if choice.get("finish_reason") in ("abort", "error"):
            raise _Failed(f"the server gave up on it: {choice['finish_reason']}")
        call.finished |= bool(choice.get("finish_reason"))
