"""Checks a config.pbtxt against its ONNX graph, and names both sides where they disagree."""

from pathlib import Path
from typing import Any

from autotune.errors import BadInput, suggest
from autotune.model.graph import Graph
from autotune.model.pbtxt import ModelConfig
from autotune.model.signature import Tensor, tensors

NO_TENSOR = "is a sequence or a map, and Triton serves only tensors"


def check_declared(config: ModelConfig, graph: Graph, place: Path) -> None:
    sides = {
        "input": (config.input, graph.inputs, graph.other_inputs),
        "output": (config.output, graph.outputs, graph.other_outputs),
    }
    for side, (entries, found, others) in sides.items():
        known = {tensor.name: tensor for tensor in found}
        for entry, declared in zip(entries, tensors(entries, False), strict=True):
            name = entry.name
            if name not in known and name not in others:
                cause = f"the ONNX graph has no tensor '{name}' there"
                raise BadInput(place, cause, suggest(name, [*known, *others]))
            datatype = known[name].datatype if name in known else others[name]
            if datatype is None:
                fix = "remove it here, or export the model with a tensor in its place"
                raise BadInput(place, f"the graph's {side} '{name}' {NO_TENSOR}", fix)
            if declared.datatype != datatype:
                cause = (
                    f"the {side} '{name}' is {declared.datatype} here, and {datatype} in the graph"
                )
                fix = f"write 'data_type: TYPE_{datatype.replace('BYTES', 'STRING')}' for it"
                raise BadInput(place, cause, fix)
            if name in known:
                _check_shape(config.max_batch_size, entry, known[name], place)
    listed = {entry.name for entry in config.input}
    for name in (*(tensor.name for tensor in graph.inputs), *graph.other_inputs):
        if name not in listed:
            cause = f"the graph takes '{name}', which is not among the inputs here"
            raise BadInput(place, cause, "add it, with its data_type and dims")


def _check_shape(most_rows: int, entry: Any, tensor: Tensor, place: Path) -> None:
    own, name = list(tensor.shape), tensor.name
    dims = list(entry.reshape.shape if entry.HasField("reshape") else entry.dims)
    if not own and not most_rows and dims == [1]:  # this is how Triton declares a scalar
        return
    if most_rows and (not own or (own[0] != -1 and not own[0] == 1 == most_rows)):
        cause = f"max_batch_size is {most_rows} here, and the graph fixes '{name}' at {own}"
        fix = "write 'max_batch_size: 0', and give each tensor all of the graph's axes, as in"
        fix += f" 'dims: {own or [1]}'; or export the model with a dynamic first axis"
        raise BadInput(place, cause, fix)
    whole = [-1, *dims] if most_rows else dims
    pairs = zip(whole, own, strict=False)
    if len(whole) != len(own) or any(-1 not in pair and pair[0] != pair[1] for pair in pairs):
        batch = ", with the batch axis that max_batch_size adds" if most_rows else ""
        cause = f"'{name}' has the shape {whole} here{batch}, and {own} in the graph"
        right = own[1:] if most_rows else own or [1]
        fix = f"'dims: {right}', with no reshape" if right else "'dims: [1] reshape { shape: [] }'"
        raise BadInput(place, cause, f"write {fix}")
