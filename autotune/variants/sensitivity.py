"""Measures the harm that quantizing each layer does to the outputs. Runs in the build process.

Each layer is put in a branch, beside a copy that rounds as int8 would. One session then runs any
mix of the two, which spares a quantization and a load for each.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from autotune.study.arrays import Array
from autotune.variants.graphs import at_least_opset, save

Feeds = Sequence[dict[str, Array]]
Ranges = dict[str, tuple[float, float]]
PERCENTILES = (100, 99.999, 99.99, 99.9)  # at which a range may be clipped; the first is min-max
WEIGHT_STEPS = 64  # on each side of 0, as weights keep to 7 bits


def session_of(path: Path) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def tapped(path: Path, names: Collection[str]) -> Any:
    """Return a session of a model in which these inner tensors are outputs too."""
    model = onnx.load(path, load_external_data=False)
    shown = {output.name for output in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=n) for n in names if n not in shown)
    onnx.save(model, target := path.with_name("tapped.onnx"))
    return session_of(target)


def survey(
    path: Path, layers: Sequence[onnx.NodeProto], weights: Mapping[str, Any], rows: Feeds
) -> tuple[dict[str, float], dict[float, Ranges]]:
    """Return each layer's multiplications for a row; and for each percentile, the range of each
    tensor that static int8 rounds."""
    rounded = {node.input[0] for node in layers}
    rounded |= {node.output[0] for node in layers if node.op_type == "Conv"}
    names = sorted(rounded | {node.output[0] for node in layers})
    session, sizes, ends = tapped(path, names), dict.fromkeys(names, 0.0), list[Any]()
    shares = [[1 - p / 100, p / 100] for p in PERCENTILES]
    for feed in rows:
        found = dict(zip(names, session.run(names, feed), strict=True))
        sizes = {name: sizes[name] + found[name].size / len(rows) for name in names}
        ends.append([np.quantile(found[name], shares) for name in sorted(rounded)])
    seen = np.array(ends)  # by row, tensor, percentile and end
    clipped = seen.mean(axis=0)
    clipped[:, 0] = np.stack([seen[:, :, 0, 0].min(axis=0), seen[:, :, 0, 1].max(axis=0)], axis=1)
    ranges = {
        percentile: {
            name: (min(0.0, float(low)), max(1e-9, float(high)))
            for name, (low, high) in zip(sorted(rounded), clipped[:, at], strict=True)
        }
        for at, percentile in enumerate(PERCENTILES)
    }
    costs = {}
    for node in layers:
        dims = weights[node.input[1]].dims
        costs[node.name] = sizes[node.output[0]] * math.prod(dims) / dims[_channels(node)]
    return costs, ranges


def _channels(node: onnx.NodeProto) -> int:
    """Return the axis of a layer's weight that runs along its outputs."""
    is_transposed = any(each.name == "transB" and each.i for each in node.attribute)
    return 0 if node.op_type == "Conv" or is_transposed else -1


