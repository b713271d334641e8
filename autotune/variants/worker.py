"""Builds one variant: `python -m autotune.variants.worker JOB.json`.

Converters crash, hang and hold on to memory, so each build has a process of its own.
"""

import os
import shutil
import sys
from pathlib import Path

import numpy as np

from autotune.errors import described
from autotune.records import Record, Variant
from autotune.records.backends import BACKENDS, BackendRow
from autotune.study.arrays import Array
from autotune.variants.backend import Unbuildable
from autotune.variants.backends import backend_named
from autotune.variants.cache import keep


class BuildJob(Record):
    variant: Variant
    row: BackendRow  # of its backend, which the worker's own registry may lack
    as_given: bool
    convert: bool
    version: int
    files: dict[str, Path]
    calibration: Path | None
    destination: Path
    outputs: tuple[str, ...] = ()  # the only outputs to keep in the graph; empty to keep all
    freed: tuple[str, ...] = ()  # the inputs whose declared length is to be made free
    memo: Path | None = None  # of the mixes' plan
    gpu: str | None = None


def build(job: BuildJob, scratch: Path) -> None:
    model, variant = scratch / "entry" / "model", job.variant
    if job.row.module:
        BACKENDS[variant.backend] = job.row
    backend, folder = backend_named(variant.backend), model / str(job.version)
    folder.mkdir(parents=True)
    for name, source in job.files.items():
        (model / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, model / name)
        (model / name).chmod(source.stat().st_mode & 0o111 | 0o644)
    if job.outputs:
        from autotune.variants.graphs import keep_outputs

        keep_outputs(folder / "model.onnx", job.outputs)
    if job.freed:
        from autotune.variants.graphs import free_length

        free_length(folder / "model.onnx", job.freed)
    if job.gpu and not job.as_given:
        os.environ["CUDA_VISIBLE_DEVICES"] = job.gpu
    # OpenVINO lowers the precision of an fp32 graph itself.
    if job.convert and (variant.on_gpu or variant.quantization):
        _convert(folder, scratch, job)
    if not job.as_given:
        backend.finish(folder, variant, scratch)
    if variant.runtime == "runner":
        shutil.copyfile(backend.runner, folder / "model.py")
    else:
        backend.lay_out_native(folder)
    if not any(folder.iterdir()):  # Triton needs an ensemble's empty folder; a copy would lose it
        (folder / ".keep").touch()
    keep(scratch, variant, job.destination)


def _feeds(path: Path) -> list[dict[str, Array]]:
    feeds: dict[str, dict[str, Array]] = {}
    for key, tensor in np.load(path).items():
        row, _, name = key.partition("/")
        feeds.setdefault(row, {})[name] = tensor
    return list(feeds.values())


def _convert(folder: Path, scratch: Path, job: BuildJob) -> None:
    from autotune.variants import half, mixing, quantize

    variant, precision = job.variant, str(job.variant.precision)
    rows = _feeds(job.calibration) if job.calibration else None
    source, target = folder.rename(scratch / "fp32") / "model.onnx", folder / "model.onnx"
    folder.mkdir()
    mix = mixing.Mix(variant.mix, job.memo) if variant.mix and job.memo else None
    if not variant.quantization:
        half.convert(source, target, precision, rows)
    elif variant.quantization == "dynamic":
        quantize.dynamically(source, target, scratch, rows or [], mix)
    elif not variant.on_gpu:
        quantize.for_cpu(source, target, scratch, rows or [], mix)
    else:
        assert rows is not None
        # ONNX Runtime's provider allows one lower precision at a time, so there the rest is fp32.
        between = target if variant.provider else scratch / "quantized.onnx"
        quantize.for_tensorrt(source, between, scratch, rows, precision, mix)
        if between != target:
            half.convert(between, target, "fp16")


if __name__ == "__main__":
    path = Path(sys.argv[1])
    try:
        build(BuildJob.model_validate_json(path.read_text()), path.parent)
    except Unbuildable as error:
        sys.exit(" ".join(str(error).split()))
    except Exception as error:
        sys.exit(f"its build failed: {described(error)}")
