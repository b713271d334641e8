"""Runs an ONNX model on made-up rows, alone and together, and prints what shows that its first axis
is no batch: `python batch_trial.py MODEL JSON`. To start soon, it imports nothing of autotune."""

import json
import os
import sys
from typing import Any

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
ROWS, LENGTH = 3, 32
MOST_CHANGE = 0.2  # of a row's length; dynamic quantization changes it by far less
TYPES = {"float": "float32", "double": "float64", "string": "object"}


def _made_up(declared: Any, random: np.random.Generator) -> Any:
    name = declared.type.removeprefix("tensor(").removesuffix(")")
    dtype = np.dtype(TYPES.get(name, name))
    shape = [ROWS, *(size if isinstance(size, int) else LENGTH for size in declared.shape[1:])]
    if dtype.kind == "O":
        return np.full(shape, "text", object)
    if "mask" in declared.name.lower():
        return np.ones(shape, dtype)
    return (random.random(shape) if dtype.kind == "f" else random.integers(0, 2, shape)).astype(
        dtype
    )


def _differ(ours: Any, theirs: Any) -> bool:
    if ours.dtype.kind != "f" or ours.shape != theirs.shape:
        return bool(ours.shape != theirs.shape)
    ours, theirs = ours.astype(float), theirs.astype(float)
    return bool(np.linalg.norm(ours - theirs) > MOST_CHANGE * np.linalg.norm(theirs))


def fault(path: str, outputs: list[str], compares: bool) -> str:
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    random = np.random.default_rng(0)
    feed = {each.name: _made_up(each, random) for each in session.get_inputs()}

    def answers(rows: slice) -> Any:
        return session.run(outputs, {name: tensor[rows] for name, tensor in feed.items()})

    alone = [answers(slice(row, row + 1)) for row in range(ROWS)]
    try:
        together = answers(slice(None))
    except Exception:  # ONNX Runtime's errors share no other class
        return f"it answers one row, and fails on {ROWS} together"
    for at, (name, again) in enumerate(zip(outputs, answers(slice(1)), strict=True)):
        for given, output in ((ROWS, together[at]), *((1, row[at]) for row in alone)):
            if output.shape[:1] != (given,):
                return f"given {given} row(s), '{name}' has the shape {list(output.shape)}"
        is_comparable = compares and len({row[at].shape for row in alone}) == 1
        if is_comparable and not _differ(again, alone[0][at]):
            apart = np.concatenate([row[at] for row in alone])
            if _differ(together[at], apart):
                return f"each row of '{name}' depends on the other rows"
    return ""


if __name__ == "__main__":
    sys.stdout.buffer.write(fault(sys.argv[1], **json.loads(sys.argv[2])).encode())
