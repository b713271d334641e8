"""Decides whether a graph's first axis is a batch: by the axes' names, or by trying the model."""

import json
import re
import subprocess
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from autotune.model.graph import Graph
from autotune.model.signature import Tensor

BATCH = re.compile(r"(?i)b|bs|bsz|.*batch.*")
COUNT = re.compile(
    r"(?i)(n_|num_?|n)?(t|time|samples|frames|steps|seq(uence)?|len(gth)?|tokens|chars|boxes|dets?"
    r"|detections|nodes|edges|points|audio)(_.*)?"
)
# How many things these give depends on the values that they are given.
SELECTING = {"Compress", "NonMaxSuppression", "NonZero", "Unique"}
TRIAL_S = 120


def why_no_batch(
    path: Path, graph: Graph, outputs: Sequence[Tensor], is_declared: bool
) -> str | None:
    """Say why requests cannot be merged along the first axis of a graph's inputs and these outputs,
    or return None if they can. `is_declared` says that a config already has them merged."""
    tensors = (*graph.inputs, *outputs)
    for tensor in tensors:
        if tensor.shape[:1] != (-1,):
            first = f"a first axis of {tensor.shape[0]}" if tensor.shape else "no axis"
            return f"'{tensor.name}' has {first}"
    if is_declared:
        return None
    firsts = {tensor.name: graph.axes[tensor.name][0] for tensor in tensors}
    counts = [name for name, axis in firsts.items() if COUNT.fullmatch(axis)]
    by_name = f"the first axis of '{counts[0]}' is '{firsts[counts[0]]}'" if counts else None
    for name, axis in firsts.items():
        if not BATCH.fullmatch(axis) and any("batch" in later for later in graph.axes[name][1:]):
            return f"the batch is not the first axis of '{name}'"
    if all(tensor.name in counts and len(tensor.shape) == 1 for tensor in graph.inputs):
        return by_name
    are_named = all(BATCH.fullmatch(firsts[tensor.name]) for tensor in graph.inputs)
    if are_named and len(set(firsts.values())) == 1 and not graph.operators & SELECTING:
        return None
    # Where the inputs are named as batches, rows that mix are a fault, which scoring shows.
    asked = json.dumps({"outputs": [t.name for t in outputs], "compares": not are_named})
    verdict = _tried(path.absolute(), path.stat().st_mtime_ns, asked)
    return by_name if verdict is None else verdict or None


def lengthwise_inputs(graph: Graph) -> set[str]:
    """Name the inputs whose first axis is a length, such as of a sound, and not a batch."""
    free = (t.name for t in graph.inputs if t.shape[:1] == (-1,))
    if not graph.no_batch:
        return set()
    others_batch = any(t.shape[:1] != (-1,) for t in (*graph.inputs, *graph.outputs))
    return {
        name
        for name in free
        if COUNT.fullmatch(axis := graph.axes[name][0])
        or not (others_batch or BATCH.fullmatch(axis) or graph.operators & SELECTING)
    }


@cache
def _tried(path: Path, changed_ns: int, asked: str) -> str | None:
    """Return what trying a model shows to be wrong, an empty string if nothing, or None if it does
    not run on made-up inputs. It has a process of its own, since it may crash or fill memory."""
    command = [sys.executable, "-P", str(Path(__file__).with_name("batch_trial.py")), str(path)]
    try:
        done = subprocess.run([*command, asked], capture_output=True, timeout=TRIAL_S, check=True)
    except subprocess.SubprocessError:
        return None
    return done.stdout.decode().strip()
