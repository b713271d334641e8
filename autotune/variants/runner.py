"""Serves an ONNX, OpenVINO or PyTorch model in Triton's Python backend.

This file is exported as model.py, so it imports nothing from autotune. It reads these parameters
of config.pbtxt: runner_backend, runner_precision, runner_threads and runner_pads. A KIND_GPU
instance runs on its GPU or fails to load, and there it takes ONNX Runtime's providers from the
`optimization` block.
"""

import json
import os
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Instance:
    folder: Path
    precision: str
    threads: int  # 0 leaves it to the library
    gpu: int | None
    config: dict[str, Any]

    def names(self, side: str) -> list[str]:
        return [tensor["name"] for tensor in self.config[side]]


def gpu_providers(config: dict[str, Any], gpu: int) -> list[tuple[str, dict[str, Any]]]:
    """As Triton's own ONNX Runtime backend reads the config."""
    accelerators = config.get("optimization", {}).get("execution_accelerators", {})
    asked: dict[str, dict[str, Any]] = {
        entry["name"]: dict(entry.get("parameters", {}), device_id=gpu)
        for entry in accelerators.get("gpu_execution_accelerator", ())
    }
    providers = [("CUDAExecutionProvider", asked.get("cuda", {"device_id": gpu}))]
    if options := asked.get("tensorrt"):
        if (mode := options.pop("precision_mode", "FP32")) != "FP32":
            options[f"trt_{mode.lower()}_enable"] = "True"
        if size := options.pop("max_workspace_size_bytes", None):
            options["trt_max_workspace_size"] = size
        providers.insert(0, ("TensorrtExecutionProvider", options))
    return providers


def onnxruntime_session(
    folder: Path, threads: int, optimized: Path | None = None, providers: Any = None
) -> Any:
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
    if providers and hasattr(onnxruntime, "preload_dlls"):
        onnxruntime.preload_dlls()  # CUDA and cuDNN, where pip has installed them
    providers = providers or [("CPUExecutionProvider", {})]
    session = onnxruntime.InferenceSession(str(folder / "model.onnx"), options, providers=providers)
    # It takes the CPU for a provider that does not load, and again for one that fails a request.
    if missing := [name for name, _ in providers if name not in session.get_providers()]:
        raise RuntimeError(f"ONNX Runtime fell back from {missing[0]}, which it cannot load")
    session.disable_fallback()
    return session


def load_onnxruntime(instance: Instance) -> Engine:
    providers = None if instance.gpu is None else gpu_providers(instance.config, instance.gpu)
    session = onnxruntime_session(instance.folder, instance.threads, providers=providers)
    outputs = instance.names("output")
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


def load_openvino(instance: Instance) -> Engine:
    if instance.gpu is not None:
        raise RuntimeError("OpenVINO would fall back to the CPU")
    model = openvino_model(instance.folder, instance.precision, instance.threads)
    request, ports = model.create_infer_request(), list(map(model.output, instance.names("output")))

    def infer(inputs: Arrays) -> list[Array]:
        results = request.infer(inputs, share_inputs=False)
        return [results[port] for port in ports]

    return infer


def _position(name: str, otherwise: int) -> int:
    """Triton numbers a PyTorch model's tensors in their names, as in INPUT__0."""
    _, mark, number = name.rpartition("__")
    return int(number) if mark and number.isdecimal() else otherwise


def pytorch_module(folder: Path, device: Any) -> tuple[Any, list[str]]:
    """The model, and the names of its arguments where it tells them."""
    import torch

    if (folder / "model.pt").exists():
        script = torch.jit.load(str(folder / "model.pt"), map_location=device)
        return script.eval(), [a.name for a in script.forward.schema.arguments[1:]]
    path = str(folder / "model.pt2")
    with zipfile.ZipFile(path) as archive:
        compiled = any("aotinductor/" in name for name in archive.namelist())
    if compiled:  # its device and its precision are built in
        package = torch._inductor.aoti_load_package(path)
        built_for = package.get_metadata().get("AOTI_DEVICE_KEY", device.type)
        if built_for != device.type:
            raise RuntimeError(f"it was compiled for {built_for}, and is to run on {device.type}")
        return package, []
    from torch.export.passes import move_to_device_pass

    program = move_to_device_pass(torch.export.load(path), device)
    return program.module(), list(program.graph_signature.user_inputs)


