"""Scoring through a real server: every output, large sets, and what a run and `check` then say."""

import logging

import numpy as np
import pytest

from autotune.errors import BadInput
from autotune.kinds.baseline import open_bench
from autotune.measure import answering
from autotune.ops.home import Home
from autotune.records import MAIN, Trial
from autotune.workflows.check import check
from tests.conftest import Cli
from tests.models import write_study
from tests.servers import CACHE, QUALITY, bench_for, job_for, measure_on, study_in

pytestmark = pytest.mark.slow
CODE = """
import numpy as np
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        xs = [pb.get_input_tensor_by_name(each, "x").as_numpy() for each in requests]
        first = xs[0]
        tensors = ([pb.Tensor("y", {y}), pb.Tensor("more", {more})] for x in xs)
        return list(map(pb.InferenceResponse, tensors))
"""


def model(folder, y="x", more="x", dims="[4]"):
    """Write a model whose two outputs are expressions of `x`, and of its batch's `first` row."""
    (folder / "1").mkdir(parents=True)
    (folder / "1" / "model.py").write_text(CODE.format(y=y, more=more))
    tensors = (("input", "x", "[4]"), ("output", "y", dims), ("output", "more", "[4]"))
    lines = (f'{side} {{ name: "{n}" data_type: TYPE_FP32 dims: {d} }}\n' for side, n, d in tensors)
    (folder / "config.pbtxt").write_text('backend: "python" max_batch_size: 4\n' + "".join(lines))


