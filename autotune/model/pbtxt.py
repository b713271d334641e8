"""Reads and writes a config.pbtxt."""

import contextlib
import difflib
import re
from copy import deepcopy
from pathlib import Path
from typing import Any, TypeAlias

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from autotune.errors import BadInput
from autotune.records.backends import backend_row
from autotune.study.sizes import small

ModelConfig: TypeAlias = Any
Group = model_config_pb2.ModelInstanceGroup
HALVES = (model_config_pb2.TYPE_FP16, model_config_pb2.TYPE_BF16)


def empty() -> ModelConfig:
    return model_config_pb2.ModelConfig()


def parse(given: str) -> ModelConfig:
    return text_format.Parse(given, empty())


def read(path: Path) -> ModelConfig:
    try:
        given = small(path, "a model's config").read_text(encoding="utf-8-sig")
        return parse(given)
    except (OSError, UnicodeError) as error:
        raise BadInput(path, f"cannot read it: {error}", "save it as readable UTF-8 text") from None
    except text_format.ParseError as error:
        line: int | None = error.GetLine()
        place = f"{path}:{line}" if line else path
        if blank := re.search(r"\$\{\w+\}", given.split("\n")[line - 1] if line else ""):
            cause = f"this is a template, and {blank[0]} is not filled in"
            raise BadInput(place, cause, "replace each ${...} with its value") from None
        cause = re.sub(r"^\d+:\d+ : ", "", str(error))
        raise BadInput(place, cause, "correct it by Triton's model_config.proto") from None


def text(config: ModelConfig) -> str:
    return text_format.MessageToString(config, as_utf8=True, use_short_repeated_primitives=True)


def copy(config: ModelConfig) -> ModelConfig:
    return deepcopy(config)


def is_ensemble(config: ModelConfig) -> bool:
    return bool(config.HasField("ensemble_scheduling"))


def is_text(entry: Any) -> bool:
    return bool(entry.data_type == model_config_pb2.TYPE_STRING)


def delayed(config: ModelConfig) -> Any:
    """Return the part of a config's scheduler that has the queue delay."""
    if not config.HasField("sequence_batching"):
        return config.dynamic_batching
    batcher = config.sequence_batching
    return batcher.oldest if batcher.HasField("oldest") else batcher.direct


def asks_for_gpu(group: Any) -> bool:
    return bool(group.kind == Group.KIND_GPU or group.gpus)


def instance_count(config: ModelConfig, on_gpu: bool = False) -> int:
    """Count a config's instances on one device, with Triton's default where it gives no count."""
    default = 1 if on_gpu else backend_row(config.backend).default_cpu_instances
    groups = [g for g in config.instance_group if not (on_gpu and g.kind == Group.KIND_CPU)]
    counts = (
        sum(group.count or default for group in groups if gpu in (group.gpus or [gpu]))
        for gpu in {0, *(gpu for group in groups for gpu in group.gpus)}
    )
    return max(counts) or default


def set_dims(tensor: Any, dims: list[int]) -> None:
    """Set a tensor's dims. Triton has no empty dims, so a scalar is [1], reshaped to nothing."""
    tensor.dims[:] = dims or [1]
    if not dims:
        tensor.reshape.SetInParent()


def config_diff(before: str, now: str, before_label: str, now_label: str) -> str:
    """Return a unified diff of two config.pbtxt texts, ignoring the first's layout and comments."""
    with contextlib.suppress(text_format.ParseError):
        before = text(parse(before))
    old, new = before.splitlines(keepends=True), now.splitlines(keepends=True)
    return "".join(difflib.unified_diff(old, new, before_label, now_label))


def for_measuring(config_pbtxt: str, gpu: int | None = None, cached: bool = False) -> ModelConfig:
    """Parse a config, and put its GPU instances on GPU number `gpu`, or on the server's only one.
    Its response cache is removed unless `cached`."""
    config = parse(config_pbtxt)
    if not cached:
        config.ClearField("response_cache")
    for group in config.instance_group:
        if group.kind == Group.KIND_GPU:
            group.gpus[:] = [] if gpu is None else [gpu]
    return config


def is_rate_limited(config: ModelConfig) -> bool:
    return any(group.HasField("rate_limiter") for group in config.instance_group)
