"""Reads a config.pbtxt, and writes it back with the tuned fields changed and no others."""

import re
from pathlib import Path
from typing import Any, TypeAlias

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from autotune.errors import BadInput
from autotune.study.words import Config

ModelConfig: TypeAlias = Any


def empty() -> ModelConfig:
    return model_config_pb2.ModelConfig()


def parse(text: str) -> ModelConfig:
    return text_format.Parse(text, empty())


def read(path: Path) -> ModelConfig:
    try:
        text = path.read_text(encoding="utf-8-sig")
        return parse(text)
    except (OSError, UnicodeError) as error:
        raise BadInput(path, f"cannot read it: {error}", "save it as readable UTF-8 text") from None
    except text_format.ParseError as error:
        line: int | None = error.GetLine()
        place = f"{path}:{line}" if line else path
        if blank := re.search(r"\$\{\w+\}", text.split("\n")[line - 1] if line else ""):
            cause = f"this is a template, and {blank[0]} is not filled in"
            raise BadInput(place, cause, "replace each ${...} with its value") from None
        cause = re.sub(r"^\d+:\d+ : ", "", str(error))
        raise BadInput(place, cause, "correct it by Triton's model_config.proto") from None


def render(given: ModelConfig, config: Config) -> str:
    tuned = empty()
    tuned.CopyFrom(given)
    if config.runtime == "runner":
        _hand_to_runner(tuned, config)
    _set_batching(tuned, config)
    if config.runtime == "runner" or instance_count(tuned) != config.instance_count:
        _set_instances(tuned, config.instance_count)
    return text_format.MessageToString(tuned, as_utf8=True, use_short_repeated_primitives=True)


def instance_count(config: ModelConfig) -> int:
    """On the CPU, where Triton gives its ONNX Runtime backend two unless told otherwise."""
    default = 2 if is_onnx(config) else 1
    return sum(group.count or default for group in config.instance_group) or default


def is_onnx(config: ModelConfig) -> bool:
    return bool(config.backend == "onnxruntime" or config.platform == "onnxruntime_onnx")


def _hand_to_runner(tuned: ModelConfig, config: Config) -> None:
    for field in ("platform", "default_model_filename", "cc_model_filenames"):
        tuned.ClearField(field)
    tuned.backend = "python"
    tuned.parameters["runner_backend"].string_value = config.backend
    tuned.parameters["runner_precision"].string_value = config.precision
    tuned.parameters["runner_threads"].string_value = str(config.threads_per_instance)


def _set_batching(tuned: ModelConfig, config: Config) -> None:
    size = config.max_batch_size
    if size and not tuned.max_batch_size:
        _drop_batch_axis(tuned)
    tuned.max_batch_size = size
    for warmup in tuned.model_warmup:
        warmup.batch_size = min(warmup.batch_size, max(size, 1))
    if not config.dynamic_batching:
        tuned.ClearField("dynamic_batching")
        return
    batcher = tuned.dynamic_batching
    batcher.SetInParent()
    batcher.max_queue_delay_microseconds = config.queue_delay_us
    batcher.preferred_batch_size[:] = [n for n in batcher.preferred_batch_size if n <= size]


def _drop_batch_axis(tuned: ModelConfig) -> None:
    for tensor in (*tuned.input, *tuned.output):
        set_dims(tensor, list(tensor.dims)[1:])
    for warmup in tuned.model_warmup:
        for tensor in warmup.inputs.values():
            warmup.batch_size = tensor.dims[0]
            tensor.dims[:] = list(tensor.dims)[1:] or [1]


def set_dims(tensor: Any, dims: list[int]) -> None:
    """Triton has no empty dims: one number per row is dims [1], reshaped to nothing."""
    tensor.dims[:] = dims or [1]
    if not dims:
        tensor.reshape.SetInParent()


def _set_instances(tuned: ModelConfig, count: int) -> None:
    groups = tuned.instance_group
    if not groups:
        groups.add(kind=model_config_pb2.ModelInstanceGroup.KIND_CPU)
    del groups[count:]
    if sum(group.count for group in groups) != count or not all(g.count for g in groups):
        for index, group in enumerate(groups):
            group.count = count // len(groups) + (index < count % len(groups))
