"""Lists and hashes a model's files."""

import hashlib
import os
from pathlib import Path


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def files_under(folder: Path) -> dict[str, Path]:
    """By relative path. Links are followed, but never back into a folder that holds them."""

    def refuse(error: OSError) -> None:
        raise error

    found: dict[str, Path] = {}
    for root, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        here = Path(root)
        folders[:] = [
            name
            for name in folders
            if name not in ("__pycache__", ".git", ".autotune")
            and not any((here / name).samefile(above) for above in (here, *here.parents))
        ]
        found |= {
            str((here / name).relative_to(folder)): here / name
            for name in names
            if name != "__pycache__"
        }
    return dict(sorted(found.items()))


def hashes(files: dict[str, Path]) -> dict[str, str]:
    return {name: sha256(path) for name, path in files.items()}
