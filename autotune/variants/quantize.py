"""Turns an fp32 ONNX model into int8 or fp8 without ruining it. Runs in the build process.

ONNX Runtime's defaults quantize every operator and every output, attention masks included, which
leaves a transformer's output uncorrelated with the original. These recipes touch only the products
with a weight, and scale each output channel apart.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization

from autotune.study.arrays import Array
from autotune.variants.backend import Unbuildable
from autotune.variants.graphs import at_least_opset, is_large, save

Feeds = Sequence[dict[str, Array]]
PER_CHANNEL_OPSET, FP8_OPSET = 13, 19
SURVEYED_ROWS = 32
# A layer stays fp32 when rounding its input to 8 bits adds over this share of noise.
MOST_ROUNDING_NOISE = 0.1
LARGEST_INT8, LARGEST_FP8 = 127, 448
KINDS = ["MatMul", "Gemm", "Conv"]
# TensorRT's fp8 convolutions take channels in multiples of 16, and filters of up to 32 values.
FP8_CHANNELS, FP8_MOST_FILTER = 16, 32


def for_cpu(source: Path, target: Path, scratch: Path, calibration: Feeds | None) -> None:
    """Static with calibration rows, dynamic without. Weights keep to 7 bits, since the 8-bit sums
    saturate on CPUs without VNNI."""
    model = onnx.load(source)
    if calibration is not None:
        model = at_least_opset(model, PER_CHANNEL_OPSET, 17)
    # Dynamic Conv is slower than fp32, so it is left.
    named, layers, common = _prepared(model, scratch, KINDS[: 2 if calibration is None else 3])
    if calibration is None:  # it rewrites Gemm as MatMul first
        kinds = ["MatMul"]
        quantization.quantize_dynamic(named, target, kinds, reduce_range=True, **common)
        return
    quantization.quantize_static(
        named,
        target,
        _Reader(calibration),
        quant_format=quantization.QuantFormat.QDQ,
        activation_type=quantization.QuantType.QUInt8,
        reduce_range=True,
        op_types_to_quantize=KINDS,
        nodes_to_quantize=_without_outliers(named, layers, calibration),
        extra_options={"OpTypesToExcludeOutputQuantization": ["MatMul", "Gemm"]},
        **common,
    )


def for_tensorrt(source: Path, target: Path, scratch: Path, rows: Feeds, precision: str) -> None:
    """By TensorRT's rules: signed, symmetric, with float weights behind Q/DQ, and float biases."""
    model = at_least_opset(onnx.load(source), FP8_OPSET)
    named, layers, common = _prepared(model, scratch, KINDS)
    # fp8 spans the outliers that int8 cannot.
    fp8 = precision == "fp8"
    chosen = _with_fp8_kernels(model, layers) if fp8 else _without_outliers(named, layers, rows)
    quantization.quantize_static(
        named,
        scratch / "int8.onnx",
        _Reader(rows),
        quant_format=quantization.QuantFormat.QDQ,
        activation_type=quantization.QuantType.QInt8,
        op_types_to_quantize=KINDS,
        nodes_to_quantize=chosen,
        extra_options={
            "ActivationSymmetric": True,
            "WeightSymmetric": True,
            "QuantizeBias": False,
            "AddQDQPairToWeight": True,
            "OpTypesToExcludeOutputQuantization": KINDS,
        },
        **common,
    )
    model = onnx.load(scratch / "int8.onnx")
    _round_only_for(model, set(chosen))
    if fp8:
        _to_fp8(model)
    save(model, target)


def _with_fp8_kernels(model: onnx.ModelProto, layers: dict[str, str]) -> list[str]:
    """List the layers that TensorRT can compute in fp8. An image model's first is not one."""
    shapes = {tensor.name: tensor.dims for tensor in model.graph.initializer}

    def has_kernel(node: onnx.NodeProto) -> bool:
        if node.op_type != "Conv":
            return True
        outputs, inputs, *window = shapes[node.input[1]]
        aligned = outputs % FP8_CHANNELS == 0 and inputs % FP8_CHANNELS == 0
        return aligned and math.prod(window) <= FP8_MOST_FILTER

    chosen = [node.name for node in model.graph.node if node.name in layers and has_kernel(node)]
    if not chosen:
        raise Unbuildable("TensorRT has no fp8 kernel for the shape of any of its convolutions")
    return chosen


