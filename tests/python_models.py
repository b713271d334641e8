"""Writes Python models that call others, keep state, or answer in parts."""

import textwrap

HEAD = """\
import time
import numpy as np
import triton_python_backend_utils as pb

DLPACK = int(np.__version__.split(".")[0]) >= 2

def read(tensor):
    return np.array(np.from_dlpack(tensor) if DLPACK else tensor.as_numpy())

def get(request, name):
    return read(pb.get_input_tensor_by_name(request, name))

def tensor(name, array):
    return (pb.Tensor.from_dlpack if DLPACK else pb.Tensor)(name, np.array(array))

def answer(array):
    return pb.InferenceResponse([tensor("OUTPUT", array)])

class TritonPythonModel:
    totals = {}

    def execute(self, requests):
"""
TENSORS = """
input { name: "INPUT" data_type: TYPE_FP32 dims: 4 }
output { name: "OUTPUT" data_type: TYPE_FP32 dims: 4 }
"""


def python_model(folder, body, config):
    (folder / "1").mkdir(parents=True)
    (folder / "1" / "model.py").write_text(HEAD + textwrap.indent(textwrap.dedent(body), " " * 8))
    (folder / "config.pbtxt").write_text(
        f'backend: "python" instance_group {{ count: 1 kind: KIND_CPU }} {TENSORS} {config}'
    )


def ensemble(folder, *steps, size=8, tensors=TENSORS):
    """A chain. A step is a model's name, or that with the names of its input and its output."""
    links = ["INPUT", *(f"link{n}" for n in range(1, len(steps))), "OUTPUT"]
    text = ""
    for number, step in enumerate(steps):
        name, takes, gives = (step, "INPUT", "OUTPUT") if isinstance(step, str) else step
        text += (
            f'step {{ model_name: "{name}" model_version: -1 '
            f'input_map {{ key: "{takes}" value: "{links[number]}" }} '
            f'output_map {{ key: "{gives}" value: "{links[number + 1]}" }} }}\n'
        )
    folder.mkdir(parents=True)
    (folder / "config.pbtxt").write_text(
        f'platform: "ensemble" max_batch_size: {size} {tensors} ensemble_scheduling {{ {text} }}'
    )


def caller(folder, callee):
    """`callee` is an expression."""
    body = f"""
    calls = [
        pb.InferenceRequest(
            model_name={callee},
            requested_output_names=["OUTPUT"],
            inputs=[tensor("INPUT", get(request, "INPUT"))],
        ).exec()
        for request in requests
    ]
    for call in calls:
        if call.has_error():
            raise pb.TritonModelException(call.error().message())
    return [answer(read(pb.get_output_tensor_by_name(call, "OUTPUT"))) for call in calls]
    """
    python_model(folder, body, "max_batch_size: 8")


def accumulator(folder, strategy="direct {}"):
    """The sum of its sequence so far."""
    body = """
    time.sleep(0.005)
    answers = []
    for request in requests:
        key = request.correlation_id()
        if get(request, "START").item():
            self.totals[key] = 0
        self.totals[key] = self.totals.get(key, 0) + get(request, "INPUT")
        answers.append(answer(self.totals[key]))
    return answers
    """
    start = "control { kind: CONTROL_SEQUENCE_START int32_false_true: [0, 1] }"
    batcher = f'{strategy} control_input {{ name: "START" {start} }}'
    batcher += " max_sequence_idle_microseconds: 60000000"
    python_model(folder, body, f"max_batch_size: 4 sequence_batching {{ {batcher} }}")


def streamer(folder):
    """Its input three times over, after 20 ms and then 10 ms apart. A NaN is an error midway."""
    body = """
    for request in requests:
        sender, row = request.get_response_sender(), get(request, "INPUT")
        for seconds in (0.02, 0.01, 0.01):
            time.sleep(seconds)
            sender.send(answer(np.nan_to_num(row)))
        if np.isnan(row).any():
            sender.send(pb.InferenceResponse(error=pb.TritonError("it is not a number")))
        sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
    """
    python_model(folder, body, "max_batch_size: 0 model_transaction_policy { decoupled: true }")
