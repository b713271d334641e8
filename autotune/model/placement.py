"""Where and how a server would run a model as it is given."""

from autotune.errors import BadInput, install_command
from autotune.model import pbtxt
from autotune.model.backends import accelerator
from autotune.model.knobs import THREADS
from autotune.model.source import Model
from autotune.records.config import Config, Variant
from autotune.study.site import Site

# Left to itself, PyTorch has cuDNN compute fp32 convolutions in tf32, and nothing else.
TF32_CONVOLUTIONS = "cudnn"
CUDA_BUILDS = {
    "onnxruntime": "replace onnxruntime by its GPU build, since the two conflict; "
    + install_command("embedded-gpu"),
    "pytorch": "install a CUDA build of torch",
}


def needs_gpu(model: Model) -> bool:
    groups = model.config.instance_group
    return model.backend == "tensorrt" or any(map(pbtxt.asks_for_gpu, groups))


def leaves_device_open(model: Model) -> bool:
    groups = model.config.instance_group
    on_cpu = bool(groups) and all(group.kind == group.KIND_CPU for group in groups)
    dynamic = model.graph is not None and model.graph.quantization == "dynamic"
    return not (needs_gpu(model) or on_cpu or dynamic or model.backend == "openvino")


def own_threads(model: Model) -> int | None:
    setting = model.config.parameters.get(THREADS[model.backend]) if model.convertible else None
    return (int(setting.string_value) or None) if setting else None


def as_given(model: Model, site: Site, place: str = "model", prefer_cpu: bool = False) -> Config:
    config, backend = model.config, model.backend
    if backend == "ensemble":
        return Config(
            backend=backend,
            runtime="native",
            max_batch_size=config.max_batch_size,
            dynamic_batching=False,
            queue_delay_us=0,
            instance_count=1,
        )
    runtime = "runner" if model.needs_runner else site.runtime(backend)
    if runtime == "runner" and not (model.convertible and "python" in site.backends):
        cause = f"the server has no '{'python' if model.needs_runner else backend}' backend"
        fix = "use a Triton that has it, through server.image, server.binary or server.url"
        fix += f"; this one has {', '.join(sorted(site.backends)) or 'none'}"
        raise BadInput(place, cause, fix)
    without_cuda = runtime == "runner" and backend in site.cpu_only
    if needs_gpu(model) and (site.gpu is None or without_cuda):
        why = "a TensorRT plan needs" if backend == "tensorrt" else "its instance_group asks for"
        if site.gpu:
            cause = f"{why} a GPU, and the {backend} installed here has no CUDA support"
            raise BadInput(place, cause, CUDA_BUILDS[backend])
        fix = "check nvidia-smi and server.gpus; to tune for the CPU, use a copy with KIND_CPU"
        raise BadInput(place, f"{why} a GPU, and the server has none to use", fix)
    free = leaves_device_open(model) and site.gpu is not None and not without_cuda
    on_gpu = needs_gpu(model) or (free and not prefer_cpu)
    variant = Variant(
        backend=backend,
        runtime=runtime,
        device="gpu" if on_gpu else "cpu",
        precision=model.precision,
        quantization=model.graph and model.graph.quantization,
    )
    if on_gpu and model.graph:
        variant = _with_provider(variant, model, site)
    if on_gpu and model.convolves and model.precision == "fp32" and site.gpu and site.gpu.has_tf32:
        variant = variant.but(provider=TF32_CONVOLUTIONS, precision="tf32")
    sequenced = config.HasField("sequence_batching")
    threaded = model.convertible and not on_gpu
    return Config(
        **dict(variant),
        max_batch_size=config.max_batch_size,
        dynamic_batching=config.HasField("dynamic_batching")
        or (variant.always_batches and config.max_batch_size > 1 and not sequenced),
        sequence_batching=sequenced,
        queue_delay_us=pbtxt.delayed(config).max_queue_delay_microseconds,
        instance_count=pbtxt.instance_count(config, on_gpu),
        threads_per_instance=(own_threads(model) or site.cores or None) if threaded else None,
    )


def _with_provider(variant: Variant, model: Model, site: Site) -> Variant:
    """Both providers compute an fp32 graph in TF32 where they can, unless told otherwise."""
    tensorrt, cuda = (accelerator(model.config, name) for name in ("tensorrt", "cuda"))
    precision = variant.precision
    if precision == "fp32":
        precision = (tensorrt or {}).get("precision_mode", "FP32").lower()
        exact = tensorrt is None and (cuda or {}).get("use_tf32") == "0"
        if precision == "fp32" and site.gpu and site.gpu.has_tf32 and not exact:
            precision = "tf32"
    return variant.but(provider="cuda" if tensorrt is None else "tensorrt", precision=precision)
