"""Refuses a user's Python model where the embedded Triton and numpy would corrupt its tensors."""

import ast
from pathlib import Path

from autotune.errors import BadInput
from autotune.model.source import Model
from autotune.variants.backends import backend_named

BACKEND_MODULE = "triton_python_backend_utils"
NUMPY_VERSION = ("np.__version__", "numpy.__version__")


def check_python_model(model: Model, numpy_version: str) -> None:
    """Raise BadInput at a call that is unsafe under this numpy. Code that looks at numpy's version,
    or has an environment of its own, is trusted."""
    is_code = backend_named(model.backend).runs_user_code
    if not is_code or "EXECUTION_ENV_PATH" in model.config.parameters:
        return
    trees = {path: _parse(path) for path in model.files.values() if path.suffix == ".py"}
    nodes = (node for tree in trees.values() for node in ast.walk(tree))
    if any(isinstance(n, ast.Attribute) and ast.unparse(n) in NUMPY_VERSION for n in nodes):
        return
    modern, under = int(numpy_version.split(".")[0]) >= 2, f"under numpy {numpy_version}"
    for path, tree in trees.items():
        constructors = _tensor_constructors(tree)
        for node in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
            called, place = ast.unparse(node.func), f"{path}:{node.lineno}"
            if modern and (called.endswith(".as_numpy") or called in constructors):
                cause = f"{called.rpartition('.')[2]}() silently gives wrong data"
                fix = "use Python 3.11 or 3.12 with 'numpy<2'; or read with np.from_dlpack(tensor)"
                fix += " and write with Tensor.from_dlpack(name, array)"
                raise BadInput(place, f"{under}, {cause} in the embedded Triton", fix)
            if not modern and called in {f"{name}.from_dlpack" for name in constructors}:
                if "torch" in ast.unparse(tree) or "cupy" in ast.unparse(tree):
                    continue  # their tensors are safe: it is numpy's that crash
                cause = f"{under}, {called}() crashes the embedded Triton"
                raise BadInput(place, cause, "use Tensor(name, array), or install numpy 2")


def _parse(path: Path) -> ast.Module:
    try:
        return ast.parse(path.read_bytes())
    except (SyntaxError, ValueError) as error:
        if path.name != "model.py":  # it may never be imported
            return ast.parse("")
        place = f"{path}:{getattr(error, 'lineno', 1)}"
        raise BadInput(place, f"this is not valid Python: {error}", "correct that line") from None


def _tensor_constructors(tree: ast.Module) -> set[str]:
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            modules = (a.asname or a.name for a in node.names if a.name == BACKEND_MODULE)
            names |= {f"{module}.Tensor" for module in modules}
        elif isinstance(node, ast.ImportFrom) and node.module == BACKEND_MODULE:
            names |= {a.asname or "Tensor" for a in node.names if a.name in ("Tensor", "*")}
    return names
