"""What an export gives its clients, and ensembles that take raw text or images."""

import json
import subprocess
import sys

import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_node as node
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from autotune.client.preprocess import best_classes
from autotune.errors import BadInput
from autotune.export.client import write_client
from autotune.variants.opening import open_model
from tests.models import save_graph, write_study
from tests.python_models import accumulator, streamer
from tests.servers import CACHE, bench_for, job_for, running_triton

FLOAT, WORDS = TensorProto.FLOAT, ["[PAD]", "[UNK]", "good", "bad", "so"]
BRIEFLY = {"target": {"p50_ms": 300}, "budget": {"minutes": 0.05, "trials": 2}}
TEXT = {"tokenizer": "tokenizer.json", "serve": True}
needs_strings = pytest.mark.skipif(
    np.__version__ >= "2", reason="the embedded Triton has no string tensors under numpy 2"
)


def sentiment(folder, by_token=False):
    """Counts 'bad' for the first class and 'good' for the second."""
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    weights = {
        "table": np.array([[0, 0], [0, 0], [0, 2], [2, 0], [0, 0]], "f"),
        "axis": np.ones(1, int),
    }
    nodes = [node("Gather", ["table", "input_ids"], ["logits" if by_token else "votes"])]
    nodes += [] if by_token else [node("ReduceSum", ["votes", "axis"], ["logits"], keepdims=0)]
    inputs = [(name, TensorProto.INT64, ["b", "s"]) for name in ("input_ids", "attention_mask")]
    outputs = [("logits", FLOAT, ["b", "s", 2] if by_token else ["b", 2])]
    save_graph(folder / "m.onnx", nodes, inputs, outputs, weights)
    rows = (f"{n},{'so ' * (n % 7)}{WORDS[2 + n % 2]},{['pro', 'con'][n % 2]}\n" for n in range(60))
    (folder / "rows.csv").write_text("id,comment,mood\n" + "".join(rows))
    return {"data": "rows.csv", "labels": "mood"}


def said(client, triton, *raw, url=None):
    command = [sys.executable, client / "client.py", "--url", url or triton.url[7:], *raw]
    return subprocess.check_output(command, text=True)


def curled(client, triton):
    answer = json.loads(subprocess.check_output([client / "curl.sh", triton.url]))
    assert "error" not in answer
    return {output["name"]: output["data"] for output in answer["outputs"]}


@pytest.mark.slow
@needs_strings
def test_an_ensemble_is_tuned_and_takes_a_sentence(cli, tmp_path):
    space = {"max_batch_size": 8, "pad_batches": True, "instance_count": 1}
    keys = {"quality": sentiment(tmp_path), "preprocess": TEXT, "search_space": space}
    write_study(tmp_path / "s.yaml", model="m.onnx", **keys, **BRIEFLY)
    run = cli.json("run", "s.yaml")
    assert run["baseline"]["quality"]["score"] == 1
    assert run["conditions"]["workload"]["shapes"] == {"text": [1, 1]}
    tuned = cli.json("trials", "s")["trials"][1]
    assert tuned["config"]["members"]["m_model"]["pad_batches"] and tuned["status"] != "infeasible"
    exported = cli.json("export", "s", "models", "--as", "canary")
    assert exported["usage"][0] == "It takes text, and gives label, score, logits."
    assert "tokenizers==" in (tmp_path / "models/canary_m_preprocess/requirements.txt").read_text()
    client = tmp_path / "models/canary/autotune-client"
    [example] = json.loads((client / "request.json").read_text())["inputs"][0]["data"]
    with running_triton(tmp_path / "models") as triton:
        right = {"label": ["pro" if "good" in example else "con"], "score": [0.8808]}
        assert curled(client, triton) == {
            "label": right["label"],
            "score": pytest.approx(right["score"], 1e-3),
        }
        assert "label: [['con']]" in said(client, triton, "bad, so bad, not good")
    assert not [n for n in open_model("models/canary", tmp_path, "").files if "client" in n]


def exported_baseline(folder, model, **keys):
    """Lay out what an export of the baseline would hold, without a run."""
    bench, baseline = bench_for(folder, model, **keys)
    with bench.deployer.keeping():
        quality = bench.score(baseline)
    whole = bench.artifact(baseline)
    for name, own in (whole.members | {"m": whole}).items():
        target = folder / "models" / name
        for file in own.files:
            (target / file).parent.mkdir(parents=True, exist_ok=True)
            (target / file).write_bytes((CACHE / own.variant_key / "model" / file).read_bytes())
        (target / "config.pbtxt").write_text(own.config_pbtxt)
    write_client(CACHE, whole.examples, client := folder / "models/m/autotune-client")
    return client, quality


