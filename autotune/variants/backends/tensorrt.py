"""Builds TensorRT engines. The precision is in the graph, which is all that version 11 goes by."""

import re
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from autotune.model.pbtxt import ModelConfig
from autotune.model.source import Model
from autotune.records import Config, Variant, digest
from autotune.study.site import Site
from autotune.variants.backend import Backend, EngineJob, OutOfMemory, ShapeProfile, Unbuildable
from autotune.variants.builder import Builder
from autotune.variants.cache import Built, keep, variant_folder
from autotune.variants.profile import shapes_text

# How TensorRT and CUDA say that memory ran out.
OUT_OF_MEMORY = re.compile(r"(?i)out ?of ?memory|insufficient (workspace|memory)")
STRONGLY_TYPED_FROM = (10, 12)
# Older releases also need a flag to allow each type in the graph. Layers that are not quantized are
# fp16. A bare --int8 would invent ranges, and is harmless here since the graph has its own.
ALLOWING_FLAGS = {
    "fp16": ["--fp16"],
    "bf16": ["--bf16"],
    "int8": ["--int8", "--fp16"],
    "fp8": ["--fp8", "--fp16"],
}


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")))


def trtexec_flags(precision: str | None, version: str, profile: ShapeProfile) -> list[str]:
    flags = ["--onnx=model.onnx", "--saveEngine=model.plan", "--timingCacheFile=timing.cache"]
    flags.append("--skipInference")
    if _release(version) >= STRONGLY_TYPED_FROM:
        flags.append("--stronglyTyped")
    else:
        flags += ALLOWING_FLAGS.get(precision or "", [])
    if precision == "fp32":
        flags.append("--noTF32")
    for bound, shapes in profile.items():
        if odd := [name for name in shapes if "," in name or "'" in name]:
            raise Unbuildable(f"trtexec cannot be given a shape for the input {odd[0]!r}")
        quoted = {f"'{name}'" if ":" in name else name: shape for name, shape in shapes.items()}
        if shapes:  # a graph with no dynamic axis fails when it is given any
            flags.append(f"--{bound}Shapes={shapes_text(quoted)}")
    return flags


class TensorRt(Backend):
    def open_file(self, model: Model, like: Model | None, place: str) -> Model:
        return replace(model, files={"1/model.plan": model.path})

    def obstacle(self, variant: Variant, model: Model, site: Site) -> str | None:
        assert model.graph
        if model.graph.classical:
            return f"TensorRT has no {model.graph.classical[0]} operator"
        if scalars := [tensor.name for tensor in model.graph.inputs if not tensor.shape]:
            return f"a plan in Triton takes no scalar: export '{scalars[0]}' with one axis"
        if "tensorrt" not in site.backends:
            return "the server has no tensorrt backend"
        if site.tensorrt is None:
            return "the server has no trtexec that we can run: list your own plan under 'variants'"
        if _release(site.tensorrt) < (10,):
            return f"the server has TensorRT {site.tensorrt}, and builds need 10 or later"
        return "TensorRT has no dynamic quantization" if variant.quantization == "dynamic" else None

    def compile(self, builder: Builder, built: Built, job: EngineJob) -> Built:
        if not job.model.graph:  # it is a plan already
            return built
        # A plan is good for one kind of GPU and one TensorRT, and so is a timing cache.
        trtexec, gpu, cache = builder.trtexec, builder.site.gpu, builder.cache
        assert trtexec and gpu
        flags = trtexec_flags(job.variant.precision, trtexec.version, job.profile)
        made_on = digest([gpu.name, gpu.compute_capability, trtexec.version, trtexec.origin])[:20]
        key, timings = digest([built.key, flags, made_on])[:20], cache / f"{made_on}.timings"

        def by_trtexec(scratch: Path, seconds: float) -> str | None:
            model = shutil.copytree(built.folder, scratch / "entry" / "model")
            folder = model / str(job.model.version)
            for path in list(folder.iterdir()):
                path.rename(scratch / path.name)
            if timings.exists():
                shutil.copyfile(timings, scratch / "timing.cache")
            with trtexec.run(flags, seconds, scratch) as fault:
                if fault and OUT_OF_MEMORY.search(fault):
                    raise OutOfMemory(fault)
                if fault or not (scratch / "model.plan").exists():
                    return fault or "trtexec wrote no engine"
                (scratch / "model.plan").rename(folder / "model.plan")
                if (scratch / "timing.cache").exists():
                    (scratch / "timing.cache").rename(timings)
                keep(scratch, job.variant, cache / key)
            return None

        files = builder.cached(key, by_trtexec, job.deadline)
        return replace(built, key=key, folder=variant_folder(cache, key), files=files)

    def export_warnings(self, config: Config, served: ModelConfig, native: bool) -> Iterator[str]:
        yield "a plan loads only on the kind of GPU, and the TensorRT, that built it"
        if config.precision and not config.name and any(-1 in t.dims for t in served.input):
            yield "the plan takes only the range of shapes that the study's data had"


BACKEND = TensorRt(
    "tensorrt",
    reads="onnxruntime",
    devices=("gpu",),
    platforms=("tensorrt_plan",),
    suffixes=(".plan", ".engine"),
    knobs={"cuda_graphs": (False, True)},
    builds_engines=True,
    overlaps_batches=True,
)
