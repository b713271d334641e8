"""Triton's ONNX Runtime backend on the CPU, as a backend that is written in Python. It finds its
file, and reads its threads, as the real one does."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import triton_python_backend_utils as pb_utils

DLPACK = int(np.__version__.split(".")[0]) >= 2


class TritonPythonModel:
    def initialize(self, args):
        config = json.loads(args["model_config"])
        path = Path(args["model_repository"]) / args["model_version"] / "model.onnx"
        options = onnxruntime.SessionOptions()
        threads = config["parameters"].get("intra_op_thread_count", {"string_value": 0})
        options.intra_op_num_threads = int(threads["string_value"])
        path = path / "model.onnx" if path.is_dir() else path
        self.session = onnxruntime.InferenceSession(str(path), options)
        self.outputs = [tensor["name"] for tensor in config["output"]]

    def execute(self, requests):
        make = pb_utils.Tensor.from_dlpack if DLPACK else pb_utils.Tensor
        responses = []
        for request in requests:
            feed = {
                t.name(): np.from_dlpack(t) if DLPACK else t.as_numpy() for t in request.inputs()
            }
            tensors = map(make, self.outputs, self.session.run(self.outputs, feed))
            responses.append(pb_utils.InferenceResponse(list(tensors)))
        return responses
