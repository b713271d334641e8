"""Graphs for TensorRT, run on the CPU and held to its rules; and engines, by a stand-in trtexec."""

import json
import os
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

from autotune.data.rows import Rows
from autotune.records import Variant
from autotune.serving.process import Guarded, run_command
from autotune.serving.trtexec import find_trtexec
from autotune.study.site import Gpu, Site
from autotune.variants import half, quantize
from autotune.variants.backend import Unbuildable
from autotune.variants.backends.tensorrt import trtexec_flags
from autotune.variants.builder import Builder
from autotune.variants.opening import open_model
from autotune.variants.profile import shape_profile
from tests.models import classifier, save_graph
from tests.stand_ins import script, trtexec

H100 = Gpu(uuid="GPU-1", name="H100", compute_capability=(9, 0))
ROWS = np.random.default_rng(0).normal(size=(32, 1, 3, 8, 8)).astype(np.float32)
FEED = {"x:0": ROWS[:8, 0], "mask": np.tile([1, 1, 1, 0], (8, 1))}
CALIBRATION = Rows.of("rows", {"x:0": ROWS, "mask": np.tile([1, 1, 1, 0], (32, 1, 1))})


def network(path):
    """A convolution, a product, and a mask of the lowest fp32, as transformers have."""
    random = np.random.default_rng(1)
    shapes = {"kernel": (6, 3, 3, 3), "bias": (6,), "weight": (4, 216), "shift": (4,)}
    weights = {
        name: random.normal(0, 0.1, shape).astype(np.float32) for name, shape in shapes.items()
    }
    weights |= {"one": np.float32([1]), "lowest": np.float32([np.finfo(np.float32).min])}
    steps = [
        ("Conv", ["x:0", "kernel", "bias"], "convolved", {}),
        ("Relu", ["convolved"], "bent", {}),
        ("Flatten", ["bent"], "flat", {}),
        ("Gemm", ["flat", "weight", "shift"], "logits", {"transB": 1}),
        ("Cast", ["mask"], "kept", {"to": TensorProto.FLOAT}),
        ("Sub", ["one", "kept"], "hidden", {}),
        ("Mul", ["hidden", "lowest"], "penalty", {}),
        ("Add", ["logits", "penalty"], "masked", {}),
        ("Softmax", ["masked"], "y", {}),
    ]
    nodes = [helper.make_node(kind, ins, [out], **keys) for kind, ins, out, keys in steps]
    inputs = [
        ("x:0", TensorProto.FLOAT, ["batch", 3, 8, 8]),
        ("mask", TensorProto.INT64, ["batch", 4]),
    ]
    return save_graph(
        path, nodes, inputs, [("y", TensorProto.FLOAT, ["batch", 4])], weights, opset=11
    )


def variant(precision, **keys):
    quantization = "static" if precision in ("int8", "fp8") else None
    fields = {"backend": "tensorrt", "runtime": "native", "device": "gpu"} | keys
    return Variant(precision=precision, quantization=quantization, **fields)


def builder(cache, version=110100, gpu=H100):
    environment = os.environ | {"TENSORRT": str(version), "CUDA_VISIBLE_DEVICES": gpu.uuid}
    environment["CAPABILITY"] = "{}{}".format(*gpu.compute_capability)
    command = list(map(str, script("trtexec.py")))
    found = find_trtexec(lambda flags, at: Guarded([*command, *flags], at, environment, cwd=True))
    return Builder(cache, Site(2, gpu=gpu), run_command, found)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tensorrt")
    return open_model(str(network(folder / "m.onnx")), folder, "model")


def engine(builder, model, precision, sizes=(1, 4, 8)):
    profile = shape_profile(model, [CALIBRATION], sizes)
    built = builder.build(model, variant(precision), 600, False, CALIBRATION, profile)
    return built.key, json.loads((built.folder / "1" / "model.plan").read_text())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "types", "error"),
    [
        ("fp32", [], None),
        ("tf32", [], None),
        ("fp16", ["fp16"], 0.003),
        ("bf16", ["bf16"], 0.03),
        ("int8", ["fp16", "int8"], 0.05),
        ("fp8", ["fp16", "fp8"], 0.1),
    ],
)
def test_each_precision_is_in_the_graph(model, tmp_path, precision, types, error):
    for version in (110100, 100800):
        _, built = engine(builder(tmp_path, version), model, precision)
        assert built["types"] == types
        assert ("noTF32" in built["flags"]) == (precision == "fp32")
        assert built["flags"]["maxShapes"] == "'x:0':8x3x8x8,mask:8x4"
    [path] = tmp_path.glob("*/model/1/model.onnx")
    graph, original = onnx.load(path), onnx.load(model.path)
    assert [v.type for v in (*graph.graph.input, *graph.graph.output)] == [
        v.type for v in (*original.graph.input, *original.graph.output)
    ]
    with np.errstate(over="ignore"):
        ours, theirs = (ReferenceEvaluator(g).run(None, FEED)[0] for g in (graph, original))
    found = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
    assert 0 < found < error if error else found == 0


@pytest.mark.slow
def test_an_engine_is_for_one_gpu_one_tensorrt_and_one_profile(model, tmp_path):
    first, record = engine(builder(tmp_path), model, "tf32")
    assert engine(builder(tmp_path, gpu=H100.but(uuid="GPU-2")), model, "tf32") == (first, record)
    wider, timed = engine(builder(tmp_path), model, "tf32", sizes=[16])
    newer, fresh = engine(builder(tmp_path, 110200), model, "tf32")
    other, _ = engine(builder(tmp_path, gpu=H100.but(name="L4")), model, "tf32")
    assert len({first, wider, newer, other}) == 4
    assert [r["earlier_builds"] for r in (record, timed, fresh)] == [0, 1, 0]


