"""Serves the toy backend's models, and sleeps in each batch for as long as the toy knob says."""

import json
import time
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils

DLPACK = int(np.__version__.split(".")[0]) >= 2


class TritonPythonModel:
    def initialize(self, args):
        self.beads = dict(np.load(Path(__file__).with_name("beads.npz")))
        self.nap_ms = int(json.loads(args["model_config"])["parameters"]["nap_ms"]["string_value"])

    def execute(self, requests):
        time.sleep(self.nap_ms / 1e3)
        return [self.answer(request.inputs()[0]) for request in requests]

    def answer(self, tensor):
        wide = (np.from_dlpack(tensor) if DLPACK else tensor.as_numpy()) @ self.beads["spread"]
        scores = (wide / (1 + abs(wide))) @ self.beads["gather"]
        make = pb_utils.Tensor.from_dlpack if DLPACK else pb_utils.Tensor
        return pb_utils.InferenceResponse([make("scores", scores)])
