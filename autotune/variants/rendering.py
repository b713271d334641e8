"""Writes a variant and a config's knobs into a config.pbtxt, and changes nothing else."""

from autotune.model import pbtxt
from autotune.model.fields import set_field
from autotune.model.pbtxt import Group, ModelConfig
from autotune.records import Config, Variant
from autotune.records.backends import RUNNER_HOST
from autotune.records.knobs import KNOBS
from autotune.variants.backend import ShapeProfile
from autotune.variants.backends import backend_named

MOST_GRAPHED_BATCH = 32  # in a larger one, launching its kernels is little of a batch's time


def served_as(
    given: ModelConfig,
    variant: Variant,
    as_given: bool = False,
    profile: ShapeProfile | None = None,
) -> ModelConfig:
    """Return a model's config.pbtxt for one of its variants, before any knob is set."""
    config, backend = pbtxt.copy(given), backend_named(variant.backend)
    if not as_given:
        if config.HasField("optimization"):
            config.optimization.ClearField("execution_accelerators")
        backend.name_variant(config, given, variant, profile or {})
    if variant.runtime == "runner":
        _set_backend(config, RUNNER_HOST)
        config.parameters["runner_backend"].string_value = variant.backend
        precision = backend.runner_precision(variant, as_given)
        config.parameters["runner_precision"].string_value = precision
    elif variant.executes and variant.backend != given.backend:
        _set_backend(config, variant.backend)
        backend.name_native(config, variant, "model.onnx")
    return config


def without_runner(measured: ModelConfig, config: Config, file: str) -> ModelConfig:
    """Turn the runner's config.pbtxt into the native backend's, less what the runner ignored."""
    native = pbtxt.copy(measured)
    for name in [name for name in native.parameters if name.startswith("runner_")]:
        del native.parameters[name]
    if native.HasField("optimization"):
        native.optimization.ClearField("graph")
        if not config.on_gpu:
            native.optimization.ClearField("execution_accelerators")
    _set_backend(native, config.backend)
    backend_named(config.backend).name_native(native, config, file)
    _set_threads(native, config.but(runtime="native"))
    return native


def _set_backend(config: ModelConfig, backend: str) -> None:
    for name in ("platform", "runtime", "default_model_filename", "cc_model_filenames"):
        config.ClearField(name)
    config.backend = backend


def render(given: ModelConfig, config: Config) -> str:
    """Return the text of `given`, a variant's config.pbtxt, with a config's knobs set."""
    tuned = pbtxt.copy(given)
    if config.response_cache is not None:
        tuned.response_cache.enable = config.response_cache
    if pbtxt.is_ensemble(tuned):
        tuned.max_batch_size = config.max_batch_size
        return pbtxt.text(tuned)
    _set_batching(tuned, config)
    set_instances(tuned, config)
    if config.rate_limiter is not None:
        _set_rate_limiter(tuned, config)
    _set_threads(tuned, config)
    if config.pad_batches:
        tuned.parameters["runner_pads"].string_value = "true"
        for tensor in (tensor for tensor in tuned.input if -1 in tensor.dims):
            tensor.allow_ragged_batch = True
    if config.trim_padding:
        tuned.parameters["runner_trims"].string_value = "true"
    unread = ["runner_length"] if config.trim_padding else []
    unread += [] if config.trim_padding or config.cuda_graphs else ["runner_mask", "runner_longest"]
    for name in (name for name in unread if name in tuned.parameters):
        del tuned.parameters[name]
    if config.cuda_graphs is not None:
        tuned.optimization.cuda.graphs = config.cuda_graphs
    specs = tuned.optimization.cuda.graph_spec
    has_graphs = specs or given.optimization.cuda.graphs
    if (
        config.cuda_graphs
        and config.batch_rows > 1
        and not has_graphs
        and config.runtime == "native"
    ):
        # Beside a batcher Triton would capture only sizes 1 and the largest, and a graph serves
        # its own size alone.
        largest = config.max_batch_size
        preferred = tuned.dynamic_batching.preferred_batch_size
        for size in sorted({*range(1, min(largest, MOST_GRAPHED_BATCH) + 1), *preferred, largest}):
            specs.add(batch_size=size)
    for spec in [spec for spec in specs if spec.batch_size > config.max_batch_size]:
        specs.remove(spec)
    paths = {knob.name: knob.pbtxt_path for knob in KNOBS}
    for name, value in config.settings.items():
        if path := paths.get(name, name):
            set_field(tuned, path, str(value))
    return pbtxt.text(tuned)


