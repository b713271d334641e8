"""A Triton Python model of known behaviour, steered by the parameters in its config.pbtxt.

OUTPUT is INPUT. Each batch sleeps base_ms + row_ms x its rows, and step_ms more from the size
step_at on. With `padded`, every batch takes as long as a full one. With `device`, the path of a
file, the instances take turns in the order in which they ask. With `gpu_ledger`, a folder, each
instance tells the stand-in for NVML that it holds gpu_mb on the GPU that it can see. With
`batch_log`, a file, each batch adds its instance's process id and its rows there.

An instance takes load_s to load, first_ms more for each of its first_calls, and grow_ms more for a
batch that is larger than any before. With `one_row`, it refuses a request of several rows. The
other parameters are faults, each of which sets in at the number of requests in a batch, or the
instance count, that it names.
"""

import fcntl
import json
import os
import signal
import time
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils

DLPACK = int(np.__version__.split(".")[0]) >= 2


class TritonPythonModel:
    def initialize(self, args):
        config = json.loads(args["model_config"])
        given = {key: value["string_value"] for key, value in config["parameters"].items()}
        self.device = (
            os.open(given.pop("device"), os.O_CREAT | os.O_RDWR) if "device" in given else None
        )
        if (ledger := given.pop("gpu_ledger", None)) and "gpu_mb" in given:
            entry = f"{os.environ['CUDA_VISIBLE_DEVICES']} {given['gpu_mb']}"
            Path(ledger, str(os.getpid())).write_text(entry)
        self.batch_log, self.calls, self.most_rows = given.pop("batch_log", None), 0, 1
        self.settings = {key: float(value) for key, value in given.items()}
        self.least_rows = config["max_batch_size"] if self.settings.get("padded") else 0
        self.instances = instances = sum(group["count"] for group in config["instance_group"])
        if self.sets_in("no_memory_at_instances", instances):
            raise MemoryError("cannot allocate the weights")
        if self.sets_in("hang_at_instances", instances):
            time.sleep(3600)
        time.sleep(self.settings.get("load_s", 0))

    def sets_in(self, fault, size):
        return size >= self.settings.get(fault, np.inf)

    def turn_ends(self, began, seconds):
        """The file holds the time at which the device will be free."""
        if self.device is None:
            return began + seconds
        fcntl.flock(self.device, fcntl.LOCK_EX)
        end = max(began, float(os.pread(self.device, 32, 0) or 0)) + seconds
        os.pwrite(self.device, f"{end:32.6f}".encode(), 0)
        fcntl.flock(self.device, fcntl.LOCK_UN)
        return end

    def first_time_ms(self, rows):
        self.calls += 1
        ms = self.settings["first_ms"] if self.calls <= self.settings.get("first_calls", 0) else 0
        ms += self.settings.get("grow_ms", 0) if rows > self.most_rows else 0
        self.most_rows = max(self.most_rows, rows)
        return ms

    def execute(self, requests):
        began, size = time.perf_counter(), len(requests)
        tensors = [pb_utils.get_input_tensor_by_name(request, "INPUT") for request in requests]
        rows = [np.array(np.from_dlpack(t) if DLPACK else t.as_numpy()) for t in tensors]
        if self.settings.get("one_row") and any(len(row) > 1 for row in rows):
            raise ValueError("one row at a time")
        if self.sets_in("raise_at", size):
            raise RuntimeError("out of memory in layer 3")
        if self.sets_in("die_at", size):
            os.kill(os.getpid(), signal.SIGKILL)
        if self.sets_in("hang_at", size):
            time.sleep(3600)
        if self.sets_in("wrong_at", size):
            rows = [rows[0]] * size
        if self.sets_in("negated_at_instances", self.instances):
            rows = [-row for row in rows]
        if self.sets_in("nan_at", size):
            rows = [row * np.float32("nan") for row in rows]
        if self.sets_in("misshapen_at", size):
            rows = [row[..., :2].copy() for row in rows]
        make = pb_utils.Tensor.from_dlpack if DLPACK else pb_utils.Tensor
        responses = [pb_utils.InferenceResponse([make("OUTPUT", row)]) for row in rows]
        size = sum(len(row) if row.ndim > 1 else 1 for row in rows)
        if self.batch_log:
            with Path(self.batch_log).open("a") as log:
                log.write(f"{os.getpid()} {size}\n")
        ms, size = self.first_time_ms(size), max(size, self.least_rows)
        ms += self.settings.get("base_ms", 0) + self.settings.get("row_ms", 0) * size
        ms += self.settings["step_ms"] if self.sets_in("step_at", size) else 0
        time.sleep(max(0, self.turn_ends(began, ms / 1e3) - time.perf_counter()))
        return responses
