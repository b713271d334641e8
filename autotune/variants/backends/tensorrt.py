"""TensorRT engines. The precision is in the graph, which is all that version 11 goes by."""

import re

from autotune.model.backends import Profile, shapes_text
from autotune.records.config import Variant
from autotune.study.site import Site
from autotune.variants.backend import Backend, Unbuildable, release

# How TensorRT and CUDA word it.
OUT_OF_MEMORY = re.compile(r"(?i)out ?of ?memory|insufficient (workspace|memory)")
STRONGLY_TYPED_FROM = (10, 12)
# Before that, a type in the graph must be allowed by a flag too. Layers that are not quantized are
# fp16. A bare --int8 would invent ranges, and is harmless here since the graph has its own.
ALLOWING_FLAGS = {
    "fp16": ["--fp16"],
    "bf16": ["--bf16"],
    "int8": ["--int8", "--fp16"],
    "fp8": ["--fp8", "--fp16"],
}


def obstacle(variant: Variant, site: Site) -> str | None:
    if "tensorrt" not in site.backends:
        return "the server has no tensorrt backend"
    if site.tensorrt is None:
        return "the server has no trtexec that we can run: list your own plan under 'variants'"
    if release(site.tensorrt) < (10,):
        return f"the server has TensorRT {site.tensorrt}, and builds need 10 or later"
    return "TensorRT has no dynamic quantization" if variant.quantization == "dynamic" else None


def trtexec_flags(precision: str | None, version: str, profile: Profile) -> list[str]:
    flags = [
        "--onnx=model.onnx",
        "--saveEngine=model.plan",
        "--timingCacheFile=timing.cache",
        "--skipInference",
    ]
    if release(version) >= STRONGLY_TYPED_FROM:
        flags.append("--stronglyTyped")
    else:
        flags += ALLOWING_FLAGS.get(precision or "", [])
    if precision == "fp32":
        flags.append("--noTF32")
    # A graph with no dynamic axis fails when it is given shapes.
    for bound, shapes in profile.items():
        if odd := [name for name in shapes if "," in name or "'" in name]:
            raise Unbuildable(f"trtexec cannot be given a shape for the input {odd[0]!r}")
        quoted = {f"'{name}'" if ":" in name else name: shape for name, shape in shapes.items()}
        flags += [f"--{bound}Shapes={shapes_text(quoted)}"] if shapes else []
    return flags


BACKEND = Backend("onnxruntime", ("gpu",), obstacle)
