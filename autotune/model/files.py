"""Lists and hashes a model's files."""

import hashlib
import os
from pathlib import Path

# What exports replaced, where it is kept in the model's folder. It has no dot before it, since
# Triton looks for a model's file in whichever folder sorts first.
HISTORY = "autotune-history"
SKIPPED = ("__pycache__", ".git", ".autotune", HISTORY)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def files_under(folder: Path) -> dict[str, Path]:
    """Return a folder's files by relative path. Links are followed, but never round a loop."""

    def refuse(error: OSError) -> None:
        raise error

    found: dict[str, Path] = {}
    for root, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        here = Path(root)
        inner = (here / name for name in folders if name not in SKIPPED)
        folders[:] = [path.name for path in inner if not any(map(path.samefile, path.parents))]
        files = (here / name for name in names if name != "__pycache__")
        found |= {str(file.relative_to(folder)): file for file in files}
    return dict(sorted(found.items()))


def hashes(files: dict[str, Path]) -> dict[str, str]:
    return {name: sha256(path) for name, path in files.items()}
