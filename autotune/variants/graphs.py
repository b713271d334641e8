"""Upgrades and saves ONNX graphs. Runs in the build process."""

from collections.abc import Sequence
from pathlib import Path

import onnx

from autotune.model.subgraphs import constants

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


def at_least_opset(model: onnx.ModelProto, needed: int, wanted: int = 0) -> onnx.ModelProto:
    if all(each.version >= needed for each in model.opset_import if each.domain in ("", "ai.onnx")):
        return model
    model = onnx.version_converter.convert_version(model, wanted or needed)
    least = onnx.helper.find_min_ir_version_for(list(model.opset_import), ignore_unknown=True)
    model.ir_version = max(model.ir_version, least)
    return model
