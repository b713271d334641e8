"""Build the model and arrays that studies/banking77.yaml tunes.

    python scripts/prepare_banking77.py FOLDER

FOLDER holds train.csv and test.csv of BANKING77 (Casanueva et al., 2020, CC BY 4.0). The
classifier is Xenova/all-MiniLM-L6-v2 with mean pooling and a linear head, which is fitted here to
the training split. The test split is used for scoring alone.
"""

import argparse
import os
import sys
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime
import pandas as pd
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper
from sklearn.linear_model import LogisticRegression
from tokenizers import Tokenizer

ENCODER = "Xenova/all-MiniLM-L6-v2"
TOKENS = 32
CALIBRATION_ROWS = 256
DEFAULT_OUTPUT = Path(__file__).resolve().parent.parent / "studies" / "banking77"

Arrays = dict[str, np.ndarray]


def read_split(path: Path) -> pd.DataFrame:
    try:
        return pd.read_csv(path, usecols=["text", "category"], dtype=str, keep_default_na=False)
    except (OSError, ValueError) as error:
        print(
            f"error: {path}: {error}\n"
            "fix: name the folder with BANKING77's train.csv and test.csv (text,category)",
            file=sys.stderr,
        )
        raise SystemExit(2) from None


def tokenize(texts: list[str]) -> Arrays:
    tokenizer = Tokenizer.from_file(hf_hub_download(ENCODER, "tokenizer.json"))
    tokenizer.enable_truncation(TOKENS)
    tokenizer.enable_padding(length=TOKENS)
    encoded = tokenizer.encode_batch(texts)
    return {
        "input_ids": np.array([e.ids for e in encoded], np.int64),
        "attention_mask": np.array([e.attention_mask for e in encoded], np.int64),
        "token_type_ids": np.array([e.type_ids for e in encoded], np.int64),
    }


def set_output(model: onnx.ModelProto, name: str, width: int) -> None:
    del model.graph.output[:]
    model.graph.output.append(
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch_size", width])
    )


def pooled_encoder() -> onnx.ModelProto:
    """The encoder, giving one unit vector per text. The sum serves as the mean once normalised."""
    model = onnx.load(hf_hub_download(ENCODER, "onnx/model.onnx"))
    model = onnx.version_converter.convert_version(model, 17)
    del model.graph.value_info[:]
    hidden = model.graph.output[0]
    width = hidden.type.tensor_type.shape.dim[2].dim_value
    model.graph.initializer.extend(
        numpy_helper.from_array(np.array([axis], np.int64), f"axis{axis}") for axis in (1, 2)
    )
    model.graph.node.extend(
        [
            helper.make_node("Cast", ["attention_mask"], ["mask"], to=TensorProto.FLOAT),
            helper.make_node("Unsqueeze", ["mask", "axis2"], ["column"]),
            helper.make_node("Mul", [hidden.name, "column"], ["masked"]),
            helper.make_node("ReduceSum", ["masked", "axis1"], ["summed"], keepdims=0),
            helper.make_node("ReduceL2", ["summed"], ["length"], axes=[1]),
            helper.make_node("Div", ["summed", "length"], ["embedding"]),
        ]
    )
    set_output(model, "embedding", width)
    for graph_input in model.graph.input:
        graph_input.type.tensor_type.shape.dim[1].dim_value = TOKENS
    return model


def embed(model: onnx.ModelProto, inputs: Arrays) -> np.ndarray:
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return np.concatenate(
        [
            session.run(None, {name: rows[at : at + 32] for name, rows in inputs.items()})[0]
            for at in range(0, len(inputs["input_ids"]), 32)
        ]
    )


def add_head(model: onnx.ModelProto, head: LogisticRegression) -> None:
    model.graph.initializer.extend(
        [
            numpy_helper.from_array(head.coef_.T.astype(np.float32), "head_weight"),
            numpy_helper.from_array(head.intercept_.astype(np.float32), "head_bias"),
        ]
    )
    model.graph.node.extend(
        [
            helper.make_node("MatMul", ["embedding", "head_weight"], ["scores"]),
            helper.make_node("Add", ["scores", "head_bias"], ["logits"]),
        ]
    )
    set_output(model, "logits", len(head.classes_))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="holds BANKING77's train.csv and test.csv")
    parser.add_argument("--output", type=Path, default=DEFAULT_OUTPUT)
    arguments = parser.parse_args()

    train = read_split(arguments.folder / "train.csv")
    test = read_split(arguments.folder / "test.csv")
    intents = {name: index for index, name in enumerate(sorted(set(train["category"])))}

    print(f"Fitting the head to {len(train)} training texts", file=sys.stderr)
    model = pooled_encoder()
    train_inputs = tokenize(list(train["text"]))
    head = LogisticRegression(C=20, max_iter=1000)
    head.fit(embed(model, train_inputs), train["category"].map(intents))
    add_head(model, head)
    revision = Path(hf_hub_download(ENCODER, "onnx/model.onnx")).parents[1].name
    helper.set_model_props(model, {"source": f"hf://{ENCODER}@{revision}/onnx/model.onnx"})

    output = arguments.output
    output.mkdir(parents=True, exist_ok=True)
    onnx.save(model, output / "intents.onnx")
    labels = np.array([intents[name] for name in test["category"]])
    np.savez(output / "test.npz", label=labels, **tokenize(list(test["text"])))
    chosen = np.random.default_rng(0).permutation(len(train))[:CALIBRATION_ROWS]
    np.savez(output / "calibration.npz", **{k: v[chosen] for k, v in train_inputs.items()})
    print(f"Wrote intents.onnx, test.npz and calibration.npz to {output}")


if __name__ == "__main__":
    main()
