"""Decides which variants a model can have on a server, and why not the others."""

from collections.abc import Iterator, Sequence

from autotune.errors import distribution, install_command
from autotune.model.graph import Graph
from autotune.model.source import Model
from autotune.records import SEARCH, LeftOut, Variant
from autotune.records.backends import INDUCTOR, RUNNER_HOST
from autotune.study.site import Site
from autotune.study.space import ModelSpace
from autotune.variants.backend import gpu_obstacle
from autotune.variants.backends import backend_named

NO_CALIBRATION = "static {precision} needs real rows to calibrate on: set calibration.data"
# By the chance of winning: fp16 is fast and seldom fails on quality, and 8 bits are faster but may.
LIKELIEST_FIRST = ("fp16", "int8", "fp8", "bf16", "tf32", "fp32")


def build_order(variant: Variant) -> tuple[bool, int, bool]:
    """Return a key that sorts the likeliest winners first, in case the time for builds runs out.
    Compiling takes minutes, so it comes after all that takes seconds."""
    rank = LIKELIEST_FIRST.index(variant.precision) if variant.precision in LIKELIEST_FIRST else 0
    return variant.provider == INDUCTOR, rank, not backend_named(variant.backend).builds_engines


def is_converted(variant: Variant, model: Model) -> bool:
    """Say whether a variant's weights have another precision than the model's. TF32 is fp32."""
    return (variant.precision or "").replace("tf32", "fp32") != (model.precision or "")


def choose_variants(
    model: Model, given: Variant, asked: ModelSpace, site: Site, no_rows: str | None
) -> tuple[tuple[Variant, ...], tuple[LeftOut, ...]]:
    """Return the variants that can run, and those left out. If there are no calibration rows,
    `no_rows` says why, with a {precision} to fill in."""
    backends = asked.backend or [given.backend]
    # A preset names backends for several kinds of model.
    readers = [name for name in backends if backend_named(name).reads in model.readable]
    reasons = {
        variant: None if variant == given else _obstacle(variant, form, site, no_rows)
        for backend in readers or backends
        for form in [model.read_by(backend_named(backend).reads)]
        for variant in _asked_of(backend, form, given, asked, site)
    }
    kept = tuple(variant for variant, reason in reasons.items() if not reason)
    left_out = tuple(LeftOut(variant=v, reason=reason) for v, reason in reasons.items() if reason)
    return kept if model.convertible else kept or (given,), left_out


def mixes_of(variants: Sequence[Variant], model: Model, asked: ModelSpace) -> tuple[Variant, ...]:
    """List the mixes that may stand in for those of the variants that fail their bar."""
    found = []
    for variant in variants:
        if not (
            model.read_by(backend_named(variant.backend).reads).graph
            and is_converted(variant, model)
        ):
            continue
        levels = {"int8": SEARCH.mixes, "fp16": int(variant.on_gpu)}.get(str(variant.precision), 0)
        if asked.of(variant.backend).mixed_precision is not False:
            found += [variant.but(mix=level + 1) for level in range(levels)]
    return tuple(found)


def _asked_of(
    name: str, model: Model, given: Variant, space: ModelSpace, site: Site
) -> Iterator[Variant]:
    """Yield each variant that a study asks of one backend, whether or not it can run."""
    asked, own, backend = space.of(name), name == given.backend, backend_named(name)
    possible = backend.devices if backend.reads else (given.device,)
    runtime = given.runtime if own else "native" if backend.builds_engines else site.runtime(name)
    runtime = "runner" if model.needs_runner else runtime
    for device in asked.device or [given.device if given.device in possible else possible[0]]:
        placed, on_gpu = Variant(backend=name, runtime=runtime, device=device), device == "gpu"
        if own and on_gpu and given.provider and given.provider == backend.mixed_provider:
            # The native backend computes in no other way, so there it stands for both precisions.
            stands_in = runtime == "native" and {"fp32", "tf32"} & set(asked.precision or ())
            if stands_in or not asked.precision:
                yield given
            if not asked.precision:
                continue
        usual = given.precision if device == given.device else model.precision
        for provider in backend.providers(asked, model, given, on_gpu):
            for precision in asked.precision or [usual]:
                kinds: tuple[str | None, ...] = (None,)
                if precision == model.precision:
                    kinds = (given.quantization,)
                elif precision in ("int8", "fp8"):
                    kinds = ("static",) if on_gpu or precision == "fp8" else asked.quantization
                for kind in kinds:
                    yield placed.but(provider=provider, precision=precision, quantization=kind)


def _obstacle(variant: Variant, model: Model, site: Site, no_rows: str | None) -> str | None:
    if not model.convertible or model.torch == "compiled":
        kind = "an AOTInductor package" if model.torch else f"a {model.backend} model"
        return f"{kind} is tuned on its serving knobs alone"
    backend = backend_named(variant.backend)
    if backend.reads != model.backend:
        return f"a model for {model.backend} does not run on the {variant.backend} backend"
    if variant.device not in backend.devices:
        return f"{variant.backend} does not run on the {variant.device.upper()}"
    converted = is_converted(variant, model)
    if converted and model.precision != "fp32":
        return f"the model is already {model.precision}; give the fp32 original to compare"
    if converted and model.graph and (reason := _lacks_layers(variant, model.graph)):
        return reason
    if variant.on_gpu:
        if site.gpu is None:
            return "the server has no GPU to use"
        if reason := gpu_obstacle(variant.precision, site.gpu):
            return reason
    elif variant.precision in ("tf32", "fp8"):
        return f"no CPU computes in {variant.precision}"
    if variant.runtime == "runner":
        if RUNNER_HOST not in site.backends:
            return f"the server has no {variant.backend} backend"
        if site.own_python and not distribution(str(backend.package)):
            return f"{backend.package} is not installed: {install_command(backend.extra)}"
        if variant.on_gpu and variant.backend in site.cpu_only:
            return f"this {backend.package} has no CUDA support: {backend.cuda_fix}"
    if reason := backend.obstacle(variant, model, site):
        return reason
    if converted and variant.quantization == "static" and no_rows:
        return no_rows.format(precision=variant.precision)
    return None


def _lacks_layers(variant: Variant, graph: Graph) -> str | None:
    """Say why a graph has nothing that could compute in a variant's lower precision."""
    if graph.classical and not graph.layers:
        return f"its {graph.classical[0]} operator has no lower precision"
    if variant.quantization and not graph.layers:
        return "it has no MatMul, Gemm or Conv with a weight to quantize"
    if variant.quantization == "dynamic" and graph.layers == {"Conv"}:
        return "it has no MatMul or Gemm with a weight to quantize"
    if variant.quantization == "static" and not graph.outer_layers:
        return "its layers are inside branches or loops, where they cannot be calibrated"
    return None
