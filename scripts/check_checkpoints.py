"""Take public checkpoints through `autotune check`, and set each baseline's answers from Triton
beside those of the checkpoint's own library, which does its own tokenizing and scaling.

    python scripts/check_checkpoints.py FOLDER [ORG/REPO...]

It needs the extras transformers and timm, and exits with 1 if any check fails or answer differs.
"""

import argparse
import csv
import itertools
import json
import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import numpy as np
import torch
import transformers
from PIL import Image
from sklearn.datasets import load_sample_images

from autotune.converters.job import difference
from autotune.kinds import prepare
from autotune.kinds.baseline import open_bench
from autotune.ops.home import find_home
from autotune.study.reader import read_study

TOLERANCE = 0.01  # two libraries' filters scale an image a little differently
Answers = dict[str, Any]
PEOPLE = ("Ada Lovelace", "Émile Zola", "Mary Anning", "Chinua Achebe")
PLACES = ("London", "São Paulo", "the Lake District", "Lagos")
MOODS = {"positive": ("loved", "was charmed by"), "negative": ("hated", "was bored stiff by")}
STORIES = [
    {"person": person, "place": place, "mood": mood, "text": f"{person} {verb} {place} in 1842 ."}
    for person, place, mood in itertools.product(PEOPLE, PLACES, MOODS)
    for verb in MOODS[mood]
]


def tags(story: dict[str, str]) -> str:
    found = dict.fromkeys(story["text"].split(), "O")
    for kind, name in (("PER", story["person"]), ("LOC", story["place"].removeprefix("the "))):
        found |= {word: f"{'I' if at else 'B'}-{kind}" for at, word in enumerate(name.split())}
    return " ".join(found[word] for word in story["text"].split())


TABLES = {
    "sentiment": [{"text": s["text"], "label": s["mood"]} for s in STORIES],
    "texts": [{"text": s["text"]} for s in STORIES] + [{"text": "It is long. " * 300}],
    "tags": [{"tokens": s["text"], "ner_tags": tags(s)} for s in STORIES],
    "passages": [
        {"query": f"Where was {p}?", "passage": s["text"], "relevant": int(s["person"] == p)}
        for p, s in itertools.product(PEOPLE, STORIES[::4])
    ],
    "questions": [
        {"question": f"Who was in {s['place']}?", "context": s["text"], "answer": s["person"]}
        for s in STORIES
    ],
}


def write_data(kind: str, folder: Path) -> tuple[Path, list[Any]]:
    """Write a table, or crops of scikit-learn's two photographs. Return its path and its rows."""
    if kind in TABLES:
        with (path := folder / f"{kind}.csv").open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(TABLES[kind][0]))
            writer.writeheader()
            writer.writerows(TABLES[kind])
        return path, TABLES[kind]
    (path := folder / kind).mkdir(exist_ok=True)
    random, photographs = np.random.default_rng(0), load_sample_images().images
    for number in range(24):
        (top, left), (height, width) = random.integers(0, 100, 2), random.integers(200, 540, 2)
        crop = photographs[number % 2][top : top + height, left : left + width]
        Image.fromarray(crop).save(path / f"{number:02}.png")
    return path, [Image.open(file) for file in sorted(path.iterdir())]


