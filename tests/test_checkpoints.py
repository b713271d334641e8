"""Transformers checkpoints. These are tiny; scripts/check_checkpoints.py takes public ones."""

import json
import subprocess
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest

from autotune.converters.checkpoints import from_folder
from autotune.converters.job import Job, Trust, Unconvertible
from autotune.data.cells import as_objects
from autotune.data.preprocess import CONTEXT
from autotune.errors import BadInput
from autotune.kinds.implied import with_implied
from autotune.model.conversion import Conversion
from autotune.model.hub import repository_of
from autotune.quality.extraction import word_f1
from autotune.records import MAIN
from autotune.variants.opening import open_model
from tests.judging import rows_of, scored
from tests.models import write_study
from tests.servers import bench_for, running_triton, study_in
from tests.test_graphs import answer_of, product

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefgh"]
SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}


def bert(folder, head="ForSequenceClassification", **more):
    """Its tokenizer is a bare vocab.txt."""
    transformers = pytest.importorskip("transformers")
    transformers.set_seed(0)
    sizes = {"vocab_size": len(WORDS), "max_position_embeddings": 24, "initializer_range": 1.0}
    model = getattr(transformers, f"Bert{head}")(transformers.BertConfig(**SMALL, **sizes, **more))
    model.save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    return model.eval(), transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.slow
def test_a_checkpoint_and_a_csv_need_no_glue(cli, tmp_path, monkeypatch):
    model, tokenizer = bert(tmp_path / "m", id2label={0: "COLD", 1: "WARM", 2: "HOT"})
    random = np.random.default_rng(0)
    texts = [" ".join(random.choice(WORDS[5:], random.integers(1, 30))) for _ in range(80)]
    logits = model(
        **tokenizer(texts, padding=True, truncation=True, max_length=24, return_tensors="pt")
    ).logits
    labels = [model.config.id2label[n] for n in logits.argmax(1).tolist()]
    rows = (
        f"{n},{text},{label.lower()}\n"
        for n, (text, label) in enumerate(zip(texts, labels, strict=True))
    )
    (tmp_path / "rows.csv").write_text("id,message,feel\n" + "".join(rows))

    settings = ["quality.data=rows.csv", "server.launch=embedded", "target.p50_ms=300"]
    done = cli("init", "m", "-o", "-", *(word for each in settings for word in ("--set", each)))
    assert "converting m" in done.stderr and "labels: feel" in done.stdout
    assert "pytorch" in done.stdout and not list(tmp_path.glob("*.yaml"))
    (tmp_path / "m.yaml").write_text(done.stdout)
    brief = "budget={minutes: 0.05, trials: 1, soak_seconds: 0, rounds: 0}"
    done = cli(
        "run", "m.yaml", "--json", "--set", brief, "--set", "search_space={instance_count: 1}"
    )
    assert json.loads(done.stdout)["baseline"]["quality"]["score"] == 1
    assert "converting" not in done.stderr
    assert "must tokenize their text" in cli("export", "m", "models").stdout
    client = tmp_path / "models/m/autotune-client"
    sent = json.loads((client / "request.json").read_text())["inputs"][0]["data"]
    row = tokenizer(texts, truncation=True, max_length=24)["input_ids"].index(sent)
    with running_triton(tmp_path / "models") as triton:
        answer = json.loads(subprocess.check_output([client / "curl.sh", triton.url]))
    assert answer["outputs"][0]["data"][0].endswith(f":{labels[row]}")

    monkeypatch.setenv("AUTOTUNE_HOME", str(tmp_path / ".autotune"))
    bench, baseline = bench_for(tmp_path)
    in_torch = baseline.but(backend="pytorch", instance_count=1)
    bench.build(MAIN, in_torch.variant, 300)
    request = dict(tokenizer(texts[:1], truncation=True, max_length=24, return_tensors="np"))
    assert np.allclose(
        answer_of(bench, in_torch, request)["logits"], logits[:1].detach(), atol=1e-3
    )


