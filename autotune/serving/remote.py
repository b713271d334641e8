"""Finds the endpoints of a server to attach to, and takes their secrets from the environment."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from pydantic import ValidationError

from autotune.errors import BadInput
from autotune.load.access import Access, Tls, tls_context
from autotune.serving.triton import Endpoint
from autotune.study.server import VARIABLE, ServerSpec

USUAL_PORTS = {"http": 8000, "grpc": 8001, "metrics": 8002}
UNKNOWN_HOST: dict[str, Any] = dict.fromkeys(("cpu", "cores", "memory_gb"))


@dataclass(frozen=True)
class Remote:
    http: Endpoint
    grpc: Endpoint | None
    metrics: Endpoint | None


def reach(spec: ServerSpec, place: str = "server") -> Remote:
    """Return a server's endpoints. If HTTP is on its usual port, the others default to theirs."""
    assert spec.url is not None
    main, tls = urlsplit(spec.url), Tls(spec.ca_file, spec.cert_file, spec.key_file)
    headers, secrets = _headers(spec, f"{place}.headers")

    def endpoint(url: str) -> Endpoint:
        parts = urlsplit(url)
        secure = parts.scheme == "https"
        if secure:
            _check_files(tls, place)
        # What is sent under TLS is never sent without it.
        sent = headers if secure or main.scheme == "http" else ()
        access = Access(parts.netloc, parts.path, tls if secure else None, sent, secrets)
        return Endpoint((str(parts.hostname), parts.port or (443 if secure else 80)), access)

    def other(url: str | None, kind: str, path: str = "") -> Endpoint | None:
        if url is None and main.port == USUAL_PORTS["http"]:
            scheme = "http" if kind == "metrics" else main.scheme  # Triton's metrics have no TLS
            url = f"{scheme}://{main.netloc.rpartition(':')[0]}:{USUAL_PORTS[kind]}"
        return None if url is None else endpoint(url if urlsplit(url).path else url + path)

    metrics = other(spec.metrics_url, "metrics", "/metrics")
    return Remote(endpoint(spec.url), other(spec.grpc_url, "grpc"), metrics)


def live_server(url: str, headers: Sequence[str]) -> Endpoint:
    """Return the endpoint that the options --reload and --header describe."""
    pairs = dict(header.partition(":")[::2] for header in headers)
    try:
        return reach(ServerSpec(url=url, headers=pairs), "--reload").http
    except ValidationError as error:
        fault = error.errors()[0]
        place = "--reload" if fault["loc"] == ("url",) else "--header"
        cause = fault["ctx"]["error"]
        fix = cause.fix.replace("server.headers", "--header")
        raise BadInput(place, cause.cause, fix) from None


def _headers(spec: ServerSpec, place: str) -> tuple[tuple[tuple[str, str], ...], tuple[str, ...]]:
    """Return the headers with their variables filled in, and the secrets to hide in messages."""
    secrets = {}
    for name in VARIABLE.findall(" ".join(spec.headers.values())):
        secrets[name] = os.environ.get(name, "").strip()
        if not secrets[name]:
            raise BadInput(place, f"the environment variable {name} is not set", "export it")
    headers = []
    for name, template in spec.headers.items():
        value = VARIABLE.sub(lambda match: secrets[match[1]], template).strip()
        if not re.fullmatch(r"[ -~]*", value):
            cause = f"the value of {name} holds a line break, or a character that is not ASCII"
            raise BadInput(place, cause, "correct it, or the variable that it names")
        headers.append((name, value))
    # A variable may hold a scheme and a token, and a gateway may quote the token alone.
    words = {word for value in secrets.values() for word in (value, value.split()[-1])}
    return tuple(headers), tuple(sorted(words, key=len, reverse=True))


def _check_files(tls: Tls, place: str) -> None:
    try:
        tls_context(tls)
    except OSError as error:  # an SSLError is one too
        names = ", ".join(str(file) for file in (tls.ca_file, tls.cert_file, tls.key_file) if file)
        fix = "give ca_file, cert_file and key_file as PEM files, the key with no password"
        raise BadInput(place, f"cannot use {names}: {error.strerror or error}", fix) from None
