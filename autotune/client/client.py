"""Send a request to this model with tritonclient, and print its answer.

With no text and no image, it sends request.json. It needs: pip install 'tritonclient[all]'
"""

import argparse
import importlib
import json
import queue
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tritonclient import utils

HERE = Path(__file__).resolve().parent
MODEL = HERE.parent.name
ABOUT: dict[str, Any] = {}  # from preprocess.json
Arrays = dict[str, np.ndarray[Any, Any]]


def example(request: dict[str, Any]) -> Arrays:
    """Return the tensors of request.json. Those that JSON cannot hold are in request.bin."""
    tensors, start = {}, 0
    for tensor in request["inputs"]:
        dtype, values = utils.triton_to_np_dtype(tensor["datatype"]), tensor.get("data")
        if values is None:
            end = start + tensor["parameters"]["binary_data_size"]
            data, start = (HERE / "request.bin").read_bytes()[start:end], end
            is_text = tensor["datatype"] == "BYTES"
            values = utils.deserialize_bytes_tensor(data) if is_text else np.frombuffer(data, dtype)
        tensors[tensor["name"]] = np.array(values, dtype).reshape(tensor["shape"])
    return tensors


def from_raw(given: list[str]) -> Arrays:
    """Return the tensors for a text, a pair of texts, or the path of an image."""
    if "image" in ABOUT:
        file = Path(given[0]).read_bytes()
        raw = {"image": np.array([[file]], object)}
        return raw if ABOUT["served"] else dict(preprocessor().from_images([file]))
    texts = [text.split() if ABOUT["text"]["by_words"] else text for text in given]
    if ABOUT["served"]:
        pairs = zip(("text", "text_pair"), texts, strict=False)
        return {name: np.array(text, object).reshape(1, -1) for name, text in pairs}
    return {n: a for n, a in preprocessor().from_texts([texts]).items() if n in ABOUT["inputs"]}


def preprocessor() -> Any:
    return importlib.import_module("preprocess").Preprocessor(HERE)


def answers(url: str | None, tensors: Arrays, sequence: dict[str, Any]) -> Iterator[Any]:
    """Send a request, and yield its answer; or over gRPC, each part of a stream."""
    triton = importlib.import_module(f"tritonclient.{'grpc' if ABOUT['streams'] else 'http'}")
    inputs = [
        triton.InferInput(name, list(array.shape), utils.np_to_triton_dtype(array.dtype))
        for name, array in tensors.items()
    ]
    for each in inputs:
        each.set_data_from_numpy(tensors[each.name()])
    with triton.InferenceServerClient(url or f"localhost:{8000 + ABOUT['streams']}") as client:
        if not ABOUT["streams"]:
            yield client.infer(MODEL, inputs, **sequence)
            return
        parts: queue.Queue[Any] = queue.Queue()
        client.start_stream(lambda result, error: parts.put(error or result))
        client.async_stream_infer(MODEL, inputs, enable_empty_final_response=True, **sequence)
        while not isinstance(part := parts.get(), Exception):
            yield part
            if part.get_response().parameters["triton_final_response"].bool_param:
                return
        raise part


def show(answer: Any) -> None:
    for name in ABOUT["outputs"]:
        if (values := answer.as_numpy(name)) is None:
            continue
        if values.dtype == object:
            values = np.char.decode(values.astype(bytes), "utf-8", "replace")
        print(f"{name}: {np.array2string(values, threshold=40, precision=4)}")
        if not ABOUT["served"] and name == ABOUT.get("classes", {}).get("output"):
            names = (HERE / "labels.txt").read_text(encoding="utf-8").splitlines()
            best = importlib.import_module("preprocess").best_classes
            labels, scores = best(values, names, ABOUT["classes"]["each_alone"])
            print(f"class: {', '.join(labels.flat)}\nprobability: {scores.ravel()}")


def main() -> None:
    ABOUT.update(json.loads((HERE / "preprocess.json").read_text(encoding="utf-8")))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("raw", nargs="*", metavar="TEXT_OR_IMAGE")
    parser.add_argument(
        "--url", metavar="HOST:PORT", help="by default Triton's usual, on localhost"
    )
    options = parser.parse_args()
    wanted = 1 if "image" in ABOUT else ABOUT.get("text", {}).get("texts", 0)
    if options.raw and len(options.raw) != wanted:
        parser.error(f"this model takes {wanted} text(s) or image(s): put each in quotes")
    request = json.loads((HERE / "request.json").read_text(encoding="utf-8"))
    tensors = from_raw(options.raw) if options.raw else example(request)
    url = options.url and options.url.removeprefix("http://").rstrip("/")
    try:
        for answer in answers(url, tensors, request.get("parameters", {})):
            show(answer)
    except (OSError, utils.InferenceServerException) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
