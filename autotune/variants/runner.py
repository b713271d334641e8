"""Serves an ONNX, OpenVINO or PyTorch model in Triton's Python backend.

This file is exported as model.py, so it imports nothing from autotune. It reads these parameters
of config.pbtxt: those that begin with runner_. A KIND_GPU instance runs on its GPU or fails to
load. There it takes ONNX Runtime's providers from the `optimization` block, and their options as
Triton's own backend does; and for PyTorch, whether to replay CUDA graphs.
"""

import json
import os
import re
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

# Both libraries report usage unless these are set before they are imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

# Triton 2.51 was built against numpy 1. Under numpy 2 its as_numpy() and Tensor() silently give
# wrong data while DLPack works; under numpy 1 Tensor.from_dlpack() crashes.
USE_DLPACK = int(np.__version__.split(".")[0]) >= 2

FREED_AXIS = "freed_length"  # a length that the graph had fixed, and the build made free
SHORTEST_BUCKET = 16

Array = np.ndarray[Any, Any]
Arrays = dict[str, Array]
Engine = Callable[[Arrays], list[Array]]
# Triton takes these options of the CUDA provider from `parameters` alone, some of them by number.
CUDA_PARAMETERS = {
    "arena_extend_strategy": ("kNextPowerOfTwo", "kSameAsRequested"),
    "cudnn_conv_algo_search": ("EXHAUSTIVE", "HEURISTIC", "DEFAULT"),
    "do_copy_in_default_stream": (),
    "gpu_mem_limit": (),
}


@dataclass(frozen=True)
class Instance:
    folder: Path
    precision: str
    threads: int  # 0 leaves it to the library
    gpu: int | None
    config: dict[str, Any]

    def names(self, side: str) -> list[str]:
        return [tensor["name"] for tensor in self.config[side]]

    def setting(self, name: str) -> str:
        return str(
            self.config.get("parameters", {}).get(f"runner_{name}", {}).get("string_value", "")
        )


def gpu_providers(config: dict[str, Any], gpu: int) -> list[tuple[str, dict[str, Any]]]:
    """As Triton's own ONNX Runtime backend reads the config."""
    accelerators = config.get("optimization", {}).get("execution_accelerators", {})
    asked: dict[str, dict[str, Any]] = {
        entry["name"]: dict(entry.get("parameters", {}), device_id=gpu)
        for entry in accelerators.get("gpu_execution_accelerator", ())
    }
    cuda = asked.get("cuda", {"device_id": gpu})
    for name, choices in CUDA_PARAMETERS.items():
        cuda.pop(name, None)
        if value := config.get("parameters", {}).get(name, {}).get("string_value"):
            if choices and value not in map(str, range(len(choices))):
                raise RuntimeError(f"{name} is {value}, and must be 0 to {len(choices) - 1}")
            cuda[name] = choices[int(value)] if choices else value
    providers = [("CUDAExecutionProvider", cuda)]
    if options := asked.get("tensorrt"):
        if (mode := options.pop("precision_mode", "FP32")) != "FP32":
            options[f"trt_{mode.lower()}_enable"] = "True"
        if size := options.pop("max_workspace_size_bytes", None):
            options["trt_max_workspace_size"] = size
        providers.insert(0, ("TensorrtExecutionProvider", options))
    return providers


def onnxruntime_session(
    folder: Path,
    threads: int,
    optimized: Path | None = None,
    providers: Any = None,
    length: int = 0,
) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    # A spinning thread takes its core from the other instances and from the server itself.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if length:  # it optimizes further for a length that it knows
        options.add_free_dimension_override_by_name(FREED_AXIS, length)
    if optimized:
        options.optimized_model_filepath = str(optimized)
        options.add_session_config_entry(
            "session.optimized_model_external_initializers_file_name", "optimized.data"
        )
    if providers and hasattr(onnxruntime, "preload_dlls"):
        onnxruntime.preload_dlls()  # CUDA and cuDNN, where pip has installed them
    providers = providers or [("CPUExecutionProvider", {})]
    # It refuses weights beside it that are links. And Triton's Python reads paths as ASCII.
    path = os.fsencode((folder / "model.onnx").resolve()).decode()
    session = onnxruntime.InferenceSession(path, options, providers=providers)
    # It takes the CPU for a provider that does not load, and again for one that fails a request.
    if missing := [name for name, _ in providers if name not in session.get_providers()]:
        raise RuntimeError(f"ONNX Runtime fell back from {missing[0]}, which it cannot load")
    session.disable_fallback()
    return session


def load_onnxruntime(instance: Instance) -> Engine:
    providers = None if instance.gpu is None else gpu_providers(instance.config, instance.gpu)
    length = int(instance.setting("length") or 0)
    session = onnxruntime_session(instance.folder, instance.threads, None, providers, length)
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
    without_axes = {n for p in model.inputs if p.partial_shape.rank == 0 for n in p.names}

    def infer(inputs: Arrays) -> list[Array]:
        scalars = {n: a.reshape(()) for n, a in inputs.items() if n in without_axes}
        results = request.infer(inputs | scalars, share_inputs=False)
        return [results[port] for port in ports]

    return infer


