"""A huge file with no line end is refused by every reader, before it can fill the memory."""

import pytest

from autotune.data import text
from autotune.data.formats import delimited, json_rows
from autotune.data.formats.chunk import Wanted
from autotune.data.trace import read_trace
from autotune.errors import BadInput
from autotune.model import pbtxt


def sparse(path, size):
    with path.open("wb") as file:
        file.write(b"a" * text.SAMPLE_BYTES)
        file.truncate(size)
    return path


@pytest.mark.parametrize(
    ("read", "size"),
    [
        (lambda path: list(delimited.read(path, Wanted((), []))), 5 * 2**30),
        (lambda path: list(json_rows.read_lines(path, Wanted((), []))), 5 * 2**30),
        (lambda path: read_trace(path, None, "trace"), 2**30),
    ],
)
def test_an_endless_line(read, size, tmp_path, monkeypatch):
    monkeypatch.setattr(text, "MOST_LINE_BYTES", 2**21)
    with pytest.raises(BadInput, match="a line of over 2 MB"):
        read(sparse(tmp_path / "rows", size))


def test_the_limit_is_for_a_line_and_not_for_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "MOST_LINE_BYTES", 20_000)
    (tmp_path / "rows").write_bytes((b"a" * 9000 + b"\r") * 9)
    with text.open_text(tmp_path / "rows") as file:
        assert len(list(file)) == 9
    (tmp_path / "whole").write_bytes(b"a" * 90_000)
    with text.open_text(tmp_path / "whole") as file:
        assert len(file.read()) == 90_000


def test_a_file_that_is_read_whole(tmp_path):
    with pytest.raises(BadInput, match="it has 5 GB, and a model's config may have 64 MB"):
        pbtxt.read(sparse(tmp_path / "config.pbtxt", 5 * 2**30))
