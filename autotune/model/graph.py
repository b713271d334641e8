"""Reads an ONNX file's signature, precision, operators and external weights."""

from collections import Counter
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from tritonclient.utils import np_to_triton_dtype

from autotune.errors import BadInput, require
from autotune.model.signature import Tensor
from autotune.model.subgraphs import constants, nodes

INTEGER_OPS = {"ConvInteger", "MatMulInteger", "QLinearConv", "QLinearMatMul"}
FLOATS = {"FLOAT": "fp32", "FLOAT16": "fp16", "BFLOAT16": "bf16"}
ROUNDED = {"INT4": "int4", "UINT4": "int4", "INT8": "int8", "UINT8": "int8", "FLOAT8E4M3FN": "fp8"}
LAYERS = ("MatMul", "Gemm", "Conv")  # those whose weights can be quantized


@dataclass(frozen=True)
class Graph:
    inputs: tuple[Tensor, ...]  # those with a known type and number of axes, which may be none
    outputs: tuple[Tensor, ...]
    precision: str
    quantization: str | None
    external_files: tuple[str, ...]
    origin: str | None  # the file's own "source" property
    axes: dict[str, tuple[str, ...]]  # their names, by tensor
    # The other inputs and outputs, each with its type if it is a tensor of an unknown shape.
    other_inputs: dict[str, str | None]
    other_outputs: dict[str, str | None]
    operators: frozenset[str]
    classical: tuple[str, ...]  # operators for trees and other models that are no networks
    outer_layers: frozenset[str]  # the kinds of LAYERS that have a weight, outside any branch
    layers: frozenset[str]  # the same, anywhere
    no_batch: str | None = None  # why its first axis is not a batch, once that is known


def read_graph(path: Path) -> Graph:
    require("onnx", "onnx", path)
    import onnx

    fix = "export the model to ONNX again; a Git LFS pointer needs 'git lfs pull'"
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except (DecodeError, OSError) as error:
        raise BadInput(path, f"this is not a readable ONNX model: {error}", fix) from None
    graph, weights, every_node = model.graph, dict(constants(model)), list(nodes(model))
    fed = [value for value in graph.input if value.name not in weights]
    if not fed or not graph.output:
        raise BadInput(path, "this ONNX model has no inputs or no outputs", fix)

    stored = (entry for _, tensor in constants(model) for entry in tensor.external_data)
    external = tuple(sorted({entry.value for entry in stored if entry.key == "location"}))
    for name in external:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            cause = f"its weights are at {name}, outside its folder"
            raise BadInput(path, cause, "save the model with its weights beside it")

    def layers(among: Any) -> frozenset[str]:
        return frozenset(n.op_type for n in among if n.op_type in LAYERS and n.input[1] in weights)

    (inputs, other_inputs), (outputs, other_outputs) = _tensors(fed), _tensors(graph.output)
    return Graph(
        inputs,
        outputs,
        *_precision(every_node, weights),
        external_files=external,
        origin=next((entry.value for entry in model.metadata_props if entry.key == "source"), None),
        axes={
            value.name: tuple(axis.dim_param for axis in value.type.tensor_type.shape.dim)
            for value in (*fed, *graph.output)
        },
        other_inputs=other_inputs,
        other_outputs=other_outputs,
        operators=frozenset(node.op_type for node in every_node),
        classical=tuple(dict.fromkeys(n.op_type for n in every_node if n.domain == "ai.onnx.ml")),
        outer_layers=layers(graph.node),
        layers=layers(every_node),
    )


def _precision(every_node: list[Any], weights: dict[str, Any]) -> tuple[str, str | None]:
    """Return a graph's precision, and how its activations are quantized if they are."""
    from onnx import TensorProto

    def type_of(name: str) -> str:
        return str(TensorProto.DataType.Name(weights[name].data_type)) if name in weights else ""

    operators, rounded = {node.op_type for node in every_node}, set[str]()
    for node in every_node:
        if node.op_type in ("MatMulNBits", "MatMulBnb4", "GatherBlockQuantized"):
            rounded.add(f"int{next((a.i for a in node.attribute if a.name == 'bits'), 4)}")
        elif node.op_type in ("DequantizeLinear", "QuantizeLinear"):  # its weight, or its zero
            kind = type_of(node.input[0 if node.op_type == "DequantizeLinear" else -1])
            rounded |= {ROUNDED[kind]} if kind in ROUNDED else set()
    if operators & {"DynamicQuantizeLinear", "DynamicQuantizeMatMul"}:
        return min(rounded, default="int8"), "dynamic"
    if operators & {*INTEGER_OPS, "QuantizeLinear"}:
        return min(rounded, default="int8"), "static"
    sizes: Counter[str] = Counter()
    for name, tensor in weights.items():
        sizes[type_of(name)] += prod(tensor.dims) if tensor.dims else 0
    return min(rounded, default=FLOATS[max(FLOATS, key=sizes.__getitem__)]), None


def _tensors(values: Any) -> tuple[tuple[Tensor, ...], dict[str, str | None]]:
    """Return the tensors whose axes are known, and the other values with any type of theirs."""
    from onnx.helper import tensor_dtype_to_np_dtype

    known, others = [], {}
    for value in values:
        kind = value.type.tensor_type
        datatype = kind.elem_type and np_to_triton_dtype(tensor_dtype_to_np_dtype(kind.elem_type))
        if datatype and kind.HasField("shape"):
            shape = tuple(axis.dim_value if axis.dim_value > 0 else -1 for axis in kind.shape.dim)
            known.append(Tensor(value.name, datatype, shape))
        else:
            others[value.name] = datatype or None
    return tuple(known), others
