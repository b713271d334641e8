"""Which variants a model can have on a server, and why not the others."""

from collections.abc import Iterator

from autotune.errors import distribution, install_command
from autotune.model.placement import CUDA_BUILDS, TF32_CONVOLUTIONS
from autotune.model.source import Model
from autotune.records.config import Variant
from autotune.records.run import LeftOut
from autotune.study.site import Site
from autotune.study.space import ModelSpace
from autotune.variants.backend import gpu_obstacle
from autotune.variants.backends import onnxruntime, openvino, pytorch, tensorrt

BACKENDS = {
    "onnxruntime": onnxruntime.BACKEND,
    "openvino": openvino.BACKEND,
    "pytorch": pytorch.BACKEND,
    "tensorrt": tensorrt.BACKEND,
}
NO_CALIBRATION = "static {precision} needs real rows to calibrate on: set calibration.data"
# By the chance of winning: fp16 is fast and seldom fails on quality, and 8 bits are faster but may.
LIKELIEST_FIRST = ("fp16", "int8", "fp8", "bf16", "tf32", "fp32")


def build_order(variant: Variant) -> tuple[int, bool]:
    """Give the key that sorts the likeliest winners first, in case the time for builds runs out."""
    known = variant.precision in LIKELIEST_FIRST
    rank = LIKELIEST_FIRST.index(str(variant.precision)) if known else 0
    return rank, variant.backend != "tensorrt"


def is_converted(variant: Variant, model: Model) -> bool:
    """TF32 is a way to compute an fp32 model."""
    return (variant.precision or "").replace("tf32", "fp32") != (model.precision or "")


def needs_strict_fp32(model: Model, variant: Variant, site: Site) -> bool:
    """Whether PyTorch would compute part of this fp32 variant in tf32, unless it is told not to."""
    lowers = model.convolves and variant.on_gpu and site.gpu is not None and site.gpu.has_tf32
    return lowers and variant.precision == "fp32"


def choose_variants(
    model: Model, given: Variant, asked: ModelSpace, site: Site, no_rows: str | None
) -> tuple[tuple[Variant, ...], tuple[LeftOut, ...]]:
    """`no_rows` says why a {precision} cannot be calibrated, where there are no rows for it."""
    backends = asked.backend or [given.backend]
    # A preset names backends for several kinds of model.
    readers = [
        name for name in backends if name in BACKENDS and BACKENDS[name].reads == model.backend
    ]
    reasons = {
        variant: None if variant == given else _obstacle(variant, model, site, no_rows)
        for backend in readers or backends
        for variant in _asked_of(backend, model, given, asked, site)
    }
    kept = tuple(variant for variant, reason in reasons.items() if not reason)
    left_out = tuple(LeftOut(variant=v, reason=reason) for v, reason in reasons.items() if reason)
    return kept if model.convertible else kept or (given,), left_out


def _asked_of(
    backend: str, model: Model, given: Variant, space: ModelSpace, site: Site
) -> Iterator[Variant]:
    asked, own = space.of(backend), backend == given.backend
    possible = BACKENDS[backend].devices if backend in BACKENDS else (given.device,)
    runtime = given.runtime if own else site.runtime(backend)
    for device in asked.device or [given.device if given.device in possible else possible[0]]:
        on_gpu = device == "gpu"
        if own and on_gpu and given.provider == TF32_CONVOLUTIONS:
            # The native backend computes in no other way, so there it stands for both precisions.
            stands_in = runtime == "native" and {"fp32", "tf32"} & set(asked.precision or ())
            if stands_in or not asked.precision:
                yield given
            if not asked.precision:
                continue
        provided = on_gpu and backend == "onnxruntime" and model.graph
        usual = given.precision if device == given.device else model.precision
        for provider in (asked.provider or [given.provider or "cuda"]) if provided else [None]:
            for precision in asked.precision or [usual]:
                kinds: tuple[str | None, ...] = (None,)
                if precision == model.precision:
                    kinds = (given.quantization,)
                elif precision in ("int8", "fp8"):
                    kinds = ("static",) if on_gpu or precision == "fp8" else asked.quantization
                for quantization in kinds:
                    yield Variant(
                        backend=backend,
                        runtime="native" if backend == "tensorrt" else runtime,
                        device=device,
                        provider=provider,
                        precision=precision,
                        quantization=quantization,
                    )


def _obstacle(variant: Variant, model: Model, site: Site, no_rows: str | None) -> str | None:
    if not model.convertible or model.torch == "compiled":
        kind = "an AOTInductor package" if model.torch else f"a {model.backend} model"
        return f"{kind} is tuned on its serving knobs alone"
    backend = BACKENDS.get(variant.backend)
    if backend is None or backend.reads != model.backend:
        return f"a model for {model.backend} does not run on the {variant.backend} backend"
    if variant.device not in backend.devices:
        return f"{variant.backend} does not run on the {variant.device.upper()}"
    converted = is_converted(variant, model)
    if converted and model.precision != "fp32":
        return f"the model is already {model.precision}; give the fp32 original to compare"
    if variant.on_gpu:
        if site.gpu is None:
            return "the server has no GPU to use"
        if reason := gpu_obstacle(variant.precision, site.gpu):
            return reason
    elif variant.precision in ("tf32", "fp8"):
        return f"no CPU computes in {variant.precision}"
    if variant.runtime == "runner":
        if "python" not in site.backends:
            return f"the server has no {variant.backend} backend"
        if site.own_python and not distribution(str(backend.package)):
            return f"{backend.package} is not installed: {install_command(backend.extra)}"
        if variant.on_gpu and variant.backend in site.cpu_only:
            return f"this {backend.package} has no CUDA support: {CUDA_BUILDS[variant.backend]}"
    if reason := backend.obstacle(variant, site):
        return reason
    if variant.runtime == "native" and needs_strict_fp32(model, variant, site):
        return "Triton's PyTorch backend cannot be kept from computing convolutions in tf32"
    if converted and variant.quantization == "static" and no_rows:
        return no_rows.format(precision=variant.precision)
    return None
