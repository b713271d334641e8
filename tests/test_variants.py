import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper

from autotune.data.rows import Rows
from autotune.hardware.host import usable_cores
from autotune.records import Variant
from autotune.serving.process import run_command
from autotune.study.site import Site
from autotune.study.space import SearchSpace
from autotune.variants.backend import Unbuildable
from autotune.variants.builder import Builder
from autotune.variants.catalogue import NO_CALIBRATION, choose_variants
from autotune.variants.opening import open_model
from autotune.variants.placement import as_given
from autotune.variants.quantize import dynamically
from tests.models import classifier, known_model, save_graph

FP32 = Variant(backend="onnxruntime", precision="fp32")
DYNAMIC = FP32.but(precision="int8", quantization="dynamic")
STATIC = FP32.but(precision="int8", quantization="static")
ROWS = np.random.default_rng(0).normal(size=(64, 1, 32)).astype(np.float32)


def chosen(path, half_precisions=(), can_calibrate=True):
    model, site = open_model(str(path), path.parent, "model"), Site(2, half_precisions)
    asked = SearchSpace(
        backend=["onnxruntime", "openvino"], precision=["fp32", "bf16", "fp16", "int8"]
    )
    kept, left_out = choose_variants(
        model, as_given(model, site).variant, asked, site, None if can_calibrate else NO_CALIBRATION
    )
    return [variant.label for variant in kept], {out.variant.label: out.reason for out in left_out}


def test_only_precisions_that_the_hardware_computes_in(tmp_path):
    path = classifier(tmp_path / "m.onnx")
    kept, left_out = chosen(path, half_precisions=("bf16",))
    assert kept == [
        "onnxruntime fp32",
        "onnxruntime int8 dynamic",
        "onnxruntime int8 static",
        "openvino fp32",
        "openvino bf16",
        "openvino int8 static",
    ]
    assert left_out["openvino fp16"] == "this CPU has no fp16 arithmetic"
    assert "openvino bf16" in chosen(path)[1]
    assert "calibration.data" in chosen(path, can_calibrate=False)[1]["onnxruntime int8 static"]


def test_a_quantized_or_python_model_is_not_converted(tmp_path):
    dynamically(classifier(tmp_path / "m.onnx"), tmp_path / "int8.onnx", tmp_path, [], None)
    assert chosen(tmp_path / "int8.onnx")[0] == ["onnxruntime int8 dynamic"]
    assert chosen(known_model(tmp_path / "m"))[0] == ["python"]


def test_a_containers_quota_limits_the_cores(tmp_path):
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    assert usable_cores(tmp_path / "cpu.max") == 1


@pytest.fixture
def build(tmp_path):
    def build(path, variant, rows=ROWS):
        def run(*arguments):
            build.count += 1
            return run_command(*arguments)

        model, calibration = open_model(str(path), tmp_path, "model"), Rows.of("rows", {"x": rows})
        return Builder(tmp_path / "cache", Site(2), run).build(
            model, variant, 600, False, calibration
        )

    build.count = 0
    return build


def error_of(built, original, rows):
    ours, theirs = (
        onnxruntime.InferenceSession(str(path)).run(None, {"x": rows[:, 0]})[0]
        for path in (built.folder / "1" / "model.onnx", original)
    )
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


@pytest.mark.slow
def test_the_cache_is_used_until_something_changes(build, tmp_path):
    path = classifier(tmp_path / "m.onnx", opset=11)
    first = build(path, STATIC)
    assert 0 < error_of(first, path, ROWS) < 0.1
    assert (build(path, STATIC), build.count) == (first, 1)
    assert build(path, STATIC, ROWS * 2).key != first.key
    (first.folder / "1" / "model.onnx").write_text("damaged")
    assert (build(path, STATIC), build.count) == (first, 3)
    assert build(classifier(path, width=64), STATIC).key != first.key
    assert not list((tmp_path / "cache").glob(".*"))


@pytest.mark.slow
def test_static_int8_spares_a_layer_whose_input_has_outliers(build, tmp_path):
    random = np.random.default_rng(1)
    widen, narrow = random.normal(size=(32, 16384)), random.normal(size=(16384, 4))
    widen[:, 0], narrow[0] = widen[:, 0] * 1000, 0  # huge, and of no use
    nodes = [
        helper.make_node("MatMul", ["x", "widen"], ["wide"]),
        helper.make_node("MatMul", ["wide", "narrow"], ["y"]),
    ]
    x, y = ("x", TensorProto.FLOAT, ["batch", 32]), ("y", TensorProto.FLOAT, ["batch", 4])
    weights = {"widen": widen.astype(np.float32), "narrow": narrow.astype(np.float32)}
    path = save_graph(tmp_path / "m.onnx", nodes, [x], [y], weights)
    assert 0 < error_of(build(path, STATIC), path, ROWS) < 0.05


@pytest.mark.slow
def test_a_variant_that_would_run_at_another_precision_is_left_out(build, tmp_path):
    x, y = ("x", TensorProto.FLOAT, ["batch", 32]), ("y", TensorProto.FLOAT, ["batch", 32])
    plain = save_graph(tmp_path / "p.onnx", [helper.make_node("Relu", ["x"], ["y"])], [x], [y])
    with pytest.raises(Unbuildable, match="no int8 kernel"):
        build(plain, DYNAMIC)
    with pytest.raises(Unbuildable, match="OpenVINO would compute it in fp32"):
        build(classifier(tmp_path / "m.onnx"), DYNAMIC.but(backend="openvino"))
