"""Reads the GPU benchmark's input, and says what is wrong with any that cannot be used."""

import csv
from dataclasses import dataclass
from pathlib import Path

FIX = "name the folder with BANKING77's train.csv and test.csv, whose columns are text,category"


class BadInput(Exception):
    """Something that the user must change, with its place, its cause and the fix."""

    def __init__(self, place: object, cause: str, fix: str) -> None:
        super().__init__(f"error: {place}: {cause}\nfix: {fix}")


@dataclass(frozen=True)
class Split:
    """The queries of one file, and the intent of each."""

    texts: list[str]
    intents: list[str]


def read_split(path: Path) -> Split:
    """Read one of BANKING77's files, with or without a byte-order mark, whatever its line ends."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            reader = csv.DictReader(file, strict=True)
            columns = reader.fieldnames or []
            rows = [(reader.line_num, row) for row in reader]
    except OSError as error:
        raise BadInput(path, f"it cannot be read: {error.strerror}", FIX) from None
    except (UnicodeDecodeError, csv.Error) as error:
        raise BadInput(path, f"it is not CSV in UTF-8: {error}", "save it as that") from None
    for column in ("text", "category"):
        if column not in columns:
            raise BadInput(path, f"it has no column '{column}'", FIX)
    if not rows:
        raise BadInput(path, "it has no rows", FIX)
    for line, row in rows:
        if None in row or not row["text"] or not row["category"]:
            fix = "correct that row; a text with a comma needs quotes"
            raise BadInput(f"{path}:{line}", "this is not one text and one category", fix)
    return Split([row["text"] for _, row in rows], [row["category"] for _, row in rows])


def read_banking77(folder: Path) -> tuple[Split, Split]:
    """Return the training split and the test split."""
    if not folder.is_dir():
        raise BadInput(folder, "there is no such folder", FIX)
    train, test = read_split(folder / "train.csv"), read_split(folder / "test.csv")
    if unknown := sorted(set(test.intents) - set(train.intents)):
        raise BadInput(folder / "test.csv", f"train.csv has no category '{unknown[0]}'", FIX)
    return train, test
