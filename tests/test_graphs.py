"""ONNX graphs as exporters really write them, and configs that disagree with them."""

import base64
import json
import re

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node as node

from autotune.errors import BadInput, described, plain_words
from autotune.records import MAIN
from autotune.variants.opening import open_model
from tests.models import save_graph
from tests.servers import CACHE, bench_for, job_for

FLOAT, RANDOM = TensorProto.FLOAT, np.random.default_rng(0)
W = RANDOM.normal(size=(8, 4)).astype("f")
EVERY_PRECISION = {"backend": ["onnxruntime", "openvino"], "precision": ["fp32", "int8"]}


def product(path, first="batch", out=None):
    ends = [("x", FLOAT, [first, 8])], [("y", FLOAT, [out or first, 4])]
    return save_graph(path, [node("MatMul", ["x", "w"], ["y"])], *ends, {"w": W})


def finder(path, first="batch", out="found"):
    """Gives the places of the values that are not 0, however many they are."""
    nodes = [node("NonZero", ["x"], ["places"]), node("Transpose", ["places"], ["y"])]
    return save_graph(path, nodes, [("x", FLOAT, [first, 8])], [("y", TensorProto.INT64, [out, 2])])


def running_sum(path, *axes):
    ends, weights = ([(name, FLOAT, axes)] for name in "xy"), {"axis": np.array(0)}
    return save_graph(path, [node("CumSum", ["x", "axis"], ["y"])], *ends, weights)


def with_config(folder, text):
    (folder / "m" / "config.pbtxt").write_text(f'backend: "onnxruntime" {text}')


def entry(side, name, kind, dims):
    return f'{side} {{ name: "{name}" data_type: TYPE_{kind} dims: {dims} }}\n'


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda path: product(path, None), None),
        (lambda path: product(path, "unk__1", "unk__2"), None),
        (lambda path: product(path, "n_samples"), None),
        (finder, r"given 3 row\(s\), 'y' has the shape \[24, 2\]"),
        (lambda path: finder(path, out="batch"), "'y' has the shape"),
        (lambda path: running_sum(path, "time"), "the first axis of 'x' is 'time'"),
        (lambda path: running_sum(path, None, 4), "depends on the other rows"),
        (lambda path: running_sum(path, "steps", "batch", 4), "not the first axis"),
    ],
)
def test_a_first_axis_is_a_batch_only_if_it_acts_as_one(tmp_path, make, why):
    model = open_model(str(make(tmp_path / "m.onnx")), tmp_path, "model")
    assert model.config.max_batch_size == (0 if why else 4)
    assert re.search(why, model.graph.no_batch) if why else model.graph.no_batch is None


def test_requests_are_as_long_as_the_data_or_have_some_length(tmp_path):
    running_sum(tmp_path / "m.onnx", "time")
    job = job_for(tmp_path, "m.onnx")
    assert job.data.workload.shapes("x") == [(16,)]
    assert {config.max_batch_size for config in job.space.configs()} == {0}
    np.savez(tmp_path / "sounds.npz", x=np.ones((5, 400)))
    job = job_for(tmp_path, "m.onnx", workload={"inputs": "sounds.npz"})
    assert job.data.workload.shapes("x") == [(400,)]
    finder(tmp_path / "d.onnx")
    job = job_for(tmp_path, "d.onnx")
    assert job.data.workload.shapes("x") == [(1, 8)] and job.model.outputs[0].shape == (-1, 2)


def branching(path, **saving):
    def branch(name):
        out = helper.make_tensor_value_info(name, FLOAT, ["batch", 4])
        weights = [numpy_helper.from_array(W, f"w{name}")]
        return helper.make_graph(
            [node("MatMul", ["x", f"w{name}"], [name])], name, [], [out], weights
        )

    nodes = [
        node("ReduceSum", ["x"], ["sum"], keepdims=0),
        node("Cast", ["sum"], ["which"], to=TensorProto.BOOL),
        node("If", ["which"], ["y"], then_branch=branch("a"), else_branch=branch("b")),
    ]
    ends = [("x", FLOAT, ["batch", 8])], [("y", FLOAT, ["batch", 4])]
    return save_graph(path, nodes, *ends, **saving)


def answer_of(bench, config, row):
    with bench.open(config) as session:
        wire = session.load.wire
        return wire.decode(session.answers([wire.encode("m", row)], [1])[0])


@pytest.mark.slow
def test_weights_and_layers_inside_branches_are_found(tmp_path):
    apart = {"save_as_external_data": True, "all_tensors_to_one_file": False, "size_threshold": 1}
    branching(tmp_path / "m.onnx", **apart)
    np.savez(tmp_path / "rows.npz", x=np.ones((9, 8)))
    keys = {"search_space": {"precision": "int8"}, "workload": {"inputs": "rows.npz"}}
    job, (bench, baseline) = (make(tmp_path, "m.onnx", **keys) for make in (job_for, bench_for))
    [variant], [left_out] = job.space.variants, job.left_out
    assert variant.quantization == "dynamic" and "inside branches" in left_out.reason
    bench.build(MAIN, variant, 300)
    row = {"x": np.ones((1, 8), "f")}
    assert np.allclose(answer_of(bench, baseline, row)["y"], W.sum(axis=0), atol=1e-5)
    rounded = answer_of(bench, baseline.but(**dict(variant)), row)["y"]
    assert 1e-5 < np.abs(rounded - W.sum(axis=0)).max() < 0.2


