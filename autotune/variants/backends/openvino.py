"""Runs ONNX models in OpenVINO, on the CPU."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from autotune.model.pbtxt import ModelConfig
from autotune.model.source import Model
from autotune.records import Config, Variant
from autotune.study.site import Site
from autotune.variants import runner
from autotune.variants.backend import Backend, Unbuildable

HEAVY_LAYERS = {"Convolution", "Deconvolution", "FullyConnected", "MatMul"}
PRECISIONS = {"f32": "fp32", "f16": "fp16", "bf16": "bf16", "u8": "int8", "i8": "int8"}
NO_FP16 = "Triton's OpenVINO backend cannot be asked for fp16"


class OpenVino(Backend):
    def obstacle(self, variant: Variant, model: Model, site: Site) -> str | None:
        assert model.graph
        if model.graph.classical:
            return f"OpenVINO has no {model.graph.classical[0]} operator"
        if variant.precision not in PRECISIONS.values():
            return f"OpenVINO does not compute in {variant.precision}"
        if variant.quantization == "dynamic":
            return "OpenVINO would compute a dynamically quantized graph in fp32"
        if variant.precision in ("fp16", "bf16") and variant.precision not in site.half_precisions:
            known = "has no" if site.cores else "is not known to have"
            return f"this CPU {known} {variant.precision} arithmetic"
        if variant.runtime == "native" and variant.precision == "fp16":
            return NO_FP16
        may_lower = "bf16" in site.half_precisions or not site.cores
        if variant.runtime == "native" and variant.precision == "fp32" and may_lower:
            return "Triton's OpenVINO backend cannot be kept from bf16 on a CPU that may have it"
        return None

    def finish(self, folder: Path, variant: Variant, scratch: Path) -> None:
        if variant.runtime == "native":  # it reads the ONNX file, with an OpenVINO of its own
            return
        import openvino

        source = Path(shutil.move(folder, scratch / "onnx")) / "model.onnx"
        folder.mkdir()
        model = openvino.Core().read_model(source)
        openvino.save_model(model, folder / "model.xml", compress_to_fp16=False)  # on by default
        compiled = runner.openvino_model(folder, variant.precision or "fp32", 1)
        layers = (operation.get_rt_info() for operation in compiled.get_runtime_model().get_ops())
        used = {
            PRECISIONS.get(layer["runtimePrecision"].astype(str), "another precision")
            for layer in layers
            if layer["layerType"].astype(str) in HEAVY_LAYERS
        }
        if variant.precision not in (used or {"fp32"}):
            raise Unbuildable(f"OpenVINO would compute it in {', '.join(sorted(used)) or 'fp32'}")

    def set_threads(self, tuned: ModelConfig, threads: int, instances: int) -> None:
        tuned.parameters["NUM_STREAMS"].string_value = str(instances)
        super().set_threads(tuned, threads * instances, instances)  # they share one compiled model

    def name_native(self, config: ModelConfig, variant: Variant, file: str) -> None:
        if file != "model.xml":
            config.default_model_filename = file
        if variant.precision == "bf16":
            config.parameters["HINT_BF16"].string_value = "YES"  # NO would fail the load

    def native_obstacle(self, config: Config, file: Path, measured: ModelConfig) -> str | None:
        return NO_FP16 if config.precision == "fp16" else None

    def export_warnings(self, config: Config, served: ModelConfig, native: bool) -> Iterator[str]:
        if native and config.precision != "bf16":
            yield "that backend may compute in bf16 on a CPU that has it: check the quality"


BACKEND = OpenVino(
    "openvino",
    reads="onnxruntime",
    devices=("cpu",),
    suffixes=(".xml",),
    threads_parameter="INFERENCE_NUM_THREADS",
    package="openvino",
    extra="openvino",
)
