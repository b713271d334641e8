"""Caches built variants, each under a hash of all that went into it.

The model as given is copied in too. So the server never touches the user's files, and an export
has the bytes that were measured, whatever has become of the original.
"""

import contextlib
import shutil
import uuid
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from autotune.model.files import files_under, hashes
from autotune.model.pbtxt import ModelConfig
from autotune.records import Config, Record, Variant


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
    config_pbtxt: Callable[[Config], str] = field(compare=False)
    texts: Callable[[Config], dict[str, str]] = lambda _: {}  # any other such files, by path
    most_batch: int | None = None  # where an engine could not be built for all the sizes asked


def variant_folder(cache: Path, key: str) -> Path:
    return cache / key / "model"


def new_scratch(cache: Path) -> Path:
    """Make a scratch folder, in which a build fills `entry/model` and then calls `keep`."""
    scratch = cache / f".building-{uuid.uuid4().hex}"
    scratch.mkdir(parents=True)
    return scratch


def keep(scratch: Path, variant: Variant, destination: Path) -> None:
    """Move a finished build from its scratch folder into the cache."""
    entry = scratch / "entry"
    record = Entry(variant=variant, files=hashes(files_under(entry / "model")))
    (entry / "variant.json").write_text(record.model_dump_json(indent=2))
    if intact_files(destination) is None:  # else another worker was first, and may be serving it
        shutil.rmtree(destination, ignore_errors=True)
        with contextlib.suppress(OSError):
            entry.rename(destination)


def intact_files(entry: Path) -> dict[str, str] | None:
    """Return the hashes of an entry's files, or None if it is missing or has changed."""
    try:
        recorded = Entry.model_validate_json((entry / "variant.json").read_text()).files
        return recorded if hashes(files_under(entry / "model")) == recorded else None
    except (OSError, ValueError):
        return None


def mark_used(cache: Path, store: str, keys: Iterable[str]) -> None:
    """Mark entries as used by a store, so that pruning another store spares them."""
    for key in keys:
        with contextlib.suppress(FileNotFoundError):
            (cache / key / f"used-by-{store}").touch()


def sweep(cache: Path, store: str, wanted: Collection[str], dry_run: bool) -> tuple[int, int]:
    """Remove the entries that no store refers to, and return their number and their bytes."""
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
