"""Defines the seam between the generator and a protocol."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from autotune.study.arrays import Array

Address = tuple[str, int]
Payloads = Sequence[bytes]
CONNECT_TIMEOUT_S = 2.0


@dataclass
class Stream:
    """The timing and the token counts of an answer that comes in parts."""

    times: list[float] = field(default_factory=list)  # perf_counter() at each part with content
    answered: float = 0.0  # perf_counter() at the first part that is not reasoning
    blank: float = 0.0  # perf_counter() at the last part with empty text, such as a special token
    wanted: int | None = None  # the number of tokens, if it is forced
    tokens: int | None = None  # by the server's count, since a part may hold several
    prompt_tokens: int | None = None
    cached_tokens: int | None = None

    @property
    def fault(self) -> str | None:
        """Return an error if the finished answer lacks its forced length, or else None. A server
        that answered more briefly would only look faster."""
        if self.wanted in (None, self.tokens):
            return None
        if self.tokens is None:
            return "the stream tells no usage, so its tokens cannot be counted"
        return f"it made {self.tokens} tokens of the {self.wanted} that ignore_eos should force"


@dataclass
class Ledger:
    """Records each request's outcome by index. It is flat, so that the hot loop builds nothing."""

    ended: list[float]  # perf_counter() at the answer or the error; 0 until then
    errors: dict[int, str] = field(default_factory=dict)
    refused: set[int] = field(default_factory=set)  # errors that the server itself answered with
    shed: set[int] = field(default_factory=set)  # of those, the ones from a full queue
    late: set[int] = field(default_factory=set)  # errors that are answers, after the timeout
    unsent: set[int] = field(default_factory=set)  # errors for which there was no room in flight
    answers: dict[int, bytes] | None = None  # give a dict to keep them
    streams: dict[int, Stream] = field(default_factory=dict)


class Transport(Protocol):
    """Sends requests encoded beforehand. Nothing here blocks but `wait`, and nothing raises
    because of the server: each request ends in the ledger, exactly once."""

    ledger: Ledger
    capacity: int  # the most that may be in flight

    @property
    def in_flight(self) -> int: ...

    def send(self, index: int, payload: bytes) -> None: ...

    def wait(self, seconds: float) -> None:
        """Block until something arrives, or for at most that long."""

    def abandon(self, index: int, reason: str) -> None: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class Wire:
    """A protocol: how to encode requests, connect to a server and decode its answers. `connect`
    takes an address, a ledger, and the number of requests to expect in flight. `decode` raises
    ValueError if a tensor's bytes do not fill its shape. `stamp` adds parameters to a request."""

    name: str
    encode: Callable[[str, dict[str, Array]], bytes]
    decode: Callable[[bytes], dict[str, Array]]
    connect: Callable[[Address, Ledger, int], Transport]
    stamp: Callable[[bytes, Mapping[str, int | str]], bytes] = lambda payload, _: payload
