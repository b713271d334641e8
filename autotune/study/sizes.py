"""Refuses a file that is too large to be read whole, before any of it is read."""

from pathlib import Path

from autotune.errors import BadInput

MOST_TEXT_BYTES = 2**26  # of a config, a list of names or one request's text


def size_words(size: int) -> str:
    return f"{size / 2**30:.3g} GB" if size >= 2**30 else f"{size / 2**20:.0f} MB"


def small(path: Path, what: str, most_bytes: int = MOST_TEXT_BYTES) -> Path:
    """Return the path of a file that is small enough for `what` it is, such as 'a config'."""
    if (size := path.stat().st_size) > most_bytes:
        cause = f"it has {size_words(size)}, and {what} may have {size_words(most_bytes)}"
        raise BadInput(path, cause, "check that it is the right file")
    return path
