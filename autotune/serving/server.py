"""Defines what every kind of server promises."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from autotune.errors import plain_words
from autotune.hardware.meter import Meter
from autotune.load.client import Client, SocketClient
from autotune.load.transport import Address, Wire
from autotune.model.pbtxt import ModelConfig
from autotune.model.source import Model
from autotune.records import Failure
from autotune.serving.causes import causes_in
from autotune.study.site import Site
from autotune.variants.backend import Trtexec

Files = Mapping[str, Path]  # by their paths in the model's folder
Adapter = Callable[[Wire], Wire]


class ConfigFailed(Exception):
    """A config cannot be served. The message has the server's own words, where it had any."""

    def __init__(self, failure: Failure, reason: str) -> None:
        super().__init__(plain_words(reason))
        self.failure: Failure = failure
        self.causes = causes_in(reason)


class RequestRefused(ConfigFailed):
    """A model that is running answered one request, sent alone, with an error."""

    row: int | None = None  # among the rows being scored; None for the first request after a load
    place: str | None = None  # of that row, in its file


class FellBack(ConfigFailed):
    """A config that was to run on the GPU computes on the CPU."""


@dataclass(frozen=True)
class Totals:
    """A model's statistics since it was loaded."""

    batches: dict[int, tuple[float, int]]  # by size: the milliseconds, and the executions
    requests: int
    queue_ms: float
    compute_ms: float
    cache_hits: int = 0
    models: dict[str, "Totals"] = field(default_factory=dict)  # each one's, where there are several


@dataclass(frozen=True)
class Folder:
    """A model's folder, as it is to be served."""

    name: str
    files: Files
    config_pbtxt: str


@dataclass(frozen=True)
class Servable:
    """All that a server needs to serve one config."""

    model: Folder
    request: bytes  # to prove that it answers
    on_gpu: bool = False
    members: Sequence[Folder] = ()  # to load first, in this order
    cache_bytes: int = 0  # of the response cache, which is otherwise off


@dataclass
class Deployment:
    """A config that is being served. The defaults suit a server that shows nothing of itself."""

    address: Address  # for requests, in the study's protocol
    wire: Wire
    patience_s: float  # how long it may take over a load, or a request that is not being timed
    meter: Meter | None = None  # of its GPU
    cold_start_s: float | None = None  # None once it has been resized

    @property
    def client(self) -> Client:
        return SocketClient(self.wire, self.address)

    def totals(self) -> Totals:
        return Totals({}, 0, 0, 0)

    def memory_mb(self) -> float | None:
        """Return the host memory of the server, which has this config alone."""
        return None

    def last_words(self) -> str:
        """Return what the server has logged of faults, or how it ended; empty if all is well."""
        return ""


class Server(Protocol):
    wire: Wire  # by which requests must be encoded
    hardware: dict[str, Any]  # what is known of the machine, apart from its GPU

    @property
    def site(self) -> Site: ...

    @property
    def software(self) -> dict[str, str]: ...

    def deploy(self, servable: Servable) -> AbstractContextManager[Deployment]:
        """Serve a config, without changing its files, or raise ConfigFailed.

        On entry the server's effective config has been checked, and the request answered. On
        exit, or when this process dies, nothing of the deployment is left.
        """


class TritonServer(Server, Protocol):
    @property
    def trtexec(self) -> Trtexec | None: ...

    def expect(self, model: Model, adapt: Adapter | None = None) -> None:
        """Set `wire` to a protocol that suits the model's sequences and streams, via `adapt`."""

    def complete(self, config: ModelConfig, files: Files) -> ModelConfig:
        """Return a config as Triton's auto-complete fills it in, or raise ConfigFailed."""
