"""Walks, upgrades and saves ONNX graphs. Runs in the build process."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx

PROTOBUF_LIMIT = 2**30


def is_large(model: onnx.ModelProto) -> bool:
    return sum(len(tensor.raw_data) for tensor in model.graph.initializer) > PROTOBUF_LIMIT


def save(model: onnx.ModelProto, path: Path) -> None:
    onnx.save(model, path, save_as_external_data=is_large(model), location=f"{path.name}.data")


def keep_outputs(path: Path, names: Sequence[str]) -> None:
    """Keep only the named outputs in a graph's file. TensorRT drops the layers left unused."""
    model = onnx.load(path, load_external_data=False)
    for output in [output for output in model.graph.output if output.name not in names]:
        model.graph.output.remove(output)
    onnx.save(model, path)


def at_least_opset(model: onnx.ModelProto, needed: int, wanted: int = 0) -> onnx.ModelProto:
    opset = next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    if opset >= needed:
        return model
    model = onnx.version_converter.convert_version(model, wanted or needed)
    least = onnx.helper.find_min_ir_version_for(list(model.opset_import), ignore_unknown=True)
    model.ir_version = max(model.ir_version, least)
    return model


def graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """Yield a graph, and the graphs inside its branches and loops."""
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        for inner in ([attribute.g] if attribute.HasField("g") else []) + list(attribute.graphs):
            yield from graphs(inner)


def constants(model: onnx.ModelProto) -> Iterator[tuple[str, onnx.TensorProto]]:
    for graph in graphs(model.graph):
        yield from ((tensor.name, tensor) for tensor in graph.initializer)
        for node in graph.node:
            yield from ((node.output[0], a.t) for a in node.attribute if a.t.data_type)