def _positions(names: list[str]) -> list[int]:
    """Number a PyTorch model's tensors as Triton does: by their names if all are like INPUT__0,
    and otherwise in the config's order."""
    numbers = [name.rpartition("__")[2] if "__" in name else "" for name in names]
    return list(map(int, numbers) if all(map(str.isdecimal, numbers)) else range(len(names)))


def _leaves(value: Any, path: str) -> dict[str, Any]:
    """Flatten tuples, lists and dictionaries, under names such as RESULT[scores][0]."""
    if not isinstance(value, dict | list | tuple):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {n: leaf for key, inner in items for n, leaf in _leaves(inner, f"{path}[{key}]").items()}


def _ordered(inputs: list[str], *namings: list[str]) -> list[str]:
    """Put the inputs in the order of the first naming that they follow, or else by position."""
    for names in namings:
        if set(names[: len(inputs)]) == set(inputs):
            return names[: len(inputs)]
    return [name for _, name in sorted(zip(_positions(inputs), inputs, strict=True))]


def _script(path: Path, device: Any, dtype: Any, inputs: list[str]) -> Callable[[Arrays], Any]:
    """Load TorchScript, as a function of its tensors by their names in the config."""
    import torch

    module = torch.jit.load(str(path), map_location=device).eval()
    if dtype:
        module.to(dtype)
    arguments = module.forward.schema.arguments[1:]
    if len(arguments) == 1 and isinstance(arguments[0].type, torch.DictType):
        return lambda tensors: module(tensors)
    order = _ordered(inputs, [argument.name for argument in arguments])
    return lambda tensors: module(*(tensors[name] for name in order))


def check_shapes(given: dict[str, Any], compiled: list[list[Any]]) -> None:
    """Refuse shapes that a package was not compiled for, since it would read the wrong memory.
    Each axis there is a name, which like axes share, with its least and its greatest size."""
    sizes: dict[str, int] = {}
    for (name, shape), axes in zip(given.items(), compiled, strict=False):
        for size, (axis, least, most) in zip(shape, axes, strict=True):
            if not least <= size <= (most or size) or sizes.setdefault(axis, size) != size:
                raise RuntimeError(f"it was not compiled for '{name}' of the shape {list(shape)}")


def _program(
    path: Path, device: Any, dtype: Any, inputs: list[str], captures: bool
) -> Callable[[Arrays], Any]:
    """Load a .pt2 archive, as a function of its tensors by their names in the config."""
    import torch
    from torch.export.passes import move_to_device_pass
    from torch.utils import _pytree as pytree

    with zipfile.ZipFile(path) as archive:
        compiled = any("aotinductor/" in name for name in archive.namelist())
    if compiled:  # its device and its precision are built in
        on_another = {"device_index": device.index} if device.index else {}
        module = torch._inductor.aoti_load_package(
            str(path), run_single_threaded=captures, **on_another
        )
        shapes = json.loads(module.get_metadata().get("shapes", "[]"))
        arguments = json.loads(module.get_metadata().get("inputs", "[]"))
        built_for = module.get_metadata().get("AOTI_DEVICE_KEY", device.type)
        if built_for != device.type:
            raise RuntimeError(f"it was compiled for {built_for}, and is to run on {device.type}")
        layout = pytree.treespec_loads(module.loader.get_call_spec()[0])
    else:
        program = move_to_device_pass(torch.export.load(str(path)), device)
        module, arguments = program.module(), list(program.graph_signature.user_inputs)
        layout, shapes = program.call_spec.in_spec, []
        if dtype:
            module.to(dtype)
    args, kwargs = pytree.tree_unflatten(list(range(layout.num_leaves)), layout)
    order = _ordered(inputs, arguments, list(_leaves(args, "ARGS") | _leaves(kwargs, "KWARGS")))

    def call(tensors: Arrays) -> Any:
        check_shapes({name: tensors[name].shape for name in order}, shapes)
        args, kwargs = pytree.tree_unflatten([tensors[name] for name in order], layout)
        return module(*args, **kwargs)

    return call


def _picked(results: Any, outputs: list[str]) -> list[Any]:
    """Find each output among a model's results: by its key, by its path, or by its position."""
    leaves = _leaves(results, "RESULT")
    known = leaves | (results if isinstance(results, dict) else {})
    if all(name in known for name in outputs):
        return [known[name] for name in outputs]
    # A dictionary's order is not one that the config's may be trusted to follow.
    if isinstance(results, dict) and not all(re.search(r"__\d+$", name) for name in outputs):
        raise RuntimeError(f"the model's outputs are {list(results)}, and the config's {outputs}")
    tensors = list(leaves.values())
    return [tensors[position] for position in _positions(outputs)]


def _captured(work: Callable[[], list[Any]], pool: Any) -> Callable[[], list[Any]]:
    """Record some work as a CUDA graph. Return what replays it, and gives its results."""
    import torch

    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # first calls allocate and choose kernels, which no graph may
        for _ in range(3):
            work()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool):
        results = work()

    def replay() -> list[Any]:
        graph.replay()
        return results

    return replay


