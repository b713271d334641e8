"""Triton's vLLM backend, as far as its tensors and its model.json go. It answers with its
max_num_seqs, two tokens in a response."""

import json
import time
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb

TEXTS = ("text_input", "sampling_parameters")
SWITCHES = (
    "stream",
    "exclude_input_in_output",
    "return_num_input_tokens",
    "return_num_output_tokens",
)


class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config):
        for name in (*TEXTS, *SWITCHES):
            kind = "TYPE_STRING" if name in TEXTS else "TYPE_BOOL"
            config.add_input(
                {"name": name, "data_type": kind, "dims": [1], "optional": name != TEXTS[0]}
            )
        config.add_output({"name": "text_output", "data_type": "TYPE_STRING", "dims": [-1]})
        config.add_output({"name": "num_output_tokens", "data_type": "TYPE_UINT32", "dims": [-1]})
        config.set_max_batch_size(0)
        config.set_model_transaction_policy({"decoupled": True})
        return config

    def initialize(self, args):
        path = Path(args["model_repository"]) / args["model_version"] / "model.json"
        self.engine = json.loads(path.read_text())

    def execute(self, requests):
        for request in requests:
            text = pb.get_input_tensor_by_name(request, "sampling_parameters").as_numpy()[0]
            left, sender = json.loads(text)["max_tokens"], request.get_response_sender()
            while left:
                time.sleep(0.01)
                count, left = min(2, left), max(0, left - 2)
                words = np.array([str(self.engine.get("max_num_seqs")).encode()], object)
                counted = pb.Tensor("num_output_tokens", np.array([count], np.uint32))
                sender.send(pb.InferenceResponse([pb.Tensor("text_output", words), counted]))
            sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
