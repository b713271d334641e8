"""Connects to the running server that --url names, in the protocol that an export needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pydantic import ValidationError

from autotune.errors import BadInput
from autotune.export.manifest import Manifest
from autotune.kinds import kind_of
from autotune.model import pbtxt
from autotune.model.source import Model
from autotune.serving.live import LiveModel
from autotune.serving.remote import Remote, reach
from autotune.serving.server import ConfigFailed, Deployment
from autotune.serving.triton import wire_for
from autotune.study.server import ServerSpec

PATIENCE_S = 60.0  # for one example's answer
FLAGS = {"url": "--url", "grpc_url": "--grpc-url", "headers": "--header"}


@dataclass(frozen=True)
class Connection:
    url: str
    remote: Remote

    @classmethod
    def to(cls, url: str, grpc_url: str | None = None, headers: Sequence[str] = ()) -> Self:
        """Read the options that name a server. HOST:PORT, as curl.sh takes it, means HTTP."""
        url, grpc_url = _with_scheme(url).rstrip("/"), grpc_url and _with_scheme(grpc_url)
        pairs = dict(header.partition(":")[::2] for header in headers)
        try:
            spec = ServerSpec(url=url.removesuffix("/v1"), grpc_url=grpc_url, headers=pairs)
            return cls(str(spec.url), reach(spec, "--url"))
        except ValidationError as error:
            fault = error.errors()[0]
            cause = fault["ctx"]["error"]
            fix = cause.fix.replace("server.headers", "--header")
            raise BadInput(FLAGS[str(fault["loc"][0])], cause.cause, fix) from None
        except BadInput as error:
            raise BadInput("--header", error.cause, error.fix) from None

    def unusable(self, error: ConfigFailed) -> BadInput:
        """Return the error for a server that cannot be asked anything."""
        fix = "check that the server runs, and that this is its HTTP port (8000 on a usual Triton)"
        if "unauthorized" in error.causes:
            fix = "give its key as --header 'Authorization: Bearer ${TOKEN}'"
        return BadInput("--url", f"cannot use {self.url}: {error}", fix)

    def triton_version(self) -> str:
        """Return the server's version, or raise BadInput unless it answers as Triton does."""
        try:
            about = self.remote.http.json("/v2")
        except ConfigFailed as error:
            raise self.unusable(error) from None
        if not isinstance(about, dict) or "version" not in about:
            raise self.unusable(ConfigFailed("crash", "its answer to /v2 is not Triton's"))
        return str(about["version"])

    def model(self, name: str) -> LiveModel:
        return LiveModel(self.remote.http, name)

    def deployment(
        self, manifest: Manifest, configs: Sequence[pbtxt.ModelConfig]
    ) -> Deployment | None:
        """Return the way to send requests to the last of these models, which may call the others.
        A model that streams needs gRPC, so without that port there is none."""
        models: dict[str, Model] = {}
        for config in configs:
            calls = tuple(step.model_name for step in config.ensemble_scheduling.step)
            calls = tuple(name for name in calls if name in models)
            model = Model("", Path(), None, 1, config, {}, calls=calls, members=dict(models))
            models[config.name] = model
        if (endpoint := self.remote.grpc if model.decoupled else self.remote.http) is None:
            return None
        adapt = kind_of(manifest.measured.config).adapt_wire
        wire = wire_for("http", endpoint.access, model, adapt)
        return Deployment(endpoint.address, wire, PATIENCE_S)


def _with_scheme(url: str) -> str:
    return url.strip() if "://" in url else f"http://{url.strip()}"
