"""ONNX Runtime on the CPU."""

from pathlib import Path

from autotune.hardware.host import Host
from autotune.study.words import Variant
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


def obstacle(variant: Variant, host: Host) -> str | None:
    return {
        "fp16": "ONNX Runtime's CPU provider would cast fp16 back and compute in fp32",
        "bf16": "ONNX Runtime's CPU provider has no bf16 kernels",
    }.get(variant.precision or "")


def finish(folder: Path, variant: Variant, scratch: Path) -> None:
    import onnx

    optimized = scratch / "optimized.onnx"
    runner.onnxruntime_session(folder, 1, optimized)
    kernels = {node.op_type for node in onnx.load(optimized, load_external_data=False).graph.node}
    if variant.precision == "int8" and not kernels & INTEGER_KERNELS:
        raise Unbuildable("ONNX Runtime has no int8 kernel for it, and would compute in fp32")


BACKEND = Backend("onnxruntime", "embedded", obstacle, finish)
