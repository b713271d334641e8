"""Upgrades and saves ONNX graphs. Runs in the build process."""

from collections.abc import Sequence
from pathlib import Path

import onnx

from autotune.model.subgraphs import constants, nodes
from autotune.variants.runner import FREED_AXIS

PROTOBUF_LIMIT = 2**30


def is_large(model: onnx.ModelProto) -> bool:
    return sum(len(tensor.raw_data) for _, tensor in constants(model)) > PROTOBUF_LIMIT


def save(model: onnx.ModelProto, path: Path) -> None:
    onnx.save(model, path, save_as_external_data=is_large(model), location=f"{path.name}.data")


def keep_outputs(path: Path, names: Sequence[str]) -> None:
    """Keep only the named outputs in a graph's file. TensorRT drops the layers left unused."""
    model = onnx.load(path, load_external_data=False)
    for output in [output for output in model.graph.output if output.name not in names]:
        model.graph.output.remove(output)
    onnx.save(model, path)


def free_length(path: Path, inputs: Sequence[str]) -> None:
    """Let these inputs of a graph's file have any length. Many graphs only declare one."""
    model = onnx.load(path, load_external_data=False)
    for value in (value for value in model.graph.input if value.name in inputs):
        value.type.tensor_type.shape.dim[1].dim_param = FREED_AXIS
    del model.graph.value_info[:]
    onnx.save(model, path)


def name_nodes(model: onnx.ModelProto) -> None:
    """Give each node a name of its own, by which a converter can be told of it."""
    for index, node in enumerate(nodes(model)):
        node.name = f"{node.name or node.op_type}_{index}"


def at_least_opset(model: onnx.ModelProto, needed: int, wanted: int = 0) -> onnx.ModelProto:
    if all(each.version >= needed for each in model.opset_import if each.domain in ("", "ai.onnx")):
        return model
    model = onnx.version_converter.convert_version(model, wanted or needed)
    least = onnx.helper.find_min_ir_version_for(list(model.opset_import), ignore_unknown=True)
    model.ir_version = max(model.ir_version, least)
    return model