def _round_only_for(model: onnx.ModelProto, chosen: set[str]) -> None:
    """Give each node but the chosen layers its exact input back.

    ONNX Runtime rounds a tensor for all of its readers, a transformer's skip connections too. Only
    the skip that is added to a quantized convolution stays rounded, since TensorRT fuses the two.
    """
    makers = {name: node for node in model.graph.node for name in node.output}
    exact = {
        node.output[0]: makers[node.input[0]].input[0]
        for node in model.graph.node
        if node.op_type == "DequantizeLinear"
        and getattr(makers.get(node.input[0]), "op_type", "") == "QuantizeLinear"
    }
    for node in model.graph.node:
        feeders = (makers[name] for name in node.input if name in makers)
        fused = node.op_type == "Add" and any(
            feeder.op_type == "Conv" and feeder.name in chosen for feeder in feeders
        )
        if node.name not in chosen and not fused:
            node.input[:] = [exact.get(name, name) for name in node.input]


def _to_fp8(model: onnx.ModelProto) -> None:
    """The same ranges, over fp8's values. Weights are still floats, so only scales change."""
    pairs = [n for n in model.graph.node if n.op_type in ("QuantizeLinear", "DequantizeLinear")]
    scales, zeros = ({node.input[index] for node in pairs} for index in (1, 2))
    for tensor in (t for t in model.graph.initializer if t.name in scales or t.name in zeros):
        values = onnx.numpy_helper.to_array(tensor)
        if tensor.name in scales:
            values = np.asarray(values * (LARGEST_INT8 / LARGEST_FP8), values.dtype)
        else:
            values = np.zeros(values.shape, ml_dtypes.float8_e4m3fn)
        tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
    del model.graph.value_info[:]


def _prepared(
    model: onnx.ModelProto, scratch: Path, kinds: list[str]
) -> tuple[Path, dict[str, str], dict[str, Any]]:
    """The model with a name for each node; each layer's input, by its name; and common options."""
    for index, node in enumerate(model.graph.node):
        node.name = f"{node.name or node.op_type}_{index}"
    weights = {tensor.name for tensor in model.graph.initializer}
    layers = {
        n.name: n.input[0] for n in model.graph.node if n.op_type in kinds and n.input[1] in weights
    }
    if not layers:
        raise Unbuildable(f"it has no {' or '.join(kinds)} with a weight to quantize")
    common = {
        "per_channel": True,
        "weight_type": quantization.QuantType.QInt8,
        "use_external_data_format": is_large(model),
    }
    save(model, scratch / "named.onnx")
    return scratch / "named.onnx", layers, common


def _without_outliers(path: Path, layers: dict[str, str], rows: Feeds) -> list[str]:
    noise = _rounding_noise(path, set(layers.values()), rows)
    chosen = [name for name, tensor in layers.items() if noise[tensor] <= MOST_ROUNDING_NOISE]
    if not chosen:
        raise Unbuildable("each layer's input has outliers that 8 bits cannot span")
    return chosen


class _Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, rows: Feeds) -> None:
        self._left = iter(rows)

    def get_next(self) -> Any:
        return next(self._left, None)


def _rounding_noise(path: Path, tensors: set[str], rows: Feeds) -> dict[str, float]:
    """For each tensor, the RMS error of 256 even steps over its range, as a share of its RMS."""
    model = onnx.load(path, load_external_data=False)
    names = sorted(tensors)
    shown = {output.name for output in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=n) for n in names if n not in shown)
    tapped = path.with_name("tapped.onnx")
    onnx.save(model, tapped)
    session = onnxruntime.InferenceSession(str(tapped), providers=["CPUExecutionProvider"])
    seen = np.array(
        [
            [(v.min(), v.max(), np.square(v, dtype=float).mean()) for v in session.run(names, feed)]
            for feed in rows[:SURVEYED_ROWS]
        ]
    )
    span = seen[:, :, 1].max(axis=0, initial=0) - seen[:, :, 0].min(axis=0, initial=0)
    signal = np.sqrt(seen[:, :, 2].mean(axis=0))
    return dict(zip(names, span / 255 / np.sqrt(12) / np.maximum(signal, 1e-30), strict=True))
