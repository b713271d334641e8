"""Builds a variant, unless the cache has it: its graph in a worker, and then any engine."""

import os
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from autotune.data.rows import Rows
from autotune.errors import distribution
from autotune.hardware.host import read_host
from autotune.model.files import sha256
from autotune.model.source import Model
from autotune.records import Variant, digest
from autotune.records.backends import INDUCTOR, RUNNER_HOST, backend_row
from autotune.study.site import Site
from autotune.variants.backend import EngineJob, OutOfMemory, ShapeProfile, Trtexec, Unbuildable
from autotune.variants.backends import backend_named
from autotune.variants.cache import Built, intact_files, new_scratch, variant_folder
from autotune.variants.catalogue import is_converted
from autotune.variants.profile import graph_shape, shape_profile
from autotune.variants.rendering import render, served_as
from autotune.variants.worker import BuildJob, build

SMALL_BYTES = 2**26  # a model that copies in less time than a worker takes to start

# Runs a command within a time limit in seconds, then removes a folder, however the caller ends.
# Returns None on success, and otherwise what went wrong.
RunCommand = Callable[[Sequence[str], float, Path], str | None]


@dataclass(frozen=True)
class Builder:
    cache: Path
    site: Site
    run: RunCommand
    trtexec: Trtexec | None = None

    def build(
        self,
        model: Model,
        variant: Variant,
        timeout_s: float,
        as_given: bool = False,
        calibration: Rows | None = None,
        profile: ShapeProfile | None = None,
    ) -> Built:
        """Build a variant, or find it in the cache. Raise Unbuildable with the reason."""
        deadline, backend = time.monotonic() + timeout_s, backend_named(variant.backend)
        model = model.read_by(backend.reads)
        convert = bool(model.graph) and not as_given and is_converted(variant, model)
        rows = (
            calibration if convert and (variant.quantization == "static" or variant.mix) else None
        )
        package = backend.package if variant.runtime == "runner" else None
        needs = ["numpy", package] if package else [] if model.convertible else ["numpy"]
        needs += model.packages
        libraries = [*needs, *(["onnx", "onnxruntime"] if convert else [])]
        outputs = _outputs_to_keep(model, variant)
        padding = model.padding if variant.runtime == "runner" else None
        is_freed = padding and padding.is_sent and not (as_given or backend.needs_shapes(variant))
        freed = padding.fixed if padding and is_freed else ()
        gpu = self.site.gpu if variant.on_gpu else None
        ingredients = {
            "source": model.hash,
            "variant": variant.model_dump(),
            "as_given": as_given,
            "outputs": outputs,
            "recipe": [sha256(path) for path in sorted(Path(__file__).parent.rglob("*.py"))],
            "libraries": list(map(distribution, libraries)),
            "calibration": None if rows is None else rows.hash,
            "checked_on": [read_host().cpu, self.site.half_precisions],
        }
        ingredients |= {"freed": freed, "gpu": variant.provider == INDUCTOR and gpu and gpu.name}
        key = digest(ingredients)[:20]
        ranked = [ingredients[name] for name in ("source", "recipe", "calibration")]
        memo = self.cache / f"{digest([ranked, variant.quantization, variant.on_gpu])[:20]}.mixes"

        def in_a_worker(scratch: Path, seconds: float) -> str | None:
            job = BuildJob(
                variant=variant,
                row=backend_row(variant.backend),
                as_given=as_given,
                convert=convert,
                version=model.version,
                files=model.files,
                calibration=None if rows is None else _save(rows, model, scratch / "rows.npz"),
                destination=self.cache / key,
                outputs=outputs,
                freed=freed,
                memo=memo,
                gpu=gpu.uuid if gpu else None,
            )
            if as_given and sum(map(os.path.getsize, model.files.values())) < SMALL_BYTES:
                return _copied(job, scratch)
            (scratch / "job.json").write_text(job.model_dump_json())
            worker = [sys.executable, "-P", "-m", "autotune.variants.worker"]
            return self.run([*worker, f"{scratch}/job.json"], seconds, scratch)

        files = self.cached(key, in_a_worker, deadline)
        unchanged = as_given or backend.is_unchanged(variant, model, self.site)
        config = served_as(model.config, variant, unchanged, profile)
        if padding:
            config.parameters["runner_mask"].string_value = padding.mask
            config.parameters["runner_longest"].string_value = str(padding.longest)
        if padding and freed:
            config.parameters["runner_length"].string_value = str(padding.longest)
        pins = self._pins(needs, variant) if config.backend == RUNNER_HOST else ()
        folder = variant_folder(self.cache, key)
        built = Built(key, folder, files, pins, config, partial(render, config))
        return backend.compile(self, built, EngineJob(model, variant, profile or {}, deadline))

    def build_largest(
        self,
        model: Model,
        variant: Variant,
        timeout_s: float,
        calibration: Rows | None,
        sets: Sequence[Rows],
        batch_sizes: Sequence[int],
    ) -> Built:
        """Build a variant for the shapes in `sets`, at all the batch sizes that fit the GPU."""
        deadline, sizes = time.monotonic() + timeout_s, sorted(set(batch_sizes))
        while True:
            profile, seconds = shape_profile(model, sets, sizes), deadline - time.monotonic()
            try:
                built = self.build(model, variant, seconds, False, calibration, profile)
            except OutOfMemory:
                sizes = [size for size in sizes if 0 < size <= sizes[-1] // 2]
                if not sizes:
                    raise
            else:
                shrunk = sizes[-1] < max(batch_sizes)
                return replace(built, most_batch=sizes[-1]) if shrunk else built

    def cached(
        self, key: str, make: Callable[[Path, float], str | None], deadline: float
    ) -> dict[str, str]:
        """Return the hashes of a cache entry's files, after calling `make` if it is missing."""
        if (files := intact_files(self.cache / key)) is not None:
            return files
        if (seconds := deadline - time.monotonic()) <= 0:
            raise Unbuildable("budget.build_minutes ran out before it was built")
        fault = make(new_scratch(self.cache), seconds)
        files = intact_files(self.cache / key)
        if fault or files is None:
            raise Unbuildable(fault or "its files changed as it was built")
        return files

    def _pins(self, modules: Sequence[str], variant: Variant) -> tuple[str, ...]:
        """Return a variant's requirements, with versions if the server uses this Python."""
        if not self.site.own_python:
            backend = backend_named(variant.backend)
            on_gpu = {backend.package: backend.gpu_package} if variant.on_gpu else {}
            return tuple(on_gpu.get(name) or name for name in modules)
        return tuple("==".join(found) for name in modules if (found := distribution(name)))


def _copied(job: BuildJob, scratch: Path) -> str | None:
    """Copy a model as it is, in this process. Return what went wrong, or None."""
    try:
        build(job, scratch)
    except OSError as error:
        return str(error)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return None


def _outputs_to_keep(model: Model, variant: Variant) -> tuple[str, ...]:
    """Return the declared outputs if the graph has others, since Triton's TensorRT backend loads
    only a config that lists all of an engine's. Otherwise return none."""
    declared = tuple(output.name for output in model.config.output)
    has_others = model.graph is not None and len(declared) < len(model.graph.outputs)
    return declared if has_others and backend_named(variant.backend).builds_engines else ()


def _save(rows: Rows, model: Model, path: Path) -> Path:
    """Save calibration rows with each tensor apart, as ROW/NAME, since rows may differ in shape."""
    arrays: dict[str, Any] = {}
    for row in range(len(rows)):
        for name, tensor in rows.request(row).items():
            plain = tensor.astype(bytes) if tensor.dtype.kind == "O" else tensor
            arrays[f"{row}/{name}"] = plain.reshape(graph_shape(model, name, tensor.shape))
    np.savez(path, **arrays)
    return path
