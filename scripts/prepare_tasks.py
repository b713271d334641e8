"""Write the data that studies/retrieval.yaml, reranking.yaml and tagging.yaml are judged on.

    python scripts/prepare_tasks.py BANKING77_FOLDER CONLL_FILE

The folder holds train.csv and test.csv of BANKING77 (Casanueva et al., 2020, CC BY 4.0). A text
counts as relevant to a query of its own intent. The file has a word and its tag at the two ends of
each line, and an empty line between sentences, as CoNLL's sets of 2002 and 2003 have.
"""

import argparse
import json
from itertools import groupby
from pathlib import Path

import pandas as pd

from autotune.data.text import open_text

OUTPUT = Path(__file__).resolve().parent.parent / "studies" / "tasks"
FOR_EACH_INTENT, RERANKED_FOR_EACH_INTENT, CANDIDATES, SENTENCES = 20, 8, 5, 1000


def write_banking77(folder: Path) -> None:
    train, test = (pd.read_csv(folder / f"{split}.csv") for split in ("train", "test"))
    for name, table in (("corpus", train), ("queries", test)):
        table.groupby("category").sample(FOR_EACH_INTENT, random_state=0).to_csv(
            OUTPUT / f"{name}.csv", index=False
        )
    rows, queries = (
        [],
        test.drop_duplicates("text")
        .groupby("category")
        .sample(RERANKED_FOR_EACH_INTENT, random_state=0),
    )
    for seed, (query, intent) in enumerate(zip(queries.text, queries.category, strict=True)):
        for is_relevant, count in ((True, 1), (False, CANDIDATES - 1)):
            texts = train.text[(train.category == intent) == is_relevant]
            rows += [
                (query, text, int(is_relevant)) for text in texts.sample(count, random_state=seed)
            ]
    table = pd.DataFrame(rows, columns=["query", "passage", "relevant"])
    table.to_csv(OUTPUT / "candidates.csv", index=False)


def write_sentences(path: Path) -> None:
    with open_text(path) as file:
        lines = [line.split() for line in file if not line.startswith("-DOCSTART-")]
    sentences = [list(words) for is_word, words in groupby(lines, bool) if is_word][:SENTENCES]
    rows = ({"tokens": [w[0] for w in each], "tags": [w[-1] for w in each]} for each in sentences)
    (OUTPUT / "sentences.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("banking77", type=Path)
    parser.add_argument("conll", type=Path)
    options = parser.parse_args()
    for path in (options.banking77 / "train.csv", options.banking77 / "test.csv", options.conll):
        if not path.is_file():
            parser.error(f"there is no file {path}")
    OUTPUT.mkdir(exist_ok=True)
    write_banking77(options.banking77)
    write_sentences(options.conll)


if __name__ == "__main__":
    main()
