"""Controls a running Triton over HTTP, however it was started and whatever carries the requests."""

import json
import re
import time
from dataclasses import dataclass
from typing import Any

import urllib3
from google.protobuf import json_format

from autotune.hardware.meter import Meter
from autotune.load.access import OPEN, Access, tls_context
from autotune.load.client import SocketClient
from autotune.load.http import error_message
from autotune.load.kserve import grpc_wire, http_wire
from autotune.load.sequences import in_sequences
from autotune.load.transport import Address, Wire
from autotune.model import pbtxt
from autotune.model.source import Model
from autotune.records import Failure
from autotune.serving.causes import UNHEALTHY
from autotune.serving.server import Adapter, ConfigFailed, FellBack, RequestRefused, Totals

CONTROL_TIMEOUT_S = 20.0
CONNECT_TIMEOUT_S = 10.0
PHASES = ("compute_input", "compute_infer", "compute_output")
# A process that computes on a GPU has a context there, which takes well over this.
LEAST_CONTEXT_MB = 32


@dataclass(frozen=True)
class Endpoint:
    address: Address
    access: Access = OPEN

    def call(
        self,
        path: str,
        body: object = None,
        failure: Failure = "crash",
        timeout_s: float = CONTROL_TIMEOUT_S,
    ) -> bytes:
        """Send a GET, or with a body a POST. Follow no redirect, as it would carry the headers."""
        access, (host, port) = self.access, self.address
        pool = urllib3.HTTPConnectionPool(host, port)
        if access.tls:
            pool = urllib3.HTTPSConnectionPool(host, port, ssl_context=tls_context(access.tls))
        method, headers = "GET" if body is None else "POST", dict(access.headers)
        # urllib3 sends a body under the connect timeout, and a body may be a whole model.
        connect_s = timeout_s if body else min(timeout_s, CONNECT_TIMEOUT_S)
        url, limits = access.prefix + path, urllib3.Timeout(connect=connect_s, read=timeout_s)
        try:
            with pool:
                answer = pool.request(
                    method, url, json=body, headers=headers, timeout=limits, retries=False
                )
        except urllib3.exceptions.ReadTimeoutError:
            doing = "load it" if failure == "load" else "answer"
            raise ConfigFailed("hang", f"the server did not {doing} in {timeout_s:g} s") from None
        except (urllib3.exceptions.HTTPError, OSError) as error:
            words = access.scrubbed(str(error.__cause__ or error))
            raise ConfigFailed("crash", f"the server cannot be reached: {words}") from None
        if answer.status != 200:
            words = access.scrubbed(error_message(answer.data))[:4000]
            own = answer.status in (400, 500) and words
            raise ConfigFailed(failure, words if own else f"HTTP {answer.status}: {words}")
        return answer.data

    def json(self, path: str, body: object = None, timeout_s: float = CONTROL_TIMEOUT_S) -> Any:
        try:
            return json.loads(self.call(path, body, timeout_s=timeout_s))
        except ValueError:
            raise ConfigFailed("crash", f"its answer to {path} is not Triton's") from None

    def metadata(self) -> dict[str, Any]:
        """Return the server's name and version, or nothing until it answers."""
        try:
            return dict(self.json("/v2", timeout_s=2))
        except (ConfigFailed, TypeError, ValueError):
            return {}


