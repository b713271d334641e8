"""Sends HTTP requests on keep-alive sockets under epoll, with one request in flight on each.

A general HTTP client costs several times as much CPU per request, and on a shared machine that is
taken from the server. Most of what is left is the cost of waking up. So the kernel stamps each
answer with its arrival, and one that comes just before a send is due can wait to be read.
"""

import contextlib
import json
import resource
import select
import socket
import struct
from time import perf_counter, sleep, time

from autotune.load.access import OPEN, Access
from autotune.load.transport import Address, Ledger

MOST_CONNECTIONS = 4096
SPARE_DESCRIPTORS = 128
READ_BYTES = 65536
SO_TIMESTAMPNS, STAMP = 35, struct.Struct("ll")
MOST_UNREAD_S = 0.004
MOST_UNREAD_BYTES = 16384  # a larger answer might wait for room in the socket's buffer


class _Connection:
    __slots__ = ("closing", "index", "length", "received", "socket", "unsent")

    def __init__(self, opened: socket.socket) -> None:
        self.socket = opened
        self.index = -1
        self.unsent = memoryview(b"")
        self.received = bytearray()
        self.length = 0
        self.closing = False


class HttpTransport:
    def __init__(
        self, address: Address, ledger: Ledger, connections: int, access: Access = OPEN
    ) -> None:
        self.ledger = ledger
        self.in_flight = 0
        self.capacity = connection_limit()
        self._address, self._access = address, access
        self._plain, self._may_doze = access.tls is None, False
        self._epoll = select.epoll()
        self._waitable = [self._epoll]
        self._open: dict[int, _Connection] = {}
        self._idle: list[_Connection] = []
        self._carrying: dict[int, _Connection] = {}
        with contextlib.suppress(OSError):  # the requests will meet the same error, and record it
            for _ in range(min(connections, self.capacity)):
                self._idle.append(self._connect())

    def send(self, index: int, payload: bytes) -> None:
        try:
            connection = self._idle.pop() if self._idle else self._connect()
        except OSError as error:
            self.ledger.ended[index] = perf_counter()
            self.ledger.errors[index] = f"cannot connect: {error}"
            return
        connection.index = index
        self._carrying[index] = connection
        self.in_flight += 1
        try:
            sent = connection.socket.send(payload)
        except BlockingIOError:
            sent = 0
        except OSError as error:
            self._drop(connection, f"cannot send: {error}")
            return
        if sent < len(payload):
            connection.unsent = memoryview(payload)[sent:]
            self._plain = self._may_doze = False  # the rest must leave as soon as there is room
            self._epoll.modify(connection.socket, select.EPOLLIN | select.EPOLLOUT)

    def wait(self, seconds: float) -> None:
        if self._may_doze and 0 < seconds <= MOST_UNREAD_S:
            sleep(seconds)
        # epoll rounds a timeout up to a millisecond, and select does not.
        elif seconds > 0 and not select.select(self._waitable, (), (), seconds)[0]:
            return
        for descriptor, events in self._epoll.poll(0):
            connection = self._open[descriptor]
            try:
                if events & select.EPOLLOUT:
                    self._write(connection)
                if events != select.EPOLLOUT:
                    self._read(connection)
            except BlockingIOError:
                continue
            except (OSError, ValueError) as error:
                self._drop(connection, f"the connection failed: {error}")

    def abandon(self, index: int, reason: str) -> None:
        self._drop(self._carrying[index], reason)

    def close(self) -> None:
        for connection in self._open.values():
            connection.socket.close()
        self._epoll.close()

    def _connect(self) -> _Connection:
        connection = _Connection(self._access.connect(self._address, "http/1.1"))
        with contextlib.suppress(OSError):
            connection.socket.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
        self._open[connection.socket.fileno()] = connection
        self._epoll.register(connection.socket, select.EPOLLIN)
        return connection

    def _write(self, connection: _Connection) -> None:
        connection.unsent = connection.unsent[connection.socket.send(connection.unsent) :]
        if not connection.unsent:
            self._epoll.modify(connection.socket, select.EPOLLIN)

    def _read(self, connection: _Connection) -> None:
        if self._plain:
            data, stamps, _, _ = connection.socket.recvmsg(READ_BYTES, 64)
        else:
            data, stamps = connection.socket.recv(READ_BYTES), []
        if not data or connection.index < 0:
            raise ConnectionError("the server closed it")
        received = connection.received
        received += data
        if not connection.length:
            end = received.find(b"\r\n\r\n")
            if end < 0:
                return
            head = received[: end + 2].lower()
            connection.closing = b"\r\nconnection: close" in head
            if (at := head.find(b"\r\ncontent-length:")) >= 0:
                connection.length = end + 4 + int(head[at + 17 : head.index(b"\r", at + 17)])
            elif _unchunk(received, end + 4):  # a gateway may send the body in chunks
                connection.length = len(received)
            else:
                return
        if len(received) < connection.length:
            return

        index, ledger = connection.index, self.ledger
        self._may_doze = bool(stamps) and len(received) <= MOST_UNREAD_BYTES
        unread_s = 0.0
        if stamps:
            seconds, nanoseconds = STAMP.unpack(stamps[0][2])
            # The stamp's clock can be set, so never correct by more than the longest doze.
            unread_s = min(max(0.0, time() - seconds - nanoseconds / 1e9), MOST_UNREAD_S)
        self._end(connection)
        ledger.ended[index] -= unread_s
        if not received.startswith(b"200", 9):
            body = received.partition(b"\r\n\r\n")[2]
            words = self._access.scrubbed(error_message(body))[:2000]
            ledger.errors[index] = f"HTTP {received[9:12].decode()}: {words}"
            ledger.refused.add(index)
            if received.startswith(b"503", 9):
                ledger.shed.add(index)
        elif ledger.answers is not None:
            ledger.answers[index] = bytes(received)
        received.clear()
        connection.length = 0
        self._idle.append(connection)
        # A connection that answered before its request was all sent cannot be reused.
        if connection.closing or connection.unsent:
            self._drop(connection, "")

    def _end(self, connection: _Connection) -> None:
        self.ledger.ended[connection.index] = perf_counter()
        del self._carrying[connection.index]
        connection.index = -1
        self.in_flight -= 1

    def _drop(self, connection: _Connection, reason: str) -> None:
        if connection.index < 0:
            self._idle.remove(connection)
        else:
            self.ledger.errors[connection.index] = reason
            self._end(connection)
        del self._open[connection.socket.fileno()]
        connection.socket.close()


def _unchunk(received: bytearray, start: int) -> bool:
    """Join a chunked body in place if its last chunk has come, and say whether it has."""
    parts, at = list[bytearray](), start
    while received.endswith(b"\r\n\r\n") and (line := received.find(b"\r\n", at)) >= 0:
        size = int(received[at:line].partition(b";")[0], 16)
        if not size:
            received[start:] = b"".join(parts)
            return True
        parts.append(received[line + 2 : line + 2 + size])
        at = line + size + 4
    return False


def error_message(body: bytes | bytearray) -> str:
    try:
        document = json.loads(body)
        error = document.get("error") or document["message"]
        return str(error.get("message", error) if isinstance(error, dict) else error)
    except (AttributeError, ValueError, KeyError):
        return body.decode(errors="replace")


def connection_limit() -> int:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = min(hard, MOST_CONNECTIONS + SPARE_DESCRIPTORS)
    if soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return max(1, wanted - SPARE_DESCRIPTORS)
