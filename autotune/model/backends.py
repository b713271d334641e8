"""How a config.pbtxt names a variant: its backend, and its provider and precision there."""

from collections.abc import Mapping
from typing import Any

from autotune.model import pbtxt
from autotune.model.pbtxt import ModelConfig
from autotune.records.config import Variant

# For the bounds "min", "opt" and "max", the shape of each input that has a dynamic axis.
Profile = Mapping[str, Mapping[str, tuple[int, ...]]]
BY_PLATFORM = {
    "onnxruntime_onnx": "onnxruntime",
    "tensorrt_plan": "tensorrt",
    "pytorch_libtorch": "pytorch",
    "torch_aoti": "pytorch",
    "tensorflow_savedmodel": "tensorflow",
    "tensorflow_graphdef": "tensorflow",
}
BY_SUFFIX = {
    ".onnx": "onnxruntime",
    ".plan": "tensorrt",
    ".engine": "tensorrt",
    ".pt": "pytorch",
    ".pt2": "pytorch",
    ".xml": "openvino",
    ".savedmodel": "tensorflow",
    ".py": "python",
}
UNCAST = "as_saved"
RUNNER_PARAMETERS = ("runner_backend", "runner_precision", "runner_threads")
# Triton takes these options of the CUDA provider from `parameters`, or else from its own defaults.
CUDA_PARAMETERS = (
    "arena_extend_strategy",
    "cudnn_conv_algo_search",
    "do_copy_in_default_stream",
    "gpu_mem_limit",
)


def named_backend(config: ModelConfig) -> str:
    return str(config.backend or BY_PLATFORM.get(config.platform, ""))


def accelerator(config: ModelConfig, name: str) -> dict[str, str] | None:
    """The parameters of one of ONNX Runtime's GPU providers, if the config asks for it."""
    asked = config.optimization.execution_accelerators.gpu_execution_accelerator
    return next((dict(entry.parameters) for entry in asked if entry.name == name), None)


def overwritten_cuda_options(config: ModelConfig) -> list[str]:
    """List the options of the config's cuda accelerator that have no effect there."""
    return [name for name in CUDA_PARAMETERS if name in (accelerator(config, "cuda") or {})]


def served_as(
    given: ModelConfig, variant: Variant, as_given: bool = False, profile: Profile | None = None
) -> ModelConfig:
    config = pbtxt.copy(given)
    if not as_given:
        _set_provider(config, given, variant, profile or {})
    if variant.runtime == "runner":
        _name(config, "python")
        config.parameters["runner_backend"].string_value = variant.backend
        uncast = as_given and variant.backend == "pytorch"
        config.parameters["runner_precision"].string_value = UNCAST if uncast else variant.precision
    elif variant.backend not in (given.backend, "ensemble"):
        _name_native(config, variant, "model.onnx")
    return config


def without_runner(measured: ModelConfig, variant: Variant, file: str) -> ModelConfig:
    """For the native backend, less what the runner ignored and that backend would not."""
    config = pbtxt.copy(measured)
    for name in RUNNER_PARAMETERS:
        del config.parameters[name]
    if config.HasField("optimization"):
        config.optimization.ClearField("graph")
        if not variant.on_gpu:
            config.optimization.ClearField("execution_accelerators")
    _name_native(config, variant, file)
    return config


def shapes_text(shapes: Mapping[str, tuple[int, ...]]) -> str:
    return ",".join(f"{name}:{'x'.join(map(str, shape))}" for name, shape in shapes.items())


def _name(config: ModelConfig, backend: str) -> None:
    for field in ("platform", "runtime", "default_model_filename", "cc_model_filenames"):
        config.ClearField(field)
    config.backend = backend


def _name_native(config: ModelConfig, variant: Variant, file: str) -> None:
    _name(config, variant.backend)
    if file == "model.pt2":
        config.platform = "torch_aoti"
    if variant.backend == "openvino":
        if file != "model.xml":
            config.default_model_filename = file
        if variant.precision == "bf16":
            config.parameters["HINT_BF16"].string_value = "YES"  # NO would fail the load


def _set_provider(
    config: ModelConfig, given: ModelConfig, variant: Variant, profile: Profile
) -> None:
    if config.HasField("optimization"):
        config.optimization.ClearField("execution_accelerators")
    if not variant.provider:
        return
    options: dict[str, Any] = accelerator(given, variant.provider) or {}
    if variant.provider == "cuda":
        options.pop("use_tf32", None)
        if variant.precision == "fp32":
            options["use_tf32"] = "0"
        if not options:  # it is the default provider, and an older Triton refuses its name
            return
    else:
        # The precision is in the graph as well, which is where TensorRT 11 takes it from.
        options["precision_mode"] = str(variant.precision).upper().replace("TF32", "FP32")
        options.pop("int8_calibration_table_name", None)  # it fails a graph with Q/DQ nodes
        # Without a profile, each new batch size would build an engine in the midst of a probe.
        options |= {f"trt_profile_{b}_shapes": shapes_text(s) for b, s in profile.items() if s}
    asked = config.optimization.execution_accelerators.gpu_execution_accelerator
    asked.add(name=variant.provider, parameters=options)
