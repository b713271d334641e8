"""Describes the tensors that a model takes and gives."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from tritonclient.grpc.model_config_pb2 import DataType
from tritonclient.utils import triton_to_np_dtype


@dataclass(frozen=True)
class Tensor:
    name: str
    datatype: str  # as in requests: FP32, INT64, BYTES
    shape: tuple[int, ...]  # in one request, with any batch axis; -1 is any size
    optional: bool = False
    batched: bool = False  # its first axis is the batch, and a request may carry several rows
    lengthwise: bool = False  # its first axis is a length, such as of a sound

    @property
    def dtype(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = np.dtype(triton_to_np_dtype(self.datatype))
        return dtype

    def fits(self, shape: tuple[int, ...]) -> bool:
        own = (-1, *self.shape[1:]) if self.batched else self.shape
        axes = zip(own, shape, strict=True)
        return len(shape) == len(own) and all(wanted in (-1, size) for wanted, size in axes)


def tensors(entries: Any, batched: bool) -> tuple[Tensor, ...]:
    """Return the tensors that a config's list of inputs or outputs declares."""
    found = []
    for entry in entries:
        datatype = DataType.Name(entry.data_type).removeprefix("TYPE_").replace("STRING", "BYTES")
        shape = (1, *entry.dims) if batched else tuple(entry.dims)
        optional = getattr(entry, "optional", False)  # only inputs have this field
        found.append(Tensor(entry.name, datatype, shape, optional, batched))
    return tuple(found)
