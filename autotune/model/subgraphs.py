"""Walks an ONNX model with the graphs inside its branches, loops and functions."""

from collections.abc import Iterator
from typing import Any


def graphs(graph: Any) -> Iterator[Any]:
    """Yield a graph or a function, and the graphs inside its branches and loops."""
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        for inner in ([attribute.g] if attribute.HasField("g") else []) + list(attribute.graphs):
            yield from graphs(inner)


def nodes(model: Any) -> Iterator[Any]:
    for outer in (model.graph, *model.functions):
        for graph in graphs(outer):
            yield from graph.node


def constants(model: Any) -> Iterator[tuple[str, Any]]:
    """Yield each tensor that a model stores, with the name by which nodes read it."""
    for graph in graphs(model.graph):
        yield from ((tensor.name, tensor) for tensor in graph.initializer)
    for node in nodes(model):
        yield from ((node.output[0], a.t) for a in node.attribute if a.t.data_type)
