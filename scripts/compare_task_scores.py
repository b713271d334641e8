"""Set the baselines' scores in the last runs of the three task studies beside outside libraries'.

    python scripts/compare_task_scores.py

Those run the original checkpoints in PyTorch on the same rows. It exits with 1 if any differs.
"""

import json
import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import pandas as pd
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.evaluation import CrossEncoderRerankingEvaluator
from sentence_transformers.evaluation import InformationRetrievalEvaluator
from seqeval.metrics import f1_score

from autotune.ops.home import Home
from scripts.prepare_tasks import OUTPUT

RERANKER, TAGGER = "cross-encoder/ms-marco-MiniLM-L6-v2", "dslim/bert-base-NER"
TOLERANCE = 1e-4  # ONNX Runtime and PyTorch round differently, which may turn a close pair round


def retrieval() -> dict[str, float]:
    queries, corpus = (
        pd.read_csv(OUTPUT / f"{name}.csv").rename(index=str) for name in ("queries", "corpus")
    )
    relevant = {
        at: set(corpus.index[corpus.category == own]) for at, own in queries.category.items()
    }
    evaluator = InformationRetrievalEvaluator(dict(queries.text), dict(corpus.text), relevant)
    found = evaluator(SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2"))
    return {name: found[f"cosine_{name}"] for name in ("ndcg@10", "recall@10", "mrr@10")}


def reranking() -> dict[str, float]:
    samples = [
        {
            "query": query,
            "positive": list(own.passage[own.relevant == 1]),
            "negative": list(own.passage[own.relevant == 0]),
        }
        for query, own in pd.read_csv(OUTPUT / "candidates.csv").groupby("query")
    ]
    found = CrossEncoderRerankingEvaluator(samples, at_k=3)(CrossEncoder(RERANKER))
    return {name: found[name] for name in ("ndcg@3", "mrr@3")}


def tagging() -> dict[str, float]:
    model = transformers.AutoModelForTokenClassification.from_pretrained(TAGGER).eval()
    tokenizer, said = transformers.AutoTokenizer.from_pretrained(TAGGER), []
    rows = list(map(json.loads, (OUTPUT / "sentences.jsonl").read_text().splitlines()))
    for words in (row["tokens"] for row in rows):
        encoded = tokenizer(words, is_split_into_words=True, truncation=True, return_tensors="pt")
        with torch.inference_mode():
            tags = [model.config.id2label[n] for n in model(**encoded).logits[0].argmax(1).tolist()]
        owners = encoded.word_ids()
        said.append([tags[owners.index(n)] if n in owners else "O" for n in range(len(words))])
    return {"span_f1": f1_score([row["tags"] for row in rows], said)}


def main() -> int:
    largest = 0.0
    print("| study | metric | autotune | the library |\n|---|---|---|---|")
    for outside in (retrieval, reranking, tagging):
        with Home(Path(os.environ.get("AUTOTUNE_HOME", ".autotune"))).store() as store:
            quality = store.find(outside.__name__, None).baseline.quality
        ours = {quality.metric: quality.score} | {
            n: each.score for n, each in quality.report.items()
        }
        for name, value in outside().items():
            print(f"| {outside.__name__} | {name} | {ours[name]:.6f} | {value:.6f} |", flush=True)
            largest = max(largest, abs(ours[name] - value))
    return int(largest > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