def loaded(folder):
    from autotune.converters.originals import load

    return load(Job(kind="checkpoint", source=folder, trust=Trust(), into=folder))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("head", "more", "task", "outputs"),
    [
        ("ForSequenceClassification", {"num_labels": 1}, "scoring", ("logits",)),
        ("ForTokenClassification", {}, "tagging", ("logits",)),
        ("ForQuestionAnswering", {}, "answering", ("start_logits", "end_logits")),
        ("ForMaskedLM", {}, "embedding", ("last_hidden_state",)),
    ],
)
def test_the_task_comes_from_the_checkpoint(tmp_path, head, more, task, outputs):
    bert(tmp_path, head, **more)
    found = loaded(tmp_path)
    assert (found.about.task, found.outputs, found.about.classes) == (task, outputs, ())


@pytest.mark.slow
def test_a_checkpoint_that_would_answer_at_random_is_refused(tmp_path):
    bert(tmp_path, "Model")
    config = json.loads((tmp_path / "config.json").read_text())
    faults = {
        "BertForSequenceClassification": "no weights for classifier",
        "BertLMHeadModel": "generates",
    }
    for name, words in faults.items():
        (tmp_path / "config.json").write_text(json.dumps(config | {"architectures": [name]}))
        with pytest.raises(Unconvertible, match=words):
            loaded(tmp_path)
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(own))
    with pytest.raises(Unconvertible, match="trust_remote_code"):
        loaded(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "vocab.txt").unlink()
    with pytest.raises(Unconvertible, match="no tokenizer"):
        loaded(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings", "is_repeated"),
    [
        ("ViT", {"size": {"height": 32, "width": 32}}, True),
        ("ConvNext", {"size": {"shortest_edge": 32}, "crop_pct": 0.875}, True),
        ("Bit", {"size": {"shortest_edge": 41}, "crop_size": {"height": 32, "width": 32}}, True),
        (
            "MobileViT",
            {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}},
            False,
        ),
    ],
)
def test_an_image_processor_is_repeated_or_said_not_to_be(tmp_path, kind, settings, is_repeated):
    transformers = pytest.importorskip("transformers")
    from autotune.converters import networks

    config = transformers.ViTConfig(**SMALL, image_size=32)
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path)
    getattr(transformers, f"{kind}ImageProcessorPil")(**settings).save_pretrained(tmp_path)
    found, images = loaded(tmp_path), networks._images()
    about = networks._with_steps(None, found.about, None, images, list(map(found.prepare, images)))
    assert (about.no_steps is None) == is_repeated  # MobileViT's turns the channels round


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"pytorch_model.bin": ""}, "a pickle.*\n.*'allow_pickle: true'"),
        ({"onnx/model.onnx": ""}, "no weights as safetensors\n.*m/onnx/model.onnx"),
        ({"model.safetensors": "", "modules.json": '[{"type": "own.Pool"}]'}, "trust_remote_code"),
        (
            {
                "model.safetensors": "",
                "modules.json": '[{"type": "sentence_transformers.models.Dense", "path": "2"}]',
                "2/pytorch_model.bin": "",
            },
            "2/pytorch_model.bin, a pickle",
        ),
    ],
)
def test_no_code_runs_and_nothing_is_unpickled_unasked(tmp_path, files, words):
    for name, text in (files | {"config.json": "{}"}).items():
        (tmp_path / "m" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "m" / name).write_text(text)
    with pytest.raises(BadInput, match=words):
        from_folder(tmp_path / "m", Trust(), "model")


@pytest.mark.parametrize(
    ("source", "parts"),
    [
        ("org/repo.v1", ("org/repo.v1", None, "")),
        ("hf://org/repo@v2/onnx/model.onnx", ("org/repo", "v2", "onnx/model.onnx")),
        ("hf://gpt2", ("gpt2", None, "")),
        ("https://huggingface.co/org/repo/?library=x", ("org/repo", None, "")),
        ("https://hf.co/org/repo/tree/refs%2Fpr%2F1", ("org/repo", "refs/pr/1", "")),
        ("https://huggingface.co/org/repo/blob/main/m.onnx", ("org/repo", "main", "m.onnx")),
        ("models/absent", None),
        ("absent/m.onnx", None),
        ("./org/repo", None),
    ],
)
def test_what_names_a_repository(tmp_path, source, parts):
    (tmp_path / "models").mkdir()
    found = repository_of(source, tmp_path, "model")
    assert (found and (found.id, found.revision, found.path)) == parts


