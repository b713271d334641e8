"""The short study of gpu-check.sh: a small classifier, in the first form that has the GPU here."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from autotune.errors import BadInput, installed
from autotune.kinds import prepare
from autotune.study.reader import read_study
from tests.models import classifier, classifier_data, torch_classifier, write_study

WIDTH = 65_536


def main() -> int:
    with tempfile.TemporaryDirectory() as work:
        folder = Path(work)
        classifier_data(folder / "eval.npz")
        models = [classifier(folder / "m.onnx", width=WIDTH)]
        if installed("torch"):
            models.append(torch_classifier(folder / "m", "model.pt", width=WIDTH))
        for model in models:
            study = write_study(
                folder / "gpu-check.yaml",
                model=model.name,
                target={"p99_ms": 20},
                quality={"data": "eval.npz", "labels": "label"},
                search_space={"precision": "fp16", "max_batch_size": 32, "instance_count": [1, 2]},
                server={"launch": "embedded"},
                budget={"minutes": 1},
            )
            try:
                baseline = prepare(
                    read_study(study, ["search_space.precision=fp32"])
                ).space.baseline
            except BadInput as error:
                print(f"skipped {model.name}: {error.cause}")
                continue
            if not baseline.on_gpu:
                print(f"skipped {model.name}: its backend here has no CUDA support")
                continue
            command = [sys.executable, "-m", "autotune", "run", str(study)]
            return subprocess.call(
                command, env=os.environ | {"AUTOTUNE_HOME": str(folder / "home")}
            )
    print("skipped the study: this machine has neither onnxruntime-gpu nor a CUDA torch")
    return 0


if __name__ == "__main__":
    sys.exit(main())
