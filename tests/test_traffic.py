"""Sequences, streams and repeated requests, on the real server."""

import json

import numpy as np
import pytest

from autotune.errors import BadInput
from autotune.load.evidence import Sequential
from autotune.load.schedule import Pattern
from autotune.load.sequences import Sequences
from autotune.model import pbtxt
from autotune.ops.home import Home
from autotune.workflows.check import check
from tests.models import known_model
from tests.python_models import accumulator, streamer
from tests.servers import QUALITY, bench_for, job_for, study_in, trials_of, tuned

slow = pytest.mark.slow
BUDGET = {"minutes": 0.05, "trials": 2}
SUMS = {"data": "steps.jsonl", "labels": "sum", "metric": "mae", "max_drop": 0.001}


def write_steps(folder):
    """Twelve calls of 2 to 5 steps, interleaved as in a log."""
    random, rows = np.random.default_rng(0), []
    for call in range(12):
        values = random.integers(0, 9, (call % 4 + 2, 4))
        for step, total in enumerate(values.cumsum(axis=0).tolist()):
            rows.append((step, {"call": f"c{call}", "INPUT": values[step].tolist(), "sum": total}))
    lines = (json.dumps(row) for _, row in sorted(rows, key=lambda pair: pair[0]))
    (folder / "steps.jsonl").write_text("\n".join(lines))


@slow
def test_a_sequence_model_keeps_its_state_and_its_scheduler(tmp_path):
    accumulator(tmp_path / "m")
    write_steps(tmp_path)
    run = tuned(
        tmp_path,
        target={"p90_ms": 200},
        quality=SUMS,
        workload={"sequence_by": "call", "step_gap_ms": 10},
        search_space={"max_batch_size": 8, "queue_delay_us": 2000},
        budget=BUDGET,
    )
    assert run.front[0].throughput_rps > 0
    assert run.conditions.workload["sequences"] == {"mean_steps": 3.5, "step_gap_ms": 10}
    tried = trials_of(tmp_path, run)[1]
    assert (tried.quality.score, tried.quality.batched.score) == (0, 0)
    assert tried.quality.batched.largest_batch > 1
    config = pbtxt.parse(tried.artifact.config_pbtxt)
    assert config.WhichOneof("scheduling_choice") == "sequence_batching"
    assert config.sequence_batching.direct.max_queue_delay_microseconds == 2000


@slow
def test_sequences_that_a_probe_cuts_off_give_up_their_slots(tmp_path):
    text_id = "control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_STRING }"
    strategy = f'oldest {{ max_candidate_sequences: 2 }} control_input {{ name: "ID" {text_id} }}'
    accumulator(tmp_path / "m", strategy)
    write_steps(tmp_path)
    workload = {"sequence_by": "call", "step_gap_ms": 300}
    bench, baseline = bench_for(
        tmp_path, quality=SUMS, workload=workload, server={"protocol": "grpc"}
    )
    with bench.open(baseline) as session:
        assert session.probe(20, 400, 0, "search", Sequential(0.001, 2, []))[0].cut_short
        assert bench.scorer.alone(session).score == 0


def test_the_steps_of_a_sequence_keep_their_order_and_their_gap():
    mix = Sequences([bytes([n]) for n in range(8)], np.array([3, 5]), gap_s=0.1)
    traffic = mix.traffic(Pattern(), 200, 4000, seed=1)
    assert len(traffic.schedule) == 4000 and traffic.schedule[-1] == pytest.approx(20)
    seen = {}
    for time, step in zip(traffic.schedule, traffic.payloads, strict=True):
        seen.setdefault(step.sequence, []).append((time, step[0], step.last))
    for steps in seen.values():
        times, rows, lasts = zip(*steps, strict=True)
        assert np.diff(times) == pytest.approx(0.1, rel=0.1) and set(np.diff(rows)) <= {1}
        assert lasts[-1] and not any(lasts[:-1])


