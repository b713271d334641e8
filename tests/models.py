"""Writes the models, data and studies that tests and benchmarks run on."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import yaml
from onnx import TensorProto, helper, numpy_helper

CLASSES = 4


def known_model(folder, max_batch_size=8, extra="", **settings):
    """See known_model.py for the settings."""
    (folder / "1").mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("known_model.py"), folder / "1" / "model.py")
    parameters = "".join(
        f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}\n'
        for key, value in settings.items()
    )
    (folder / "config.pbtxt").write_text(
        f'backend: "python"\nmax_batch_size: {max_batch_size}\n'
        f'input {{ name: "INPUT" data_type: TYPE_FP32 dims: [{CLASSES}] }}\n'
        f'output {{ name: "OUTPUT" data_type: TYPE_FP32 dims: [{CLASSES}] }}\n'
        f"instance_group {{ count: 1 kind: KIND_CPU }}\n{parameters}{extra}"
    )
    return folder


def gpu_model(folder, **settings):
    """KIND_MODEL leaves the device to the model, so the real server loads it without a GPU."""
    config = known_model(folder / "m", gpu_ledger=folder / "gpu", **settings) / "config.pbtxt"
    config.write_text(config.read_text().replace("KIND_CPU", "KIND_MODEL"))


def known_data(path, rows=400):
    """Rows that a model which echoes its input classifies without fault."""
    inputs = np.random.default_rng(0).normal(size=(rows, CLASSES)).astype(np.float32)
    np.savez(path, INPUT=inputs, label=inputs.argmax(axis=1))


def save_graph(path, nodes, inputs, outputs, weights=(), opset=17, **options):
    """Inputs and outputs are (name, type, shape); weights are arrays by name."""
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info(*tensor) for tensor in inputs],
        [helper.make_tensor_value_info(*tensor) for tensor in outputs],
        [numpy_helper.from_array(array, name) for name, array in dict(weights).items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, **options)
    return path


def _centres():
    return np.random.default_rng(1).normal(size=(CLASSES, 32)).astype(np.float32)


def _weights(width):
    spread = np.random.default_rng(2).normal(size=(32, width)).astype(np.float32)
    return {"spread": spread, "gather": (np.linalg.pinv(spread) @ _centres().T)}


def classifier(path, batch="batch", mixes_rows=False, width=512, **options):
    """Nearest centre, by way of a wide layer. With `mixes_rows`, each row has the sum of the rows
    before it added: right alone, and wrong in a batch."""
    weights = _weights(width)
    nodes = [
        helper.make_node("MatMul", ["mixed" if mixes_rows else "x", "spread"], ["wide"]),
        helper.make_node("Softsign", ["wide"], ["bent"]),
        helper.make_node("MatMul", ["bent", "gather"], ["scores"]),
    ]
    if mixes_rows:
        weights["axis"] = np.array(0, np.int64)
        nodes.insert(0, helper.make_node("CumSum", ["x", "axis"], ["mixed"]))
    inputs = [("x", TensorProto.FLOAT, [batch, 32])]
    outputs = [("scores", TensorProto.FLOAT, [batch, CLASSES])]
    return save_graph(path, nodes, inputs, outputs, weights, **options)


def classifier_data(path, rows=600, seed=0):
    random = np.random.default_rng(seed)
    labels = random.integers(0, CLASSES, rows)
    np.savez(path, x=_centres()[labels] + random.normal(0, 0.5, (rows, 32)), label=labels)


def torch_classifier(folder, file, width=512, output="scores"):
    """The same network, as TorchScript in model.pt or an exported program in model.pt2."""
    import torch

    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            for name, array in _weights(width).items():
                self.register_parameter(name, torch.nn.Parameter(torch.tensor(array)))

        def forward(self, x):
            return torch.nn.functional.softsign(x @ self.spread) @ self.gather

    (folder / "1").mkdir(parents=True)
    network, example = Network().eval(), (torch.ones(2, 32),)
    if file == "model.pt":
        torch.jit.trace(network, example).save(str(folder / "1" / file))
    else:
        shapes = {"x": {0: torch.export.Dim("batch")}}
        torch.export.save(
            torch.export.export(network, example, dynamic_shapes=shapes), folder / "1" / file
        )
    (folder / "config.pbtxt").write_text(
        'max_batch_size: 8 input { name: "x" data_type: TYPE_FP32 dims: [32] }\n'
        f'output {{ name: "{output}" data_type: TYPE_FP32 dims: [{CLASSES}] }}\n'
    )
    return folder


def torch_convolutions(folder, side=64):
    """A TorchScript stack of convolutions, with random images in requests.npz beside its folder.
    Returns the network and those images."""
    import torch

    torch.manual_seed(0)
    layers = [torch.nn.Conv2d(inputs, 64, 3, padding=1) for inputs in (3, 64, 64)]
    network = torch.nn.Sequential(*layers, torch.nn.AdaptiveMaxPool2d(1), torch.nn.Flatten()).eval()
    images = torch.randn(8, 3, side, side)
    (folder / "1").mkdir(parents=True)
    torch.jit.trace(network, images).save(str(folder / "1" / "model.pt"))
    np.savez(folder.with_name("requests.npz"), x=images.numpy())
    (folder / "config.pbtxt").write_text(
        f'max_batch_size: 32 input {{ name: "x" data_type: TYPE_FP32 dims: [3, {side}, {side}] }}\n'
        'output { name: "y" data_type: TYPE_FP32 dims: [64] }\n'
    )
    return network, images


def onnx_convolutions(path):
    """An image model's first layer and a residual block, with a second output that can be left
    out of a config. Random images are in requests.npz beside the file."""
    random = np.random.default_rng(0)
    shapes = {"stem": (64, 3, 7, 7), "kernel": (64, 64, 3, 3)}
    weights = {n: random.normal(0, 0.05, shape).astype(np.float32) for n, shape in shapes.items()}
    nodes = [
        helper.make_node("Conv", ["x", "stem"], ["first"], pads=[3] * 4),
        helper.make_node("Conv", ["first", "kernel"], ["second"], pads=[1] * 4),
        helper.make_node("Add", ["second", "first"], ["block"]),
        helper.make_node("GlobalMaxPool", ["block"], ["y"]),
        helper.make_node("GlobalAveragePool", ["block"], ["mean"]),
    ]
    outputs = [(name, TensorProto.FLOAT, ["batch", 64, 1, 1]) for name in ("y", "mean")]
    save_graph(path, nodes, [("x", TensorProto.FLOAT, ["batch", 3, 128, 128])], outputs, weights)
    np.savez(path.with_name("requests.npz"), x=random.normal(size=(32, 3, 128, 128)).astype("f"))
    return path


def write_study(path, **keys):
    """Write a study that neither soaks nor compares, unless the keys say so. The virtual bench and
    test_proof.py test both."""
    keys["budget"] = {"soak_seconds": 0, "rounds": 0} | keys.get("budget", {})
    return write_full_study(path, **keys)


def write_full_study(path, **keys):
    """On the embedded server, whatever else this machine has, unless the keys name another."""
    server = keys.get("server", {})
    if not server.keys() & {"launch", "url", "image", "binary"} and "openai" not in server.values():
        keys["server"] = server | {"launch": "embedded"}
    path.write_text(yaml.safe_dump(keys, sort_keys=False))
    return path
