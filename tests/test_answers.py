"""What a result tells a newcomer, in the terminal, in Markdown and on the page, from built runs."""

import html
import json
import re

import pytest
from rich.console import Console

from autotune.ranking import insights
from autotune.ranking.concerns import concerns
from autotune.ranking.explanation import explain
from autotune.records import Caveat, ExpectedLoad, Gain, Gains, Insights, Percentiles, Quality
from autotune.records.proof import Soak
from autotune.report import markdown, tables
from autotune.report.answers import answers
from autotune.report.page import charts, render
from autotune.tuning.caveats import caveats
from autotune.tuning.remedies import short_of_time, with_remedies
from tests import records

ACCURACY = {"metric": "accuracy", "max_drop": 0.01, "rows": 3000, "verdict": "pass"}


def confirmed(number, rps, requests=6000, **knobs):
    probe = records.probe(rps, purpose="confirm", requests=requests, proven=requests > 458)
    probe = probe.but(send_lag_ms=Percentiles(p50=0, p90=0, p95=0, p99=0))
    quality = Quality(score=0.9, delta=0, interval=(-0.004, 0.004), **ACCURACY)
    trial = records.trial(number, rps, **knobs).but(quality=quality, limited_by="target")
    return trial.but(probes=[probe], latency_ms=probe.latency_ms, limit_rps=rps / 0.8)


def finished(winner=None, baseline=None, interval=(3.1, 4.5), price=None, **keys):
    winner, baseline = winner or confirmed(1, 200), baseline or confirmed(0, 54, batch=1)
    ratio = round((interval[0] * interval[1]) ** 0.5, 3)
    gain, known = Gain(ratio=ratio, interval=interval, rounds=3), records.CONDITIONS
    conditions = known.but(
        hardware=known.hardware | {"price_per_hour": price},
        measurement=known.measurement | {"headroom": 0.2},
    )
    fields = {"front": [winner.but(gain=gain)], "baseline": baseline, "gains": Gains(total=gain)}
    return records.run(**{"status": "finished", "conditions": conditions} | fields | keys)


def answer(run, key):
    [found] = [each for each in answers(run) if each.key == key]
    return found.headline, found.detail


def insights_of(run, trials):
    effects, why = insights.effects(trials), explain(run, trials, [])
    found = list(insights.findings(run, trials, effects))
    return Insights(run, trials, insights.reasons(run, trials), effects, found, [], why, [])


def printed(page):
    console = Console(width=80, markup=False, highlight=False)
    with console.capture() as captured:
        for part in page:
            console.print(part)
    return " ".join(captured.get().split())


def read(run, trials=None):
    """Return the words of a run's page, without its scripts and tags."""
    page = render.page(insights_of(run, trials or [run.baseline, *run.front]))
    main = page[page.index("<main>") : page.index("</main>")]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", main)).split())


def forms(run):
    text = markdown.trials(run, [*run.front, run.baseline]).replace("\\", "")
    return printed(tables.front_page(run)), text, read(run)


def test_each_form_leads_with_the_gain_the_replicas_and_the_cost():
    load = ExpectedLoad(rps=3000, replicas=15, rps_per_replica=200)
    run = finished(confirmed(1, 200).but(expected_load=load), price=2)
    for shown in forms(run):
        start = shown[:900]
        assert "3.7x the traffic" in start and "95% interval 3.1x to 4.5x" in start
        assert "15 replicas instead of 56" in start and "your 3,000 requests/s" in start
        assert "A month costs 21,900 instead of 81,760" in start
        assert "Measured on a CPU, 2 cores, with Triton 2.51.0" in shown


def test_without_a_stated_load_the_saving_is_for_an_example():
    headline, detail = answer(finished(), "saving")
    assert headline == "5 replicas instead of 19" and "an example load of 1,000" in detail


def test_a_config_of_several_gpus_is_counted_in_gpus():
    llm = {"continuous_batching": True, "device": "gpu"}
    run = finished(confirmed(1, 200, tensor_parallel=4, **llm), confirmed(0, 54, **llm), price=1)
    headline, detail = answer(run, "saving")
    assert headline == "20 GPUs instead of 19" and "5% more hardware" in detail
    assert "14,600 instead of 13,870" in detail


def test_a_gain_within_noise_promises_no_saving():
    run = finished(confirmed(1, 65), interval=(0.6, 2.4))
    assert answer(run, "gain")[0].startswith("No clear gain: 1.20x")
    assert answer(run, "saving")[0] == "Perhaps 16 replicas instead of 19"


def test_throughputs_that_are_further_apart_than_the_gain_say_so():
    run = finished(interval=(1.6, 2.5))
    assert "Those two are 3.7x apart" in answer(run, "gain")[1]
    assert "it would take 10." in answer(run, "saving")[1]


def test_a_baseline_that_fails_gives_no_gain_and_no_saving():
    run = finished(baseline=records.trial(0).failed("target", "it is slow"), gains=Gains())
    assert answer(run, "gain")[1] == "The baseline does not meet the study: it is slow."
    assert answer(run, "saving")[0].startswith("Not known")


@pytest.mark.parametrize(("soaked_rps", "may_tie"), [(240, True), (150, False)])
def test_a_baseline_that_missed_only_above_the_winners_rate_may_be_no_worse(soaked_rps, may_tie):
    soak, probes = Soak(seconds=60, attempts=1, passed=False), [records.probe(soaked_rps, False)]
    baseline = records.trial(0).but(soak=soak, probes=probes).failed("target", "it missed")
    assert ("may be no worse" in answer(finished(baseline=baseline), "gain")[1]) == may_tie


