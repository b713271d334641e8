"""Turns an fp32 ONNX model into int8 or fp8 without ruining it. Runs in the build process.

ONNX Runtime's defaults quantize every operator and every output, attention masks included, which
leaves a transformer's output uncorrelated with the original. These recipes touch only the products
with a weight, and scale each output channel apart.
"""

import math
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

from autotune.model.subgraphs import graphs
from autotune.variants.backend import Unbuildable
from autotune.variants.graphs import at_least_opset, is_large, name_nodes, save
from autotune.variants.mixing import Mix, planned
from autotune.variants.sensitivity import Feeds, tapped

Options = dict[str, Any]
PER_CHANNEL_OPSET, FP8_OPSET = 13, 19
SURVEYED_ROWS = 32
# A layer stays fp32 when rounding its input to 8 bits adds over this share of noise.
MOST_ROUNDING_NOISE = 0.1
LARGEST_INT8, LARGEST_FP8 = 127, 448
PRODUCTS, KINDS = ["MatMul", "Gemm"], ["MatMul", "Gemm", "Conv"]
# TensorRT's fp8 convolutions take channels in multiples of 16, and filters of up to 32 values.
FP8_CHANNELS, FP8_MOST_FILTER = 16, 32


def dynamically(source: Path, target: Path, scratch: Path, rows: Feeds, mix: Mix | None) -> None:
    """Quantize a model's products to int8, with ranges that are found as it runs. A convolution
    would be slower than in fp32. Weights keep to 7 bits, as 8-bit sums saturate without VNNI."""
    named, layers, options = _prepared(onnx.load(source), scratch, PRODUCTS)
    floats = planned(named, layers, rows, False, mix)[0] if mix else []
    # A Gemm is first made a MatMul, under a longer name.
    options["nodes_to_exclude"] = [name + end for name in floats for end in ("", "_MatMul")]
    options["extra_options"] = {"EnableSubgraph": True}
    quantization.quantize_dynamic(named, target, ["MatMul"], reduce_range=True, **options)


def for_cpu(source: Path, target: Path, scratch: Path, rows: Feeds, mix: Mix | None = None) -> None:
    """Quantize a model to int8, with ranges from calibration rows, and 7-bit weights."""
    model = at_least_opset(onnx.load(source), PER_CHANNEL_OPSET, 17)
    named, layers, options = _prepared(model, scratch, KINDS)
    options |= {"activation_type": QuantType.QUInt8, "reduce_range": True}
    options["extra_options"] = {"OpTypesToExcludeOutputQuantization": PRODUCTS}
    _static(named, target, rows, _without_outliers(named, layers, rows), options, mix)


def for_tensorrt(
    source: Path, target: Path, scratch: Path, rows: Feeds, precision: str, mix: Mix | None = None
) -> None:
    """Quantize for TensorRT: signed, symmetric, float weights behind Q/DQ, and float biases."""
    model = at_least_opset(onnx.load(source), FP8_OPSET)
    named, layers, options = _prepared(model, scratch, KINDS)
    fp8 = precision == "fp8"  # it spans the outliers that int8 cannot
    chosen = _with_fp8_kernels(model, layers) if fp8 else _without_outliers(named, layers, rows)
    symmetric = {"ActivationSymmetric": True, "WeightSymmetric": True}
    as_floats = {"QuantizeBias": False, "AddQDQPairToWeight": True}
    extra = {**symmetric, **as_floats, "OpTypesToExcludeOutputQuantization": KINDS}
    options |= {"activation_type": QuantType.QInt8, "extra_options": extra}
    chosen = _static(named, scratch / "int8.onnx", rows, chosen, options, mix)
    model = onnx.load(scratch / "int8.onnx")
    _round_only_for(model, set(chosen))
    if fp8:
        _to_fp8(model)
    save(model, target)


def _static(
    source: Path, target: Path, rows: Feeds, chosen: list[str], options: Options, mix: Mix | None
) -> list[str]:
    """Quantize the chosen layers, less those that a mix keeps in floats, and return their names."""
    if mix:
        floats, ranges = planned(source, chosen, rows, True, mix)
        chosen = [name for name in chosen if name not in floats]
        options["extra_options"]["TensorQuantOverrides"] = {
            name: [{"rmin": np.float32(low), "rmax": np.float32(high)}]
            for name, (low, high) in ranges.items()
        }
    options = options | {"op_types_to_quantize": KINDS, "nodes_to_quantize": chosen}
    quantization.quantize_static(source, target, _Reader(rows), QuantFormat.QDQ, **options)
    return chosen


def _with_fp8_kernels(model: onnx.ModelProto, layers: dict[str, str]) -> list[str]:
    """List the layers that TensorRT can compute in fp8. An image model's first layer is not one."""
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
    """Undo the quantization of the inputs of every node but the chosen layers.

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
    """Rescale an int8 graph's ranges to fp8. Weights are still floats, so only scales change."""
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
) -> tuple[Path, dict[str, str], Options]:
    """Name each node and save the model. Return its path, the input of each layer outside any
    branch by the layer's name, and the options that all recipes share."""
    name_nodes(model)
    for graph in list(graphs(model.graph)):
        _lift_weights(graph)
    weights = {tensor.name for tensor in model.graph.initializer}
    outer = (node for node in model.graph.node if node.op_type in kinds)
    layers = {node.name: node.input[0] for node in outer if node.input[1] in weights}
    options = {"per_channel": True, "weight_type": QuantType.QInt8}
    options["use_external_data_format"] = is_large(model)
    save(model, scratch / "named.onnx")
    return scratch / "named.onnx", layers, options


def _lift_weights(graph: onnx.GraphProto) -> None:
    """Turn weights that are Constant nodes into initializers, where the quantizer looks."""
    read = {n.input[1] for inner in graphs(graph) for n in inner.node if n.op_type in KINDS}
    for node in [n for n in graph.node if n.op_type == "Constant" and n.output[0] in read]:
        graph.initializer.append(node.attribute[0].t)
        graph.initializer[-1].name = node.output[0]
        graph.node.remove(node)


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
    """Return each tensor's RMS error when it is rounded to 256 steps, as a share of its RMS."""
    names = sorted(tensors)
    session = tapped(path, names)
    runs = (session.run(names, feed) for feed in rows[:SURVEYED_ROWS])
    stats = [[(v.min(), v.max(), np.square(v, dtype=float).mean()) for v in run] for run in runs]
    seen = np.array(stats)
    span = seen[:, :, 1].max(axis=0, initial=0) - seen[:, :, 0].min(axis=0, initial=0)
    signal = np.sqrt(seen[:, :, 2].mean(axis=0))
    return dict(zip(names, span / 255 / np.sqrt(12) / np.maximum(signal, 1e-30), strict=True))
