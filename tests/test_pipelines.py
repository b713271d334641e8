"""Several models at once on the real server: ensembles, BLS, and models that share a device."""

import shutil

import numpy as np
import pytest

from autotune.errors import BadInput
from autotune.model import pbtxt
from autotune.ops.home import Home
from autotune.records import Timing, Trial
from autotune.search.joint import JointSpace
from autotune.search.sampler import GuidedSampler
from autotune.search.warm import WarmStart
from autotune.workflows.check import check
from tests.models import classifier, classifier_data, known_model
from tests.python_models import TENSORS, caller, ensemble
from tests.servers import (
    QUALITY,
    bench_for,
    job_for,
    measure_on,
    running_triton,
    study_in,
    trials_of,
    tuned,
)

slow = pytest.mark.slow
BRIEF = {"target": {"p90_ms": 400}, "budget": {"minutes": 0.05, "trials": 2}}


@slow
def test_an_ensemble_with_bls_and_an_ensemble_in_it_is_tuned_and_exported_whole(tmp_path, cli):
    models = tmp_path / "models"
    classifier(models / "net" / "1" / "model.onnx")
    known_model(models / "heavy", base_ms=30)
    known_model(models / "light")
    ensemble(models / "inner", "light")
    caller(models / "script", '"inner"')
    tensors = TENSORS.replace("dims: 4", "dims: 32", 1)
    ensemble(models / "m", ("net", "x", "scores"), "script", "heavy", size=4, tensors=tensors)
    classifier_data(tmp_path / "rows.npz", rows=60)
    rows = np.load(tmp_path / "rows.npz")
    np.savez(tmp_path / "eval.npz", INPUT=rows["x"], label=rows["label"])
    members = {"heavy": {"max_batch_size": 2, "instance_count": 2}, "net": {"precision": "int8"}}
    quality, space = QUALITY | {"max_drop": 0.2}, {"members": members}
    run = tuned(tmp_path, "models/m", quality=quality, search_space=space, **BRIEF)
    baseline, tried = trials_of(tmp_path, run)
    assert baseline.bottleneck == "heavy" and baseline.stages["heavy"].compute_ms >= 30
    assert baseline.stages.keys() == {"net", "script", "light", "heavy"}
    assert tried.quality.batched.score > 0.9 and tried.config.members["net"].precision == "int8"
    assert "heavy" in cli("front", "s").stdout

    assert "own model" in cli("export", "s", "models", code=2).stderr
    assert len(cli.json("export", "s", "out", "--trial", 1)["members"]) == 5
    configs = {p.parent.name: pbtxt.read(p) for p in (tmp_path / "out").glob("*/config.pbtxt")}
    assert configs.keys() == {path.name for path in models.iterdir()}
    assert (configs["heavy"].instance_group[0].count, configs["m"].max_batch_size) == (2, 2)
    with running_triton(tmp_path / "out", "--disable-auto-complete-config") as triton:
        tensor = {"name": "INPUT", "datatype": "FP32", "shape": [1, 32]}
        request = {"inputs": [tensor | {"data": rows["x"][0].tolist()}]}
        scores = triton.http.json("/v2/models/m/infer", request)["outputs"][0]["data"]
    assert np.argmax(scores) == rows["label"][0]


@slow
def test_a_callee_whose_name_is_computed_must_be_listed(tmp_path):
    known_model(tmp_path / "stage1")
    caller(tmp_path / "m", '"stage" + str(1)')
    with pytest.raises(BadInput, match=r"members: the model calls one that is not being served"):
        check(study_in(tmp_path), Home(tmp_path / "home"))
    plan = check(study_in(tmp_path, members="stage1"), Home(tmp_path / "home"))
    assert plan.knobs["stage1.max_batch_size"] == (1, 2, 4, 8)


def test_which_models_a_script_calls(tmp_path):
    for name in ("stage", "other"):
        known_model(tmp_path / name)
    shutil.copytree(tmp_path / "stage" / "1", tmp_path / "stage" / "2")
    caller(tmp_path / "spelt", '"stage", model_version=1, request_id="other"')
    caller(tmp_path / "vague", '["stage", "other", "m"][0]')
    ensemble(tmp_path / "m", "vague")

    def versions(model, **keys):
        return {n: m.model.version for n, m in job_for(tmp_path, model, **keys).members.items()}

    assert versions("spelt") == {"stage": 1}
    assert versions("m") == {"stage": 2, "other": 1, "vague": 1}
    assert versions("m", members="stage") == {"stage": 2, "vague": 1}
    before = job_for(tmp_path).hash
    (tmp_path / "stage" / "2" / "weights").touch()
    assert job_for(tmp_path).hash != before


