"""Keep-alive HTTP sockets under epoll, one request in flight on each.

A general HTTP client costs several times as much CPU per request, and on a shared machine that is
taken from the server.
"""

import contextlib
import json
import resource
import select
import socket
from time import perf_counter

from autotune.load.transport import CONNECT_TIMEOUT_S, Address, Ledger

MOST_CONNECTIONS = 4096
SPARE_DESCRIPTORS = 128
READ_BYTES = 65536


class _Connection:
    __slots__ = ("index", "length", "received", "socket", "unsent")

    def __init__(self, address: Address) -> None:
        self.socket = socket.create_connection(address, CONNECT_TIMEOUT_S)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket.setblocking(False)
        self.index = -1
        self.unsent = memoryview(b"")
        self.received = bytearray()
        self.length = 0


class HttpTransport:
    def __init__(self, address: Address, ledger: Ledger, connections: int) -> None:
        self.ledger = ledger
        self.in_flight = 0
        self.capacity = _connection_limit()
        self._address = address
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
            self._epoll.modify(connection.socket, select.EPOLLIN | select.EPOLLOUT)

    def wait(self, seconds: float) -> None:
        # epoll rounds a timeout up to a millisecond, and select does not.
        if seconds > 0 and not select.select(self._waitable, (), (), seconds)[0]:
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
        connection = _Connection(self._address)
        self._open[connection.socket.fileno()] = connection
        self._epoll.register(connection.socket, select.EPOLLIN)
        return connection

    def _write(self, connection: _Connection) -> None:
        connection.unsent = connection.unsent[connection.socket.send(connection.unsent) :]
        if not connection.unsent:
            self._epoll.modify(connection.socket, select.EPOLLIN)

    def _read(self, connection: _Connection) -> None:
        data = connection.socket.recv(READ_BYTES)
        if not data or connection.index < 0:
            raise ConnectionError("the server closed it")
        received = connection.received
        received += data
        if not connection.length:
            head = received.find(b"\r\n\r\n")
            if head < 0:
                return
            at = received.index(b"\r\nContent-Length:", 0, head) + 17
            connection.length = head + 4 + int(received[at : received.index(b"\r", at)])
        if len(received) < connection.length:
            return

        index, ledger = connection.index, self.ledger
        self._end(connection)
        if not received.startswith(b"200", 9):
            body = received.partition(b"\r\n\r\n")[2].decode(errors="replace")
            ledger.errors[index] = f"HTTP {received[9:12].decode()}: {_message(body)[:2000]}"
            ledger.refused.add(index)
            if received.startswith(b"503", 9):
                ledger.shed.add(index)
        elif ledger.answers is not None:
            ledger.answers[index] = bytes(received)
        received.clear()
        connection.length = 0
        self._idle.append(connection)
        if connection.unsent:  # answered before it was all sent, so the stream is out of step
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


def _message(body: str) -> str:
    try:
        return str(json.loads(body)["error"])
    except (ValueError, KeyError, TypeError):
        return body


def _connection_limit() -> int:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = min(hard, MOST_CONNECTIONS + SPARE_DESCRIPTORS)
    if soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return max(1, wanted - SPARE_DESCRIPTORS)
