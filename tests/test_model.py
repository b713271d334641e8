import numpy as np
import pytest
from onnx import TensorProto, helper

from autotune.errors import BadInput
from autotune.model import pbtxt
from autotune.serving.numpy_guard import check_python_model
from autotune.serving.server import ConfigFailed
from autotune.serving.triton import check_effective
from autotune.study.site import Gpu, Site
from autotune.variants.backends import backend_named
from autotune.variants.opening import open_model
from autotune.variants.placement import as_given
from autotune.variants.rendering import render, served_as
from tests import records
from tests.models import classifier, known_model, save_graph
from tests.servers import job_for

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


def test_an_onnx_file_has_tritons_defaults(tmp_path):
    model = opened(classifier(tmp_path / "my net.onnx"))
    assert (model.name, model.inputs[0].shape) == ("my_net", (1, 32))
    expected = records.config(batch=4, instances=2, threads_per_instance=4)
    assert as_given(model, Site(4)) == expected
    native = Site(4, backends=frozenset({"onnxruntime"}))
    assert as_given(model, native) == expected.but(runtime="native")
    on_gpu = as_given(model, Site(4, gpu=Gpu()))
    assert str(on_gpu) == "onnxruntime cuda tf32, batch 4, 1 instance"


@pytest.mark.parametrize(
    ("config", "size", "merges"),
    [
        ("max_batch_size: 16", 16, True),
        ("max_batch_size: 1", 1, False),
        ('input { name: "x" data_type: TYPE_FP32 dims: [32] }', 4, True),
        ('input { name: "x" data_type: TYPE_FP32 dims: [-1, 32] }', 0, False),
        (
            'max_batch_size: 16 input { name: "x" data_type: TYPE_FP32 dims: [32] }'
            'output { name: "scores" data_type: TYPE_FP32 dims: [4] }',
            16,
            False,
        ),
    ],
)
def test_a_partial_config_is_completed_as_the_backend_does(tmp_path, config, size, merges):
    classifier(tmp_path / "m" / "1" / "model.onnx")
    (tmp_path / "m" / "config.pbtxt").write_text(config)
    baseline = as_given(opened(tmp_path / "m"), Site(2))
    assert (baseline.max_batch_size, baseline.dynamic_batching) == (size, merges)


@pytest.mark.parametrize(("size", "rows"), [(0, 1), (16, 16)])
def test_the_servers_own_default_batch_size_counts(tmp_path, size, rows):
    classifier(tmp_path / "m.onnx")
    server = {"backend_config": f"onnxruntime,default-max-batch-size={size}"}
    assert job_for(tmp_path, "m.onnx", server=server).space.baseline.batch_rows == rows


@pytest.mark.parametrize(
    ("backend", "asks", "instances"),
    [("tensorrt", True, 1), ("openvino", True, 1), ("tensorflow", True, 2), ("python", False, 1)],
)
def test_which_full_configs_a_server_may_still_add_to(tmp_path, backend, asks, instances):
    config = known_model(tmp_path / "m") / "config.pbtxt"
    config.write_text(config.read_text().replace("python", backend).replace("count: 1", ""))
    model = opened(tmp_path / "m")
    may_complete = backend_named(backend).may_complete(model)
    assert (may_complete, pbtxt.instance_count(model.config)) == (asks, instances)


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
    with pytest.raises(BadInput, match="names no repository"):
        open_model("s3://bucket/model", tmp_path, "model")


def test_a_quantized_file_is_known_as_int8(tmp_path):
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "scale"], ["q"]),
        helper.make_node("DequantizeLinear", ["q", "scale"], ["y"]),
    ]
    x, y = (("x", TensorProto.FLOAT, ["batch", 2]), ("y", TensorProto.FLOAT, ["batch", 2]))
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
