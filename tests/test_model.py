import numpy as np
import pytest
from onnx import TensorProto, helper

from autotune.errors import BadInput
from autotune.model import pbtxt
from autotune.model.backends import served_as
from autotune.model.knobs import render
from autotune.model.placement import as_given
from autotune.model.source import open_model
from autotune.serving.numpy_guard import check_python_model
from autotune.serving.server import ConfigFailed
from autotune.serving.triton import check_effective
from autotune.study.site import Site
from tests import records
from tests.models import classifier, known_model, save_graph

USERS_CONFIG = """
name: "m" platform: "onnxruntime_onnx" max_batch_size: 16 default_model_filename: "net.onnx"
input { name: "x" data_type: TYPE_FP32 dims: [32] }
output { name: "scores" data_type: TYPE_FP32 dims: [4] label_filename: "labels.txt" }
dynamic_batching { preferred_batch_size: [4, 16] default_queue_policy { max_queue_size: 99 } }
instance_group { name: "main" kind: KIND_CPU }
parameters { key: "owner" value { string_value: "équipe" } }
model_warmup { name: "w" batch_size: 16 }
response_cache { enable: true }
"""


def opened(path):
    return open_model(str(path), path.parent, "model")


def test_an_onnx_file_is_served_one_request_at_a_time(tmp_path):
    model = opened(classifier(tmp_path / "my net.onnx"))
    assert (model.name, model.inputs[0].shape) == ("my_net", (1, 32))
    assert as_given(model, Site(4)) == records.config(batch=1, threads_per_instance=4)


def test_a_fixed_batch_axis_cannot_batch(tmp_path):
    model = opened(classifier(tmp_path / "m.onnx", batch=1))
    assert (model.config.max_batch_size, model.inputs[0].shape) == (0, (1, 32))


def test_a_folder_has_tritons_defaults(tmp_path):
    for version in ("1", "3"):
        classifier(tmp_path / "m" / version / "model.onnx")
    model = opened(tmp_path / "m")
    assert as_given(model, Site(2)) == records.config(batch=4, instances=2, threads_per_instance=2)
    assert list(model.files) == ["3/model.onnx"]


def test_external_weights_are_part_of_the_model(tmp_path):
    path = classifier(tmp_path / "m.onnx", save_as_external_data=True, location="w.bin")
    before = opened(path).hash
    (tmp_path / "w.bin").write_bytes((tmp_path / "w.bin").read_bytes()[::-1])
    assert opened(path).hash != before


def test_what_is_not_tuned_survives():
    given = pbtxt.parse(USERS_CONFIG)
    config = records.config(batch=8, delay=500, instances=3)
    tuned = pbtxt.parse(render(served_as(given, config.variant), config))
    batcher = tuned.dynamic_batching
    assert (tuned.backend, tuned.platform, tuned.max_batch_size) == ("python", "", 8)
    assert (batcher.max_queue_delay_microseconds, batcher.preferred_batch_size) == (500, [4])
    assert (tuned.instance_group[0].name, tuned.instance_group[0].count) == ("main", 3)
    assert tuned.model_warmup[0].batch_size == 8
    assert batcher.default_queue_policy.max_queue_size == 99
    assert tuned.parameters["owner"].string_value == "équipe"
    assert (tuned.output, tuned.response_cache) == (given.output, given.response_cache)
    assert given == pbtxt.parse(USERS_CONFIG)


def test_turning_batching_on_takes_the_batch_axis_out_of_dims():
    given = pbtxt.parse("input { name: 'x' dims: [-1, 32] } output { name: 'y' dims: [-1] }")
    tuned = pbtxt.parse(render(given, records.config(batch=4)))
    assert (tuned.input[0].dims, tuned.output[0].dims) == ([32], [1])
    assert tuned.output[0].HasField("reshape")


def test_a_config_that_the_server_changed_fails():
    asked = pbtxt.parse(render(pbtxt.parse(USERS_CONFIG), records.config(dynamic_batching=False)))
    effective = pbtxt.parse(str(asked))
    check_effective(asked, effective)
    effective.dynamic_batching.SetInParent()
    with pytest.raises(ConfigFailed, match="set dynamic_batching to True"):
        check_effective(asked, effective)


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ("max_batch: 4", r"config\.pbtxt:6: .*max_batch"),
        ("instance_group { kind: KIND_GPU }", "asks for a GPU"),
        ("version_policy { specific { versions: 2 } }", "no version folder"),
    ],
)
def test_folders_that_cannot_be_tuned(tmp_path, extra, words):
    with pytest.raises(BadInput, match=words):
        as_given(opened(known_model(tmp_path / "m", extra=extra)), Site(2))


def test_files_that_are_no_model(tmp_path):
    (tmp_path / "pointer.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(BadInput, match="git lfs pull"):
        opened(tmp_path / "pointer.onnx")
    with pytest.raises(BadInput, match="does not exist"):
        opened(tmp_path / "missing.onnx")
    with pytest.raises(BadInput, match="hf://ORG/REPO/FILE"):
        open_model("hf://only/two", tmp_path, "model")


def test_a_quantized_file_is_known_as_int8(tmp_path):
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "scale"], ["q"]),
        helper.make_node("DequantizeLinear", ["q", "scale"], ["y"]),
    ]
    x, y = (("x", TensorProto.FLOAT, ["n", 2]), ("y", TensorProto.FLOAT, ["n", 2]))
    path = save_graph(tmp_path / "m.onnx", nodes, [x], [y], {"scale": np.array(1, np.float32)})
    assert as_given(opened(path), Site(1)).label == "onnxruntime int8 static"


@pytest.mark.parametrize(
    ("line", "refused_under"),
    [
        ("tensor.as_numpy()", {"2.4.0"}),
        ("pb.Tensor('y', array)", {"2.4.0"}),
        ("pb.Tensor.from_dlpack('y', array)", {"1.26.4"}),
        ("np.from_dlpack(tensor)  # not as_numpy()", set()),
        ("tensor.as_numpy() if np.__version__ < '2' else np.from_dlpack(tensor)", set()),
    ],
)
@pytest.mark.parametrize("version", ["1.26.4", "2.4.0"])
def test_python_models_that_numpy_would_corrupt(tmp_path, line, refused_under, version):
    folder = known_model(tmp_path / "m")
    (folder / "1" / "model.py").write_text(f"import triton_python_backend_utils as pb\n{line}\n")
    if version in refused_under:
        with pytest.raises(BadInput, match=rf"model\.py:2: under numpy {version}"):
            check_python_model(opened(folder), version)
    else:
        assert check_python_model(opened(folder), version) is None
