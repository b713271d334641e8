"""A Triton Python model of known behaviour, steered by the parameters in its config.pbtxt.

Each batch sleeps base_ms + row_ms x its size, and OUTPUT is INPUT. The other parameters are faults,
each of which sets in at the batch size, or instance count, that it names.
"""

import json
import os
import signal
import time

import numpy as np
import triton_python_backend_utils as pb_utils

DLPACK = int(np.__version__.split(".")[0]) >= 2


class TritonPythonModel:
    def initialize(self, args):
        config = json.loads(args["model_config"])
        self.settings = {k: float(v["string_value"]) for k, v in config["parameters"].items()}
        instances = sum(group["count"] for group in config["instance_group"])
        if self.sets_in("no_memory_at_instances", instances):
            raise MemoryError("cannot allocate the weights")
        if self.sets_in("hang_at_instances", instances):
            time.sleep(3600)

    def sets_in(self, fault, size):
        return size >= self.settings.get(fault, np.inf)

    def execute(self, requests):
        began, size = time.perf_counter(), len(requests)
        tensors = [pb_utils.get_input_tensor_by_name(request, "INPUT") for request in requests]
        rows = [np.array(np.from_dlpack(t) if DLPACK else t.as_numpy()) for t in tensors]
        if self.sets_in("raise_at", size):
            raise RuntimeError("out of memory in layer 3")
        if self.sets_in("die_at", size):
            os.kill(os.getpid(), signal.SIGKILL)
        if self.sets_in("hang_at", size):
            time.sleep(3600)
        if self.sets_in("wrong_at", size):
            rows = [rows[0]] * size
        if self.sets_in("nan_at", size):
            rows = [row * np.float32("nan") for row in rows]
        if self.sets_in("misshapen_at", size):
            rows = [row[..., :2].copy() for row in rows]
        make = pb_utils.Tensor.from_dlpack if DLPACK else pb_utils.Tensor
        responses = [pb_utils.InferenceResponse([make("OUTPUT", row)]) for row in rows]
        ms = self.settings.get("base_ms", 0) + self.settings.get("row_ms", 0) * size
        time.sleep(max(0, began + ms / 1e3 - time.perf_counter()))
        return responses