@pytest.mark.slow
def test_scalars_are_served(tmp_path):
    nodes = [node("ReduceSum", ["x"], ["sum"], keepdims=0), node("Mul", ["sum", "t"], ["y"])]
    save_graph(
        tmp_path / "m.onnx", nodes, [("x", FLOAT, [3]), ("t", FLOAT, [])], [("y", FLOAT, [])]
    )
    bench, baseline = bench_for(tmp_path, "m.onnx")
    bench.build(MAIN, baseline.variant.but(backend="openvino"), 300)
    for config in (baseline, baseline.but(backend="openvino")):
        row = {"x": np.ones(3, "f"), "t": np.full(1, 2, "f")}
        assert answer_of(bench, config, row)["y"].tolist() == [6]


def linear_classifier(path):
    ml = {"domain": "ai.onnx.ml"}
    fit = {"coefficients": W.T.ravel().tolist(), "classlabels_ints": [0, 1, 2, 3]}
    nodes = [
        node("LinearClassifier", ["x"], ["label", "scores"], **fit, **ml),
        node("ZipMap", ["scores"], ["maps"], classlabels_int64s=[0, 1, 2, 3], **ml),
    ]
    outputs = [("label", TensorProto.INT64, ["n"]), ("scores", FLOAT, ["n", 4])]
    model = onnx.load(save_graph(path, nodes, [("x", FLOAT, ["n", 8])], outputs))
    one = helper.make_map_type_proto(TensorProto.INT64, helper.make_tensor_type_proto(FLOAT, []))
    model.graph.output.append(helper.make_value_info("maps", helper.make_sequence_type_proto(one)))
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    onnx.save(model, path)


def test_a_classical_model_gets_only_what_it_can_have(tmp_path):
    linear_classifier(tmp_path / "m/1/model.onnx")
    np.savez(tmp_path / "rows.npz", x=np.ones((20, 8)), label=np.arange(20) % 4)
    job = job_for(tmp_path, quality={"data": "rows.npz", "labels": "label", "metric": "roc_auc"})
    assert [variant.label for variant in job.space.variants] == ["onnxruntime fp32"]
    assert all("LinearClassifier" in out.reason for out in job.left_out)
    assert job.judge.evaluation.output == "scores"
    assert any("'maps' is passed over" in note.words for note in job.notes)
    listed = entry("input", "x", "FP32", [-1, 8]) + entry("output", "label", "INT64", [-1])
    with_config(tmp_path, listed)
    assert not any("maps" in note.words for note in job_for(tmp_path).notes)
    with_config(tmp_path, listed + entry("output", "maps", "FP32", [-1]))
    with pytest.raises(BadInput, match="'maps' is a sequence or a map"):
        job_for(tmp_path)


@pytest.mark.parametrize(
    ("first", "rows", "given", "cause", "mended"),
    [
        ("b", 8, ("FP16", [8], [4]), "'x' is FP16 here, and FP32 in the graph", "TYPE_FP32"),
        ("b", 8, ("FP32", [9], [4]), r"\[-1, 9\] here.*\[-1, 8\] in the graph", "dims: [8]"),
        ("b", 8, ("FP32", [-1, 8], [4]), "the batch axis that max_batch_size adds", "dims: [8]"),
        ("b", 0, ("FP32", [8], [-1, 4]), r"\[8\] here, and \[-1, 8\]", "dims: [-1, 8]"),
        (1, 8, ("FP32", [8], [1, 4]), r"is 8 here.*fixes 'x' at \[1, 8\]", "max_batch_size: 0"),
    ],
)
def test_a_config_that_disagrees_names_both_sides_and_a_fix_that_works(
    tmp_path, first, rows, given, cause, mended
):
    product(tmp_path / "m/1/model.onnx", first)
    text = f"max_batch_size: {rows}\n{entry('input', 'x', *given[:2])}"
    with_config(tmp_path, text + (rest := entry("output", "y", "FP32", given[2])))
    with pytest.raises(BadInput, match=cause) as caught:
        open_model("m", tmp_path, "model")
    assert caught.value.place.endswith("config.pbtxt") and mended in caught.value.fix
    for key, value in re.findall(r"'(\w+): ([^']+)'", caught.value.fix):
        text = re.sub(rf"{key}: (\[.*?\]|\w+)", f"{key}: {value}", text)
    with_config(tmp_path, text + rest)
    assert open_model("m", tmp_path, "model").inputs[0].fits((1, 8))


