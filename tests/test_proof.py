"""The comparison, the soak and `explain` on the real server. No verdict rests on a narrow lead."""

import csv
import html

import pytest

from tests.conftest import Cli
from tests.models import write_study
from tests.python_models import python_model

pytestmark = pytest.mark.slow

# It keeps 100 KB for each request, up to 1.5 GB, and fails every 100th that it has merged.
FAULTY = """
    kept = self.totals.setdefault("kept", [])
    merged = self.totals.setdefault("merged", [])
    time.sleep(0.03)
    answers = []
    for request in requests:
        kept += [bytes([len(kept) % 256]) * 100_000] if len(kept) < 15_000 else []
        merged += [0] * (len(requests) > 1)
        fails = len(requests) > 1 and len(merged) > 400 and len(merged) % 100 == 0
        failure = pb.InferenceResponse([], pb.TritonError("a rare fault"))
        answers.append(failure if fails else answer(get(request, "INPUT")))
    return answers
"""


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    cli = Cli(tmp_path_factory.mktemp("proof"))
    python_model(cli.folder / "m", FAULTY, "max_batch_size: 8")
    write_study(
        cli.folder / "s.yaml",
        model="m",
        target={"p90_ms": 200},
        search_space={"max_batch_size": 8, "instance_count": 1, "queue_delay_us": 0},
        objectives=["throughput"],
        budget={"minutes": 3, "soak_seconds": 5, "rounds": 2},
    )
    return cli, cli.json("run", "s.yaml")


def test_the_gain_is_a_ratio_with_an_interval_in_every_form(tuned):
    cli, result = tuned
    found = result["gains"]["total"]
    assert found["rounds"] == 2 and 1 < found["interval"][0] < found["ratio"] < found["interval"][1]
    assert result["front"][0]["gain"] == found == result["gains"]["serving"]
    page = (cli.folder / ".autotune" / "reports" / "s.html").read_text()
    for shown in (cli("front", "s").stdout, cli("front", "s", "--markdown").stdout, page):
        assert "measured side by side in 2 rounds" in " ".join(shown.split())
    row = next(csv.DictReader(cli("front", "s", "--csv").stdout.splitlines()))
    assert [float(row[name]) for name in ("gain_low", "gain_high")] == found["interval"]


def test_the_soak_is_reported_and_names_the_leak_and_the_errors(tuned):
    cli, result = tuned
    winner, probe = result["front"][0], cli.json("trials", "s")["trials"][1]["probes"][-1]
    assert winner["soak"]["passed"] and probe["latency_ms"] == winner["latency_ms"]
    assert probe["requests"] >= 4.9 * winner["throughput_rps"]
    leaked_mb = winner["throughput_rps"] * 60 / 10
    assert winner["memory_growth_mb_per_minute"] == pytest.approx(leaked_mb, rel=0.5)
    assert 0 < winner["error_rate"] < 0.05 and result["baseline"]["error_rate"] == 0
    warnings = " ".join(result["warnings"])
    assert "MB a minute under load" in warnings and "a rare fault" in warnings


def test_explain_and_the_report_say_the_same(tuned):
    cli, _ = tuned
    found = cli.json("explain", "s")
    assert (found["trial"], [rival["trial"] for rival in found["rivals"]]) == (1, [0])
    assert "of the winner's rate" in found["rivals"][0]["reason"]
    page = html.unescape((cli.folder / ".autotune" / "reports" / "s.html").read_text())
    shown = " ".join(cli("explain", "s").stdout.split())
    assert all(words in page and words in shown for words in (*found["winner"], found["limit"]))
    codes = [each["code"] for each in cli.json("explain", "s", "--trial", 0)["decisions"]]
    assert (codes[0], codes.count("visit")) == ("baseline", 2)
    assert "no such trial" in cli("explain", "s", "--trial", 7, code=2).stderr
