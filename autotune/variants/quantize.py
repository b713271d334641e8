"""Turns an fp32 ONNX model into int8 without ruining it. Runs in the build process.

ONNX Runtime's defaults quantize every operator and every output, attention masks included, which
leaves a transformer's output uncorrelated with the original. These recipes touch only the products
with a weight, scale each output channel apart, and keep weights to 7 bits, since the 8-bit sums
saturate on CPUs without VNNI.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization

from autotune.data.rows import Rows
from autotune.study.arrays import Array
from autotune.variants.backend import Unbuildable

PER_CHANNEL_OPSET = 13
SURVEYED_ROWS = 32
# A layer stays fp32 when rounding its input to 8 bits adds over this share of noise.
MOST_ROUNDING_NOISE = 0.1
PROTOBUF_LIMIT = 2**30


def quantize(source: Path, target: Path, scratch: Path, calibration: Rows | None) -> None:
    """Static with calibration rows, dynamic without."""
    model = onnx.load(source)
    large = sum(len(tensor.raw_data) for tensor in model.graph.initializer) > PROTOBUF_LIMIT
    opset = next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    if calibration is not None and opset < PER_CHANNEL_OPSET:
        model = onnx.version_converter.convert_version(model, 17)
    for index, node in enumerate(model.graph.node):
        node.name = f"{node.name or node.op_type}_{index}"
    kinds = ["MatMul", "Gemm"] + (["Conv"] if calibration is not None else [])
    weights = {tensor.name for tensor in model.graph.initializer}
    layers = [n for n in model.graph.node if n.op_type in kinds and n.input[1] in weights]
    if not layers:
        raise Unbuildable(f"it has no {' or '.join(kinds)} with a weight to quantize")
    named = scratch / "named.onnx"
    onnx.save(model, named, save_as_external_data=large)
    common = {
        "per_channel": True,
        "reduce_range": True,
        "weight_type": quantization.QuantType.QInt8,
        "use_external_data_format": large,
    }
    if calibration is None:
        # It rewrites Gemm as MatMul first. Dynamic Conv is slower than fp32, so it is left.
        quantization.quantize_dynamic(named, target, op_types_to_quantize=["MatMul"], **common)
        return

    noise = _rounding_noise(named, {layer.input[0] for layer in layers}, calibration)
    chosen = [layer.name for layer in layers if noise[layer.input[0]] <= MOST_ROUNDING_NOISE]
    if not chosen:
        raise Unbuildable("each layer's input has outliers that 8 bits cannot span")
    quantization.quantize_static(
        named,
        target,
        _Reader(calibration),
        quant_format=quantization.QuantFormat.QDQ,
        activation_type=quantization.QuantType.QUInt8,
        op_types_to_quantize=kinds,
        nodes_to_quantize=chosen,
        extra_options={"OpTypesToExcludeOutputQuantization": ["MatMul", "Gemm"]},
        **common,
    )


def _feeds(rows: Rows) -> Iterator[dict[str, Array]]:
    return (rows.request(row) for row in range(len(rows)))


class _Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, rows: Rows) -> None:
        self._left = _feeds(rows)

    def get_next(self) -> Any:
        return next(self._left, None)


def _rounding_noise(path: Path, tensors: set[str], rows: Rows) -> dict[str, float]:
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
            for feed in _feeds(rows.take(slice(SURVEYED_ROWS)))
        ]
    )
    span = seen[:, :, 1].max(axis=0, initial=0) - seen[:, :, 0].min(axis=0, initial=0)
    signal = np.sqrt(seen[:, :, 2].mean(axis=0))
    return dict(zip(names, span / 255 / np.sqrt(12) / np.maximum(signal, 1e-30), strict=True))