@dataclass(frozen=True)
class Control:
    """Loads one model, and reads its config and statistics."""

    endpoint: Endpoint
    name: str
    wire: Wire
    inference: Address

    def load(self, timeout_s: float, parameters: dict[str, str] | None = None) -> None:
        body = {"parameters": parameters} if parameters else {}
        self.endpoint.call(f"/v2/repository/models/{self.name}/load", body, "load", timeout_s)

    def effective(self) -> pbtxt.ModelConfig:
        served = self.endpoint.json(f"/v2/models/{self.name}/config")
        return json_format.ParseDict(served, pbtxt.empty(), ignore_unknown_fields=True)

    def prove(self, asked: pbtxt.ModelConfig, request: bytes, timeout_s: float) -> None:
        """Check the served config and send a request, as Triton calls even a dead model ready."""
        check_effective(asked, self.effective())
        first = SocketClient(self.wire, self.inference).closed_loop([request], [1], timeout_s)
        if first.cut_short:
            raise ConfigFailed("hang", f"its first request had no answer in {timeout_s:g} s")
        if (words := first.ledger.errors.get(0)) is not None:
            died = UNHEALTHY in words or not first.ledger.refused
            raise (ConfigFailed if died else RequestRefused)("crash", words)

    def totals(self) -> Totals:
        own = self.endpoint.json(f"/v2/models/{self.name}/stats")["model_stats"][0]
        requests = own["inference_stats"]

        def compute_ms(times: dict[str, Any]) -> float:
            return sum(int(times[phase]["ns"]) for phase in PHASES) / 1e6

        batches = {
            int(batch["batch_size"]): (compute_ms(batch), int(batch["compute_infer"]["count"]))
            for batch in own["batch_stats"]
        }
        answered, queue_ms = int(requests["success"]["count"]), int(requests["queue"]["ns"]) / 1e6
        cache_hits = int(requests.get("cache_hit", {}).get("count", 0))
        return Totals(batches, answered, queue_ms, compute_ms(requests), cache_hits)


def triton_release(version: str) -> tuple[int, int] | None:
    """Return the major and minor numbers of a version such as 2.73.0dev."""
    match = re.match(r"(\d+)\.(\d+)", version)
    return (int(match[1]), int(match[2])) if match else None


def wire_for(
    protocol: str, access: Access = OPEN, model: Model | None = None, adapt: Adapter | None = None
) -> Wire:
    """Return the wire protocol for a model's requests. Streams go by gRPC, as HTTP has none."""
    streaming = model is not None and model.decoupled
    wire = grpc_wire(access, streaming) if streaming or protocol == "grpc" else http_wire(access)
    if model and model.stateful:
        controls = (c for b in model.sequencers for each in b.control_input for c in each.control)
        wire = in_sequences(wire, any(pbtxt.is_text(control) for control in controls))
    return adapt(wire) if adapt else wire


def check_effective(asked: pbtxt.ModelConfig, effective: pbtxt.ModelConfig) -> None:
    """Raise ConfigFailed if Triton has silently changed a knob of the config that it was given."""

    def knobs(config: pbtxt.ModelConfig) -> dict[str, object]:
        batcher, groups = config.dynamic_batching, config.instance_group
        return {
            "backend": config.backend,
            "max_batch_size": config.max_batch_size,
            "dynamic_batching": config.HasField("dynamic_batching") and config.max_batch_size > 1,
            "sequence_batching": config.HasField("sequence_batching"),
            "queue_delay_us": pbtxt.delayed(config).max_queue_delay_microseconds,
            "response_cache": config.response_cache.enable,
            "max_queue_size": batcher.default_queue_policy.max_queue_size,
            "queue_timeout_us": batcher.default_queue_policy.default_timeout_microseconds,
            "cuda_graphs": config.optimization.cuda.graphs,
            "the kind of instance": sorted({pbtxt.Group.Kind.Name(g.kind) for g in groups}),
            "instance_count": sum(group.count * max(1, len(group.gpus)) for group in groups),
            **{f"parameter {k}": config.parameters[k].string_value for k in asked.parameters},
        }

    served = knobs(effective)
    for knob, value in knobs(asked).items():
        if served[knob] != value:
            raise ConfigFailed("load", f"the server set {knob} to {served[knob]}, not {value}")


def check_holds_gpu(meter: Meter, before_mb: float, patience_s: float = 0) -> None:
    """Raise FellBack unless the server takes memory on its GPU. Triton needs this only for Python
    code, which may ignore KIND_GPU; a native backend would fail to load."""
    deadline = time.monotonic() + patience_s
    while (held := meter.held_mb()) is not None and held < before_mb + LEAST_CONTEXT_MB:
        if time.monotonic() >= deadline:
            raise FellBack("load", "it was to run on the GPU, and put nothing there")
        time.sleep(0.25)
