"""Defines what the GPU benchmark tunes: each model's sizes, baseline and search space."""

import json
from dataclasses import dataclass
from pathlib import Path

MODELS = ("banking77", "resnet50")
OUTPUT = "logits"
# The likeliest winners come first. autotune leaves out those that the device does not compute in.
PRECISIONS = ("fp16", "bf16", "tf32", "fp32")
ON_A_GPU = {"compiled": [False, True], "cuda_graphs": [True, False]}
BASELINE_BATCH_SIZE = 32
# Of a study's budget. A GPU's clocks fall as it heats up; on a CPU the replay is check enough.
SOAK_SHARES = {"gpu": 0.15, "cpu": 0.0}


@dataclass(frozen=True)
class Sizes:
    """All that differs between a model's benchmark on a GPU and on a CPU."""

    p99_ms: int
    batch_sizes: tuple[int, ...]
    instance_counts: tuple[int, ...]
    images: int = 0
    image_side: int = 0


SIZES = {
    ("banking77", "gpu"): Sizes(20, (8, 32, 128), (1, 2, 4)),
    ("banking77", "cpu"): Sizes(50, (8, 32, 128), (1, 2)),
    ("resnet50", "gpu"): Sizes(50, (8, 16, 32), (1, 2, 4), images=256, image_side=224),
    ("resnet50", "cpu"): Sizes(500, (4, 8, 16), (1, 2), images=128, image_side=64),
}
QUALITY = {
    "banking77": {"labels": "label", "metric": "accuracy"},
    "resnet50": {"metric": "cosine", "report": ["agreement"]},
}


def baseline_config(name: str, kind: str, shape: list[int], classes: int, device: str) -> str:
    """Return the config.pbtxt of a model whose one input has this name, data type and shape.

    It batches, which Triton's PyTorch backend does not do unasked. It names the device so that a
    GPU which autotune cannot use is an error, and never a CPU's figures under a GPU's name.
    """
    return (
        'backend: "pytorch"\n'
        f"max_batch_size: {BASELINE_BATCH_SIZE}\n"
        "dynamic_batching {}\n"
        f"instance_group [{{ kind: KIND_{device.upper()} }}]\n"
        f'input [{{ name: "{name}", data_type: {kind}, dims: {shape} }}]\n'
        f'output [{{ name: "{OUTPUT}", data_type: TYPE_FP32, dims: [{classes}] }}]\n'
    )


def model_file(work: Path, model: str) -> Path:
    """Return where the model is saved, inside its Triton folder."""
    return work / model / "1" / "model.pt"


def rows_file(work: Path, model: str) -> Path:
    """Return where the rows are saved that serve both as requests and as the evaluation set."""
    return work / f"{model}.npz"


def study(model: str, device: str, minutes: float) -> dict:
    """Return the study of a model, for a file in the folder that holds the model and its rows."""
    sizes, soak_s = SIZES[model, device], min(60, round(60 * minutes * SOAK_SHARES[device]))
    return {
        "name": model,
        "model": model,
        "server": {"launch": "embedded"},
        "target": {"p99_ms": sizes.p99_ms},
        "quality": {"data": rows_file(Path(), model).name, "max_drop": "1%", **QUALITY[model]},
        "search_space": {
            "precision": list(PRECISIONS),
            "max_batch_size": list(sizes.batch_sizes),
            "queue_delay_us": [sizes.p99_ms * 1000 * percent // 100 for percent in (0, 2, 10)],
            "instance_count": list(sizes.instance_counts),
            **(ON_A_GPU if device == "gpu" else {}),
        },
        # Each config on the front is deployed again to be confirmed, so the front is kept to one.
        "objectives": ["throughput"],
        # Rounds and a full soak would leave a budget this short no time to sweep.
        "budget": {"minutes": minutes, "rounds": 0, "soak_seconds": soak_s}
        | ({"build_minutes": minutes / 2} if device == "gpu" else {}),
    }


def write_study(work: Path, contents: dict) -> Path:
    """Write a study as JSON, which is also YAML, and return its path."""
    path = work / f"{contents['name']}.yaml"
    path.write_text(json.dumps(contents, indent=2), encoding="utf-8")
    return path
