"""What every kind of server promises."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from autotune.hardware.meter import Meter
from autotune.load.transport import Wire
from autotune.model.pbtxt import ModelConfig
from autotune.model.source import Model
from autotune.records.trial import Failure
from autotune.study.site import Site
from autotune.variants.backend import Trtexec

Files = Mapping[str, Path]  # by their paths in the model's folder


class ConfigFailed(Exception):
    """This config is infeasible. The message has the server's own words, where it had any."""

    def __init__(self, failure: Failure, reason: str) -> None:
        super().__init__(reason)
        self.failure: Failure = failure


class RequestRefused(ConfigFailed):
    """The model is up, and answers one request, sent alone, with an error."""

    row: int | None = None  # among the rows being scored; None for the first request after a load


class FellBack(ConfigFailed):
    """It was to run on the GPU, and computes on the CPU."""


@dataclass(frozen=True)
class Totals:
    """The model's statistics so far."""

    batches: dict[int, tuple[float, int]]  # by size: the milliseconds, and the executions
    requests: int
    queue_ms: float
    compute_ms: float
    cache_hits: int = 0
    models: dict[str, "Totals"] = field(default_factory=dict)  # each one's, where there are several


@dataclass(frozen=True)
class Folder:
    """A model to serve beside the one that is measured."""

    name: str
    files: Files
    config_pbtxt: str


class Deployment(Protocol):
    address: tuple[str, int]  # for requests, in the study's protocol
    wire: Wire | None  # its own, where the server's does not know how to reach it
    meter: Meter | None  # None on the CPU
    cold_start_s: float | None  # None once it has been resized
    patience_s: float  # how long it may take over a load, or a request that is not being timed

    def resize(self, config_pbtxt: str, request: bytes) -> bool:
        """Changes the number of instances in place, with the checks of `Server.deploy`. False,
        with nothing changed, where a new deployment is the better way."""

    def totals(self) -> Totals: ...

    def memory_mb(self) -> float | None:
        """On the host, of the server with this config alone."""

    def last_words(self) -> str:
        """What the server has logged of faults, or how it ended; empty if all is well."""


class Server(Protocol):
    @property
    def site(self) -> Site: ...

    @property
    def wire(self) -> Wire:
        """Requests must be encoded and sent by this."""

    @property
    def trtexec(self) -> Trtexec | None: ...

    @property
    def software(self) -> dict[str, str]: ...

    @property
    def hardware(self) -> dict[str, Any]:
        """The machine's, its GPU apart."""

    def expect(self, model: Model) -> None:
        """Fits the wire to its sequences and streams."""

    def deploy(
        self,
        name: str,
        files: Files,
        config_pbtxt: str,
        request: bytes,
        on_gpu: bool = False,
        members: Sequence[Folder] = (),
        cache_bytes: int = 0,
    ) -> AbstractContextManager[Deployment]:
        """Serves those files, which it never changes, under that config, after the `members`
        in their order. The response cache is off unless it is given a size.

        On entry the server's effective config has been checked against the one given, and
        `request` has been answered; otherwise it raises ConfigFailed. On exit, or when this
        process dies, nothing of the deployment is left.
        """

    def complete(self, config: ModelConfig, files: Files) -> ModelConfig:
        """As Triton's auto-complete does it. Raises ConfigFailed."""
