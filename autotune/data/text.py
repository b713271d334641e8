"""Opens a text file, detecting its encoding."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from charset_normalizer import from_bytes

from autotune.errors import BadInput
from autotune.study.sizes import size_words

SAMPLE_BYTES = 2**20
MOST_LINE_BYTES = 2**27
ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


class _ShortLines(io.FileIO):
    """A file that refuses an endless line as it is read, before that can fill the memory."""

    line_bytes = 0

    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer) or 0
        chunk = bytes(buffer[:count])
        end = max(chunk.rfind(b"\n"), chunk.rfind(b"\r"))
        self.line_bytes = self.line_bytes + count if end < 0 else count - end
        if self.line_bytes > MOST_LINE_BYTES:
            cause = f"it has a line of over {size_words(MOST_LINE_BYTES)}, with no line end"
            fix = "check that it is the right file, and that each row is on a line of its own"
            raise BadInput(self.name, cause, fix)
        return count


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open a file to read its lines. A caller that reads it whole must check its size first."""
    with path.open("rb") as binary:
        sample = binary.read(SAMPLE_BYTES)
    if len(sample) == SAMPLE_BYTES and b"\0" not in sample:
        sample = sample.rstrip(bytes(range(128, 256)))  # it may end in half of a character
    # The library would take some short texts in UTF-8 for cp1252, which garbles them.
    is_utf8 = b"\0" not in sample and sample.decode(errors="ignore").encode() == sample
    guess = from_bytes(sample, cp_isolation=["utf_8"] if is_utf8 else ENCODINGS).best()
    encoding = guess.encoding if guess and guess.encoding != "utf_8" else "utf-8-sig"
    try:
        with io.TextIOWrapper(io.BufferedReader(_ShortLines(path)), encoding, newline="") as file:
            yield file
    except UnicodeError:
        cause = "this is not text in the encoding that it begins in"
        raise BadInput(path, cause, "save it as UTF-8") from None
