"""Sets two served models side by side: their tensors, their answers and their times."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from scipy.special import stdtrit

from autotune.measure.examples import Tensors, differing_output
from autotune.model import pbtxt
from autotune.model.source import CLIENT
from autotune.ops.verifying.answers import distance
from autotune.ops.verifying.contents import listed
from autotune.records.verification import Agreement, Check


def check_interface(canary: pbtxt.ModelConfig, incumbent: pbtxt.ModelConfig) -> Check:
    """Check that the incumbent's clients could send the same requests to the canary."""
    if faults := list(_breaks(canary, incumbent)):
        words = f"clients of {incumbent.name} would break: {listed(faults)}"
        return Check(name="interface", outcome="differs", words=words)
    words = f"it takes and gives the tensors that {incumbent.name} does"
    return Check(name="interface", outcome="ok", words=words)


def _breaks(canary: pbtxt.ModelConfig, incumbent: pbtxt.ModelConfig) -> Iterator[str]:
    for side in ("input", "output"):
        ours = {tensor.name: tensor for tensor in getattr(canary, side)}
        for theirs in getattr(incumbent, side):
            if (own := ours.pop(theirs.name, None)) is None:
                yield f"it has no {side} '{theirs.name}'"
                continue
            shape, before = _shape(canary, own), _shape(incumbent, theirs)
            axes = zip(shape, before, strict=False)
            if own.data_type != theirs.data_type:
                yield f"its {side} '{own.name}' has another type"
            elif len(shape) != len(before) or any(a not in (b, -1) for a, b in axes):
                yield f"its {side} '{own.name}' has the shape {shape}, not {before}"
        if side == "input":
            yield from (f"it needs the input '{n}'" for n, own in ours.items() if not own.optional)


def _shape(config: pbtxt.ModelConfig, tensor: pbtxt.ModelConfig) -> list[int]:
    return [-1, *tensor.dims] if config.max_batch_size else list(tensor.dims)


def agreement(ours: Sequence[Tensors], theirs: Sequence[Tensors], folder: Path) -> Agreement:
    """Compare the answers of the export in `folder` with another model's to the same requests."""
    pairs, scores = list(zip(ours, theirs, strict=True)), _class_scores(folder)
    same_class = None
    if scores and all(scores in answer for pair in pairs for answer in pair):
        best = ([answer[scores].argmax(axis=-1) for answer in pair] for pair in pairs)
        same_class = sum(np.array_equal(*pair) for pair in best)
    return Agreement(
        examples=len(pairs),
        alike=sum(differing_output(*pair) is None for pair in pairs),
        largest_difference=round(max(distance(*pair) for pair in pairs), 6),
        same_class=same_class,
    )


def _class_scores(folder: Path) -> str | None:
    """Name the output that scores classes, if the export's clients are told of one."""
    try:
        about = json.loads((folder / CLIENT / "preprocess.json").read_text(encoding="utf-8"))
        return str(about["classes"]["output"])
    except (OSError, KeyError, TypeError, ValueError):
        return None


def paired_ratio(pairs: Sequence[tuple[float, float]]) -> tuple[float, tuple[float, float]]:
    """Return the geometric mean of two or more pairs' ratios, with its 95% interval."""
    logs = np.log([ours / theirs for ours, theirs in pairs])
    margin = stdtrit(len(logs) - 1, 0.975) * logs.std(ddof=1) / np.sqrt(len(logs))
    ratio, low, high = (round(float(np.exp(logs.mean() + by)), 3) for by in (0, -margin, margin))
    return ratio, (low, high)
