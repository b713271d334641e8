"""What a model takes and gives."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from tritonclient.grpc import model_config_pb2
from tritonclient.utils import triton_to_np_dtype


@dataclass(frozen=True)
class Tensor:
    name: str
    datatype: str  # as in requests: FP32, INT64, BYTES
    shape: tuple[int, ...]  # in one request, with any batch axis; -1 is any size
    optional: bool = False

    @property
    def dtype(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = np.dtype(triton_to_np_dtype(self.datatype))
        return dtype

    def fits(self, shape: tuple[int, ...]) -> bool:
        return len(shape) == len(self.shape) and all(
            wanted in (-1, size) for wanted, size in zip(self.shape, shape, strict=True)
        )


def tensors(entries: Any, batched: bool) -> tuple[Tensor, ...]:
    """The inputs or outputs of a config."""
    return tuple(
        Tensor(
            entry.name,
            model_config_pb2.DataType.Name(entry.data_type)[5:].replace("STRING", "BYTES"),
            (1,) * batched + tuple(entry.dims),
            getattr(entry, "optional", False),
        )
        for entry in entries
    )
