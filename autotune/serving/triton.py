"""Controls a running Triton through tritonclient, however it was started."""

from collections.abc import Callable
from http.client import HTTPException
from typing import Any

from google.protobuf import json_format
from tritonclient import http
from tritonclient.utils import InferenceServerException

from autotune.load.generator import closed_loop
from autotune.load.transport import Address, Ledger, Wire
from autotune.model import pbtxt
from autotune.serving.server import ConfigFailed, RequestRefused
from autotune.study.words import Failure

CONTROL_TIMEOUT_S = 20.0
PHASES = ("compute_input", "compute_infer", "compute_output")


class Control:
    """Control goes over HTTP, whichever protocol carries the requests."""

    def __init__(self, address: Address, name: str, wire: Wire, inference: Address) -> None:
        self.address, self.name, self._wire, self.inference = address, name, wire, inference

    def server_id(self) -> str | None:
        """None until the server answers."""
        try:
            return str(self._call(lambda client: client.get_server_metadata(), timeout_s=2)["name"])
        except (ConfigFailed, KeyError, ValueError):
            return None

    def load(self, config_pbtxt: str, request: bytes, timeout_s: float) -> None:
        self._call(lambda client: client.load_model(self.name), "load", timeout_s)
        effective = self._call(lambda client: client.get_model_config(self.name), "load")
        check_effective(
            pbtxt.parse(config_pbtxt),
            json_format.ParseDict(effective, pbtxt.empty(), ignore_unknown_fields=True),
        )
        # Triton goes on calling a model ready after its process has died, so ask the model.
        ledger = Ledger([0.0])
        transport = self._wire.connect(self.inference, ledger, 1)
        first = closed_loop(transport, [request], [1], timeout_s)
        if first.cut_short:
            raise ConfigFailed("hang", f"its first request had no answer in {timeout_s:g} s")
        if ledger.errors:
            words = ledger.errors[0]
            died = "not healthy" in words or not ledger.refused
            raise (ConfigFailed if died else RequestRefused)("crash", words)

    def batch_totals(self) -> dict[int, tuple[float, int]]:
        answer = self._call(lambda client: client.get_inference_statistics(self.name))
        return {
            int(batch["batch_size"]): (
                sum(int(batch[phase]["ns"]) for phase in PHASES) / 1e6,
                int(batch["compute_infer"]["count"]),
            )
            for batch in answer["model_stats"][0]["batch_stats"]
        }

    def _call(
        self,
        call: Callable[[Any], Any],
        failure: Failure = "crash",
        timeout_s: float = CONTROL_TIMEOUT_S,
    ) -> Any:
        host, port = self.address
        try:
            with http.InferenceServerClient(f"{host}:{port}", network_timeout=timeout_s) as client:
                return call(client)
        except InferenceServerException as error:
            raise ConfigFailed(failure, error.message()) from None
        except TimeoutError:
            doing = "load it" if failure == "load" else "answer"
            raise ConfigFailed("hang", f"the server did not {doing} in {timeout_s:g} s") from None
        except (OSError, HTTPException) as error:
            raise ConfigFailed("crash", f"the server went away: {error}") from None


def check_effective(asked: pbtxt.ModelConfig, effective: pbtxt.ModelConfig) -> None:
    """Triton completes and overrides configs silently, and a figure must be of the one named."""

    def knobs(config: pbtxt.ModelConfig) -> dict[str, object]:
        return {
            "backend": config.backend,
            "max_batch_size": config.max_batch_size,
            "dynamic_batching": config.HasField("dynamic_batching"),
            "queue_delay_us": config.dynamic_batching.max_queue_delay_microseconds,
            "instance_count": pbtxt.instance_count(config),
            "GPU instances": any(g.kind == g.KIND_GPU for g in config.instance_group),
            **{f"parameter {k}": config.parameters[k].string_value for k in asked.parameters},
        }

    served = knobs(effective)
    for knob, value in knobs(asked).items():
        if served[knob] != value:
            raise ConfigFailed("load", f"the server set {knob} to {served[knob]}, not {value}")
