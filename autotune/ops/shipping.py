"""A study with all the files that it reads, packed for another machine.

Each file keeps its whole path, under a new root, so that the paths between them still hold.
"""

import io
import os
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from autotune.kinds import open_study
from autotune.model.files import files_under
from autotune.study.spec import StudyFile

HUB = "hub"  # the folder for what came from Hugging Face
CONVERTED = "converted"
# The keys whose text may be a path, perhaps with :FUNCTION after it.
MAY_BE_PATHS = {"model", "function", "tokenizer", "metric", "report", "classes"}


def pack(files: dict[str, Path]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", dereference=True) as archive:
        for name, path in files.items():
            archive.add(path, name, recursive=False)
    return buffer.getvalue()


def unpack(packed: bytes, root: Path) -> None:
    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        archive.extractall(root, filter="data")


def under(root: Path, path: Path) -> Path:
    """Return where a path of the sending machine lies under `root`."""
    return root / os.path.abspath(path).lstrip("/")  # noqa: PTH100, since links must stay unresolved


def study_files(file: StudyFile, more: Iterable[Path] = ()) -> dict[str, Path]:
    """Return every file that a study reads, and `more`, by its name in the archive."""
    study, folder, (kind, model) = file.study, file.path.parent, open_study(file)
    found, paths = dict[str, Path](), [*more, *_named(study, folder)]
    for each in kind.models_read(file, model):
        own = [] if each.conversion else list(each.files.values())
        if each.conversion:  # so that all workers have the same bytes, and need no converter
            entry = each.conversion.folder
            found |= {f"{CONVERTED}/{entry.name}/{n}": p for n, p in files_under(entry).items()}
        if each.revision:  # in the hub's cache
            top = next(p for p in each.path.parents if p.name.startswith("models--"))
            for path in (*own, *files_under(top).values()):
                if "blobs" not in path.parts and path.suffix != ".safetensors":
                    found[f"{HUB}/{path.relative_to(top.parent)}"] = path
        else:
            paths += [each.path, *own]
    if (spec := study.quality) and spec.data.suffix.lower() == ".npy":
        paths += spec.data.parent.glob("*.npy")  # its labels are files beside it
    for path in filter(os.path.exists, paths):
        entries = [path]
        if path.is_dir():
            entries += [*files_under(path).values(), *filter(Path.is_dir, path.glob("*"))]
        found |= {str(under(Path("root"), entry)): entry for entry in entries}
    return found


def _named(value: Any, folder: Path, key: str = "") -> Iterator[Path]:
    """Yield the paths that the keys of a study name, except those under `server`."""
    if isinstance(value, BaseModel | dict):
        for name, inner in dict(value).items():
            if name != "server":
                yield from _named(inner, folder, name)
    elif isinstance(value, tuple):
        yield from (path for inner in value for path in _named(inner, folder, key))
    elif isinstance(value, Path):
        yield value
    elif isinstance(value, str) and key in MAY_BE_PATHS and len(value) < 4096:
        file, has_function, _ = value.partition(".py:")
        path = folder / Path(f"{file}.py" if has_function else file).expanduser()
        if os.path.exists(path):  # noqa: PTH110, since a label may be too long for a name
            yield path


def relocated(file: StudyFile, root: Path) -> StudyFile:
    """Return the study with its paths moved under `root`. Those of `server` are local, so stay."""
    folder = under(root, file.path.parent)

    def moved(value: Any, key: str = "") -> Any:
        if isinstance(value, BaseModel):
            names = value.model_fields_set - {"server"}
            return value.model_copy(update={n: moved(getattr(value, n), n) for n in names})
        if isinstance(value, dict):
            return {name: moved(inner) for name, inner in value.items()}
        if isinstance(value, tuple):
            return tuple(moved(inner, key) for inner in value)
        if isinstance(value, str) and key in MAY_BE_PATHS and value.startswith("/"):
            return os.path.relpath(under(root, Path(value)), folder)
        return under(root, value) if isinstance(value, Path) else value

    folder.mkdir(parents=True, exist_ok=True)
    return StudyFile(study=moved(file.study), path=folder / file.path.name, places=file.places)