def test_pipelines_that_cannot_be_served(tmp_path):
    known_model(tmp_path / "stage")
    ensemble(tmp_path / "m", "stag")
    with pytest.raises(BadInput, match=r"(?s)calls 'stag'.*did you mean 'stage'"):
        job_for(tmp_path)
    ensemble(tmp_path / "stag", "m")
    with pytest.raises(BadInput, match="without end: m, stag, m"):
        job_for(tmp_path)
    with pytest.raises(BadInput, match=r"members\.other: no such member"):
        job_for(tmp_path, "stage", search_space={"members": {"other": {"instance_count": 2}}})


def test_the_search_follows_the_bottleneck_to_the_best_of_the_whole(tmp_path):
    needs = {"a": 1, "b": 1, "c": 3}
    for name in needs:
        known_model(tmp_path / name)
    ensemble(tmp_path / "m", *needs)
    job = job_for(tmp_path, search_space={"instance_count": [1, 2, 3]})

    def measured(trial):
        counts = {name: part.instance_count for name, part in trial.config.members.items()}
        slowest = min(counts, key=lambda name: counts[name] / needs[name])
        rps = 100 * min(1, counts[slowest] / needs[slowest])
        found = {"limit_rps": rps, "limit_interval_rps": (rps, 1.02 * rps), "bottleneck": slowest}
        timing = Timing(batch_ms={}, overhead_ms=0)
        return trial.but(timing=timing, host_memory_mb=sum(counts.values()), **found)

    sampler = GuidedSampler(JointSpace(job.space), job.study, None, WarmStart())
    trials = [measured(Trial(trial=0, config=job.space.baseline))]
    while proposal := sampler.propose(trials):
        trial = proposal.trial
        trials.append(measured(trial))
    best = max(trials, key=lambda trial: (trial.limit_rps, -trial.host_memory_mb))
    assert {name: part.instance_count for name, part in best.config.members.items()} == needs
    assert len(trials) < 27


def sharing(folder, **keys):
    known_model(folder / "m", base_ms=5)
    known_model(folder / "b", **{"base_ms": 40} | keys)
    return {"slow": {"model": "b", "target": {"p90_ms": 500}, "share": "25%"}}


@slow
def test_models_that_share_a_device_each_meet_their_own_target(tmp_path, cli):
    space = {"rate_limiter": True, "members": {"slow": {"priority": 3}}}
    run = tuned(tmp_path, shared_with=sharing(tmp_path), search_space=space, **BRIEF)
    winner = run.front[0]
    assert winner.latency_ms.p90 <= 400 and 40 <= winner.others_latency_ms["slow"].p90 <= 500
    assert 10 * 0.8 <= winner.stages["slow"].compute_ms < 40  # a quarter of the requests
    assert "25% of the requests go to slow" in " ".join(cli("front", "s").stdout.split())
    assert "--rate-limit" in cli("export", "s", "out", "--trial", 1).stderr
    for name, priority in (("m", 1), ("slow", 3)):
        limiter = (
            pbtxt.read(tmp_path / "out" / name / "config.pbtxt").instance_group[0].rate_limiter
        )
        assert (limiter.priority, limiter.resources[0].count) == (priority, 1)


@slow
def test_a_neighbour_fails_a_config_by_its_target_or_its_answers(tmp_path):
    others = sharing(tmp_path, wrong_at=2)
    others["slow"]["target"] = {"p50_ms": 20}
    bench, baseline = bench_for(tmp_path, shared_with=others)
    bench.score(baseline)
    with bench.open(baseline) as session:
        probe = session.probe(20, 20, 0, "measure")[0]
    assert not probe.met_target and probe.others_latency_ms["slow"].p50 >= 40
    batched = {"slow": baseline.members["slow"].but(dynamic_batching=True)}
    trial = measure_on(
        bench, Trial(trial=1, config=baseline.but(members=batched)), check_batching=True
    )
    assert trial.failure == "batching" and trial.reason.startswith("slow: ")


def test_a_priority_is_tried_with_the_rate_limiter_on(tmp_path):
    job = job_for(tmp_path, shared_with=sharing(tmp_path))
    space = JointSpace(job.space)
    tried = {
        (config.rate_limiter, config.priority, config.members["slow"].priority)
        for config in map(space.config, space.setting_combinations(space.first(), seed=0))
    }
    assert tried == {(False, None, None), (True, 1, 1), (True, 4, 1), (True, 1, 4), (True, 4, 4)}
