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
    settings = {"aot_inductor.metadata": {"inputs": json.dumps(names)}, "cpp.dynamic_threads": True}
    settings["aot_inductor.precompile_headers"] = False  # each build has a cache of its own
    with torch.no_grad():
        torch._inductor.aoti_compile_and_package(
            program, package_path=str(target), inductor_configs=settings
        )
