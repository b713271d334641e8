"""NumPy's .npz archives. Nothing is ever unpickled."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from autotune.errors import BadInput
from autotune.study.arrays import Array


def read_npz(path: Path) -> dict[str, Array]:
    fix = "write it with numpy.savez(FILE, NAME=array, ...)"
    if not zipfile.is_zipfile(path):
        raise BadInput(path, "this is not an .npz archive, or it is cut short", fix)
    arrays = {}
    name = "?"
    try:
        with np.load(path, allow_pickle=False) as archive:
            for name in archive.files:
                if isinstance(array := archive[name], np.ndarray):
                    arrays[name] = array
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if "pickle" in str(error):
            cause = f"'{name}' holds Python objects, and reading those could run code"
            fix = "save numbers in rows of one shape, and text as dtype=str"
            raise BadInput(path, cause, fix) from None
        raise BadInput(path, f"the array '{name}' is damaged: {error}", fix) from None
    return arrays