def _buckets(least: int, most: int) -> list[int]:
    return sorted({min(most, least << power) for power in range(most.bit_length() + 1)})


def bucketed(
    run: Engine,
    instance: Instance,
    on_device: Callable[[Array], Any],
    capture: Callable[[Callable[[], list[Any]]], Callable[[], list[Any]]],
) -> Engine:
    """Capture a model now, at batch sizes and lengths that double. Return what pads a batch to the
    next of those and replays it; or runs it as usual, if it is longer than any."""
    mask, longest = instance.setting("mask"), int(instance.setting("longest") or 0)
    sizes = _buckets(1, instance.config["max_batch_size"])
    lengths, replays = _buckets(SHORTEST_BUCKET, longest), {}
    for rows in reversed(sizes):  # the largest first, so that the others fit in its memory
        for length in reversed(lengths):
            slots = {}
            for tensor in instance.config["input"]:
                dims = list(map(int, (tensor.get("reshape") or {"shape": tensor["dims"]})["shape"]))
                dims[:1] = [length if mask and n in (-1, longest) else n for n in dims[:1]]
                kind = tensor["data_type"].removeprefix("TYPE_").lower().replace("fp", "float")
                slots[tensor["name"]] = on_device(np.ones((rows, *dims), kind))
            replays[rows, length] = slots, capture(partial(run, slots))

    def replayed(tensors: Arrays) -> list[Any]:
        rows, length = len(next(iter(tensors.values()))), tensors[mask].shape[1] if mask else 0
        if length > longest:
            return run(tensors)
        slots, replay = replays[
            min(n for n in sizes if n >= rows), min(n for n in lengths if n >= length)
        ]
        for name, tensor in tensors.items():
            slots[name][:rows] = 0
            slots[name][tuple(map(slice, tensor.shape))] = tensor
        return [result[:rows] for result in replay()]

    return replayed


def load_pytorch(instance: Instance) -> Engine:
    import torch

    if instance.gpu is not None and not torch.cuda.is_available():
        raise RuntimeError("PyTorch cannot use the GPU, and would fall back to the CPU")
    if instance.threads:
        torch.set_num_threads(instance.threads)
    if instance.precision in ("fp32", "tf32"):  # by default only convolutions have tf32
        allowed = instance.precision == "tf32"
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = allowed
    device = torch.device("cpu" if instance.gpu is None else f"cuda:{instance.gpu}")
    dtype = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(instance.precision)
    script, inputs = instance.folder / "model.pt", instance.names("input")
    asked = instance.config.get("optimization", {}).get("cuda", {}).get("graphs", False)
    captures = asked and instance.gpu is not None
    if script.exists():
        call = _script(script, device, dtype, inputs)
    else:
        call = _program(instance.folder / "model.pt2", device, dtype, inputs, captures)
    floats = {"TYPE_FP16": torch.float16, "TYPE_FP32": torch.float32, "TYPE_FP64": torch.float64}
    outputs = instance.names("output")
    kinds = [floats.get(output["data_type"]) for output in instance.config["output"]]

    def on_device(array: Array) -> Any:
        tensor = torch.tensor(array, device=device)
        return tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor

    def eagerly(tensors: Arrays) -> list[Any]:
        return _picked(call(tensors), outputs)

    run: Engine = eagerly
    if captures:
        with torch.inference_mode(), torch.cuda.device(device):
            capture = partial(_captured, pool=torch.cuda.graph_pool_handle())
            run = bucketed(eagerly, instance, on_device, capture)

    def infer(feed: Arrays) -> list[Array]:
        with torch.inference_mode():
            results: list[Any] = run({name: on_device(feed[name]) for name in inputs})
        return [result.to("cpu", kind).numpy() for result, kind in zip(results, kinds, strict=True)]

    return infer


ENGINES = {"onnxruntime": load_onnxruntime, "openvino": load_openvino, "pytorch": load_pytorch}


def trimmed(engine: Engine, mask: str, inputs: list[dict[str, Any]]) -> Engine:
    """Return an engine that first cuts off the places that the mask hides in every row. Of the
    config's `inputs`, only those are cut whose length is declared as the mask's is."""
    lengths = {tensor["name"]: list(map(int, tensor["dims"][:1])) for tensor in inputs}
    sequences = {name for name, own in lengths.items() if own == lengths[mask]}

    def infer(feed: Arrays) -> list[Array]:
        length, shown = feed[mask].shape[1], np.flatnonzero(feed[mask].any(axis=0))
        end = int(shown[-1]) + 1 if len(shown) else length
        alike = (n for n in sequences & feed.keys() if feed[n].shape[1:2] == (length,))
        cut = {name: feed[name][:, :end].copy() for name in alike}
        return engine(feed | cut)

    return infer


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
        if instance.setting("trims") == "true":
            self.engine = trimmed(self.engine, instance.setting("mask"), config["input"])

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
        # This runs for each request, and numpy.require would take most of its time.
        plain = (
            a if a.ndim and a.flags.carray else np.array(a, order="C", ndmin=1) for a in outputs
        )
        return self.triton.InferenceResponse(output_tensors=list(map(make, self.outputs, plain)))
