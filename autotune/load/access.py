"""Holds what it takes to reach a server that we did not start: TLS, headers and a path prefix."""

import socket
import ssl
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from autotune.load.transport import CONNECT_TIMEOUT_S, Address


class _Socket(ssl.SSLSocket):
    """A TLS socket that raises BlockingIOError when it would block, as a plain socket does."""

    def recv(self, *arguments: Any, **keywords: Any) -> bytes:
        try:
            return super().recv(*arguments, **keywords)
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
            raise BlockingIOError from None

    def send(self, *arguments: Any, **keywords: Any) -> int:
        try:
            return super().send(*arguments, **keywords)
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
            raise BlockingIOError from None


@dataclass(frozen=True)
class Tls:
    ca_file: Path | None = None
    cert_file: Path | None = None
    key_file: Path | None = None


@cache
def tls_context(tls: Tls, protocol: str = "http/1.1") -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=tls.ca_file)
    if tls.cert_file:
        context.load_cert_chain(tls.cert_file, tls.key_file, password="")  # it must never prompt
    context.set_alpn_protocols([protocol])
    context.sslsocket_class = _Socket
    return context


@dataclass(frozen=True)
class Access:
    authority: str = "localhost"
    prefix: str = ""
    tls: Tls | None = None
    headers: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    secrets: tuple[str, ...] = field(default=(), repr=False)

    def connect(self, address: Address, protocol: str) -> socket.socket:
        connection = socket.create_connection(address, CONNECT_TIMEOUT_S)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self.tls:
            context = tls_context(self.tls, protocol)
            connection = context.wrap_socket(connection, server_hostname=address[0])
        connection.setblocking(False)
        return connection

    def scrubbed(self, words: str) -> str:
        """Return the text with secrets masked, as a gateway may quote the request it refuses."""
        for secret in self.secrets:
            words = words.replace(secret, "***")
        return words


OPEN = Access()