def test_where_sequences_come_from(tmp_path):
    accumulator(tmp_path / "m")
    step = {"INPUT": [1, 2, 3, 4]}
    (tmp_path / "pa.json").write_text(json.dumps({"data": [[step] * 2, [step] * 3]}))
    (tmp_path / "flat.json").write_text(json.dumps([step] * 5))

    def lengths(**workload):
        rows = job_for(tmp_path, workload=workload).data.workload
        return set(np.diff(rows.starts(), append=len(rows)))

    assert (lengths(inputs="pa.json"), lengths()) == ({2, 3}, {8})
    assert lengths(inputs="pa.json", sequence_length=4) == {2, 3}
    with pytest.raises(BadInput, match="max_sequence_idle_microseconds"):
        lengths(step_gap_ms="70s")
    assert lengths(inputs="flat.json", sequence_length=4) == {1, 4}
    with pytest.raises(BadInput, match="or set sequence_length"):
        lengths(inputs="flat.json")
    with pytest.raises(BadInput, match=r"scheduler is sequence_batching\.direct"):
        job_for(tmp_path, search_space={"config": {"dynamic_batching.preserve_ordering": True}})


@slow
def test_a_decoupled_model_is_tuned_to_its_first_response(tmp_path):
    streamer(tmp_path / "m")
    rows = np.random.default_rng(0).normal(size=(20, 4))
    np.savez(tmp_path / "eval.npz", INPUT=rows, label=np.tile(rows, 3))
    quality = QUALITY | {"max_drop": 0.001}
    target, space = {"ttft_p90_ms": 300}, {"instance_count": 2}
    run = tuned(tmp_path, target=target, quality=quality, search_space=space, budget=BUDGET)
    winner = run.front[0]
    assert 20 <= winner.ttft_ms.p50 < winner.latency_ms.p50 and winner.ttft_ms.p90 <= 300
    assert winner.itl_ms.p50 > 0 and winner.quality.score < 1e-6
    assert run.conditions.measurement["protocol"] == "grpc"


@slow
def test_an_error_midway_through_a_stream_is_a_failure(tmp_path):
    streamer(tmp_path / "m")
    np.savez(tmp_path / "eval.npz", INPUT=np.full((4, 4), np.nan))
    with pytest.raises(BadInput, match="it is not a number"):
        check(study_in(tmp_path, workload={"inputs": "eval.npz"}), Home(tmp_path / "home"))


@slow
def test_only_the_stated_repeats_hit_the_cache(tmp_path):
    known_model(tmp_path / "m", base_ms=10)
    keys = {"target": {"p90_ms": 100}, "budget": BUDGET, "search_space": {"response_cache": True}}
    run = tuned(tmp_path, workload={"repeats": "40%"}, **keys)
    baseline, cached = trials_of(tmp_path, run)
    assert {probe.cache_hit_share for probe in baseline.probes} == {None}
    whole = [probe.cache_hit_share for probe in cached.probes if not probe.cut_short]
    assert whole and all(0.2 < share < 0.45 for share in whole)
    assert pbtxt.parse(cached.artifact.config_pbtxt).response_cache.enable
    job = job_for(tmp_path, **keys)
    assert not any(config.response_cache for config in job.space.configs())
    assert any("workload.repeats" in note.words for note in job.notes)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"target": {"ttft_p99_ms": 50}}, "only a decoupled model"),
        ({"workload": {"step_gap_ms": 5}}, "has no sequences"),
        ({"workload": {"repeats": 30}}, r"workload\.repeats"),
        ({"workload": {"expected_rps": 1e12}}, "expected_rps"),
        ({"shared_with": {"b": {"model": "m", "target": {"p99_ms": 5}}}}, "share: 30%"),
        ({"shared_with": {"../b": {"model": "m", "target": {"p99_ms": 5}, "share": 0.1}}}, "name"),
    ],
)
def test_keys_that_do_not_fit(tmp_path, keys, words):
    known_model(tmp_path / "m")
    with pytest.raises(BadInput, match=words):
        job_for(tmp_path, **keys)
