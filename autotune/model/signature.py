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
    batched: bool = False  # its first axis is the batch's, of which a request may carry more

    @property
    def dtype(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = np.dtype(triton_to_np_dtype(self.datatype))
        return dtype

    def fits(self, shape: tuple[int, ...]) -> bool:
        own = (-1, *self.shape[1:]) if self.batched else self.shape
        return len(shape) == len(own) and all(
            wanted in (-1, size) for wanted, size in zip(own, shape, strict=True)
        )


def tensors(entries: Any, batched: bool) -> tuple[Tensor, ...]:
    """The inputs or outputs of a config."""
    return tuple(
        Tensor(
            entry.name,
            model_config_pb2.DataType.Name(entry.data_type)[5:].replace("STRING", "BYTES"),
            (1,) * batched + tuple(entry.dims),
            getattr(entry, "optional", False),
            batched,
        )
        for entry in entries
    )
