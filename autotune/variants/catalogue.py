"""Which variants a model can have on a machine, and why not the others."""

from collections.abc import Sequence

from autotune.errors import install_command, installed
from autotune.hardware.host import Host
from autotune.study.words import LeftOut, Variant
from autotune.variants import onnxruntime_backend, openvino_backend

BACKENDS = {"onnxruntime": onnxruntime_backend.BACKEND, "openvino": openvino_backend.BACKEND}


def choose_variants(
    given: Variant,
    backends: Sequence[str],
    precisions: Sequence[str | None],
    quantizations: Sequence[str],
    host: Host,
    can_calibrate: bool,
) -> tuple[tuple[Variant, ...], tuple[LeftOut, ...]]:
    asked = [
        given.but(backend=backend, precision=precision, quantization=quantization)
        for backend in backends
        for precision in precisions
        for quantization in (
            [given.quantization]
            if precision == given.precision
            else quantizations
            if precision == "int8"
            else [None]
        )
    ]
    reasons = {variant: _obstacle(variant, given, host, can_calibrate) for variant in asked}
    kept = tuple(variant for variant, reason in reasons.items() if not reason)
    left_out = tuple(LeftOut(variant=v, reason=reason) for v, reason in reasons.items() if reason)
    return ((given,) if given.backend == "python" else kept), left_out


def _obstacle(variant: Variant, given: Variant, host: Host, can_calibrate: bool) -> str | None:
    if variant == given:
        return None
    if given.backend == "python":
        return "a Python model is tuned on its serving knobs alone"
    if variant.backend not in BACKENDS:
        return f"an ONNX model does not run on the {variant.backend} backend"
    backend = BACKENDS[variant.backend]
    converted = variant.precision != given.precision
    if converted and given.precision != "fp32":
        return f"the model is already {given.precision}; give the fp32 original to compare"
    if not installed(backend.package):
        return f"{backend.package} is not installed: {install_command(backend.extra)}"
    if converted and variant.quantization == "static" and not can_calibrate:
        return "static int8 needs real rows to calibrate on: set calibration.data"
    return backend.obstacle(variant, host)