def by_transformers(head: str, name: str) -> Callable[[Any], Answers]:
    model = getattr(transformers, f"AutoModel{head}").from_pretrained(name).eval()
    if model.main_input_name == "pixel_values":
        processor = transformers.AutoImageProcessor.from_pretrained(name)
        return lambda image: model(**processor(image, return_tensors="pt"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def answer(row: dict[str, str]) -> Answers:
        texts = [row["tokens"].split()] if "tokens" in row else list(row.values())[:-1]
        return model(**tokenizer(*texts, is_split_into_words="tokens" in row, return_tensors="pt"))

    return answer


def by_encoder(name: str) -> Callable[[Any], Answers]:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(name)
    return lambda row: {"sentence_embedding": model.encode([row["text"]])}


def by_cross_encoder(name: str) -> Callable[[Any], Answers]:
    from sentence_transformers import CrossEncoder

    model = CrossEncoder(name, activation_fn=torch.nn.Identity())
    return lambda row: {"logits": model.predict([(row["query"], row["passage"])])[:, None]}


def by_timm(name: str) -> Callable[[Any], Answers]:
    import timm

    model = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
    steps = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return lambda image: {"logits": model(steps(image)[None])}


CHECKPOINTS: dict[str, tuple[str, Callable[[str], Callable[[Any], Answers]]]] = {
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": (
        "sentiment",
        partial(by_transformers, "ForSequenceClassification"),
    ),
    "sentence-transformers/all-MiniLM-L6-v2": ("texts", by_encoder),
    "sentence-transformers/all-mpnet-base-v2": ("texts", by_encoder),
    "intfloat/e5-small-v2": ("texts", by_encoder),
    "cross-encoder/ms-marco-MiniLM-L6-v2": ("passages", by_cross_encoder),
    "dslim/bert-base-NER": ("tags", partial(by_transformers, "ForTokenClassification")),
    "distilbert/distilbert-base-cased-distilled-squad": (
        "questions",
        partial(by_transformers, "ForQuestionAnswering"),
    ),
    "microsoft/resnet-50": ("images", partial(by_transformers, "ForImageClassification")),
    "google/vit-base-patch16-224": ("images", partial(by_transformers, "ForImageClassification")),
    "facebook/dinov2-small": ("images", partial(by_transformers, "")),
    "timm/resnet18.a1_in1k": ("images", by_timm),
}


def compared(name: str, folder: Path) -> tuple[list[str], float]:
    """Check one checkpoint. Return its cells of the table, and the largest difference in a row."""
    kind, library = CHECKPOINTS[name]
    data, rows = write_data(kind, folder)
    study = {"model": name, "target": {"p99_ms": 2000}, "quality": {"data": data.name}}
    path = folder / f"{name.rpartition('/')[2]}.yaml"
    path.write_text(json.dumps(study | {"server": {"launch": "embedded"}}))
    command = [sys.executable, "-m", "autotune", "check", str(path), "--json"]
    plan = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    job, theirs, largest = prepare(read_study(path)), library(name), 0.0
    sent = job.data.workload
    with open_bench(job, find_home().variants).open(job.space.baseline) as session:
        wire = session.load.wire
        payloads = [wire.encode(job.model.name, sent.request(row)) for row in range(len(sent))]
        answers = list(map(wire.decode, session.answers(payloads, [1] * len(payloads))))
    for ours, position in zip(answers, sent.positions, strict=True):
        with torch.no_grad():
            right = theirs(rows[position])
        largest = max(largest, difference(ours, {output: right[output] for output in ours}))
    about, backends = plan["conditions"], {variant["backend"] for variant in plan["variants"]}
    cells = [f"`{name}`", about["model"]["conversion"]["task"], about["evaluation"]["metric"]]
    return [*cells, "yes" if "pytorch" in backends else "no", str(len(answers))], largest


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the data, the studies and their state")
    parser.add_argument("names", nargs="*", metavar="ORG/REPO", help=", ".join(CHECKPOINTS))
    options, is_met = parser.parse_args(), True
    options.folder.mkdir(parents=True, exist_ok=True)
    os.environ["AUTOTUNE_HOME"] = str(options.folder.absolute() / ".autotune")
    print(f"| checkpoint | task | metric | PyTorch variants | rows | difference |\n{'|---' * 6}|")
    for name in options.names or CHECKPOINTS:
        try:
            cells, largest = compared(name, options.folder)
        except subprocess.CalledProcessError:
            cells, largest = [f"`{name}`", "check fails", "", "", ""], np.inf
        print(f"| {' | '.join(cells)} | {largest:.1e} |", flush=True)
        is_met &= largest <= TOLERANCE
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
