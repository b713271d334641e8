"""Built variants, each under a hash of its source, its recipe and the libraries' versions.

The model as given is copied in too. So the server never touches the user's files, and an export
has the bytes that were measured, whatever has become of the original.
"""

import sys
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from autotune.data.rows import Rows
from autotune.hardware.host import Host
from autotune.model.files import files_under, hashes, sha256
from autotune.model.source import Model
from autotune.study.words import Record, Variant, digest
from autotune.variants.backend import Unbuildable
from autotune.variants.catalogue import BACKENDS

# Runs a command within a time limit in seconds, then removes a folder, however the caller ends.
# Returns None on success, and otherwise what went wrong.
RunCommand = Callable[[Sequence[str], float, Path], str | None]


class BuildJob(Record):
    variant: Variant
    as_given: bool
    quantize: bool
    version: int
    files: dict[str, Path]
    calibration: Path | None
    destination: Path


class Entry(Record):
    variant: Variant
    files: dict[str, str]


@dataclass(frozen=True)
class Built:
    key: str
    folder: Path  # a model folder, less its config.pbtxt
    files: dict[str, str]
    requirements: tuple[str, ...]


def variant_folder(cache: Path, key: str) -> Path:
    return cache / key / "model"


def build_variant(
    model: Model,
    variant: Variant,
    calibration: Rows | None,
    host: Host,
    cache: Path,
    run: RunCommand,
    timeout_s: float,
) -> Built:
    """Raises Unbuildable with the reason."""
    given = model.baseline(host.cores).variant
    quantize = variant.precision == "int8" and given.precision != "int8"
    rows = calibration if quantize and variant.quantization == "static" else None
    needs = ["numpy", *([BACKENDS[variant.backend].package] if variant.runtime == "runner" else [])]
    converters = ["onnx", "onnxruntime"] if quantize else []
    key = digest(
        {
            "source": model.hash,
            "variant": variant.model_dump(),
            "recipe": [sha256(path) for path in sorted(Path(__file__).parent.glob("*.py"))],
            "libraries": {name: version(name) for name in needs + converters},
            "calibration": None if rows is None else rows.hash,
            "checked_on": [host.cpu, host.half_precisions],
        }
    )[:20]

    files = _intact_files(cache / key)
    if files is None:
        if timeout_s <= 0:
            raise Unbuildable("budget.build_minutes ran out before it was built")
        scratch = cache / f".building-{uuid.uuid4().hex}"
        scratch.mkdir(parents=True)
        job = BuildJob(
            variant=variant,
            as_given=variant == given,
            quantize=quantize,
            version=model.version,
            files=model.files,
            calibration=None if rows is None else _save(rows, model, scratch / "rows.npz"),
            destination=cache / key,
        )
        (scratch / "job.json").write_text(job.model_dump_json())
        command = [sys.executable, "-P", "-m", "autotune.variants.worker", f"{scratch}/job.json"]
        fault = run(command, timeout_s, scratch)
        files = _intact_files(cache / key)
        if fault or files is None:
            raise Unbuildable(fault or "its files changed as it was built")
    requirements = tuple(f"{name}=={version(name)}" for name in needs)
    return Built(key, variant_folder(cache, key), files, requirements)


def _intact_files(entry: Path) -> dict[str, str] | None:
    try:
        recorded = Entry.model_validate_json((entry / "variant.json").read_text()).files
        return recorded if hashes(files_under(entry / "model")) == recorded else None
    except (OSError, ValueError):
        return None


def _save(rows: Rows, model: Model, path: Path) -> Path:
    """In the shapes that the graph sees, which are the requests' after any `reshape`."""
    arrays: dict[str, Any] = dict(rows.inputs)
    for entry in model.config.input:
        if entry.HasField("reshape"):
            batch = [1] * (model.config.max_batch_size > 0)
            arrays[entry.name] = arrays[entry.name].reshape(len(rows), *batch, *entry.reshape.shape)
    np.savez(path, **arrays)
    return path
