"""Built variants, each under a hash of all that went into it.

The model as given is copied in too. So the server never touches the user's files, and an export
has the bytes that were measured, whatever has become of the original.
"""

import contextlib
import shutil
import uuid
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from autotune.model.files import files_under, hashes
from autotune.model.pbtxt import ModelConfig
from autotune.records.base import Record
from autotune.records.config import Config, Variant


class Entry(Record):
    variant: Variant
    files: dict[str, str]


@dataclass(frozen=True)
class Built:
    """A variant in the cache, and how to write the files in which its configs differ."""

    key: str
    folder: Path  # a model folder, less its config.pbtxt
    files: dict[str, str]
    requirements: tuple[str, ...]
    config: ModelConfig  # before any knob is set
    config_pbtxt: Callable[[Config], str]
    texts: Callable[[Config], dict[str, str]] = lambda _: {}  # any other such files, by path
    most_batch: int | None = None  # where an engine could not be built for all the sizes asked


def variant_folder(cache: Path, key: str) -> Path:
    return cache / key / "model"


def new_scratch(cache: Path) -> Path:
    """A build fills `entry/model` in it, and then calls `keep`."""
    scratch = cache / f".building-{uuid.uuid4().hex}"
    scratch.mkdir(parents=True)
    return scratch


def keep(scratch: Path, variant: Variant, destination: Path) -> None:
    entry = scratch / "entry"
    record = Entry(variant=variant, files=hashes(files_under(entry / "model")))
    (entry / "variant.json").write_text(record.model_dump_json(indent=2))
    if intact_files(destination) is None:  # else another worker was first, and may be serving it
        shutil.rmtree(destination, ignore_errors=True)
        with contextlib.suppress(OSError):
            entry.rename(destination)


def intact_files(entry: Path) -> dict[str, str] | None:
    try:
        recorded = Entry.model_validate_json((entry / "variant.json").read_text()).files
        return recorded if hashes(files_under(entry / "model")) == recorded else None
    except (OSError, ValueError):
        return None


def mark_used(cache: Path, store: str, keys: Iterable[str]) -> None:
    """Several stores may share a cache, and a prune of one must spare what the others refer to."""
    for key in keys:
        with contextlib.suppress(FileNotFoundError):
            (cache / key / f"used-by-{store}").touch()


def sweep(cache: Path, store: str, wanted: Collection[str], dry_run: bool) -> tuple[int, int]:
    """Removes the entries that nothing refers to. Returns their number and their bytes."""
    count = size = 0
    for entry in (path for path in cache.glob("*") if path.is_dir() and path.name not in wanted):
        own = entry / f"used-by-{store}"
        if not dry_run:
            own.unlink(missing_ok=True)
        if set(entry.glob("used-by-*")) <= {own}:
            count, size = count + 1, size + sum(f.lstat().st_size for f in entry.rglob("*"))
            if not dry_run:
                shutil.rmtree(entry)
    return count, size
