"""Works out where and how a server would run a model as it is given."""

from autotune.errors import BadInput
from autotune.model import pbtxt
from autotune.model.source import Model
from autotune.records import Config, Variant
from autotune.records.backends import RUNNER_HOST, backend_row
from autotune.study.site import Site
from autotune.variants.backends import backend_named


def needs_gpu(model: Model) -> bool:
    groups = model.config.instance_group
    return backend_row(model.backend).gpu_only or any(map(pbtxt.asks_for_gpu, groups))


def leaves_device_open(model: Model) -> bool:
    """Say whether a model could run on either the CPU or a GPU, as its config stands."""
    groups = model.config.instance_group
    on_cpu = bool(groups) and all(group.kind == group.KIND_CPU for group in groups)
    dynamic = model.graph is not None and model.graph.quantization == "dynamic"
    can = "gpu" in backend_named(model.backend).devices
    return can and not (needs_gpu(model) or on_cpu or dynamic)


def own_threads(model: Model) -> int | None:
    name = backend_named(model.backend).threads_parameter
    setting = model.config.parameters.get(name) if name and model.convertible else None
    return (int(setting.string_value) or None) if setting else None


def as_given(model: Model, site: Site, place: str = "model", prefer_cpu: bool = False) -> Config:
    """Return the config with which Triton would serve a model if nobody tuned it."""
    config, backend = model.config, model.backend
    if not backend_row(backend).executes:
        return Config(
            backend=backend,
            runtime="native",
            max_batch_size=config.max_batch_size,
            dynamic_batching=False,
            queue_delay_us=0,
            instance_count=1,
        )
    runtime = "runner" if model.needs_runner else site.runtime(backend)
    if runtime == "runner" and not (model.convertible and RUNNER_HOST in site.backends):
        cause = f"the server has no '{RUNNER_HOST if model.needs_runner else backend}' backend"
        fix = "use a Triton that has it, through server.image, server.binary or server.url"
        fix += f"; this one has {', '.join(sorted(site.backends)) or 'none'}"
        raise BadInput(place, cause, fix)
    without_cuda = runtime == "runner" and backend in site.cpu_only
    if needs_gpu(model) and (site.gpu is None or without_cuda):
        is_plan = backend_named(backend).builds_engines
        why = "a TensorRT plan needs" if is_plan else "its instance_group asks for"
        if site.gpu:
            cause = f"{why} a GPU, and the {backend} installed here has no CUDA support"
            raise BadInput(place, cause, backend_named(backend).cuda_fix)
        fix = "check nvidia-smi and server.gpus; to tune for the CPU, "
        on_cpu = "use a copy whose instance_group has 'kind: KIND_CPU' and no 'gpus'"
        fix += "give the ONNX file that it was built from" if is_plan else on_cpu
        raise BadInput(place, f"{why} a GPU, and the server has none to use", fix)
    free = leaves_device_open(model) and site.gpu is not None and not without_cuda
    on_gpu = needs_gpu(model) or (free and not prefer_cpu)
    quantization = model.graph and model.graph.quantization
    variant = Variant(backend=backend, runtime=runtime)
    variant = variant.but(precision=model.precision, quantization=quantization)
    if on_gpu:
        variant = backend_named(backend).as_given(variant.but(device="gpu"), model, site)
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
