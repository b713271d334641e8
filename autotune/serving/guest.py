"""Uploads our one model to someone else's server, under a scratch name, and removes it.

`python -m autotune.serving.guest NAME` removes it, after the command that put it there has died.
"""

import base64
import contextlib
import os
import re
import sys
import time
from collections.abc import Mapping

from google.protobuf import json_format

from autotune.errors import AutotuneError, BadInput
from autotune.load.kserve import HTTP
from autotune.model import pbtxt
from autotune.records.backends import RUNNER_HOST
from autotune.serving.remote import Remote, reach
from autotune.serving.server import ConfigFailed
from autotune.serving.triton import Control
from autotune.study.server import ServerSpec

SPEC_VARIABLE = "AUTOTUNE_ATTACHED_SERVER"
# Triton takes 64 MiB over HTTP, which is 48 before base64, and 2 GiB over gRPC.
MOST_HTTP_BYTES, MOST_GRPC_BYTES = 47 * 2**20, 2**31 - 2**20
UNLOAD_S = 1.5
NOTHING = {"1/model.py": b"class TritonPythonModel:\n    def execute(self, requests): ...\n"}
NOTHING_CONFIG = """
input { name: "x" data_type: TYPE_FP32 dims: 1 } output { name: "y" data_type: TYPE_FP32 dims: 1 }
instance_group { count: 1 kind: KIND_CPU }
"""


class Guest:
    def __init__(self, remote: Remote, name: str, patience_s: float) -> None:
        self._remote, self.name, self._patience_s = remote, name, patience_s
        self._control = Control(remote.http, name, HTTP, remote.http.address)

    def load(self, config: pbtxt.ModelConfig, files: Mapping[str, bytes], timeout_s: float) -> None:
        """Upload and load the model as version 1, so that one good load mends any failed one. It
        must not be loaded already: Triton ignores new bytes under an unchanged config."""
        config.name = self.name
        config.ClearField("version_policy")
        text = json_format.MessageToJson(config, preserving_proto_field_name=True)
        named = {"file:" + re.sub(r"^\d+/", "1/", path): data for path, data in files.items()}
        if sum(map(len, files.values())) > MOST_HTTP_BYTES:
            self._load_over_grpc(text, named, timeout_s)
        else:
            encoded = {path: base64.b64encode(data).decode() for path, data in named.items()}
            self._control.load(timeout_s, {"config": text} | encoded)

    def has_backend(self, backend: str) -> bool:
        """Say whether the server has a backend, by loading an empty model: no API reports it."""
        try:
            self._load_nothing(backend)
        except ConfigFailed as error:
            if error.failure != "load":
                raise
            return not re.search(r"unable to find (backend library|'libtriton_)", str(error))
        self.unload()
        return True

    def unload(self) -> None:
        """Unload the model and wait until its memory is free, as Triton's own call does not.

        The repository's index leaves out an uploaded model, so watch the server's readiness, which
        by default is off while a model unloads. Where it stays on, wait a fixed time.
        """
        was_loaded, was_ready = self._is_ready(f"/v2/models/{self.name}"), self._is_ready()
        path = f"/v2/repository/models/{self.name}/unload"
        self._remote.http.call(path, {}, timeout_s=self._patience_s)
        if was_loaded and (not was_ready or self._is_ready()):
            time.sleep(UNLOAD_S)
        deadline = time.monotonic() + self._patience_s
        while was_ready and not self._is_ready():
            if time.monotonic() > deadline:
                raise ConfigFailed("hang", f"it did not unload in {self._patience_s:g} s")
            time.sleep(0.05)

    def leave(self) -> None:
        """Unload our model, and make the server ready again if a failed load left it unready."""
        try:
            self.unload()
            if not self._is_ready():
                with contextlib.suppress(ConfigFailed):  # the server may have no Python backend
                    self._load_nothing(RUNNER_HOST)
                self.unload()
        except ConfigFailed as error:
            cause = f"our model '{self.name}' could not be removed from the server: {error}"
            raise AutotuneError("server.url", cause, "unload it, or restart the server") from None

    def _is_ready(self, what: str = "/v2/health") -> bool:
        try:
            self._remote.http.call(f"{what}/ready")
        except ConfigFailed:
            return False
        return True

    def _load_nothing(self, backend: str) -> None:
        config = pbtxt.parse(f'backend: "{backend}" {NOTHING_CONFIG}')
        self.load(config, NOTHING, self._patience_s)

    def _load_over_grpc(self, config: str, files: dict[str, bytes], timeout_s: float) -> None:
        from tritonclient import grpc
        from tritonclient.utils import InferenceServerException

        endpoint, size = self._remote.grpc, sum(map(len, files.values()))
        if size > MOST_GRPC_BYTES:
            raise ConfigFailed("load", "its files are over the 2 GiB that a server can be sent")
        if endpoint is None:
            cause = f"{size / 2**20:.0f} MB of model is too much to send over HTTP"
            raise BadInput("server.grpc_url", cause, "give the server's gRPC address here")
        access, tls, (host, port) = endpoint.access, endpoint.access.tls, endpoint.address
        client = grpc.InferenceServerClient(
            f"[{host}]:{port}" if ":" in host else f"{host}:{port}",
            ssl=tls is not None,
            root_certificates=tls and tls.ca_file,
            private_key=tls and (tls.key_file or tls.cert_file),
            certificate_chain=tls and tls.cert_file,
            channel_args=[("grpc.max_send_message_length", -1), ("grpc.enable_http_proxy", 0)],
        )
        headers = {name.lower(): value for name, value in access.headers}
        try:
            with client:
                client.load_model(self.name, headers, config, files, timeout_s)
        except InferenceServerException as error:
            if "DEADLINE_EXCEEDED" in str(error.status()):
                words = f"the server did not load it in {timeout_s:g} s"
                raise ConfigFailed("hang", words) from None
            raise ConfigFailed("load", access.scrubbed(str(error.message()))) from None


if __name__ == "__main__":
    spec = ServerSpec.model_validate_json(os.environ[SPEC_VARIABLE])
    guest, began = Guest(reach(spec), sys.argv[1], spec.load_timeout_s), time.monotonic()
    while time.monotonic() < began + spec.load_timeout_s:  # a load may still be under way
        with contextlib.suppress(AutotuneError):
            guest.leave()
            break
        time.sleep(1)
