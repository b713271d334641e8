"""Write the sample files of the tutorial or of a recipe into this folder. It downloads nothing.

The reviews and the sentences are made up and model-labelled: a language model wrote their phrases
and chose the labels. The rest comes from libraries that are installed with autotune.
"""

import argparse
import inspect
import itertools
import json
import random
from pathlib import Path

import pandas as pd

THINGS = "the film, the acting, the hotel, our dinner, the concert, the service, this book"
THINGS += ", the new album, the second season, the guided tour"
OPINIONS = {
    "POSITIVE": "was wonderful, was a real delight, turned out far better than I had feared"
    ", is worth every penny, left me smiling, was warm and full of charm, is hard to forget",
    "NEGATIVE": "was dreadful, was a waste of an evening, fell well short of its promise"
    ", is not worth the money, left me bored, was slow and careless, is best avoided",
}
FRAMES = ["{}.", "Honestly, {}.", "I have to say that {}.", "{}, and my friends agree."]
FRAMES += ["We came a long way for it, and in the end {}."]

ENTITIES = {
    "PER": "Maria Lopez, John Carter, Aiko Tanaka, Peter Novak, Fatima Khan, Anna, David Okafor",
    "ORG": "Siemens, the Red Cross, Toyota, Nokia, General Motors, the World Bank, Unilever",
    "LOC": "Lisbon, Kenya, New York, Oslo, South Korea, Peru, Cairo, Buenos Aires",
}
SENTENCES = [
    "PER joined ORG last spring .",
    "ORG is opening an office in LOC .",
    "PER flew from LOC to LOC for talks with ORG .",
    "According to PER , prices in LOC have doubled .",
    "A report by ORG on schools in LOC was praised by PER .",
]


def reviews() -> None:
    """reviews.csv: 700 short reviews, each POSITIVE or NEGATIVE."""
    rows = []
    for label, opinions in OPINIONS.items():
        parts = itertools.product(FRAMES, THINGS.split(", "), opinions.split(", "))
        for frame, thing, opinion in parts:
            text = frame.format(f"{thing} {opinion}")
            rows.append({"text": text[0].upper() + text[1:], "label": label})
    random.shuffle(rows)
    pd.DataFrame(rows).to_csv("reviews.csv", index=False)


def docstrings() -> pd.DataFrame:
    """Return up to 600 functions of NumPy, SciPy and pandas, each with the first paragraph of its
    docstring as a query, and the start of the second as the text that the query should find."""
    import numpy
    from scipy import linalg, ndimage, optimize, signal, special, stats

    rows = []
    for owner in (numpy, linalg, ndimage, optimize, signal, special, stats, pd, pd.DataFrame):
        for name, member in sorted(vars(owner).items()):
            query, text, *_ = [*(inspect.getdoc(member) or "").split("\n\n"), "", ""]
            is_prose = not any(mark in query + text for mark in ("--", "::", ">>>", "="))
            if callable(member) and not name.startswith("_") and is_prose and text.count(" ") > 7:
                words = " ".join(query.split()[:30]), " ".join(text.split()[:30])
                rows.append((f"{owner.__name__}.{name}", *words))
    table = pd.DataFrame(rows, columns=["id", "query", "text"])
    table = table.drop_duplicates("query").drop_duplicates("text")
    return table.sample(min(600, len(table)), random_state=0)


def search() -> None:
    """corpus.csv and queries.csv: passages of docstrings, and a query that should find each."""
    table = docstrings()
    table[["id", "text"]].to_csv("corpus.csv", index=False)
    queries = pd.DataFrame({"text": table["query"], "relevant": table["id"]})
    queries.to_csv("queries.csv", index=False)


def candidates() -> None:
    """candidates.csv: 450 of those queries, each with its own passage and two others."""
    table, rows = docstrings()[:450], []
    for query, own in zip(table["query"], table["text"], strict=True):
        others = random.sample([text for text in table["text"] if text != own], 2)
        rows += [(query, own, 1), *((query, text, 0) for text in others)]
    pd.DataFrame(rows, columns=["query", "passage", "grade"]).to_csv("candidates.csv", index=False)


def sentences() -> None:
    """sentences.jsonl: 300 sentences, as words with a tag for each."""
    lines: dict[str, None] = {}
    while len(lines) < 300:
        tagged = []
        for word in random.choice(SENTENCES).split():
            if word not in ENTITIES:
                tagged.append((word, "O"))
                continue
            name = random.choice(ENTITIES[word].split(", ")).split()
            if name[0] == "the":
                tagged.append((name.pop(0) if tagged else name.pop(0).title(), "O"))
            tagged += [(part, f"{'I' if at else 'B'}-{word}") for at, part in enumerate(name)]
        words, tags = zip(*tagged, strict=True)
        lines[json.dumps({"words": words, "tags": tags}) + "\n"] = None
    Path("sentences.jsonl").write_text("".join(lines))


def tumours() -> None:
    """tumours.json and tumours.csv: an XGBoost model, and rows that it was not trained on."""
    from sklearn.datasets import load_breast_cancer
    from xgboost import XGBClassifier

    table = load_breast_cancer(as_frame=True).frame.sample(frac=1, random_state=0)
    train, test = table[:269], table[269:]
    model = XGBClassifier(n_estimators=100, n_jobs=1)
    model.fit(train.drop(columns="target"), train["target"]).save_model("tumours.json")
    test.to_csv("tumours.csv", index=False)


def photos() -> None:
    """photos/: 200 crops of the two photographs that scikit-learn ships."""
    from PIL import Image
    from sklearn.datasets import load_sample_images

    Path("photos").mkdir(exist_ok=True)
    originals = itertools.cycle(map(Image.fromarray, load_sample_images().images))
    for number, photo in zip(range(200), originals, strict=False):
        side = random.randint(300, photo.height)
        left, top = random.randint(0, photo.width - side), random.randint(0, photo.height - side)
        photo.crop((left, top, left + side, top + side)).save(f"photos/{number:03}.jpg")


def digits() -> None:
    """digits.skops and digits.csv: a network that reads digits, and rows that it has not seen."""
    import skops.io
    from sklearn.datasets import load_digits
    from sklearn.neural_network import MLPClassifier

    table = load_digits(as_frame=True).frame.sample(frac=1, random_state=0)
    train, test = table[:800], table[800:]
    model = MLPClassifier((256, 256), max_iter=300, random_state=0)
    skops.io.dump(model.fit(train.drop(columns="target"), train["target"]), "digits.skops")
    test.to_csv("digits.csv", index=False)


SAMPLES = {
    write.__name__: write
    for write in (reviews, search, candidates, sentences, tumours, photos, digits)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sample", choices=SAMPLES)
    write = SAMPLES[parser.parse_args().sample]
    random.seed(0)
    write()
    print(f"Wrote {write.__doc__}")
