"""Serves an ONNX or OpenVINO model in Triton's Python backend.

This file is exported as model.py, so it imports nothing from autotune. It reads three parameters
of config.pbtxt: runner_backend, runner_precision and runner_threads.
"""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

# Both libraries report usage unless these are set before they are imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

# Triton 2.51 was built against numpy 1. Under numpy 2 its as_numpy() and Tensor() silently give
# wrong data while DLPack works; under numpy 1 Tensor.from_dlpack() crashes.
USE_DLPACK = int(np.__version__.split(".")[0]) >= 2

Array = np.ndarray[Any, Any]
Arrays = dict[str, Array]
Engine = Callable[[Arrays], list[Array]]


def onnxruntime_session(folder: Path, threads: int, optimized: Path | None = None) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    # A spinning thread takes its core from the other instances and from the server itself.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if optimized:
        options.optimized_model_filepath = str(optimized)
        options.add_session_config_entry(
            "session.optimized_model_external_initializers_file_name", "optimized.data"
        )
    path = str(folder / "model.onnx")
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def load_onnxruntime(folder: Path, precision: str, threads: int, outputs: list[str]) -> Engine:
    session = onnxruntime_session(folder, threads)
    return lambda inputs: list(session.run(outputs, inputs))


def openvino_model(folder: Path, precision: str, threads: int) -> Any:
    import openvino

    core = openvino.Core()
    # OpenVINO swaps precisions without a word: bf16 for fp32 or fp16, and fp32 for either.
    if precision.upper() not in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        raise RuntimeError(f"this CPU does not compute in {precision}")
    settings = {
        "INFERENCE_PRECISION_HINT": {"bf16": "bf16", "fp16": "f16"}.get(precision, "f32"),
        "INFERENCE_NUM_THREADS": threads,
        "NUM_STREAMS": "1",
        "ENABLE_CPU_PINNING": False,  # or every instance takes the same cores
    }
    return core.compile_model(str(folder / "model.xml"), "CPU", settings)


def load_openvino(folder: Path, precision: str, threads: int, outputs: list[str]) -> Engine:
    model = openvino_model(folder, precision, threads)
    request, ports = model.create_infer_request(), [model.output(name) for name in outputs]

    def infer(inputs: Arrays) -> list[Array]:
        results = request.infer(inputs, share_inputs=False)
        return [results[port] for port in ports]

    return infer


ENGINES = {"onnxruntime": load_onnxruntime, "openvino": load_openvino}


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        import triton_python_backend_utils

        self.triton = triton_python_backend_utils
        config = json.loads(args["model_config"])
        setting = {key: value["string_value"] for key, value in config["parameters"].items()}
        tensors = config["input"] + config["output"]
        if USE_DLPACK and any(tensor["data_type"] == "TYPE_STRING" for tensor in tensors):
            raise RuntimeError("string tensors need numpy 1 in this Triton")
        self.merges = config["max_batch_size"] > 0
        self.outputs = [tensor["name"] for tensor in config["output"]]
        self.engine = ENGINES[setting["runner_backend"]](
            Path(args["model_repository"]) / args["model_version"],
            setting["runner_precision"],
            int(setting["runner_threads"]),
            self.outputs,
        )

    def execute(self, requests: list[Any]) -> list[Any]:
        feeds = [{t.name(): self._array(t) for t in request.inputs()} for request in requests]
        if self.merges and len(feeds) > 1:
            try:
                return [self._response(outputs) for outputs in self._merged(feeds)]
            except Exception as error:
                # One client's bad request must not fail its batch-mates. But when each is fine
                # alone, batching itself is broken, and that must not pass for slowness.
                alone = [self._alone(feed) for feed in feeds]
                if not any(response.has_error() for response in alone):
                    raise error
                return alone
        return [self._alone(feed) for feed in feeds]

    def _alone(self, feed: Arrays) -> Any:
        try:
            return self._response(self.engine(feed))
        except Exception as error:
            return self.triton.InferenceResponse(error=self.triton.TritonError(str(error)))

    def _merged(self, feeds: list[Arrays]) -> list[list[Array]]:
        outputs = self.engine({name: np.concatenate([f[name] for f in feeds]) for name in feeds[0]})
        answers, start = [], 0
        for feed in feeds:
            end = start + len(next(iter(feed.values())))
            answers.append([output[start:end] for output in outputs])
            start = end
        for name, output in zip(self.outputs, outputs, strict=True):
            if len(output) != start:
                raise RuntimeError(f"'{name}' has {len(output)} rows for a batch of {start}")
        return answers

    def _array(self, tensor: Any) -> Array:
        array: Array = np.from_dlpack(tensor) if USE_DLPACK else tensor.as_numpy()
        if array.dtype == object:
            return np.array([item.decode() for item in array.flat], object).reshape(array.shape)
        return array

    def _response(self, outputs: list[Array]) -> Any:
        make = self.triton.Tensor.from_dlpack if USE_DLPACK else self.triton.Tensor
        tensors = [
            make(name, np.require(output, requirements=("C", "W")))
            for name, output in zip(self.outputs, outputs, strict=True)
        ]
        return self.triton.InferenceResponse(output_tensors=tensors)
