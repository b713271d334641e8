"""What counts as a regression, a clear win, and the front's best by another objective."""

import pytest

from autotune.errors import BadInput
from autotune.ops.challenge import challenge, concerns_of
from autotune.ranking.comparison import compare_runs
from autotune.ranking.pareto import front_trials
from autotune.ranking.picking import picked
from autotune.records.objectives import OBJECTIVES, Objective
from autotune.report.changes import comparison_facts, difference_rows, outcome_words
from tests import records
from tests.records import trial
from tests.stores import Store


def finished(*front, **keys):
    objectives = ("throughput", "quality", "memory")
    return records.run(**{"status": "finished", "front": front, "objectives": objectives} | keys)


def with_conditions(part, **values):
    known = records.run().conditions
    return known.but(**{part: getattr(known, part) | values})


@pytest.mark.parametrize(
    ("now", "outcome"),
    [
        (finished(trial(1, rps=97)), "same"),
        (finished(trial(1, rps=80)), "worse"),
        (finished(trial(1, rps=80), drift=0.15), "same"),
        (finished(trial(1, rps=80).but(limit_rps=108)), "same"),
        (finished(trial(1, rps=120)), "better"),
        (finished(trial(1, rps=120, delta=-0.05)), "worse"),
        (finished(trial(1, delta=-0.05, margin=0.1)), "same"),
        (finished(), "worse"),
        (finished(trial(1, rps=50), conditions=with_conditions("model", hash="new")), "worse"),
        (finished(trial(1, rps=50), conditions=with_conditions("hardware", cores=1)), "unknown"),
        (finished(trial(1, rps=50), conditions=with_conditions("evaluation", hash="x")), "unknown"),
    ],
)
def test_comparisons(now, outcome):
    assert compare_runs(now, finished(trial(1, rps=100))).outcome == outcome


@pytest.mark.parametrize(
    ("now", "words", "needs_a_person"),
    [
        (finished(trial(1, rps=3900)), "No change beyond noise.", False),
        (finished(trial(1, rps=2317), drift=0.3), "went from 4,075 to 2,317 requests/s", True),
        (finished(trial(1, rps=4075), drift=0.3), "Too noisy to tell", False),
        (finished(trial(1, rps=5500), drift=0.3), "Too noisy to tell", False),
        (finished(trial(1, rps=4075, delta=-0.05, margin=0.1)), "0.9000 to 0.8500", True),
        (finished(trial(1, rps=4075, delta=0.05, margin=0.1)), "Too noisy to tell", False),
        (finished(trial(1, rps=2317)), "A regression.", True),
    ],
)
def test_noise_that_could_hide_much_is_not_called_no_change(now, words, needs_a_person):
    found = compare_runs(now, finished(trial(1, rps=4075)))
    assert words in outcome_words(found) and bool(list(concerns_of(now, found))) == needs_a_person


def test_bad_weights_need_a_person_on_their_second_night_too():
    run = finished(trial(1, delta=-0.852), deployed=trial(-1, delay=0))
    [concern] = concerns_of(run, compare_runs(run, run))
    assert concern == "trial 1 is worse than the deployed model on quality, 0.048 against 0.9"


def test_a_looser_bar_is_listed_as_a_change():
    before, now = (
        finished(trial(1), spec={"quality": {"max_drop": {"amount": bar, "relative": True}}})
        for bar in (0.01, 0.05)
    )
    [change] = compare_runs(now, before).changes
    assert (change.key, change.before, change.now) == ("quality.max_drop", "1%", "5%")


def test_a_comparison_says_that_the_baseline_differs():
    before, now = (
        finished(trial(1), baseline=trial(0, batch=batch, instances=instances))
        for batch, instances in ((1, 1), (4, 2))
    )
    found = compare_runs(now, before)
    assert (found.outcome, [change.key for change in found.changes]) == ("same", ["baseline"])
    assert comparison_facts(found)["baseline"] == (
        "it differs, so the gains of the two runs cannot be compared: onnxruntime fp32, batch 4, "
        "2 instances x 1 thread\nwas onnxruntime fp32, batch 1, 1 instance x 1 thread"
    )
    assert "baseline" not in comparison_facts(compare_runs(now, now))


def test_compare_exits_with_4_in_each_format(cli, tmp_path):
    with Store(str(tmp_path / "s.db"), create=True) as store:
        for run in (
            finished(trial(1)),
            finished(trial(2, rps=50), conditions=with_conditions("software", triton="<b>")),
        ):
            store.save(run.but(run=store.add(records.run()).run))
    found = cli.json("compare", "s", "--store", "s.db", code=4)
    assert found["regression"] and [change["key"] for change in found["changes"]] == [
        "software.triton"
    ]
    assert (found["joined_front"][0]["trial"], found["left_front"][0]["trial"]) == (2, 1)
    text = cli("compare", "s", "--store", "s.db", "--markdown", code=4).stdout
    assert "| throughput requests/s | 100 | 50 | 5 | worse |" in text and "<b>" not in text
    assert (
        "An improvement"
        in cli("compare", "s", "--store", "s.db", "--run", 1, "--against", 2).stdout
    )


@pytest.mark.parametrize(
    ("front", "deployed", "wins", "words"),
    [
        ([trial(1, rps=120)], trial(-1, delay=0), 1, "beats"),
        ([trial(1, rps=104)], trial(-1, delay=0), None, "within noise"),
        ([trial(1, rps=170).but(limit_rps=110)], trial(-1, delay=0), None, "too noisy to tell"),
        ([trial(1, rps=80, memory=10)], trial(-1, delay=0), None, "loses"),
        ([trial(1, rps=900, delta=-0.5)], trial(-1, delay=0), None, "on quality"),
        ([trial(1, memory=50)], trial(-1, delay=0), 1, "on memory"),
        ([trial(1, rps=80)], trial(-1, delay=0).failed("quality", "stale"), 1, "no longer meets"),
        ([trial(1)], trial(-1, delay=0).failed("load", "no backend"), None, "by hand"),
        ([trial(1, rps=200, verdict="unchecked")], trial(-1, delay=0), None, "quality.data"),
        ([trial(1, rps=200, verdict="inconclusive"), trial(2, rps=150)], None, 2, "nothing was"),
    ],
)
def test_only_a_clear_win_with_a_pass_is_exported(front, deployed, wins, words):
    challenger, reason = challenge(finished(*front, deployed=deployed), deployed is not None)
    assert (challenger and challenger.trial) == wins and words in reason


def test_picks():
    run = finished(
        trial(1, rps=300, delta=-0.01), trial(2, rps=200), trial(3, rps=90, memory=20, delta=-0.01)
    )
    assert [picked(run, name, None).trial for name in ("cost", "Quality", "memory")] == [1, 2, 3]
    assert [picked(run, "cost", rps).trial for rps in (150, 250, 400)] == [2, 1, 2]
    for objective, rps in (("energy", None), ("memory", 5), ("speed", None)):
        with pytest.raises(BadInput):
            picked(run, objective, rps)


def test_a_new_objective_is_one_row(monkeypatch):
    monkeypatch.setitem(OBJECTIVES, "start", Objective(lambda t: t.cold_start_s, "s", 0.1))
    fast, quick = trial(1, rps=200).but(cold_start_s=9), trial(2).but(cold_start_s=1)
    assert front_trials([fast, quick], ("throughput", "start"), "start", 0) == [quick, fast]
    assert picked(finished(fast, quick), "start", None) == quick
    now, before = (finished(each, objectives=["start"], pick="start") for each in (quick, fast))
    assert difference_rows(compare_runs(now, before))[0] == ("start s", "9", "1", "0.9", "better")