def test_the_fixes_for_batching_and_for_a_missing_gpu_work(tmp_path):
    product(tmp_path / "m/1/model.onnx")
    with_config(
        tmp_path, entry("input", "x", "FP32", [1, 8]) + entry("output", "y", "FP32", [1, 4])
    )
    [note] = (note.words for note in job_for(tmp_path).notes if "batching" in note.words)
    assert "set max_batch_size above 0 and take the first axis out" in note
    text = (
        "max_batch_size: 2 " + entry("input", "x", "FP32", [8]) + entry("output", "y", "FP32", [4])
    )
    with_config(tmp_path, text + "instance_group { kind: KIND_GPU gpus: 0 }")
    with pytest.raises(BadInput, match="'kind: KIND_CPU' and no 'gpus'"):
        job_for(tmp_path)
    with_config(tmp_path, text + "instance_group { kind: KIND_CPU }")
    assert max(config.max_batch_size for config in job_for(tmp_path).space.configs()) == 32


def test_the_fix_for_a_row_without_its_shape_works(tmp_path):
    running_sum(tmp_path / "m.onnx", "batch", "height", "width")
    (tmp_path / "r.json").write_text(json.dumps({"data": [{"x": [1] * 6}]}))
    with pytest.raises(BadInput, match=r'"content": VALUES, "shape": \[any, any\]'):
        job_for(tmp_path, "m.onnx", workload={"inputs": "r.json"})
    row = {"x": {"content": [1] * 6, "shape": [2, 3]}}
    (tmp_path / "r.json").write_text(json.dumps({"data": [row]}))
    job = job_for(tmp_path, "m.onnx", workload={"inputs": "r.json"})
    assert job.data.workload.shapes("x") == [(1, 2, 3)]


@pytest.mark.parametrize(
    ("data", "elements"),
    [(b"\x89PNG and so on", 1), (b"ab", 1), (b"\2\0\0\0hi\1\0\0\0!", [b"hi", b"!"])],
)
def test_base64_is_a_whole_file_unless_it_has_lengths(tmp_path, data, elements):
    ends = ([(name, TensorProto.STRING, ["batch", "count"])] for name in "xy")
    save_graph(tmp_path / "m.onnx", [node("Identity", ["x"], ["y"])], *ends)
    row = {"x": {"b64": base64.b64encode(data).decode()}}
    (tmp_path / "r.json").write_text(json.dumps({"data": [row]}))
    sent = job_for(tmp_path, "m.onnx", workload={"inputs": "r.json"}).data.workload.request(0)
    assert sent["x"].tolist() == [[data] if elements == 1 else elements]


@pytest.mark.parametrize("bits", [4, 8])
def test_weights_of_few_bits_are_not_called_fp32(tmp_path, bits):
    sizes = {"K": 16, "N": 4, "bits": bits, "block_size": 16, "domain": "com.microsoft"}
    weights = {"q": np.ones((4, 1, 2 * bits), np.uint8), "s": np.ones(4, "f")}
    ends = [("x", FLOAT, ["b", 16])], [("y", FLOAT, ["b", 4])]
    save_graph(tmp_path / "m.onnx", [node("MatMulNBits", [*"xqs"], ["y"], **sizes)], *ends, weights)
    assert job_for(tmp_path, "m.onnx").space.baseline.label == f"onnxruntime int{bits}"


@pytest.mark.slow
def test_a_failed_build_is_told_in_plain_words(tmp_path):
    ends = [("x", FLOAT, ["b", 8])], [("y", FLOAT, ["b", 8])]
    save_graph(tmp_path / "m.onnx", [node("Unheard", ["x"], ["y"])], *ends)
    job = job_for(tmp_path, "m.onnx", search_space=EVERY_PRECISION)
    with pytest.raises(Exception, match="Unheard") as caught:
        job.build(CACHE, MAIN, job.space.variants[-1], 300)
    assert not re.search(r"\.cpp|\x1b|\n", str(caught.value))


@pytest.mark.parametrize(
    ("text", "plain"),
    [
        ("\x1b[1;31mit failed\x1b[m", "it failed"),
        ("Exception from src/a/core.cpp:105:\nCheck 'a(b)' failed at src/b.cpp:7:\nNo op", "No op"),
        (
            "[ONNXRuntimeError] : 1 : FAIL : /src/core/op.cc:39 void ort::F(const A&, B (*)()) No",
            "No",
        ),
        (
            "ValueError: no\n\nAt:\n  /lib/x.py(5): f\n  /tmp/a/models/m/1/model.py(22): execute\n",
            "ValueError: no (at line 22 of model.py)",
        ),
        (
            'Traceback (most recent call last):\n  File "a.py", line 1\n    f()\nOSError: x',
            "OSError: x",
        ),
        ("a  plain\nmessage: at main.cc:3", "a  plain\nmessage: at main.cc:3"),
    ],
)
def test_no_message_holds_colours_or_a_stack(text, plain):
    assert plain_words(text) == plain


def test_an_exception_is_never_only_a_name():
    assert described(StopIteration()) == "it raised StopIteration, and gave no reason"
    assert described(KeyError("text")) == "it looks up 'text', which is not there"