@pytest.mark.parametrize(
    ("delta", "interval", "verdict", "headline", "worst"),
    [
        (0.0037, (0.003, 0.0045), "pass", "A loss that the study allows", "at most 0.0045 worse"),
        (0.00003, (-1e-5, 7e-5), "pass", "No measurable loss", "at most 7e-05 worse"),
        (0.008, (0.004, 0.012), "inconclusive", "Inconclusive", "at most 0.012 worse"),
    ],
)
def test_a_metric_of_which_less_is_better(delta, interval, verdict, headline, worst):
    keys = ACCURACY | {"metric": "kl_divergence", "verdict": verdict, "higher_is_better": False}
    quality = Quality(score=delta, delta=delta, interval=interval, **keys)
    shown, detail = answer(finished(confirmed(1, 200).but(quality=quality)), "quality")
    assert shown.startswith(headline) and worst in detail
    assert float(re.search(r"better\) is (\S+),", detail)[1]) == delta


def test_a_config_has_one_speed_and_the_rest_is_shown_on_request():
    run = finished(confirmed(1, 200).but(limit_interval_rps=(241, 263)))
    rival = records.trial(2).but(status="measured", throughput_rps=None, limit_rps=170)
    trials = [run.baseline, *run.front, rival]
    for shown in (printed(tables.trials_page(run, trials)), markdown.trials(run, trials)):
        assert "~136" in shown and not re.search(r"\b(170|250)\b", shown)
    for shown in (*forms(run), read(run, trials)):
        assert "200" in shown and not re.search(r"\b(170|241|250|263)\b", shown)
    assert "hash 0" not in printed(tables.front_page(run))
    whole = printed(tables.front_page(run, details=True))
    assert "241 to 263" in whole and "hash 0" in whole


def test_a_knob_within_noise_has_no_bar_and_is_not_said_to_make_no_difference():
    trials = [records.trial(0, 100, batch=4, delay=0), records.trial(1, 164, delay=0)]
    noisy, quiet = (read(records.run(drift=drift), trials) for drift in (0.35, 0.01))
    assert "too noisy to tell" in noisy and "1.64" not in noisy and "no difference" not in noisy
    assert quiet.count("1.64x") == 2 and "too noisy" not in quiet


def test_warnings_of_one_cause_are_one_warning_with_one_value():
    study = records.study(budget={"minutes": 10, "soak_seconds": 0})
    run = finished(confirmed(1, 200, 400), confirmed(0, 54, 400, batch=1))
    run = run.but(untried=[records.config(32)], stopped_by="minutes")
    found = list(caveats(run, [run.baseline, *run.front], [records.trial(2)], study, 50_000, 0.2))
    run = run.but(caveats=with_remedies(found, study, 600))
    [concern] = concerns(run)
    assert len(found) == 6 and len(concern.effects) == 4
    assert "the winner (trial 1), like the baseline: it was tested on only 400 of" in str(concern)
    minutes = int(re.fullmatch(r"set budget.minutes to (\d+) \(it is 10\)", concern.fix)[1])
    assert minutes * 60 > 600 + 50_000 / 54 + 50_000 / 200
    assert all(shown.count("set budget.minutes") == 1 for shown in forms(run))


@pytest.mark.parametrize(("in_set", "fix"), [(3000, "about 10,000 rows"), (20_000, "minutes to")])
def test_too_few_rows_ask_for_rows_unless_they_went_unscored(in_set, fix):
    def doubtful(number, needed):
        trial = confirmed(number, 200)
        return trial.but(quality=trial.quality.but(verdict="inconclusive", rows_to_decide=needed))

    run, study = finished(), records.study(budget={"soak_seconds": 0})
    conditions = run.conditions.but(evaluation={"set": None, "rows": in_set})
    run = run.but(front=[doubtful(1, 4100), doubtful(2, 9935)], conditions=conditions)
    found = list(caveats(run, [run.baseline], [], study, 0, 0.2))
    [concern] = concerns(run.but(caveats=with_remedies(found, study, 0)))
    assert fix in concern.fix and concern.title.startswith(
        "the winner (trial 1), like trial 2: its"
    )


def test_the_gravest_warning_is_first_and_users_text_stays_text():
    late, odd = short_of_time("late again", None, 1), Caveat(words="<b>[red]\x1b", topic="quality")
    terminal, text, page = forms(finished(caveats=[late, odd]))
    assert terminal.index(r"<b>[red]\x1b") < terminal.index("Late")
    assert r"Warning 1. <b>[red]\x1b" in page and "\x1b" not in text


def test_an_llms_page_plots_tokens_for_a_user_against_tokens_for_a_gpu():
    def probe(rate, tpot_ms, tokens, met=True):
        tpot = Percentiles(p50=tpot_ms, p90=None, p95=None, p99=None)
        return records.probe(rate, met, tpot_ms=tpot, output_tokens_per_s=tokens)

    llm = {"continuous_batching": True, "device": "gpu"}
    winner = confirmed(1, 20, tensor_parallel=2, instances=2, **llm)
    winner = winner.but(probes=[probe(30, 40, 3000, False), probe(20, 20, 2000), probe(9, 0, 9)])
    run = finished(winner, confirmed(0, 5, **llm).but(probes=[probe(5, 25, 400)]))
    chart = charts.charts(insights_of(run, [run.baseline, winner]))["tokens"]
    drawn = {each["name"]: (each["x"], each["y"]) for each in chart["data"]}
    assert drawn == {"baseline": ([40], [400]), "winner": ([50, 25], [500, 750])}
    assert chart["data"][-1]["marker"]["symbol"] == ["star", "star-open"]
    assert "Tokens/s for each GPU" in json.dumps(chart["layout"])
    plain = finished()
    assert "tokens" not in charts.charts(insights_of(plain, [plain.baseline, *plain.front]))
