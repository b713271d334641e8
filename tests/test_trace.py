import json
from datetime import datetime, timedelta

import numpy as np
import pytest

from autotune.data.trace import read_lengths, read_trace
from autotune.errors import BadInput
from tests.conftest import SHARED_DATA

SECONDS = np.cumsum([0.25, 0.25, 2.5] * 50 + [0.25])
POISSON = np.random.default_rng(0).exponential(0.1, 300).cumsum()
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


def understood(tmp_path, lines, column=None):
    (tmp_path / "t.csv").write_text("\n".join(lines))
    return read_trace(tmp_path / "t.csv", column, "trace")


def dated(form):
    return [date.strftime(form) for date in DATES]


@pytest.mark.parametrize(
    "lines",
    [
        ["date,response_time_ms", *(f"{date},{n % 7}" for n, date in enumerate(DATES))],
        ["request_time,ts", *(f"0.0{n % 7},{1772323200 + s}" for n, s in enumerate(SECONDS))],
        ["interarrival_ms", "", *map(str, [0, *GAPS * 1e3])],
        ["id,gap (s)", "0,", *(f"{n},{gap}" for n, gap in enumerate(GAPS, 1))],
        ["time", *(str(s).replace(".", ",") for s in SECONDS)],
        ["time_ms", *(f"{s * 1e3:,.0f}" for s in SECONDS)],
        ["timestamp", *(f"{(1772323200 + s) * 1e6:.0f}" for s in SECONDS)],
        ["date,time", *dated("%d.%m.%Y,%H:%M:%S.%f")],
        ["when", *dated("%m/%d/%Y %I:%M:%S.%f %p")],
        ["at", *dated("[%d/%b/%Y:%H:%M:%S.%f +0100]")],
        ["time", *((date - timedelta(seconds=70)).strftime("%H:%M:%S.%f") for date in DATES)],
        ["Exported,2026-03-05", "id,time", *(f"{n},{s}" for n, s in enumerate(SECONDS))],
        ["time", *map(str, SECONDS[:70]), "time", *map(str, SECONDS[70:])],
    ],
)
def test_requests_have_the_right_span_and_shape(tmp_path, lines):
    trace = understood(tmp_path, lines)
    assert trace.gaps == pytest.approx(GAPS / GAPS.mean())
    assert (trace.traffic.span_s, trace.traffic.mean_rps) == pytest.approx((150, 1))
    assert trace.traffic.burstiness == pytest.approx(GAPS.std() / GAPS.mean(), abs=0.02)


RATES = [1200.5, 2400.25, 600.75, 1798.5] * 10
MINUTES = [datetime(2026, 3, 1, 23, 40) + timedelta(minutes=n) for n in range(len(RATES))]
TOTALS = np.cumsum([0, *np.multiply(RATES, 60)])


def series(header, row, values=RATES):
    return [header, *(row(at, value) for at, value in zip(MINUTES, values, strict=False))]


def prometheus(*every):
    values = [[1772408400 + 60 * n, str(rate)] for n, rate in enumerate(RATES)]
    result = [{"metric": {"pod": pod}, "values": values} for pod in every]
    return [json.dumps({"status": "success", "data": {"resultType": "matrix", "result": result}})]


@pytest.mark.parametrize(
    "lines",
    [
        series("time,rps", lambda at, r: f"{at.timestamp():.0f},{r}"),
        series('"Time","sum(rate(http_requests_total{code=""200""}[5m]))"', "{},{}".format),
        series('sep=,\n"Time","intents"', lambda at, r: f"{at},{r / 1e3}K req/s"),
        series("Zeit;req/s", lambda at, r: f"{at:%d.%m.%Y %H:%M};" + str(r).replace(".", ",")),
        series("time,p99_ms,rpm", lambda at, r: f'{at:%-m/%-d/%Y %-H:%M},40,"{r * 60:,.1f}"'),
        series("minute,count", lambda at, r: f"{at},{r * 60:.0f}"),
        series("Time,increase(requests_total[5m])", lambda at, r: f"{at},{r * 300}"),
        [*series("time,requests_total", "{},{}".format, TOTALS), f"2026-03-02 00:20,{TOTALS[-1]}"],
        series("time,rps", lambda at, r: f"{at:%Y%m%d%H%M},{r}"),
        series("time,requests,hit rate pct", lambda at, r: f"{at},{r * 60:.0f},40"),
        prometheus("a"),
    ],
)
def test_a_series_of_rates_is_not_a_list_of_requests(tmp_path, lines):
    trace = understood(tmp_path, lines)
    assert trace.gaps is None and trace.rates_rps == pytest.approx(RATES)
    found = trace.traffic
    assert (found.kind, found.span_s, found.mean_rps) == ("rates", 2400, pytest.approx(1500))