@pytest.mark.slow
@needs_strings
@pytest.mark.parametrize("serve", [False, True])
def test_images_are_scaled_for_clients_as_for_the_evaluation(tmp_path, serve):
    nodes = [node("ReduceMean", ["pixels"], ["colours"], axes=[2, 3], keepdims=0)]
    ends = [("pixels", FLOAT, ["b", 3, 64, 64])], [("colours", FLOAT, ["b", 3])]
    save_graph(tmp_path / "m.onnx", nodes, *ends)
    classes = ["red", "lime", "blue"]
    for number in range(12):
        (folder := tmp_path / "images" / classes[number % 3]).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (70 + number, 90), folder.name).save(folder / f"{number}.png")
    quality = {"data": "images", "labels": "label", "classes": classes}
    steps = {"image_mean": 0.5, "image_std": 0.25, "serve": serve}
    client, found = exported_baseline(tmp_path, "m.onnx", quality=quality, preprocess=steps)
    assert found.score == 1 and (client / "labels.txt").read_text().split() == classes
    with running_triton(tmp_path / "models") as triton:
        words = said(client, triton, tmp_path / "images/blue/2.png")
        assert "[[-2. -2.  2.]]" in words and "blue" in words
        answer = curled(client, triton)
        assert answer["label"][0] in classes if serve else sorted(answer["colours"]) == [-2, -2, 2]
        assert any(name in said(client, triton) for name in classes)


@pytest.mark.slow
@needs_strings
def test_an_ensemble_tags_each_word(tmp_path):
    sentiment(tmp_path, by_token=True)
    (tmp_path / "rows.csv").write_text("text,tags\n" + "so good,O B-UP\ngood bad so,B-UP O O\n" * 3)
    quality = {"data": "rows.csv", "labels": "tags", "classes": ["O", "B-UP"], "metric": "span_f1"}
    client, found = exported_baseline(tmp_path, "m.onnx", quality=quality, preprocess=TEXT)
    with running_triton(tmp_path / "models") as triton:
        assert "label: [['O' 'B-UP' 'O']]" in said(client, triton, "so,bad good so")
    assert found.score == 1


@pytest.mark.slow
@pytest.mark.parametrize("make", [accumulator, streamer])
def test_the_example_of_a_sequence_or_a_stream_works(tmp_path, make):
    make(tmp_path / "m")
    client, _ = exported_baseline(tmp_path, "m")
    with running_triton(tmp_path / "models") as triton:
        url = f"127.0.0.1:{triton.ports['grpc']}" if make is streamer else None
        assert said(client, triton, url=url).count("OUTPUT") == (3 if make is streamer else 1)
        if make is accumulator:
            sent = json.loads((client / "request.json").read_text())["inputs"][0]["data"]
            assert curled(client, triton)["OUTPUT"] == pytest.approx(sent)


def test_clients_get_the_tokenizer_and_the_labels_that_were_guessed(tmp_path):
    job = job_for(
        tmp_path, "m.onnx", quality=sentiment(tmp_path), preprocess=TEXT | {"serve": False}
    )
    files = job.client_files()
    assert files["tokenizer.json"] == (tmp_path / "tokenizer.json").read_bytes()
    assert files["labels.txt"] == b"con\npro\n"


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"quality": None}, "no texts or images to send"),
        ({"quality": {"data": "ids.npz"}}, "no text for a tokenizer"),
        ({"preprocess": {"function": "f.py:f", "serve": True}}, "only a tokenizer"),
        ({"search_space": {"members": {"m_modle": {}}}}, "did you mean 'm_model'"),
    ],
)
def test_what_cannot_be_served_raw(tmp_path, keys, words):
    np.savez(tmp_path / "ids.npz", input_ids=np.ones((4, 3)), attention_mask=np.ones((4, 3)))
    with pytest.raises(BadInput, match=words):
        job_for(tmp_path, "m.onnx", **{"quality": sentiment(tmp_path), "preprocess": TEXT} | keys)


@pytest.mark.parametrize(
    ("scores", "each_alone", "share"),
    [([0.2, 0.8], False, 0.8), ([0, np.log(3)], False, 0.75), ([-5, 0], True, 0.5)],
)
def test_a_score_is_a_probability(scores, each_alone, share):
    labels, shares = best_classes(np.array([scores]), ["no", "yes"], each_alone)
    assert labels.tolist() == ["yes"] and shares.tolist() == pytest.approx([share])