@pytest.mark.slow
def test_an_answer_from_the_hub_is_not_blamed_on_the_network(cli, tmp_path, monkeypatch):
    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            _, _, status, code = self.path.split("/resolve")[0].replace("-", "/").split("/")
            self.send_response(int(status))
            self.send_header("X-Error-Code", code)
            self.end_headers()

    words = {
        "404-RepoNotFound": "(HTTP 404), and there is no such file",
        "403-none": "if it is private, set HF_TOKEN",
        "403-GatedRepo": "accept its terms",
    }
    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
        for name, expected in words.items():
            write_study(tmp_path / "s.yaml", model=f"org/{name}", target={"p99_ms": 9})
            said = cli("check", "s.yaml", code=2).stderr
            assert expected in said and "network" not in said and "connection" not in said
        hub.shutdown()


@pytest.mark.parametrize(
    ("task", "table", "keys"),
    [
        ("classification", "text,y,who\na,x,Yes\nb,x,no", {"labels": "who", "metric": "accuracy"}),
        ("classification", "sentence,label\na,1\nb,0", {"labels": "label", "metric": "accuracy"}),
        ("classification", "text\na\nb", {"metric": "agreement"}),
        ("tagging", "tokens,ner_tags\na b,O O", {"labels": "ner_tags", "metric": "span_f1"}),
        ("answering", "question,context\na,b", {"metric": "matched_answers"}),
        ("embedding", "text,label\na,1", {"metric": "cosine"}),
        (
            "embedding",
            "sentence1,sentence2,score\na,b,1",
            {"pairs": ("sentence1", "sentence2"), "labels": "score"},
        ),
        (
            "scoring",
            "query,passage,grade\na,b,1\na,c,0",
            {"labels": "grade", "metric": "ndcg@10", "group_by": "query"},
        ),
        ("scoring", "query,passage,label\na,b,1\nc,d,0", {"labels": "label", "metric": "roc_auc"}),
    ],
)
def test_the_labels_and_the_metric_follow_from_the_task(tmp_path, task, table, keys):
    (tmp_path / "rows.csv").write_text(table)
    model = open_model(str(product(tmp_path / "m.onnx")), Path(), "model")
    own = Conversion(library="", task=task, classes=["no", "yes"] * (task == "classification"))
    file = study_in(tmp_path, quality={"data": "rows.csv"})
    assert with_implied(file, replace(model, conversion=own))[1] == keys


@pytest.mark.slow
def test_the_f1_of_answers_is_squads():
    pytest.importorskip("transformers")
    from transformers.data.metrics.squad_metrics import compute_f1

    texts = ["The Nile.", "a nile river", "", "an", "river, river", "Théo's"]
    assert [word_f1(a, b) for a in texts for b in texts] == pytest.approx(
        [compute_f1(a, b) for a in texts for b in texts]
    )


@pytest.mark.parametrize(
    "label",
    [
        "the Blue Nile",
        ["no", "Blue Nile"],
        {"text": ["Blue Nile"], "answer_start": [5]},
        "{'text': ['Blue Nile'], 'answer_start': [5]}",
        "{'text': array(['no', 'Blue Nile'], dtype=object), 'answer_start': array([5])}",
    ],
)
def test_an_answer_is_the_best_span_inside_the_context(label):
    context = "Down Blue Nile", 2, np.array([(0, 4), (5, 9), (10, 14)])
    outputs = {"end": np.array([[0, 9, 4, 0, 3.0]] * 2), "start": np.array([[0, 9, 0, 3, 1.0]] * 2)}
    rows = rows_of(2, cells={CONTEXT: as_objects([context] * 2)})
    assert scored("answer_f1", outputs, as_objects([label, "Nile"]), rows=rows) == pytest.approx(
        5 / 6
    )
