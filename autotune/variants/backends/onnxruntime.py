"""ONNX Runtime: on the CPU, or through its CUDA or TensorRT provider."""

from pathlib import Path

from autotune.records.config import Variant
from autotune.study.site import Site
from autotune.variants import runner
from autotune.variants.backend import Backend, Unbuildable

INTEGER_KERNELS = {
    "ConvInteger",
    "DynamicQuantizeMatMul",
    "MatMulInteger",
    "MatMulIntegerToFloat",
    "QGemm",
    "QLinearConv",
    "QLinearMatMul",
}
OBSTACLES = {
    (None, "fp16"): "ONNX Runtime's CPU provider would cast fp16 back and compute in fp32",
    (None, "bf16"): "ONNX Runtime's CPU provider has no bf16 kernels",
    ("cuda", "bf16"): "ONNX Runtime's CUDA provider lacks bf16 kernels for common operators",
    ("cuda", "int8"): "ONNX Runtime's CUDA provider would compute it in floats, or on the CPU",
    ("cuda", "fp8"): "ONNX Runtime's CUDA provider would compute it in floats, or on the CPU",
    ("tensorrt", "fp8"): "Triton cannot ask ONNX Runtime's TensorRT provider for fp8",
}

# The first Triton whose own backend might take the option that each of these needs.
FIRST_RELEASES = {("cuda", "fp32"): (2, 47), ("tensorrt", "bf16"): (2, 65)}


def obstacle(variant: Variant, site: Site) -> str | None:
    first = FIRST_RELEASES.get((str(variant.provider), str(variant.precision)))
    if first and variant.runtime == "native" and site.triton and site.triton < first:
        return "Triton {}.{} is too old to be asked for it: use {}.{} or later".format(
            *site.triton, *first
        )
    if variant.provider == "tensorrt":
        if variant.precision == "fp32" and site.gpu and site.gpu.has_tf32:
            return "ONNX Runtime's TensorRT provider would compute it in tf32"
        if variant.quantization == "dynamic":
            return "TensorRT has no dynamic quantization"
    return OBSTACLES.get((variant.provider, str(variant.precision)))


def gather_weights(folder: Path) -> None:
    """Triton's backend takes a model with external weights as a folder called model.onnx."""
    if len(parts := list(folder.iterdir())) > 1:
        inner = folder / f"{folder.name}.gathered"
        inner.mkdir()
        for part in parts:
            part.rename(inner / part.name)
        inner.rename(folder / "model.onnx")


def finish(folder: Path, variant: Variant, scratch: Path) -> None:
    if variant.on_gpu:
        return
    import onnx

    optimized = scratch / "optimized.onnx"
    runner.onnxruntime_session(folder, 1, optimized)
    kernels = {node.op_type for node in onnx.load(optimized, load_external_data=False).graph.node}
    if variant.precision == "int8" and not kernels & INTEGER_KERNELS:
        raise Unbuildable("ONNX Runtime has no int8 kernel for it, and would compute in fp32")


BACKEND = Backend("onnxruntime", ("cpu", "gpu"), obstacle, "onnxruntime", "embedded", finish)
