"""Loads the user's own functions, which a study names as FILE.py:FUNCTION."""

import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from autotune.errors import BadInput, described


def load_function(
    name: str, folder: Path, place: str, signature: str
) -> tuple[Callable[..., Any], Path]:
    """Return the named function and its file. `signature` describes it in error messages."""
    file, _, attribute = name.rpartition(":")
    path = folder / file
    spec = importlib.util.spec_from_file_location(f"autotune_users_{path.stem}", path)
    if not path.is_file() or spec is None:
        fix = "write FILE.py:FUNCTION, with the file's path from the study's folder"
        raise BadInput(place, f"'{name}' names no function in a file that exists", fix)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        # The import system's loader would write bytecode among the user's files.
        exec(compile(path.read_bytes(), path, "exec"), module.__dict__)
    except (Exception, SystemExit) as error:
        raise BadInput(place, f"{file} fails on import: {described(error)}", "correct it") from None
    function = getattr(module, attribute, None)
    if not callable(function):
        cause = f"{file} has no function '{attribute}'"
        raise BadInput(place, cause, f"define {attribute}{signature}")
    return function, path