def data(folder, rows):
    x = np.random.default_rng(0).normal(size=(rows, 4)).astype("f")
    np.savez(folder / "eval.npz", x=x, label=x.argmax(axis=1), group=np.arange(rows) // 50)


def with_variant(folder, quality=None, **keys):
    """Return a bench, its baseline, and a config of the variant `v`."""
    job = job_for(folder, quality=QUALITY | (quality or {}), variants={"v": "v"}, **keys)
    bench, config = open_bench(job, CACHE), next(c for c in job.space.configs() if c.name)
    bench.build(MAIN, config.variant, 60)
    return bench, job.space.baseline, config


@pytest.mark.parametrize(
    ("more", "aside", "failure"),
    [
        ("first", [], "batching"),
        ("first", ["more"], None),
        ("np.random.rand(1, 4).astype('f')", [], None),
    ],
)
def test_every_output_is_checked_under_batching(tmp_path, more, aside, failure):
    model(tmp_path / "m", more=more)
    data(tmp_path, 100)
    bench, baseline = bench_for(tmp_path, quality=QUALITY | {"ignore_outputs": aside})
    config = baseline.but(dynamic_batching=True, queue_delay_us=2000)
    with bench.deployer.keeping():
        bench.score(baseline)
        trial = measure_on(bench, Trial(trial=1, config=config), check_batching=True)
    assert trial.failure == failure and (failure is None or "'more'" in trial.reason)
    assert ("does not repeat its 'more'" in " ".join(bench.scorer.judge.notes)) == (
        "random" in more
    )


def test_a_large_set_is_scored_as_far_as_each_verdict_needs(tmp_path):
    model(tmp_path / "m")
    model(tmp_path / "v", y="x * np.float32(1.001)")
    data(tmp_path, 50_000)
    bench, baseline, variant = with_variant(tmp_path, {"min_rows": 100}, budget={"minutes": 60})
    with bench.deployer.keeping():
        first, found = bench.score(baseline), bench.score(variant)
    assert (first.rows, first.verdict, found.verdict) == (100, "pass", "pass")
    assert 384 <= found.rows == bench.scorer.sheets.baseline.rows.count < 1000


def test_more_rows_are_not_scored_beyond_their_share_of_the_budget(tmp_path):
    model(tmp_path / "m")
    model(tmp_path / "v")
    data(tmp_path, 1000)
    bench, baseline, variant = with_variant(tmp_path, {"min_rows": 100}, budget={"minutes": 1e-5})
    with bench.deployer.keeping():
        bench.score(baseline)
        found = bench.score(variant)
    assert (found.rows, found.verdict, found.rows_to_decide) == (100, "inconclusive", 385)


def test_an_early_stop_splits_no_group(tmp_path):
    model(tmp_path / "m")
    model(tmp_path / "v", y="-x")
    data(tmp_path, 600)
    bench, baseline, variant = with_variant(tmp_path, {"group_by": "group"})
    with bench.deployer.keeping():
        bench.score(baseline)
        found = bench.score(variant)
    assert (found.verdict, found.rows % 50, found.independent_rows) == ("fail", 0, found.rows // 50)


def test_scoring_shows_progress_and_carries_on_after_a_kill(tmp_path, monkeypatch, caplog):
    model(tmp_path / "m")
    data(tmp_path, 500)
    kept, sent, ask = tmp_path / "kept", [], answering.ask

    def counted(session, name, rows, chosen, concurrency):
        if sum(sent) == 192 and not resumed:
            raise KeyboardInterrupt
        sent.append(len(chosen))
        return ask(session, name, rows, chosen, concurrency)

    def score():
        bench, baseline = bench_for(tmp_path, quality=QUALITY)
        bench.kept = kept
        with answering.kept_if_killed(kept, fresh=False):
            return bench.score(baseline)

    monkeypatch.setattr(answering, "ask", counted)
    monkeypatch.setattr(answering, "TOLD_EVERY_S", 0)
    monkeypatch.setattr(logging.getLogger("autotune"), "propagate", True)
    resumed = False
    with pytest.raises(KeyboardInterrupt):
        score()
    assert "scored 192 of 500 rows of eval.npz" in caplog.text
    resumed = True
    assert (score().score, sum(sent), kept.exists()) == (1, 500, False)


def test_boxes_of_any_number_are_matched_without_being_asked_for(tmp_path):
    each = "[n, 0, n + 9, 9, 0.9, 1] for n in range(0, 20 * int({}), 20)"
    boxes = f"np.float32([{each}]).reshape(1, -1, 6)"
    model(tmp_path / "m", boxes.format("(x > 0).sum()"), dims="[-1, 6]")
    model(tmp_path / "v", boxes.format("(x > 0).sum() + (x[0, 0] > 2)"), dims="[-1, 6]")
    data(tmp_path, 200)
    bench, baseline, variant = with_variant(tmp_path, {"labels": None})
    with bench.deployer.keeping():
        bench.score(baseline)
        found = bench.score(variant)
    x = np.load(tmp_path / "eval.npz")["x"]
    true, extra = (x > 0).sum(), (x[:, 0] > 2).sum()
    assert extra and (found.metric, found.score) == ("matched_boxes", 2 * true / (2 * true + extra))


def test_check_names_guesses_and_ignored_labels_and_refuses_wrong_ones(tmp_path):
    model(tmp_path / "m")
    data(tmp_path, 200)

    def warnings(**keys):
        study = study_in(tmp_path, quality={"data": "eval.npz"} | keys)
        return "\n".join(check(study, Home(tmp_path / ".autotune")).warnings)

    guessed = warnings()
    assert "guessed to be cosine" in guessed and "the first output, 'y', as a guess" in guessed
    told = warnings(labels="label", metric="agreement", output="y")
    assert "ignores the labels" in told and "guess" not in told
    with pytest.raises(BadInput, match=r"quality\.labels: the baseline's accuracy is 0\.2"):
        warnings(labels="group")


def test_a_run_names_what_failed_and_does_not_call_a_doubtful_winner_confirmed(tmp_path):
    model(tmp_path / "m", y="(__import__('time').sleep(0.03), x)[1]")
    model(tmp_path / "bad", more="0 * x")
    model(tmp_path / "quick")
    data(tmp_path, 60)
    write_study(
        tmp_path / "s.yaml",
        model="m",
        target={"p50_ms": 200},
        quality=QUALITY,
        variants={"bad": "bad", "quick": "quick"},
        search_space={"max_batch_size": 1, "instance_count": 1},
        objectives=["throughput"],
        budget={"minutes": 1, "trials": 4, "rounds": 0, "soak_seconds": 0},
    )
    cli = Cli(tmp_path)
    shown = " ".join(cli("run", "s.yaml").stdout.split())
    assert "failed quality bad (python) (trial" in shown and "accuracy +0.0000 on 60 rows" in shown
    assert "'more' is far from the baseline's in 100.0% of the rows" in shown
    assert "and its quality inconclusive" in shown and "evidence Confirmed" not in shown
    assert "fewer than 1 in 19 inputs could have gone unseen in 60 rows" in shown
    [rejected] = cli.json("front", "s")["rejected"]
    assert rejected["quality"]["outputs"]["more"]["verdict"] == "fail"
    assert "Confirmed<" not in (tmp_path / ".autotune" / "reports" / "s.html").read_text()
    assert "its quality is inconclusive" in " ".join(cli.json("export", "s", "models")["warnings"])
    assert not list((tmp_path / ".autotune").rglob("answers-*"))
