"""A backend that computes tests.models.classifier in numpy."""

from pathlib import Path

import numpy as np
import onnx

from autotune.variants.backend import Backend


class Abacus(Backend):
    def finish(self, folder, variant, scratch):
        weights = onnx.load(folder / "model.onnx").graph.initializer
        np.savez(folder / "beads.npz", **{w.name: onnx.numpy_helper.to_array(w) for w in weights})
        (folder / "model.onnx").unlink()


RUNNER = Path(__file__).with_name("runner.py")
BACKEND = Abacus("abacus", reads="onnxruntime", devices=("cpu",), runner=RUNNER, package="numpy")
