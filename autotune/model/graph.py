"""Reads an ONNX file's signature, precision and external weights."""

from collections import Counter
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from tritonclient.utils import np_to_triton_dtype

from autotune.errors import BadInput, require
from autotune.model.signature import Tensor

INTEGER_OPS = {"ConvInteger", "MatMulInteger", "QLinearConv", "QLinearMatMul"}


@dataclass(frozen=True)
class Graph:
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    precision: str
    quantization: str | None
    external_files: tuple[str, ...]
    origin: str | None  # the file's own "source" property

    @property
    def batchable(self) -> bool:
        return all(tensor.shape[:1] == (-1,) for tensor in self.inputs + self.outputs)


def read_graph(path: Path) -> Graph:
    require("onnx", "onnx", path)
    import onnx

    fix = "export the model to ONNX again; a Git LFS pointer needs 'git lfs pull'"
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except (DecodeError, OSError) as error:
        raise BadInput(path, f"this is not a readable ONNX model: {error}", fix) from None
    graph = model.graph
    weights = {tensor.name for tensor in graph.initializer}
    fed = [value for value in graph.input if value.name not in weights]
    if not fed or not graph.output:
        raise BadInput(path, "this ONNX model has no inputs or no outputs", fix)

    sizes: Counter[int] = Counter()
    for tensor in graph.initializer:
        sizes[tensor.data_type] += prod(tensor.dims)
    floats = {onnx.TensorProto.FLOAT: "fp32", onnx.TensorProto.FLOAT16: "fp16"}
    precision, quantization = floats[max(floats, key=lambda kind: sizes[kind])], None
    operators = {node.op_type for node in graph.node}
    if operators & {"DynamicQuantizeLinear", "DynamicQuantizeMatMul"}:
        precision, quantization = "int8", "dynamic"
    elif operators & {*INTEGER_OPS, "QuantizeLinear"}:
        precision, quantization = "int8", "static"

    attributes = (attribute.t for node in graph.node for attribute in node.attribute)
    stored = (e for tensor in (*graph.initializer, *attributes) for e in tensor.external_data)
    external = tuple(sorted({entry.value for entry in stored if entry.key == "location"}))
    for name in external:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            cause = f"its weights are at {name}, outside its folder"
            raise BadInput(path, cause, "save the model with its weights beside it")
    inputs = tuple(_tensor(value, path) for value in fed)
    outputs = tuple(_tensor(value, path) for value in graph.output)
    origin = next((entry.value for entry in model.metadata_props if entry.key == "source"), None)
    return Graph(inputs, outputs, precision, quantization, external, origin)


def _tensor(value: Any, path: Path) -> Tensor:
    from onnx.helper import tensor_dtype_to_np_dtype

    kind = value.type.tensor_type
    datatype = kind.elem_type and np_to_triton_dtype(tensor_dtype_to_np_dtype(kind.elem_type))
    if not datatype or not kind.shape.dim:
        cause = f"'{value.name}' is not a tensor with a type and at least one axis, as Triton needs"
        fix = "export it with its shape declared (for scikit-learn models, with zipmap off)"
        raise BadInput(path, cause, fix)
    shape = tuple(axis.dim_value if axis.dim_value > 0 else -1 for axis in kind.shape.dim)
    return Tensor(value.name, datatype, shape)
