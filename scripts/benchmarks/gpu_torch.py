"""Does all of the GPU benchmark's work that needs PyTorch, and prints the result as JSON.

    python -m scripts.benchmarks.gpu_torch JOB ARGUMENTS_AS_JSON

Each job has a process of its own, so none is left on the GPU while autotune measures.
"""

import json
import os
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import Tensor, nn

from scripts.benchmarks import gpu_resnet, gpu_studies, gpu_transformer
from scripts.benchmarks.gpu_input import read_banking77

TORCH_DEVICES = {"gpu": "cuda", "cpu": "cpu"}
DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
TRITON_TYPES = {torch.int64: "TYPE_INT64", torch.float32: "TYPE_FP32"}
WARM_UP_CALLS = 4  # TorchScript profiles and then compiles a model over its first calls
BARE_S = 1.0


def _start(device: str) -> float:
    """Load the device's libraries, and return the seconds since this process began."""
    layers = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Flatten(), nn.Linear(8, 1))
    place = TORCH_DEVICES[device]
    layers.to(place)(torch.zeros(2, 3, 3, 3, device=place)).sum().item()
    return round(time.time() - psutil.Process().create_time(), 1)


def describe(device: str | None) -> dict:
    """Choose the device unless one is named, and say whether PyTorch computes on it."""
    has_gpu = torch.cuda.is_available()
    device = device or ("gpu" if has_gpu else "cpu")
    usable = has_gpu or device == "cpu"
    if usable:
        _start(device)
    return {"device": device, "usable": usable, "torch": torch.__version__}


def save(
    model: nn.Module, columns: dict[str, Tensor], work: Path, name: str, device: str
) -> Tensor:
    """Write a Triton model folder and its rows, and return the saved model's outputs on those.

    The first column is the input. The model is scripted, since a trace would fix its device.
    """
    path = gpu_studies.model_file(work, name)
    path.parent.mkdir(parents=True)
    torch.jit.script(model.cpu()).save(str(path))
    np.savez(gpu_studies.rows_file(work, name), **{k: v.numpy() for k, v in columns.items()})
    input_name, inputs = next(iter(columns.items()))
    if device == "gpu":  # the compiled variants are built from this
        shapes = ({0: torch.export.Dim.DYNAMIC},)
        program = torch.export.export(model, (inputs[:2].clone(),), dynamic_shapes=shapes)
        torch.export.save(program, path.with_suffix(".pt2"))
    place = TORCH_DEVICES[device]
    saved = torch.jit.load(str(path), map_location=place)
    with torch.inference_mode():
        outputs = torch.cat([saved(batch.to(place)).cpu() for batch in inputs.split(32)])
    config = gpu_studies.baseline_config(
        input_name, TRITON_TYPES[inputs.dtype], list(inputs.shape[1:]), outputs.shape[1], device
    )
    (work / name / "config.pbtxt").write_text(config, encoding="utf-8")
    return outputs


def _build_banking77(banking77: Path, work: Path, device: str) -> str:
    # Its steps are too small to gain from threads, which stall each other on a busy machine.
    torch.set_num_threads(1)
    train, test = read_banking77(banking77)
    model, ids, labels = gpu_transformer.build(train, test, TORCH_DEVICES[device])
    outputs = save(model, {"input_ids": ids, "label": labels}, work, "banking77", device)
    accuracy = float((outputs.argmax(1) == labels).float().mean())
    return (
        f"A transformer of {gpu_transformer.LAYERS} layers and {_millions(model)} parameters, "
        f"trained here on {len(train.texts):,} queries of BANKING77. A request is one of the "
        f"{len(ids):,} test queries, as {gpu_transformer.TOKENS} token ids. In PyTorch alone, "
        f"its accuracy on them is {accuracy:.2%}."
    )


def _build_resnet50(work: Path, device: str) -> str:
    sizes = gpu_studies.SIZES["resnet50", device]
    model, images = gpu_resnet.build(sizes.images, sizes.image_side, TORCH_DEVICES[device])
    outputs = save(model, {"pixels": images}, work, "resnet50", device)
    similarities = torch.cosine_similarity(outputs[None], outputs[:, None], dim=2)
    between_images = float(similarities[~torch.eye(len(outputs), dtype=torch.bool)].mean())
    return (
        f"A ResNet-50 of {_millions(model)} parameters, with random weights. A request is one of "
        f"{len(images)} crops of two photographs, {sizes.image_side} pixels square in fp32 "
        f"({images[0].nbytes / 1e3:.0f} KB). Its outputs are judged against the baseline's; those "
        f"of two different images have a mean cosine of {between_images:.2f}."
    )


def _millions(model: nn.Module) -> str:
    return f"{sum(parameter.numel() for parameter in model.parameters()) / 1e6:.1f} million"


def build(model: str, banking77: str, work: str, device: str) -> dict:
    """Build and save a model. Return its description, and how long PyTorch took to start."""
    startup_s = _start(device)
    if model == "banking77":
        description = _build_banking77(Path(banking77), Path(work), device)
    else:
        description = _build_resnet50(Path(work), device)
    config = Path(work, model, "config.pbtxt").read_text(encoding="utf-8")
    return {"description": description, "config_pbtxt": config, "startup_s": startup_s}


def rows_per_second(
    call: Callable[[], object],
    synchronize: Callable[[], None],
    rows: int,
    clock: Callable[[], float] = time.perf_counter,
) -> float:
    """Warm up, call back to back for BARE_S, and count the time until the device has finished."""
    for _ in range(WARM_UP_CALLS):
        call()
    synchronize()
    calls, began = 0, clock()
    while clock() - began < BARE_S:
        call()
        calls += 1
    synchronize()
    return calls * rows / (clock() - began)


@torch.inference_mode()
def bare(
    model: str, work: str, device: str, precision: str, provider: str | None, gpu: str | None
) -> dict:
    """Time the saved model in a plain loop, at each batch size, on rows already on the device.

    `gpu` is the UUID of the one that autotune chose, since a machine may have several.
    A `provider` of "cudnn" is PyTorch's default, which has tf32 in convolutions alone.
    """
    if gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu  # read when CUDA is first used
    place, dtype = TORCH_DEVICES[device], DTYPES.get(precision, torch.float32)
    tf32 = precision == "tf32"
    torch.backends.cudnn.allow_tf32 = tf32
    torch.backends.cuda.matmul.allow_tf32 = tf32 and provider != "cudnn"
    module = torch.jit.load(str(gpu_studies.model_file(Path(work), model)), map_location=place)
    module.to(dtype)
    with np.load(gpu_studies.rows_file(Path(work), model)) as columns:
        inputs = torch.from_numpy(columns[columns.files[0]])
    inputs = inputs.to(place, dtype if inputs.is_floating_point() else None)
    synchronize = getattr(torch, place).synchronize
    # With no target to meet, the loop may gain from a larger batch than any in the search space.
    swept = gpu_studies.SIZES[model, device].batch_sizes
    rates = {}
    for size in (4 * max(swept), *reversed(swept)):
        batch = inputs[torch.arange(size) % len(inputs)]
        rates[size] = round(rows_per_second(lambda b=batch: module(b), synchronize, size), 1)
    best = max(rates, key=rates.__getitem__)
    return {"precision": precision, "batch_size": best, "rps": rates[best], "by_batch_size": rates}


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*torch.jit")  # deprecated, and still what Triton loads
    job = {"describe": describe, "build": build, "bare": bare}[sys.argv[1]]
    print(json.dumps(job(**json.loads(sys.argv[2]))))
