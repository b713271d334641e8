"""Gathers what a model's clients need in order to use it as it was evaluated."""

import json
from pathlib import Path
from typing import Any

from autotune import client
from autotune.data.sets import DataSets
from autotune.model import pbtxt
from autotune.model.conversion import LABELS, TOKENIZER
from autotune.model.source import Model
from autotune.quality.classes import class_names, output_index
from autotune.quality.judge import Judge
from autotune.study.spec import StudyFile

CODE = Path(client.__file__).parent
SETTINGS = "preprocess.json"
OF_CLASSES = ("accuracy", "agreement", "f1", "roc_auc", "top_")  # how such metrics' names begin


def classes_of(
    file: StudyFile, model: Model, data: DataSets, judge: Judge | None
) -> dict[str, Any]:
    """Describe the output that scores classes, with any names of theirs; or return nothing."""
    output, own = model.outputs[output_index(file, model)], model.conversion
    if own and not judge:
        output = next(tensor for tensor in model.outputs if tensor.name == own.output)
    names = class_names(file, model) or (data.evaluation.class_names if data.evaluation else ())
    is_for_classes = (
        own.task == "classification" if own else judge and judge.metric.name.startswith(OF_CLASSES)
    )
    if not (names or is_for_classes):
        return {}
    has_scores = output.dtype.kind == "f" and output.shape[-1] > 1
    each_alone = bool(own and own.each_alone)
    return {"output": output.name if has_scores else None, "names": names, "each_alone": each_alone}


def preprocess_files(model: Model, data: DataSets, more: dict[str, Any]) -> dict[str, bytes]:
    """Return the code that makes a model's inputs, with its settings and any tokenizer."""
    steps, own, files = data.steps, model.conversion, {}
    assert steps
    inputs = {
        t.name: {"dtype": t.dtype.name, "shape": t.shape} for t in model.inputs if not t.optional
    }
    settings: dict[str, Any] = {"inputs": inputs} | steps.settings | more
    if "text" in settings:
        files[TOKENIZER] = steps.tokenizer_file.read_bytes()
    if steps.spec.function:
        settings["function"] = f"function.py:{steps.spec.function.rpartition(':')[2]}"
        files["function.py"] = steps.function[1].read_bytes()
    elif columns := data.workload.features or steps.columns:
        settings |= {"columns": columns, "categories": own.categories if own else {}}
    files[SETTINGS] = (json.dumps(settings, indent=1, ensure_ascii=False) + "\n").encode()
    return files | {"preprocess.py": (CODE / "preprocess.py").read_bytes()}


def client_files(
    file: StudyFile, facing: Model, model: Model, data: DataSets, judge: Judge | None
) -> dict[str, bytes]:
    """Return the files for the clients of `facing`: the model itself, or an ensemble around it."""
    about: dict[str, Any] = {
        "served": facing is not model,
        "streams": facing.decoupled,
        "outputs": [tensor.name for tensor in facing.outputs],
    }
    files = {"client.py": (CODE / "client.py").read_bytes()}
    if facing.stateful:
        controls = (c for b in facing.sequencers for each in b.control_input for c in each.control)
        about["sequence_id"] = "1" if any(map(pbtxt.is_text, controls)) else 1
    if judge and (pooling := judge.evaluation.spec.pooling):
        about["pooling"] = {"how": pooling, "normalize": judge.evaluation.spec.normalize}
    if (classes := classes_of(file, model, data, judge)) and (names := classes.pop("names")):
        files[LABELS], about["classes"] = "".join(f"{name}\n" for name in names).encode(), classes
    return files | preprocess_files(model, data, about)
