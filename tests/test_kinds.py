"""Each kind of model is tuned on the real server, with nothing but its folder and its requests."""

import json

import numpy as np
import pytest
from onnx import TensorProto, helper

from autotune.errors import BadInput
from autotune.export.native import make_native
from autotune.kinds.baseline import open_bench
from autotune.variants import runner
from tests.models import classifier, classifier_data, known_data, known_model, save_graph
from tests.servers import QUALITY, job_for, trials_of, tuned

pytestmark = pytest.mark.slow
BRIEF = {"target": {"p90_ms": 200}, "budget": {"minutes": 0.05, "trials": 2}}
SHOUTS = """
import time
import numpy as np
import triton_python_backend_utils as pb


class TritonPythonModel:
    def execute(self, requests):
        time.sleep(0.01)
        return [pb.InferenceResponse([pb.Tensor("loud", self.shout(r))]) for r in requests]

    def shout(self, request):
        end = pb.get_input_tensor_by_name(request, "end")
        text = pb.get_input_tensor_by_name(request, "text").as_numpy().item().upper()
        return np.array([[text + (end.as_numpy().item() if end else b"")]], object)
"""


def json_lines(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path.name


def test_a_fixed_batch_axis_with_no_config_several_versions_and_external_weights(tmp_path):
    classifier(tmp_path / "m" / "1" / "model.onnx", width=1)
    weights = {"save_as_external_data": True, "location": "w.bin"}
    classifier(tmp_path / "m" / "2" / "model.onnx", batch=1, width=50_000, **weights)
    classifier_data(tmp_path / "eval.npz", rows=100)
    space = {"max_batch_size": [1, 8], "instance_count": 1}
    run = tuned(tmp_path, quality=QUALITY, search_space=space, **BRIEF)
    winner = run.front[0]
    assert (winner.config.max_batch_size, run.conditions.model["version"]) == (0, 2)
    assert winner.quality.score > 0.95 and "2/w.bin" in winner.artifact.files
    assert any("export it with a dynamic first axis" in warning for warning in run.warnings)


@pytest.mark.skipif(np.__version__ >= "2", reason="the embedded Triton has no strings there")
def test_text_in_and_out_with_an_optional_input(tmp_path):
    (tmp_path / "m" / "1").mkdir(parents=True)
    (tmp_path / "m" / "1" / "model.py").write_text(SHOUTS)
    (tmp_path / "m" / "config.pbtxt").write_text(
        'max_batch_size: 4 input { name: "text" data_type: TYPE_STRING dims: 1 }\n'
        'input { name: "end" data_type: TYPE_STRING dims: 1 optional: true }\n'
        'output { name: "loud" data_type: TYPE_STRING dims: 1 }'
    )
    rows = [f"word é{n},{'!' * (n % 2)},WORD é{n}{'!' * (n % 2)}" for n in range(60)]
    (tmp_path / "d.csv").write_text("\n".join(["text,end,label", *rows]), encoding="utf-8")
    run = tuned(tmp_path, quality={"data": "d.csv", "labels": "label"}, **BRIEF)
    assert [trial.quality.score for trial in trials_of(tmp_path, run)] == [1, 1]
    assert run.front[0].throughput_rps > 0


def test_requests_that_carry_a_batch(tmp_path):
    known_model(tmp_path / "m", max_batch_size=4, base_ms=20)
    rows = np.random.default_rng(0).normal(size=(80, 3, 4))
    np.savez(tmp_path / "eval.npz", INPUT=rows, label=rows.argmax(axis=2))
    run = tuned(tmp_path, quality=QUALITY, search_space={"max_batch_size": [1, 12]}, **BRIEF)
    batched = trials_of(tmp_path, run)[1]
    assert (batched.config.max_batch_size, batched.config.rows_per_request) == (12, 3)
    assert (batched.quality.batched.score, batched.quality.batched.largest_batch) == (1, 4)
    assert job_for(
        tmp_path, quality=QUALITY, search_space={"max_batch_size": 2}
    ).space.by_variant.popitem()[1].batch_sizes == [3]

    np.savez(tmp_path / "eval.npz", INPUT=np.ones((9, 5, 4)), x=np.ones((9, 5, 32)))
    with pytest.raises(BadInput, match="carries 5 rows, and max_batch_size is 4"):
        job_for(tmp_path, workload={"inputs": "eval.npz"})
    classifier(tmp_path / "m.onnx")
    assert (
        job_for(tmp_path, "m.onnx", workload={"inputs": "eval.npz"}).space.baseline.max_batch_size
        == 5
    )


def pooling_model(folder, masked=True, mask="mask"):
    """Each token's vector, and their sum: over those that the mask shows, or else over all."""
    nodes = [
        helper.make_node("Gather", ["table", "ids"], ["tokens"]),
        helper.make_node("Unsqueeze", [mask, "last"], ["shown"]),
        helper.make_node("Mul", ["tokens", "shown"], ["kept"]),
        helper.make_node(
            "ReduceSum", ["kept" if masked else "tokens", "axis"], ["sum"], keepdims=0
        ),
    ]
    table = np.random.default_rng(0).normal(size=(50, 2000)).astype(np.float32)
    inputs = [("ids", TensorProto.INT64, ["batch", "m"]), (mask, TensorProto.FLOAT, ["batch", "m"])]
    outputs = [
        ("sum", TensorProto.FLOAT, ["batch", 2000]),
        ("tokens", TensorProto.FLOAT, ["batch", "m", 2000]),
    ]
    weights = {"table": table, "last": np.int64([2]), "axis": np.int64([1])}
    save_graph(folder / "m.onnx", nodes, inputs, outputs, weights)
    rows = [
        {"ids": list(range(n % 9 + 1, 2 * (n % 9) + 2)), mask: [1] * (n % 9 + 1)} for n in range(90)
    ]
    return {"data": json_lines(folder / "d.jsonl", rows)}


def test_sequences_of_mixed_length_are_padded_into_batches(tmp_path):
    quality = pooling_model(tmp_path) | {"output": "tokens"}
    space = {"max_batch_size": 8, "queue_delay_us": 20_000, "pad_batches": True}
    run = tuned(tmp_path, "m.onnx", quality=quality, search_space=space, **BRIEF)
    assert run.conditions.workload["shapes"]["ids"] == [1, [1, 9]]
    padded = trials_of(tmp_path, run)[1]
    assert padded.config.pad_batches and padded.quality.batched.largest_batch == 8
    assert padded.quality.batched.score == pytest.approx(1)
    (tmp_path / "out" / "1").mkdir(parents=True)
    (tmp_path / "out" / "1" / "model.onnx").touch()
    (tmp_path / "out" / "config.pbtxt").write_text(padded.artifact.config_pbtxt)
    with pytest.raises(BadInput, match="only the runner pads"):
        make_native(tmp_path / "out", padded.config)


@pytest.mark.parametrize(("masked", "verdict"), [(True, "pass"), (False, "fail")])
def test_padding_is_checked_and_not_taken_on_trust(tmp_path, masked, verdict):
    job = job_for(tmp_path, "m.onnx", quality=pooling_model(tmp_path, masked) | {"max_drop": 0.05})
    bench, options = (
        open_bench(job, tmp_path / "cache"),
        job.space.by_variant[job.space.baseline.variant],
    )
    assert options.settings == {"pad_batches": (True, False)}
    bench.score(job.space.baseline)
    with bench.open(options.config([8, 50_000, 1, None], {})) as session:
        assert bench.scorer.batched(session).verdict == verdict


def test_a_model_with_no_mask_is_not_padded(tmp_path):
    quality = pooling_model(tmp_path, mask="weights")
    job = job_for(
        tmp_path, "m.onnx", quality=quality, search_space={"max_batch_size": 8, "pad_batches": True}
    )
    assert not any(config.pad_batches for config in job.space.configs())
    assert any("pad_batches is not tuned" in note.words for note in job.notes)


def test_an_output_that_is_as_wide_as_the_padding_by_chance_is_not_cut():
    model = runner.TritonPythonModel()
    model.outputs, model.padded, model.following = ["pooled", "tokens"], ["ids"], {}
    model.engine = lambda feed: [np.ones((len(feed["ids"]), 3)), feed["ids"]]
    answers = model._merged([{"ids": np.ones((1, length))} for length in (3, 2)])
    assert [[a.shape for a in answer] for answer in answers] == [[(1, 3), (1, 3)], [(1, 3), (1, 2)]]


@pytest.mark.parametrize(("wrong_at", "rows", "verdict"), [(99, 256, "pass"), (2, 600, "fail")])
def test_a_brief_check_under_batching_fails_only_on_all_the_rows(tmp_path, wrong_at, rows, verdict):
    known_model(tmp_path / "m", extra="dynamic_batching {}", base_ms=1, wrong_at=wrong_at)
    known_data(tmp_path / "eval.npz", rows=600)
    job = job_for(tmp_path, "m", quality={"data": "eval.npz", "labels": "label"})
    bench = open_bench(job, tmp_path / "cache")
    alone = bench.score(job.space.baseline)
    with bench.open(job.space.baseline) as session:
        checked = bench.score_batched(session, brief=True)
    assert (checked.rows, checked.verdict) == (rows, verdict)
    assert alone.but(batched=checked).is_checked_in_batches == (rows == 600)
