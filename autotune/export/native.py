"""Turns an exported folder of the runner's into one for Triton's native backend."""

import re
from pathlib import Path

from autotune.errors import BadInput
from autotune.model import pbtxt
from autotune.model.backends import UNCAST, without_runner
from autotune.model.knobs import set_threads
from autotune.model.pytorch import read_archive, script_result_type
from autotune.records.config import Config
from autotune.variants.backends.onnxruntime import gather_weights

FILES = ("model.onnx", "model.xml", "model.pt", "model.pt2")
AOTI_NAME = re.compile(r"(INPUT|OUTPUT)__\d+|(ARGS|KWARGS|RESULT)(\[[^\]]+\])*")


def make_native(folder: Path, config: Config) -> None:
    [home] = (path for path in folder.iterdir() if path.name.isdecimal())
    file = next(name for name in FILES if (home / name).exists())
    path = folder / "config.pbtxt"
    measured = pbtxt.parse(path.read_text(encoding="utf-8"))
    if obstacle := _obstacle(config, home / file, measured):
        raise BadInput("--native", obstacle, "export without it, or choose another --trial")
    (home / "model.py").unlink()
    if config.backend == "onnxruntime":
        gather_weights(home)
    native = without_runner(measured, config, file)
    set_threads(native, config.but(runtime="native"))
    path.write_text(pbtxt.text(native), encoding="utf-8")


def native_warnings(config: Config) -> list[str]:
    found = [f"the {config.backend} backend was not measured, but the runner: expect other figures"]
    if config.backend == "openvino" and config.precision != "bf16":
        found.append("that backend may compute in bf16 on a CPU that has it: check the quality")
    if config.on_gpu:
        found.append(
            "the runner's instances each had a context on the GPU, and that backend's share one: "
            "the memory and the best instance count will differ, so tune the exported folder"
        )
    return found


def _obstacle(config: Config, file: Path, measured: pbtxt.ModelConfig) -> str | None:
    if config.pad_batches:
        return "only the runner pads requests into a batch"
    if config.backend == "openvino" and config.precision == "fp16":
        return "Triton's OpenVINO backend cannot be asked for fp16"
    return _pytorch_obstacle(config, file, measured) if config.backend == "pytorch" else None


def _pytorch_obstacle(config: Config, file: Path, measured: pbtxt.ModelConfig) -> str | None:
    kind = read_archive(file).kind
    if kind == "exported":
        return "Triton's PyTorch backend takes a .pt2 only once AOTInductor has compiled it"
    if measured.parameters["runner_precision"].string_value != UNCAST:
        if config.precision in ("fp32", "tf32"):
            return f"Triton's PyTorch backend cannot be told to compute all in {config.precision}"
        return f"the runner casts this model to {config.precision}, and the PyTorch backend cannot"
    if kind == "script":
        result = script_result_type(file)
        if re.search(r"Dict\[|List\[(?!str\])", result):
            return f"it returns {result}, and Triton's PyTorch backend takes tensors or a tuple"
        return None
    if config.max_batch_size > 1:
        return "Triton's PyTorch backend does not batch an AOTInductor package"
    for tensor in (*measured.input, *measured.output):
        if not AOTI_NAME.fullmatch(tensor.name):
            return f"that backend needs names like INPUT__0 or ARGS[0] here, not '{tensor.name}'"
    return None
