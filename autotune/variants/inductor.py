"""Compiles an exported PyTorch program ahead of time. Runs in the build process.

The package has all its kernels, for any shape that the program takes. So a server needs no
compiler, and nothing is compiled while it serves.
"""

import json
from pathlib import Path
from typing import Any

import torch
from torch.export import Dim
from torch.export.passes import move_to_device_pass
from torch.utils import _pytree as pytree

from autotune.records import Variant
from autotune.variants.backend import Unbuildable


def _shapes(program: Any) -> list[list[tuple[str, int, int | None]]]:
    """List each input's axes as the runner checks them: a name, a least and a greatest size."""
    ranges = {str(symbol): sizes for symbol, sizes in program.range_constraints.items()}

    def axis(size: Any) -> tuple[str, int, int | None]:
        if isinstance(size, int):
            return str(size), size, size
        if (known := ranges.get(str(size))) is None:
            return str(size), 1, None
        # A free axis is traced from 2 up, and takes 1 all the same.
        least = int(known.lower) if known.lower > 2 else 1
        return str(size), least, int(known.upper) if known.upper < 2**62 else None

    traced = {node.name: node.meta.get("val") for node in program.graph.nodes}
    return [list(map(axis, traced[name].shape)) for name in program.graph_signature.user_inputs]


def compile_program(source: Path, target: Path, variant: Variant) -> None:
    device = "cuda:0" if variant.on_gpu else "cpu"
    dtype = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(str(variant.precision))
    program = move_to_device_pass(torch.export.load(source), device)
    if not program.example_inputs:
        raise Unbuildable("it was saved without its example inputs")
    names = list(program.graph_signature.user_inputs)
    traced = {node.name: node.meta["val"] for node in program.graph.nodes if node.name in names}

    def placed(tensor: Any) -> Any:
        return tensor.to(device, dtype if tensor.is_floating_point() else None)

    args, kwargs = example = pytree.tree_map_only(torch.Tensor, placed, program.example_inputs)
    if dtype:
        shapes = torch.export.ShapesCollection()
        for name, tensor in zip(names, pytree.tree_leaves(example), strict=True):
            free = (at for at, size in enumerate(traced[name].shape) if not isinstance(size, int))
            shapes[tensor] = dict.fromkeys(free, Dim.DYNAMIC)
        module = program.module(check_guards=False).to(dtype)
        program = torch.export.export(module, args, kwargs, dynamic_shapes=shapes)
    program.example_inputs = example
    metadata = {"inputs": json.dumps(names), "shapes": json.dumps(_shapes(program))}
    settings = {"aot_inductor.metadata": metadata, "cpp.dynamic_threads": True}
    settings["aot_inductor.precompile_headers"] = False  # each build has a cache of its own
    with torch.no_grad():
        torch._inductor.aoti_compile_and_package(
            program, package_path=str(target), inductor_configs=settings
        )
