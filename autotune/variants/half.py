"""Casts an fp32 ONNX graph to fp16 or bf16, and keeps the types of its inputs and outputs.

ONNX Runtime's converter chooses where the casts go, and clamps masks that would overflow fp16. It
has no bf16, so for that its result is retyped, with the original's constants rounded afresh.
"""

from pathlib import Path

import ml_dtypes
import onnx
from onnx import TensorProto, numpy_helper
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel

from autotune.model.subgraphs import constants, graphs
from autotune.variants.graphs import at_least_opset, is_large, name_nodes, save
from autotune.variants.mixing import overflowing
from autotune.variants.sensitivity import Feeds

BF16_OPSET = 22
LARGEST_BF16 = 2.0**128 - 2.0**120  # fp32's largest would round to infinity


def convert(source: Path, target: Path, precision: str, rows: Feeds | None = None) -> None:
    """Cast a model. With `rows`, the nodes that would overflow fp16 on those stay in fp32."""
    model, kept = onnx.load(source), []
    if rows:
        name_nodes(model)
        kept = overflowing(model, source, rows)
    if precision == "bf16":
        model = at_least_opset(model, BF16_OPSET)
        exact = {name: numpy_helper.to_array(tensor) for name, tensor in constants(model)}
    names = {tensor.name for tensor in model.graph.initializer}
    for value in [value for value in model.graph.input if value.name in names]:
        model.graph.input.remove(value)  # old exporters list weights as inputs
    model.ir_version = max(model.ir_version, 4)
    own = {node.name for node in model.graph.node}
    model = convert_float_to_float16(
        model, keep_io_types=True, disable_shape_infer=is_large(model), node_block_list=kept
    )
    _join_casts(model.graph, set(kept), own)
    OnnxModel.graph_topological_sort(model.graph)  # it appends its casts
    if precision == "bf16":
        for name, tensor in constants(model):
            if tensor.data_type == TensorProto.FLOAT16:
                values = exact.get(name, numpy_helper.to_array(tensor)).astype("float32")
                rounded = values.clip(-LARGEST_BF16, LARGEST_BF16).astype(ml_dtypes.bfloat16)
                tensor.CopyFrom(numpy_helper.from_array(rounded, tensor.name))
        _retype(model)
    save(model, target)


def _join_casts(graph: onnx.GraphProto, kept: set[str], own: set[str]) -> None:
    """Let a kept node read another's result directly. The converter casts it to fp16 and back.
    `own` names the model's own nodes, whose casts stay."""
    makers = {name: node for node in graph.node for name in node.output}
    outputs = {value.name for value in graph.output}

    def uncast(name: str) -> str:
        up = makers.get(name)
        down = makers.get(up.input[0]) if up and up.op_type == "Cast" else None
        if down is None or down.name in own:
            return name
        if not (down.op_type == "Cast" and down.attribute[0].i == TensorProto.FLOAT16):
            return name
        first = makers.get(down.input[0])
        return str(down.input[0]) if first is None or first.name in kept else name

    for node in graph.node if kept else ():
        if node.name in kept:
            node.input[:] = list(map(uncast, node.input))
        elif node.op_type == "Cast" and node.output[0] in outputs:
            node.input[0] = (
                uncast(node.output[0]) if uncast(node.output[0]) not in outputs else node.input[0]
            )


def _retype(model: onnx.ModelProto) -> None:
    for graph in graphs(model.graph):
        outer = graph is model.graph
        for value in (*graph.value_info, *(() if outer else (*graph.input, *graph.output))):
            if value.type.tensor_type.elem_type == TensorProto.FLOAT16:
                value.type.tensor_type.elem_type = TensorProto.BFLOAT16
        for attribute in (attribute for node in graph.node for attribute in node.attribute):
            if attribute.name in ("to", "dtype") and attribute.i == TensorProto.FLOAT16:
                attribute.i = TensorProto.BFLOAT16