class Simulator:
    """Runs a model with any of its layers rounded, and says how far its outputs then move."""

    def __init__(self, path: Path, names: Collection[str], rows: Feeds, is_static: bool) -> None:
        model = at_least_opset(onnx.load(path), 13)
        self._names, self._rows, self._ranged = list(names), rows, set[str]()
        weights, nodes = {tensor.name: tensor for tensor in model.graph.initializer}, []
        for node in model.graph.node:
            is_layer = node.name in names
            nodes.append(self._switch(model, node, weights, is_static) if is_layer else node)
        nodes = [onnx.NodeProto.FromString(node.SerializeToString()) for node in nodes]
        del model.graph.node[:]
        model.graph.node.extend(nodes)
        save(model, target := path.with_name("switched.onnx"))
        self._session = session_of(target)
        self._exact = self._answers((), dict.fromkeys(self._ranged, (0, 1)))

    def distortion(self, quantized: Collection[str], ranges: Ranges) -> float:
        """Return the mean squared change of the outputs, each as a share of its own square."""
        shares = []
        for answer, right in zip(self._answers(quantized, ranges), self._exact, strict=True):
            for new, old in zip(answer, right, strict=True):
                if new.shape != old.shape or old.dtype.kind != "f":
                    shares.append(float(np.mean(new != old)) if new.shape == old.shape else 1.0)
                else:
                    apart, whole = (np.square(each, dtype=float).sum() for each in (new - old, old))
                    shares.append(min(1.0, apart / max(whole, 1e-30)))
        return float(np.mean(np.nan_to_num(shares, nan=1)))

    def _answers(self, quantized: Collection[str], ranges: Ranges) -> list[Any]:
        switches = {f"{name}/on": np.array(name in quantized) for name in self._names}
        for tensor in self._ranged:
            low, high = ranges[tensor]
            switches[f"{tensor}/scale"] = np.array((high - low) / 255, np.float32)
            switches[f"{tensor}/zero"] = np.array(round(-255 * low / (high - low)), np.uint8)
        return [self._session.run(None, feed | switches) for feed in self._rows]

    def _switch(
        self, model: onnx.ModelProto, node: onnx.NodeProto, weights: dict[str, Any], is_static: bool
    ) -> onnx.NodeProto:
        """Return a branch that computes a layer as it is, or on rounded values."""
        own, graph = node.name, model.graph

        def scalar(name: str, kind: int) -> str:
            if all(value.name != name for value in graph.input):
                graph.input.append(helper.make_tensor_value_info(name, kind, []))
            return name

        def rounding(tensor: str, source: str, target: str) -> list[onnx.NodeProto]:
            whole, steps = f"{target}/whole", [f"{target}/scale", f"{target}/zero"]
            first = helper.make_node("DynamicQuantizeLinear", [source], [whole, *steps])
            if is_static:
                self._ranged.add(tensor)
                steps = [
                    scalar(f"{tensor}/scale", TensorProto.FLOAT),
                    scalar(f"{tensor}/zero", TensorProto.UINT8),
                ]
                first = helper.make_node("QuantizeLinear", [source, *steps], [whole])
            # ONNX Runtime would fuse a DequantizeLinear with the layer, and round otherwise.
            floats = helper.make_node("Cast", [whole], [f"{target}/float"], to=TensorProto.FLOAT)
            zero = helper.make_node("Cast", [steps[1]], [f"{target}/offset"], to=TensorProto.FLOAT)
            less = helper.make_node(
                "Sub", [f"{target}/float", f"{target}/offset"], [f"{target}/less"]
            )
            return [
                first,
                floats,
                zero,
                less,
                helper.make_node("Mul", [less.output[0], steps[0]], [target]),
            ]

        def branch(name: str, nodes: list[onnx.NodeProto]) -> onnx.GraphProto:
            result = helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, None)
            return helper.make_graph(nodes, f"{own}/{name}", [], [result])

        def layer(inputs: list[str], output: str) -> onnx.NodeProto:
            made = helper.make_node(node.op_type, inputs, [output])
            made.attribute.extend(node.attribute)
            return made

        weight = _rounded(numpy_helper.to_array(weights[node.input[1]]), _channels(node))
        graph.initializer.append(numpy_helper.from_array(weight, f"{own}/weight"))
        steps = rounding(node.input[0], node.input[0], f"{own}/in")
        steps.append(layer([f"{own}/in", f"{own}/weight", *node.input[2:]], f"{own}/product"))
        if is_static and node.op_type == "Conv":
            steps += rounding(node.output[0], f"{own}/product", f"{own}/out")
        return helper.make_node(
            "If",
            [scalar(f"{own}/on", TensorProto.BOOL)],
            list(node.output),
            then_branch=branch("rounded", steps),
            else_branch=branch("exact", [layer(list(node.input), f"{own}/exact")]),
        )


def _rounded(weight: Array, axis: int) -> Array:
    others = tuple(at for at in range(weight.ndim) if at != axis % weight.ndim)
    step = np.maximum(np.abs(weight).max(axis=others, keepdims=True), 1e-30) / WEIGHT_STEPS
    return np.asarray(np.round(weight / step) * step, weight.dtype)
