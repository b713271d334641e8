"""Holds a workload's tensors in memory that is shared with the server, so that a request only
names where they are."""

import atexit
import contextlib
import math
import os
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tritonclient.utils import np_to_triton_dtype, serialize_byte_tensor

from autotune.data.rows import Rows
from autotune.errors import BadInput, described, require
from autotune.load.kserve import Placed, encode_placed
from autotune.load.payloads import MOST_ROTATION_BYTES, MOST_ROTATION_ROWS
from autotune.model.signature import Tensor
from autotune.serving.process import Guarded, scratch_folder
from autotune.serving.triton import Endpoint

ALIGNMENT = 256
FOLDER = Path("/dev/shm")


class Region:
    """One region, with the inputs of each request in rotation, and then room for the outputs.
    No one reads those under load, so all requests share it. Scoring sends its rows as usual."""

    def __init__(
        self, transport: str, rows: Rows, outputs: Sequence[Tensor], gpu: str | None, place: str
    ) -> None:
        self.name, self.on_gpu = f"autotune_{uuid.uuid4().hex}", transport.startswith("cuda")
        self._data, self._inputs = bytearray(), list[list[Placed]]()
        carried = 1
        for request in map(rows.request, range(min(len(rows), MOST_ROTATION_ROWS))):
            self._inputs.append([self._add(name, tensor) for name, tensor in request.items()])
            carried = max(carried, *(len(tensor) for tensor in request.values()))
            if len(self._data) + len(self._data) / len(self._inputs) > MOST_ROTATION_BYTES:
                break
        self._outputs = [self._room(tensor, carried) for tensor in outputs]
        whole = np.frombuffer(self._data, np.uint8)
        self.size, self._data = len(whole), bytearray()
        if self.on_gpu:
            require("cuda", "cuda", place)
        try:
            self._handle = self._on_gpu(whole, str(gpu)) if self.on_gpu else self._on_host(whole)
        except Exception as error:  # tritonclient's, CUDA's and the file system's
            fix = "check the driver" if self.on_gpu else f"make room in {FOLDER}, as by --shm-size"
            cause = f"{self.size / 2**20:.0f} MB cannot be shared: {described(error)}"
            raise BadInput(place, cause, fix) from None

    def payloads(self, protocol: str, model: str) -> list[bytes]:
        return [
            encode_placed(protocol, model, self.name, own, self._outputs) for own in self._inputs
        ]

    def register(self, server: Endpoint) -> None:
        """Tell a server of the region, or raise ConfigFailed."""
        kind, body = "system", {"key": f"/{self.name}", "offset": 0}
        if self.on_gpu:  # the server sees only that GPU
            kind, body = "cuda", {"raw_handle": {"b64": self._handle[1]}, "device_id": 0}
        path = f"/v2/{kind}sharedmemory/region/{self.name}/register"
        server.call(path, body | {"byte_size": self.size}, "load")

    def _add(self, name: str, tensor: Any) -> Placed:
        data = serialize_byte_tensor(tensor).item() if tensor.dtype == object else tensor.tobytes()
        placed = Placed(
            name, len(self._data), len(data), np_to_triton_dtype(tensor.dtype), tensor.shape
        )
        self._data += data + bytes(-len(data) % ALIGNMENT)
        return placed

    def _room(self, output: Tensor, carried: int) -> Placed:
        """Reserve an output's room, if its size is known. Any other comes back in the answer."""
        if -1 in output.shape or output.datatype == "BYTES":
            return Placed(output.name, 0, 0)
        size = math.prod(output.shape) * output.dtype.itemsize * (carried if output.batched else 1)
        return self._add(output.name, np.zeros(size, np.uint8))

    def _on_host(self, whole: Any) -> Any:
        from tritonclient.utils import shared_memory

        # The watchdog removes the region however this process ends.
        atexit.register(Guarded([], scratch_folder(), shm_prefix=self.name).__exit__)
        handle = shared_memory.create_shared_memory_region(self.name, f"/{self.name}", self.size)
        atexit.register(_destroy, handle, os.getpid())
        with (FOLDER / self.name).open("r+b") as file:  # or writing to a full one would kill us
            os.posix_fallocate(file.fileno(), 0, self.size)
        shared_memory.set_shared_memory_region(handle, [whole])
        return handle

    def _on_gpu(self, whole: Any, gpu: str) -> Any:
        """Return the region's handle, and its text for the server. It ends with this process."""
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu  # the run has chosen it, and uses no other
        from tritonclient.utils import cuda_shared_memory

        handle = cuda_shared_memory.create_shared_memory_region(self.name, self.size, 0)
        cuda_shared_memory.set_shared_memory_region(handle, [whole])
        return handle, cuda_shared_memory.get_raw_handle(handle).decode()


def _destroy(handle: Any, owner: int) -> None:
    from tritonclient.utils import shared_memory

    if os.getpid() == owner:
        with contextlib.suppress(Exception):  # it may be gone already
            shared_memory.destroy_shared_memory_region(handle)
