"""What every kind of server promises."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from autotune.study.words import Failure


class ConfigFailed(Exception):
    """This config is infeasible. The message has the server's own words, where it had any."""

    def __init__(self, failure: Failure, reason: str) -> None:
        super().__init__(reason)
        self.failure: Failure = failure


class RequestRefused(ConfigFailed):
    """The model is up, and answers one request, sent alone, with an error."""

    row: int | None = None  # among the rows being scored; None for the first request after a load


class Deployment(Protocol):
    address: tuple[str, int]  # for requests, in the study's protocol

    def resize(self, config_pbtxt: str, request: bytes) -> bool:
        """Changes the number of instances in place, with the checks of `Server.deploy`. False,
        with nothing changed, where a new deployment would be quicker."""

    def batch_totals(self) -> dict[int, tuple[float, int]]:
        """By batch size, the milliseconds and the executions so far."""

    def memory_mb(self) -> float | None:
        """Of the server with this config alone."""

    def last_words(self) -> str:
        """What the server has logged of faults, or how it ended; empty if all is well."""


class Server(Protocol):
    @property
    def software(self) -> dict[str, str]: ...

    def deploy(
        self, name: str, folder: Path, config_pbtxt: str, request: bytes
    ) -> AbstractContextManager[Deployment]:
        """Serves the folder's files, which it never changes, under that config.

        On entry the server's effective config has been checked against the one given, and
        `request` has been answered; otherwise it raises ConfigFailed. On exit, or when this
        process dies, nothing of the deployment is left.
        """
