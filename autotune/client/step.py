"""The first or the last step of an ensemble, as a model of Triton's Python backend.

The first turns text or an image's file into tensors, and the last turns scores into a label. This
file is exported as model.py, beside preprocess.py and its settings.
"""

import importlib
import json
from pathlib import Path
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray[Any, Any]]


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        self.triton = importlib.import_module("triton_python_backend_utils")
        self.preprocess = importlib.import_module("preprocess")
        folder = Path(args["model_repository"]) / args["model_version"]
        self.outputs = [output["name"] for output in json.loads(args["model_config"])["output"]]
        if (folder / "classes.json").exists():
            self.classes = json.loads((folder / "classes.json").read_text(encoding="utf-8"))
            self.step = self._label
        else:
            self.preprocessor, self.step = self.preprocess.Preprocessor(folder), self._prepare

    def execute(self, requests: list[Any]) -> list[Any]:
        return list(map(self._response, requests))

    def _response(self, request: Any) -> Any:
        try:
            made = self.step({tensor.name(): tensor.as_numpy() for tensor in request.inputs()})
        except Exception as error:  # one client's bad request must not fail its batch-mates
            return self.triton.InferenceResponse(error=self.triton.TritonError(str(error)))
        tensors = [self.triton.Tensor(n, np.ascontiguousarray(made[n])) for n in self.outputs]
        return self.triton.InferenceResponse(output_tensors=tensors)

    def _prepare(self, given: Arrays) -> Arrays:
        if "image" in given:
            return dict(self.preprocessor.from_images(list(given["image"].flat)))
        by_words = self.preprocessor.settings["text"]["by_words"]

        def text(cells: Any) -> Any:
            words = [cell.decode(errors="replace") for cell in cells]
            return words if by_words else words[0]

        sides = [list(map(text, given[name])) for name in ("text", "text_pair") if name in given]
        return dict(self.preprocessor.from_texts(list(zip(*sides, strict=True))))

    def _label(self, given: Arrays) -> Arrays:
        scores = np.atleast_2d(given["scores"])
        labels, shares = self.preprocess.best_classes(scores, **self.classes)
        if (starts := given.get("word_starts")) is None:
            labels, shares = labels[:, None], shares[:, None]
        else:
            labels, shares = (np.take_along_axis(side, starts, 1) for side in (labels, shares))
            labels[starts < 0], shares[starts < 0] = "O", 0  # these words were cut off
        return {"label": labels, "score": shares, "all_scores": np.array(given["scores"])}
