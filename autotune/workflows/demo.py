"""autotune demo: writes the quickstart, a classifier of scikit-learn's handwritten digits."""

import io
from itertools import pairwise
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.linear_model import Ridge

from autotune.errors import BadInput, require
from autotune.study.arrays import Array

# Nineteen million weights: enough that one request alone spends its time waiting for memory.
WIDTHS = (64, 3072, 3072, 3072)
TRAINING_ROWS = 800

STUDY = """\
# The quickstart. Edit it, then: autotune run digits.yaml
name: digits
model: digits.onnx
target:
  p99_ms: 50
quality:
  data: eval.npz
  labels: label
  metric: accuracy
  report: [f1]
  max_drop: 1%
calibration:
  data: train.npz
search_space: cpu
server:
  launch: embedded
budget:
  minutes: 2.25
"""


def write_quickstart(folder: Path) -> Path:
    """Write the quickstart's files, but for those already there, and return the study's path."""
    require("onnx", "embedded", "demo")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        names = ("digits.onnx", "train.npz", "eval.npz", "digits.yaml")
        missing = [name for name in names if not (folder / name).exists()]
        contents = _contents() if missing else {}
        for name in missing:
            (folder / f"{name}.partial").write_bytes(contents[name])
            (folder / f"{name}.partial").rename(folder / name)
    except OSError as error:
        cause = f"cannot write the quickstart there: {error.strerror}"
        raise BadInput(folder, cause, "name a folder that you can write to") from None
    return folder / "digits.yaml"


def _contents() -> dict[str, bytes]:
    random = np.random.default_rng(0)
    images, labels = load_digits(return_X_y=True)
    order = random.permutation(len(labels))
    pixels, labels = (images[order] / 16).astype(np.float32), labels[order]
    train, test = slice(TRAINING_ROWS), slice(TRAINING_ROWS, None)
    return {
        "digits.onnx": _network(pixels[train], labels[train], random),
        "train.npz": _archive(pixels[train], labels[train]),
        "eval.npz": _archive(pixels[test], labels[test]),
        "digits.yaml": STUDY.encode(),
    }


def _archive(pixels: Array, labels: Array) -> bytes:
    buffer = io.BytesIO()
    np.savez(buffer, pixels=pixels, label=labels)
    return buffer.getvalue()


def _network(pixels: Array, labels: Array, random: np.random.Generator) -> bytes:
    """Return an ONNX model of random ReLU layers and a ridge head, which is fitted in a second."""
    from onnx import TensorProto, helper, numpy_helper

    layers, features = [], pixels
    for rows, columns in pairwise(WIDTHS):
        weight = random.standard_normal((rows, columns), np.float32) * np.float32(np.sqrt(2 / rows))
        bias = -(features @ weight).mean(axis=0)
        features = np.maximum(features @ weight + bias, 0)
        layers.append((weight, bias))
    head = Ridge(alpha=3).fit(features, np.eye(10)[labels])
    layers.append((head.coef_.T, head.intercept_))

    nodes, weights, value = [], [], "pixels"
    for depth, (weight, bias) in enumerate(layers):
        last = depth == len(layers) - 1
        for name, array in ((f"weight{depth}", weight), (f"bias{depth}", bias)):
            weights.append(numpy_helper.from_array(array.astype(np.float32), name))
        total = "scores" if last else f"sum{depth}"
        nodes.append(helper.make_node("MatMul", [value, f"weight{depth}"], [f"product{depth}"]))
        nodes.append(helper.make_node("Add", [f"product{depth}", f"bias{depth}"], [total]))
        if not last:
            value = f"hidden{depth}"
            nodes.append(helper.make_node("Relu", [total], [value]))
    inputs = [helper.make_tensor_value_info("pixels", TensorProto.FLOAT, ["batch", WIDTHS[0]])]
    outputs = [helper.make_tensor_value_info("scores", TensorProto.FLOAT, ["batch", 10])]
    graph = helper.make_graph(nodes, "digits", inputs, outputs, weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return bytes(model.SerializeToString())
