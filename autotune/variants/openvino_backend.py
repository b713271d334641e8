"""OpenVINO on the CPU."""

import shutil
from pathlib import Path

from autotune.hardware.host import Host
from autotune.study.words import Variant
from autotune.variants import runner
from autotune.variants.backend import Backend, Unbuildable

HEAVY_LAYERS = {"Convolution", "Deconvolution", "FullyConnected", "MatMul"}
PRECISIONS = {"f32": "fp32", "f16": "fp16", "bf16": "bf16", "u8": "int8", "i8": "int8"}


def obstacle(variant: Variant, host: Host) -> str | None:
    if variant.quantization == "dynamic":
        return "OpenVINO would compute a dynamically quantized graph in fp32"
    if variant.precision in ("fp16", "bf16") and variant.precision not in host.half_precisions:
        return f"this CPU has no {variant.precision} arithmetic"
    return None


def finish(folder: Path, variant: Variant, scratch: Path) -> None:
    import openvino

    source = Path(shutil.move(folder, scratch / "onnx")) / "model.onnx"
    folder.mkdir()
    # By default the weights would be saved as fp16.
    openvino.save_model(
        openvino.Core().read_model(source), folder / "model.xml", compress_to_fp16=False
    )
    compiled = runner.openvino_model(folder, variant.precision or "fp32", 1)
    layers = (operation.get_rt_info() for operation in compiled.get_runtime_model().get_ops())
    used = {
        PRECISIONS.get(layer["runtimePrecision"].astype(str), "another precision")
        for layer in layers
        if layer["layerType"].astype(str) in HEAVY_LAYERS
    }
    if variant.precision not in (used or {"fp32"}):
        raise Unbuildable(f"OpenVINO would compute it in {', '.join(sorted(used)) or 'fp32'}")


BACKEND = Backend("openvino", "openvino", obstacle, finish)
