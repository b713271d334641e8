"""Turns an exported folder of the runner's into one for Triton's native backend."""

from pathlib import Path

from autotune.errors import BadInput
from autotune.model import pbtxt
from autotune.model.backends import UNCAST, without_runner
from autotune.model.knobs import set_threads
from autotune.model.pytorch import read_archive
from autotune.study.words import Config
from autotune.variants.onnxruntime_backend import gather_weights

FILES = ("model.onnx", "model.xml", "model.pt", "model.pt2")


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
    return found


def _obstacle(config: Config, file: Path, measured: pbtxt.ModelConfig) -> str | None:
    if config.pad_batches:
        return "only the runner pads requests into a batch"
    if config.backend == "openvino" and config.precision == "fp16":
        return "Triton's OpenVINO backend cannot be asked for fp16"
    if config.backend != "pytorch":
        return None
    if read_archive(file)[0] == "exported":
        return "Triton's PyTorch backend takes a .pt2 only once AOTInductor has compiled it"
    if measured.parameters["runner_precision"].string_value != UNCAST:
        return f"the runner casts this model to {config.precision}, and the PyTorch backend cannot"
    return None