def test_a_missing_rate_is_unknown_and_a_missing_count_is_none(tmp_path):
    rates = understood(tmp_path, ["time,rps", "0,10", "60,NaN", "120,30", "180,20", "240,20"])
    assert rates.traffic.mean_rps == 20 and "1 row(s)" in rates.notes[0]
    counts = understood(tmp_path, ["time,count", "0,600", "120,1800", "180,1200", "240,1200"])
    assert (counts.traffic.mean_rps, counts.traffic.peak_rps) == (16, 30)


def test_a_series_may_have_holes_and_late_scrapes(tmp_path):
    kept = [n for n in range(400) if n % 5]
    lines = ["time,value", *(f"{60 * n + n % 3},{RATES[n % 4]}" for n in kept)]
    assert understood(tmp_path, lines).traffic.peak_rps == max(RATES)
    values = [[1772408400 + n * n, "2000"] for n in kept]
    answer = json.dumps({"data": {"result": [{"metric": {}, "values": values}]}})
    assert understood(tmp_path, [answer]).traffic.peak_rps == 2000
    quick = understood(tmp_path, ["time,value", *(f"{n / 2},{RATES[n % 4]}" for n in kept)])
    assert "'value' is passed over" in quick.notes[0]


def test_naming_a_column_says_whether_uneven_rows_are_rates(tmp_path):
    lines = ["time,tps", *(f"{s},40" for s in POISSON)]
    assert understood(tmp_path, lines, "tps").traffic.peak_rps == 40
    assert understood(tmp_path, lines, "time").traffic.mean_rps == pytest.approx(10, rel=0.15)


def test_one_of_several_series_can_be_named(tmp_path):
    lines = series("Time,pod-a,pod-b", lambda at, r: f"{at},{r},7")
    assert understood(tmp_path, lines, "pod-b").traffic.peak_rps == 7
    with pytest.raises(BadInput, match="2 columns may hold the rate"):
        understood(tmp_path, lines)


def test_a_busy_log_in_whole_seconds_is_counted(tmp_path):
    trace = understood(tmp_path, ["time_s", *map(str, np.repeat(range(30), [20, 40, 30] * 10))])
    assert (trace.gaps, trace.traffic.mean_rps, trace.traffic.peak_rps) == (None, 30, 40)


def test_slow_swings_are_a_peak_and_not_burstiness(tmp_path):
    found = understood(tmp_path, map(str, np.cumsum([0, *[1] * 600, *[0.125] * 960]))).traffic
    assert found.peak_rps == pytest.approx(8, abs=0.02) and found.burstiness < 0.3


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        (["time", "soon", *map(str, SECONDS)], "t.csv:2: 'soon' is not a time"),
        (["id,time", "x,?", *(f"7,{s}" for s in SECONDS)], r"t.csv:2: '\?' is not a time"),
        (["0.1.2", *map(str, SECONDS)], "t.csv:1: '0.1.2' is not a time"),
        (["N/A", *map(str, SECONDS)], "t.csv:1: 'N/A' is not a time"),
        (["response_time_ms", *map(str, SECONDS)], "no column is named as the time"),
        (["time", *map(str, np.random.default_rng(0).random(200))], "in no order"),
        (["gap", "1", "-1"], "t.csv:3: '-1' is not a gap"),
        (["time,rps", "0,10,5", "60,11,5"], "t.csv:2: this row has 3 cells"),
        (["time,rps", "0,10", "60,lots", "120,9"], "t.csv:3: 'lots' is not a number of requests"),
        (["time,rps", '0,"1,250"', '60,"1,300"'], "may part thousands or decimals"),
        (["time,pod,rps", "0,a,1", "0,b,1", "60,a,1", "60,b,1"], "more than one series"),
        (["time,rps", "0,0", "60,0"], "every rate in it is 0"),
        (["time", "invalid date", *map(str, DATES)], "t.csv:2: 'invalid date' is not a time"),
        (["time", "0", *map(str, SECONDS + 1.8e9)], "the time 0, among dates"),
        (["time;rps", "0;997", "60;1.800"], "t.csv:3: the mark in '1.800' may part thousands"),
        (["time;rps", "0;18,000", "60;17,250"], "may part thousands or decimals"),
        (["time,tps", *(f"{s},40" for s in POISSON)], "come at uneven times"),
        (
            ["time,pod,rps", *(f"{n * 30 - n % 2 * 23},{'ab'[n % 2]},9" for n in range(40))],
            "take turns by 'pod'",
        ),
        (
            ["time,rps", *(f"{n * 60},9" for n in (*range(1440), *range(300, 420)))],
            "more than one series",
        ),
        (prometheus("a", "b"), "it has 2 series"),
    ],
)
def test_what_might_be_misread_is_refused(tmp_path, lines, words):
    with pytest.raises(BadInput, match=words):
        understood(tmp_path, lines)