def load_pytorch(instance: Instance) -> Engine:
    import torch

    if instance.gpu is not None and not torch.cuda.is_available():
        raise RuntimeError("PyTorch cannot use the GPU, and would fall back to the CPU")
    if instance.threads:
        torch.set_num_threads(instance.threads)
    if instance.precision == "tf32":  # convolutions have it by default
        torch.backends.cuda.matmul.allow_tf32 = True
    device = torch.device("cpu" if instance.gpu is None else f"cuda:{instance.gpu}")
    dtype = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(instance.precision)
    module, arguments = pytorch_module(instance.folder, device)
    if dtype:
        module.to(dtype)
    inputs = instance.names("input")
    if arguments[: len(inputs)] and set(arguments[: len(inputs)]) == set(inputs):
        order = arguments[: len(inputs)]
    else:
        order = sorted(inputs, key=lambda name: _position(name, inputs.index(name)))
    floats = {"TYPE_FP16": torch.float16, "TYPE_FP32": torch.float32, "TYPE_FP64": torch.float64}
    outputs = [(o["name"], floats.get(o["data_type"])) for o in instance.config["output"]]

    def infer(feed: Arrays) -> list[Array]:
        tensors = (torch.tensor(feed[name], device=device) for name in order)
        with torch.inference_mode():
            results = module(
                *(t.to(dtype) if dtype and t.is_floating_point() else t for t in tensors)
            )
        if isinstance(results, torch.Tensor):
            results = [results]
        by_name = isinstance(results, dict)
        return [
            results[name if by_name else _position(name, index)].to("cpu", kind).numpy()
            for index, (name, kind) in enumerate(outputs)
        ]

    return infer


ENGINES = {"onnxruntime": load_onnxruntime, "openvino": load_openvino, "pytorch": load_pytorch}


def _padded(parts: list[Array]) -> Array:
    """With zeros at the end of each sequence, which in a mask hide what they stand beside."""
    shape = (sum(map(len, parts)), max(part.shape[1] for part in parts), *parts[0].shape[2:])
    batch, start = np.zeros(shape, parts[0].dtype), 0
    for part in parts:
        batch[start : start + len(part), : part.shape[1]] = part
        start += len(part)
    return batch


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
        pads = setting.get("runner_pads") == "true"
        self.padded = [t["name"] for t in config["input"] if pads and t.get("allow_ragged_batch")]
        self.following: dict[str, list[tuple[int, int]]] = {}
        instance = Instance(
            Path(args["model_repository"]) / args["model_version"],
            setting["runner_precision"],
            int(setting["runner_threads"]),
            int(args["model_instance_device_id"]) if args["model_instance_kind"] == "GPU" else None,
            config,
        )
        self.outputs = instance.names("output")
        self.engine = ENGINES[setting["runner_backend"]](instance)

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
        def joined(name: str) -> Array:
            parts = [feed[name] for feed in feeds]
            return _padded(parts) if name in self.padded else np.concatenate(parts)

        batch = {name: joined(name) for name in feeds[0]}
        outputs = self.engine(batch)
        answers, start = [], 0
        for feed in feeds:
            end = start + len(next(iter(feed.values())))
            answers.append([output[start:end] for output in outputs])
            start = end
        for name, output in zip(self.outputs, outputs, strict=True):
            if len(output) != start:
                raise RuntimeError(f"'{name}' has {len(output)} rows for a batch of {start}")
        for name in self.padded:
            for index, axis in self._following(name, feeds, outputs):
                for feed, answer in zip(feeds, answers, strict=True):
                    answer[index] = answer[index].take(range(feed[name].shape[1]), axis)
        return answers

    def _following(
        self, name: str, feeds: list[Arrays], outputs: list[Array]
    ) -> list[tuple[int, int]]:
        """Each output and axis that is as long as this input. An equal size may be chance, so this
        is learnt once, from the shortest request alone."""
        lengths = [feed[name].shape[1] for feed in feeds]
        if name not in self.following and min(lengths) < max(lengths):
            alone = self.engine(feeds[lengths.index(min(lengths))])
            self.following[name] = [
                (index, axis)
                for index, (own, merged) in enumerate(zip(alone, outputs, strict=True))
                for axis in range(1, merged.ndim)
                if (own.shape[axis], merged.shape[axis]) == (min(lengths), max(lengths))
            ]
        return self.following.get(name, [])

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
