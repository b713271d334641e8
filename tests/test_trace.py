from datetime import datetime, timedelta

import numpy as np
import pytest

from autotune.data.trace import read_lengths, read_trace
from autotune.errors import BadInput
from tests.conftest import SHARED_DATA

SECONDS = np.cumsum([0.25, 0.25, 2.5] * 50 + [0.25])
GAPS = np.diff(SECONDS)
DATES = [datetime(2026, 3, 1) + timedelta(seconds=second) for second in SECONDS]


def read(tmp_path, lines, column=None, encoding="utf-8", ending="\n"):
    (tmp_path / "t.csv").write_bytes(ending.join(lines).encode(encoding))
    return read_trace(tmp_path / "t.csv", column, "trace").gaps


@pytest.mark.parametrize(
    ("lines", "options"),
    [
        (map(str, SECONDS), {}),
        (["ms", *map(str, SECONDS[::-1] * 1e3)], {}),
        (["id,Timestamp", *(f"7,{date}" for date in DATES)], {"encoding": "utf-8-sig"}),
        (["id\tTime", *(f"7\t{date.isoformat()}Z" for date in DATES)], {"encoding": "utf-16"}),
        (["Export", "", "n; time ", *(f"é;{s}".replace(".", ",") for s in SECONDS)], {}),
        (["a,b", ",s", *(f"1,{s}" for s in SECONDS), ",", ""], {"column": "B", "ending": "\r\n"}),
    ],
)
def test_traces_as_people_save_them(tmp_path, lines, options):
    assert read(tmp_path, lines, **options) == pytest.approx(GAPS / GAPS.mean())


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        (["time", "1", "soon", "3"], "t.csv:3: 'soon' is not a time"),
        (["time", "1", "2"], "has 2 arrivals"),
        (["time", *["1"] * 200], "too coarse"),
        (["a,b", "1,2"], "set workload.arrivals.column"),
        (["start_time,end_time", "1,2"], "2 columns"),
        ([], "no times"),
    ],
)
def test_a_trace_that_cannot_be_used(tmp_path, lines, words):
    with pytest.raises(BadInput, match=words):
        read(tmp_path, lines)


def test_lengths_as_people_write_them(tmp_path):
    def lengths(cell):
        read(tmp_path, ["time;prompt_tokens;output_tokens", *(f"{s};{cell};9" for s in SECONDS)])
        return set(read_lengths(tmp_path / "t.csv", None, "trace")[0])

    assert all(lengths(cell) == {374} for cell in ("374", "374,0", "3.74E+02"))
    with pytest.raises(BadInput, match=r"t.csv:2: '1.000' is not a number of tokens"):
        lengths("1.000")


def test_a_long_trace_keeps_its_slow_swings(tmp_path):
    gaps = read(tmp_path, map(str, np.cumsum([3] * 100_001 + [1] * 100_000)))
    assert len(gaps) == 50_000
    assert (gaps[:25_000] == 1.5).all() and (gaps[25_000:] == 0.5).all()


def test_a_production_trace():
    path = SHARED_DATA / "azure-llm-trace" / "conversation.csv"
    if not path.exists():
        pytest.skip("the public data is not beside this checkout")
    gaps = read_trace(path, None, "trace").gaps
    assert len(gaps) == 19_365 and gaps[0] / gaps.mean() == pytest.approx(23.9, abs=0.1)
