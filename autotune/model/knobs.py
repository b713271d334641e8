"""Writes a config's knobs into a config.pbtxt, and changes nothing else."""

import contextlib
import difflib

from google.protobuf import text_format

from autotune.model import pbtxt
from autotune.model.fields import set_field
from autotune.model.pbtxt import Group, ModelConfig
from autotune.records.config import Config

MOST_GRAPHED_BATCH = 32  # in a larger one, launching its kernels is little of a batch's time
THREADS = {
    "onnxruntime": "intra_op_thread_count",
    "openvino": "INFERENCE_NUM_THREADS",
    "pytorch": "INTRA_OP_THREAD_COUNT",
}


def render(given: ModelConfig, config: Config) -> str:
    """`given` is the config.pbtxt of the config's variant."""
    tuned = pbtxt.copy(given)
    if config.continuous_batching:  # its knobs are in files of their own
        _set_instances(tuned, config)
        return pbtxt.text(tuned) if tuned.backend else ""
    if config.response_cache is not None:
        tuned.response_cache.enable = config.response_cache
    if pbtxt.is_ensemble(tuned):
        tuned.max_batch_size = config.max_batch_size
        return pbtxt.text(tuned)
    _set_batching(tuned, config)
    _set_instances(tuned, config)
    _set_rate_limiter(tuned, config)
    set_threads(tuned, config)
    if config.pad_batches:
        tuned.parameters["runner_pads"].string_value = "true"
        for tensor in (tensor for tensor in tuned.input if -1 in tensor.dims):
            tensor.allow_ragged_batch = True
    if config.cuda_graphs is not None:
        tuned.optimization.cuda.graphs = config.cuda_graphs
    specs = tuned.optimization.cuda.graph_spec
    if (
        config.cuda_graphs
        and config.batch_rows > 1
        and not (specs or given.optimization.cuda.graphs)
    ):
        # Beside a batcher Triton would capture only sizes 1 and the largest, and a graph serves
        # its own size alone.
        largest = config.max_batch_size
        preferred = tuned.dynamic_batching.preferred_batch_size
        for size in sorted({*range(1, min(largest, MOST_GRAPHED_BATCH) + 1), *preferred, largest}):
            specs.add(batch_size=size)
    for index in reversed(range(len(specs))):
        if specs[index].batch_size > config.max_batch_size:
            del specs[index]
    for path, value in config.fields:
        set_field(tuned, path, value)
    return pbtxt.text(tuned)


def config_diff(before: str, now: str, *labels: str) -> str:
    """Whatever their layout and comments."""
    with contextlib.suppress(text_format.ParseError):
        before = pbtxt.text(pbtxt.parse(before))
    lines = (text.splitlines(keepends=True) for text in (before, now))
    return "".join(difflib.unified_diff(next(lines), next(lines), labels[0], labels[1]))


def for_measuring(config_pbtxt: str, gpu: int | None = None, cached: bool = False) -> ModelConfig:
    """On one GPU: the only one that the server sees, or the one numbered."""
    config = pbtxt.parse(config_pbtxt)
    if not cached:
        config.ClearField("response_cache")
    for group in config.instance_group:
        if group.kind == Group.KIND_GPU:
            group.gpus[:] = [] if gpu is None else [gpu]
    return config


def is_rate_limited(config: ModelConfig) -> bool:
    return any(group.HasField("rate_limiter") for group in config.instance_group)


def _set_rate_limiter(tuned: ModelConfig, config: Config) -> None:
    """Triton has as much of a resource as any one instance asks for, so they take turns."""
    for group in tuned.instance_group if config.rate_limiter is not None else ():
        group.ClearField("rate_limiter")
        if config.rate_limiter:
            group.rate_limiter.resources.add(name="device", count=1)
            group.rate_limiter.priority = config.priority or 1


def set_threads(tuned: ModelConfig, config: Config) -> None:
    threads = config.threads_per_instance
    if config.runtime == "runner":
        tuned.parameters["runner_threads"].string_value = str(threads or 0)
    elif threads:
        if config.backend == "openvino":  # its instances share one compiled model
            threads *= config.instance_count
            tuned.parameters["NUM_STREAMS"].string_value = str(config.instance_count)
        tuned.parameters[THREADS[config.backend]].string_value = str(threads)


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
    if config.max_queue_size is not None:
        batcher.default_queue_policy.max_queue_size = config.max_queue_size
    if config.queue_timeout_us is not None:
        batcher.default_queue_policy.default_timeout_microseconds = config.queue_timeout_us


def _drop_batch_axis(tuned: ModelConfig) -> None:
    for tensor in (*tuned.input, *tuned.output):
        pbtxt.set_dims(tensor, list(tensor.dims)[1:])
    for warmup in tuned.model_warmup:
        for tensor in warmup.inputs.values():
            warmup.batch_size = tensor.dims[0]
            tensor.dims[:] = list(tensor.dims)[1:] or [1]


def _set_instances(tuned: ModelConfig, config: Config) -> None:
    """The kind is always stated, since KIND_AUTO falls back to the CPU without a word."""
    groups, count = tuned.instance_group, config.instance_count
    if config.on_gpu and any(group.kind != Group.KIND_CPU for group in groups):
        for index in reversed(range(len(groups))):
            if groups[index].kind == Group.KIND_CPU:
                del groups[index]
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