def _set_rate_limiter(tuned: ModelConfig, config: Config) -> None:
    """Have each instance ask for all of one shared resource, so that they take turns."""
    for group in tuned.instance_group:
        group.ClearField("rate_limiter")
        if config.rate_limiter:
            group.rate_limiter.resources.add(name="device", count=1)
            group.rate_limiter.priority = config.priority or 1


def _set_threads(tuned: ModelConfig, config: Config) -> None:
    threads = config.threads_per_instance
    if config.runtime == "runner":
        tuned.parameters["runner_threads"].string_value = str(threads or 0)
    elif threads:
        backend_named(config.backend).set_threads(tuned, threads, config.instance_count)


def _set_batching(tuned: ModelConfig, config: Config) -> None:
    size = config.max_batch_size
    if size and not tuned.max_batch_size:
        _drop_batch_axis(tuned)
    tuned.max_batch_size = size
    for warmup in tuned.model_warmup:
        warmup.batch_size = min(warmup.batch_size, max(size, 1))
    if tuned.HasField("sequence_batching"):
        batcher = pbtxt.delayed(tuned)
        if batcher.max_queue_delay_microseconds != config.queue_delay_us:
            batcher.max_queue_delay_microseconds = config.queue_delay_us
        if any(n > size for n in getattr(batcher, "preferred_batch_size", ())):
            batcher.preferred_batch_size[:] = [n for n in batcher.preferred_batch_size if n <= size]
        return
    if not config.dynamic_batching:
        tuned.ClearField("dynamic_batching")
        return
    batcher = tuned.dynamic_batching
    batcher.SetInParent()
    batcher.max_queue_delay_microseconds = config.queue_delay_us
    preferred = config.preferred_batch_size
    sizes = batcher.preferred_batch_size if preferred is None else preferred
    batcher.preferred_batch_size[:] = [n for n in sizes if n <= size]


def _drop_batch_axis(tuned: ModelConfig) -> None:
    for tensor in (*tuned.input, *tuned.output):
        pbtxt.set_dims(tensor, list(tensor.dims)[1:])
    for warmup in tuned.model_warmup:
        for tensor in warmup.inputs.values():
            warmup.batch_size = tensor.dims[0]
            tensor.dims[:] = list(tensor.dims)[1:] or [1]


def set_instances(tuned: ModelConfig, config: Config) -> None:
    """Set the count and kind of instances, since KIND_AUTO may silently fall back to the CPU."""
    groups, count = tuned.instance_group, config.instance_count
    if config.on_gpu and any(group.kind != Group.KIND_CPU for group in groups):
        for group in [group for group in groups if group.kind == Group.KIND_CPU]:
            groups.remove(group)
    if len({tuple(group.gpus) for group in groups}) > 1:  # a count is for each GPU of its group
        pinned = all(group.gpus for group in groups)
        groups[0].gpus[:] = sorted({gpu for group in groups for gpu in group.gpus if pinned})
        del groups[1:]
    if not groups:
        groups.add()
    del groups[count:]
    evenly = sum(group.count for group in groups) != count or not all(g.count for g in groups)
    for index, group in enumerate(groups):
        if evenly:
            group.count = count // len(groups) + (index < count % len(groups))
        if group.kind != Group.KIND_MODEL or config.runtime == "runner":
            group.kind = Group.KIND_GPU if config.on_gpu else Group.KIND_CPU
        if not config.on_gpu:
            group.ClearField("gpus")
