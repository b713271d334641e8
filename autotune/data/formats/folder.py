"""Reads a folder with a file per request, as the columns `file` and `label` (its subfolder)."""

from collections.abc import Iterator
from pathlib import Path

from autotune.data.formats.chunk import Chunk, Wanted
from autotune.errors import BadInput
from autotune.model.files import files_under

FILES_AT_ONCE = 32
TABLES = (".parquet", ".jsonl", ".npz")
CLUTTER = ("thumbs.db", "desktop.ini", "__macosx")


def read(path: Path, wanted: Wanted) -> Iterator[Chunk]:
    everything = files_under(path)
    names = [
        name
        for name in everything
        if not any(part[0] == "." or part.lower() in CLUTTER for part in name.split("/"))
    ]
    classed = any("/" in name for name in names)
    if classed and (stray := next((name for name in names if "/" not in name), None)):
        raise BadInput(path / stray, "this file is in no class's folder", "move it, or remove it")
    if table := next((name for name in names if Path(name).suffix in TABLES), None):
        cause = "each file of a folder is one request, and this one holds many"
        raise BadInput(path / table, cause, "name that file itself")
    if deep := next((name for name in names if name.count("/") > 1), None):
        wanted.notes.append(f"{path.name}: the label of {deep} is '{deep.split('/')[0]}'")
    if hidden := len(everything) - len(names):
        wanted.notes.append(f"{path.name}: {hidden} hidden or system file(s) are not rows")
    for start in range(0, len(names), FILES_AT_ONCE):
        part = names[start : start + FILES_AT_ONCE]
        labels = {"label": [name.split("/")[0] for name in part]} if classed else {}
        yield Chunk({"file": [everything[name] for name in part]} | labels, len(part), names=part)