@pytest.mark.slow
def test_a_build_that_trtexec_refuses_is_left_out_in_its_words(model, tmp_path):
    old = builder(tmp_path, gpu=H100.but(compute_capability=(7, 5)))
    with pytest.raises(Unbuildable, match="trtexec exited with 1: this precision needs hardware"):
        engine(old, model, "bf16")
    assert not list(tmp_path.glob(".*"))
    outdated = replace(old, trtexec=replace(old.trtexec, version="10.8.0"))
    with pytest.raises(Unbuildable, match="Unknown option: --fp16"):
        engine(outdated, model, "fp16")


@pytest.mark.slow
def test_an_engine_has_only_the_outputs_that_the_config_lists(tmp_path):
    x, y, z = ((name, TensorProto.FLOAT, ["batch", 2]) for name in "xyz")
    nodes = [helper.make_node("Relu", ["x"], ["y"]), helper.make_node("Neg", ["x"], ["z"])]
    save_graph(tmp_path / "m" / "1" / "model.onnx", nodes, [x], [y, z])
    (tmp_path / "m" / "config.pbtxt").write_text(
        'output { name: "z" data_type: TYPE_FP32 dims: 2 }'
    )
    built = builder(tmp_path / "cache").build(open_model("m", tmp_path, ""), variant("fp32"), 600)
    assert json.loads((built.folder / "1" / "model.plan").read_text())["outputs"] == ["z"]


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_which_layers_are_fed_rounded_values(tmp_path, precision):
    """An image model's first layer, a residual block, and a transformer's kind of skip."""
    random = np.random.default_rng(1)
    shapes = {"stem": (16, 3, 7, 7), "kernel": (16, 16, 1, 1), "weight": (64, 64)}
    weights = {n: random.normal(0, 0.1, shape).astype(np.float32) for n, shape in shapes.items()}
    steps = [
        ("Conv", ["x", "stem"], "first"),
        ("Conv", ["first", "kernel"], "second"),
        ("Add", ["second", "first"], "block"),
        ("Flatten", ["block"], "flat"),
        ("MatMul", ["flat", "weight"], "product"),
        ("Add", ["product", "flat"], "y"),
    ]
    nodes = [helper.make_node(kind, ins, [out], name=out) for kind, ins, out in steps]
    ends = [("x", TensorProto.FLOAT, ["batch", 3, 8, 8])], [("y", TensorProto.FLOAT, ["batch", 64])]
    path = save_graph(tmp_path / "m.onnx", nodes, *ends, weights)
    quantize.for_tensorrt(path, tmp_path / "q.onnx", tmp_path, [{"x": r} for r in ROWS], precision)
    quantized = onnx.load(tmp_path / "q.onnx")
    graph = quantized.graph
    rounded = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    fed = {node.name.partition("_")[0] for node in graph.node if rounded & set(node.input)}
    assert fed == {"second", "block", "product"} | ({"first"} if precision == "int8" else set())
    assert trtexec.check_qdq(quantized) == {precision}


def test_a_static_graph_is_given_no_shapes(tmp_path):
    model = open_model(str(classifier(tmp_path / "m.onnx", batch=1)), tmp_path, "model")
    profile = shape_profile(model, [Rows.of("rows", {"x": np.ones((5, 1, 32))})], [0])
    assert not any("Shapes" in flag for flag in trtexec_flags("fp16", "11.1.0", profile))


def test_a_profile_spans_the_workload_and_the_evaluation_set(tmp_path):
    x, y = (("x", TensorProto.FLOAT, ["batch", "m"]), ("y", TensorProto.FLOAT, ["batch", "m"]))
    path = save_graph(tmp_path / "m.onnx", [helper.make_node("Relu", ["x"], ["y"])], [x], [y])
    sets = [Rows.of("rows", {"x": np.ones((5, 1, length))}) for length in (16, 128)]
    profile = shape_profile(open_model(str(path), tmp_path, "model"), sets, [4, 32])
    assert profile == {"min": {"x": (1, 16)}, "opt": {"x": (32, 16)}, "max": {"x": (32, 128)}}


def test_the_stand_in_refuses_what_is_quantized_for_the_cpu(model, tmp_path):
    for recipe, words in (
        (quantize.for_cpu, "not UINT8|bias"),
        (quantize.dynamically, "No importer"),
    ):
        recipe(model.path, tmp_path / "cpu.onnx", tmp_path, [CALIBRATION.request(0)], None)
        with pytest.raises(trtexec.Refused, match=words):
            trtexec.check_qdq(onnx.load(tmp_path / "cpu.onnx"))


def test_bf16_keeps_the_range_that_fp16_lacks(tmp_path):
    x, y = (("x", TensorProto.FLOAT, ["batch", 2]), ("y", TensorProto.FLOAT, ["batch", 2]))
    nodes, factors = [helper.make_node("Mul", ["x", "w"], ["y"])], np.float32([1e9, 1e-12])
    path = save_graph(tmp_path / "m.onnx", nodes, [x], [y], {"w": factors})
    half.convert(path, tmp_path / "bf16.onnx", "bf16")
    [found] = ReferenceEvaluator(str(tmp_path / "bf16.onnx")).run(None, {"x": np.ones((1, 2), "f")})
    assert found[0] == pytest.approx(factors, rel=0.01, abs=0)
