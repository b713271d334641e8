"""The errors that users see. Each has a place, a cause and a fix, and carries its exit code."""

from __future__ import annotations  # a bundle's host check imports this under older Pythons

import contextlib
import difflib
import errno
import importlib.metadata
import importlib.util
import io
import os
import re
import shutil
import tempfile
import traceback
from collections.abc import Iterable

# What libraries put around their words: colours, stacks, places in their C++, and codes.
CLUTTER = re.compile(
    r"""\x1b\[[0-9;?]*[A-Za-z]
    | (?:\n\s*At:|Stacktrace:|Exception\ raised\ from)(?:.*(?:\n(?:\ +|frame\ \#).*)*)
    | Traceback\ (?:\(most|of\ TorchScript).*(?:\n(?:\ .*)?(?=\n))*
    | (?:Exception\ from|Check\ '[^\n]*?'\ failed\ at)\ \S+:\d+:
    | \S*/\S+\.(?:cc|cpp|h):\d+\ [^()\n]{0,200}\((?:[^()\n]|\([^()\n]*\))*\)(?:\ const\b)?
    | \[ONNXRuntimeError\]\ :\ \d+\ :\ \w+\ :
    | (?:\d{4}-\d\d-\d\d\ [\d:.]+\ )?\[[EW]:onnxruntime:[^\]]*\]""",
    re.VERBOSE,
)
MODELS_FRAME = re.compile(r"\n +\S*/models/[^/\s]+/\d+/(\S+)\((\d+)\): ")


def plain_words(text: str) -> str:
    """Return a library's message without colours or a stack, but with any line of a model's own."""
    if not CLUTTER.search(text):
        return text
    frame = MODELS_FRAME.search(text)
    place = f" (at line {frame[2]} of {frame[1]})" if frame else ""
    return " ".join(CLUTTER.sub("", text).split()) + place


def described(error: BaseException) -> str:
    """Say what went wrong in someone else's code, also where its exception has no message."""
    name, words = type(error).__name__, " ".join(plain_words(str(error)).split())
    if isinstance(error, KeyError) and words:
        return f"it looks up {words}, which is not there"
    return f"{name}: {words}" if words else f"it raised {name}, and gave no reason"


def _being_written(error: OSError) -> str | None:
    """Return the path of the file that a failed write was for. Python's error does not name it, so
    this looks for a file that was opened for writing in the innermost calls."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for frame in reversed(frames[-2:]):
        for value in frame.f_locals.values():
            is_written = isinstance(value, io.IOBase) and getattr(value, "mode", "r") not in (
                "r",
                "rb",
            )
            if is_written and isinstance(name := getattr(value, "name", None), str):
                return name
    return None


def _fullest_folder() -> str:
    """Return the folder with the least free space, of those that autotune writes to unasked."""
    state = os.environ.get("AUTOTUNE_HOME") or ".autotune"
    free = {}
    for folder in (state, ".", tempfile.tempdir or os.environ.get("TMPDIR", "/tmp"), "/dev/shm"):
        with contextlib.suppress(OSError):
            free[os.path.realpath(folder)] = shutil.disk_usage(folder).free
    return min(free, key=free.__getitem__, default="autotune")


class AutotuneError(Exception):
    exit_code = 1
    log: str | None = None  # the path of the log of the run that this error ended

    def __init__(self, place: object, cause: str, fix: str) -> None:
        cause = plain_words(cause)
        super().__init__(f"{place}: {cause}\nfix: {fix}")
        self.place, self.cause, self.fix = str(place), cause, fix

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.place, self.cause, self.fix), {"log": self.log}

    @classmethod
    def of(cls, error: OSError) -> AutotuneError:
        fix = "check that path, its permissions, and the free space"
        place, cause = error.filename, error.strerror or str(error)
        if isinstance(error, shutil.Error) and isinstance(error.args[0], list):
            _, place, cause = error.args[0][0]  # the first file of a folder that was not copied
        elif error.errno in (errno.ENOSPC, errno.EDQUOT):
            place = error.filename2 or place or _being_written(error) or _fullest_folder()
            fix = "free some space on that file system"
        made = cls(place or "autotune", cause, fix)
        made.log = getattr(error, "log", None)
        return made


class BadInput(AutotuneError):
    exit_code = 2


class NothingMeetsStudy(AutotuneError):
    exit_code = 3


class Regression(AutotuneError):
    exit_code = 4


def suggest(word: str, valid: Iterable[str]) -> str:
    """Return advice for an unknown word: the nearest valid one, if any, and the list of all."""
    names = list(valid)
    nearest = difflib.get_close_matches(word.lower(), names, n=1, cutoff=0.5)
    listed = f"use one of: {', '.join(names)}"
    return f"did you mean '{nearest[0]}'? Otherwise {listed}" if nearest else listed


def installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def distribution(module: str) -> tuple[str, str] | None:
    """Return the name and version of the package that provides a module, perhaps in a GPU build."""
    for name in (f"{module}-gpu", module):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            return name, importlib.metadata.version(name)
    return None


def install_command(extra: str) -> str:
    """Say how to add one of autotune's extras to this installation."""
    if os.environ.get("AUTOTUNE_BUNDLE"):  # an offline bundle's commands set it
        if extra == "torch":
            return "a bundle never holds torch, so set PYTHON to an interpreter that has it"
        return f"make the bundle again, and give scripts/bundle.sh the option --extra {extra}"
    # The name "autotune" on PyPI is not this project, so the command goes by path.
    return f"in a clone of autotune, run: pip install '.[{extra}]'"


def require(module: str, extra: str, place: object) -> None:
    if not installed(module):
        raise BadInput(place, f"this needs {module}, which is missing", install_command(extra))
