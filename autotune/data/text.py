"""Opens a text file, detecting its encoding."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from charset_normalizer import from_bytes

from autotune.errors import BadInput

SAMPLE_BYTES = 2**20
ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    with path.open("rb") as binary:
        sample = binary.read(SAMPLE_BYTES)
    if len(sample) == SAMPLE_BYTES and b"\0" not in sample:
        sample = sample.rstrip(bytes(range(128, 256)))  # it may end in half of a character
    # The library would take some short texts in UTF-8 for cp1252, which garbles them.
    is_utf8 = b"\0" not in sample and sample.decode(errors="ignore").encode() == sample
    guess = from_bytes(sample, cp_isolation=["utf_8"] if is_utf8 else ENCODINGS).best()
    encoding = guess.encoding if guess and guess.encoding != "utf_8" else "utf-8-sig"
    try:
        with path.open(encoding=encoding, newline="") as file:
            yield file
    except UnicodeError:
        cause = "this is not text in the encoding that it begins in"
        raise BadInput(path, cause, "save it as UTF-8") from None
