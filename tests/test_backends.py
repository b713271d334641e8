"""Which variants a server is offered, and the config.pbtxt that each gets. All are parsed by
Triton's own schema."""

import pytest
from google.protobuf.json_format import MessageToDict
from hypothesis import given as given_values
from hypothesis import strategies as st

from autotune.errors import BadInput
from autotune.model import pbtxt
from autotune.model.fields import set_field
from autotune.model.pbtxt import for_measuring
from autotune.search.choices import VariantLimits, make_choices
from autotune.search.joint import JointSpace
from autotune.search.space import Space
from autotune.serving.server import ConfigFailed
from autotune.serving.triton import check_effective
from autotune.study.reader import read_study
from autotune.study.site import Gpu, Site
from autotune.study.space import SearchSpace
from autotune.study.values import Invalid
from autotune.variants import runner
from autotune.variants.backends.onnxruntime import accelerator, overwritten_cuda_options
from autotune.variants.catalogue import build_order, choose_variants
from autotune.variants.opening import open_model
from autotune.variants.placement import as_given
from autotune.variants.rendering import render, served_as, without_runner
from tests import records
from tests.conftest import SHARED_DATA
from tests.models import classifier, write_study

NGC = frozenset({"python", "onnxruntime", "tensorrt", "openvino", "pytorch"})
PROFILE = {"min": {"x": (1, 32)}, "opt": {"x": (8, 32)}, "max": {"x": (32, 32)}}
EVERYTHING = SearchSpace(
    backend=["tensorrt", "onnxruntime", "openvino"],
    precision=["fp32", "tf32", "fp16", "bf16", "int8", "fp8"],
    provider=["cuda", "tensorrt"],
)


def ngc(capability=(9, 0), **keys):
    keys = {"backends": NGC, "own_python": False, "tensorrt": "11.1.0"} | keys
    return Site(8, gpu=Gpu(compute_capability=capability), **keys)


def folder_model(tmp_path, config="", file="model.onnx"):
    classifier(tmp_path / "m" / "1" / file)
    (tmp_path / "m" / "config.pbtxt").write_text(config)
    return open_model("m", tmp_path, "model")


def offered(model, site, asked=EVERYTHING):
    kept, left_out = choose_variants(model, as_given(model, site).variant, asked, site, None)
    return kept, {out.variant.label: out.reason for out in left_out}


@pytest.mark.parametrize(
    ("capability", "precisions"),
    [
        ((7, 5), "fp32 fp16 int8"),
        ((8, 6), "fp32 tf32 fp16 bf16 int8"),
        ((8, 9), "fp32 tf32 fp16 bf16 int8 fp8"),
    ],
)
def test_only_what_the_gpu_computes_in(tmp_path, capability, precisions):
    kept, _ = offered(folder_model(tmp_path), ngc(capability))
    assert [v.precision for v in kept if v.backend == "tensorrt"] == precisions.split()
    assert {v.runtime for v in kept} == {"native"}


def test_what_is_left_out_says_why(tmp_path):
    model = folder_model(tmp_path)
    _, why = offered(model, ngc((8, 0), half_precisions=("bf16",)))
    assert why["tensorrt fp8 static"] == "fp8 needs compute capability 8.9, and this GPU has 8.0"
    assert "in floats" in why["onnxruntime cuda int8 static"]
    assert "in tf32" in why["onnxruntime tensorrt fp32"]
    assert "cannot be kept from bf16" in why["openvino fp32"]
    assert "TensorRT 8.6.1" in offered(model, ngc(tensorrt="8.6.1"))[1]["tensorrt fp16"]
    assert "no trtexec" in offered(model, ngc(tensorrt=None))[1]["tensorrt fp16"]
    assert offered(model, Site(2))[1]["tensorrt fp16"] == "the server has no GPU to use"


TENSORRT_FP16 = """optimization { execution_accelerators { gpu_execution_accelerator {
  name: "tensorrt" parameters { key: "precision_mode" value: "FP16" }
  parameters { key: "int8_calibration_table_name" value: "t" } } } }"""


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ("", "onnxruntime cuda tf32, batch 4, 1 instance"),
        ("instance_group { kind: KIND_CPU }", "onnxruntime fp32, batch 4, 2 instances x 8 threads"),
        (TENSORRT_FP16, "onnxruntime tensorrt fp16, batch 4, 1 instance"),
        (
            "instance_group [{ count: 2 gpus: 0 }, { count: 1 gpus: [0, 1] }, { kind: KIND_CPU }]",
            "onnxruntime cuda tf32, batch 4, 3 instances",
        ),
    ],
)
def test_the_baseline_is_what_triton_would_serve(tmp_path, config, words):
    assert str(as_given(folder_model(tmp_path, config), ngc())) == words


def test_every_generated_config_parses_and_names_its_variant(tmp_path):
    model = folder_model(tmp_path, f'platform: "onnxruntime_onnx" {TENSORRT_FP16}')
    site = ngc(half_precisions=("bf16",))
    baseline, found = as_given(model, site), {}
    asked = SearchSpace(
        max_batch_size=[1, 8],
        instance_count=[1, 3],
        cuda_graphs=[False, True],
        preferred_batch_size=[[], [4, 16]],
        max_queue_size=64,
        queue_timeout_us="50ms",
    )
    for variant in offered(model, site)[0]:
        limits = VariantLimits(threaded=not variant.on_gpu, cores=6)
        options, _ = make_choices(baseline.but(**dict(variant)), asked, limits)
        space, base = (
            Space(baseline, {variant: options}, 6),
            served_as(model.config, variant, False, PROFILE),
        )
        joint = JointSpace(space)
        for config in space.configs():
            for varied in map(joint.config, joint.setting_combinations(joint.params(config), 0)):
                served = found[variant.label] = pbtxt.parse(render(base, varied))
                [group] = served.instance_group
                assert group.kind == (group.KIND_GPU if variant.on_gpu else group.KIND_CPU)
                assert (served.backend, group.count) == (variant.backend, config.instance_count)
                assert served.optimization.cuda.graphs == bool(varied.cuda_graphs)
                assert all(
                    n <= served.max_batch_size for n in served.dynamic_batching.preferred_batch_size
                )

    engine, batcher = found["tensorrt int8 static"], found["tensorrt fp16"].dynamic_batching
    assert engine.platform == "" and not engine.optimization.HasField("execution_accelerators")
    assert (batcher.preferred_batch_size, batcher.default_queue_policy.max_queue_size) == ([4], 64)
    assert batcher.default_queue_policy.default_timeout_microseconds == 50_000
    assert accelerator(found["onnxruntime cuda fp32"], "cuda") == {"use_tf32": "0"}
    assert accelerator(found["onnxruntime cuda fp32"], "tensorrt") is None
    assert accelerator(found["onnxruntime tensorrt int8 static"], "tensorrt") == {
        "precision_mode": "INT8",
        "trt_profile_min_shapes": "x:1x32",
        "trt_profile_opt_shapes": "x:8x32",
        "trt_profile_max_shapes": "x:32x32",
    }
    openvino = found["openvino bf16"]
    assert openvino.default_model_filename == "model.onnx"
    assert {key: value.string_value for key, value in openvino.parameters.items()} == {
        "HINT_BF16": "YES",
        "INFERENCE_NUM_THREADS": "6",
        "NUM_STREAMS": "3",
    }


@pytest.mark.skipif(not SHARED_DATA.exists(), reason="the public configs are not beside the clone")
def test_public_configs_take_the_knobs():
    paths = [p for p in (SHARED_DATA / "triton-configs").glob("*.pbtxt") if p.name[:2] != "39"]
    plain = [
        c
        for c in map(pbtxt.read, paths)
        if c.WhichOneof("scheduling_choice") in (None, "dynamic_batching")
    ]
    assert len(plain) > 15
    for given in plain:
        size = min(2, given.max_batch_size)
        config = records.config(size, instances=3, runtime="native", device="gpu")
        served = for_measuring(render(given, config.but(threads_per_instance=None)))
        assert pbtxt.instance_count(served, on_gpu=True) == 3
        assert not any(g.gpus or g.kind in (g.KIND_AUTO, g.KIND_CPU) for g in served.instance_group)
        assert (served.input, served.parameters) == (given.input, given.parameters)


def test_gpus_stay_pinned_in_the_export_and_not_while_measuring():
    given = pbtxt.parse(
        "instance_group [{ count: 2 gpus: 1 }, { count: 2 gpus: 3 }] response_cache {}"
    )
    text = render(given, records.config(0, instances=4, device="gpu"))
    [group] = pbtxt.parse(text).instance_group
    assert (group.count, group.gpus) == (4, [1, 3])
    assert (
        for_measuring(text).instance_group[0].gpus,
        for_measuring(text, 2).instance_group[0].gpus,
    ) == ([], [2])
    assert not for_measuring(text).HasField("response_cache")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("kind: KIND_CPU", "the kind of instance to ['KIND_CPU']"),
        ("kind: KIND_GPU gpus: [0, 1]", "instance_count to 2"),
    ],
)
def test_a_server_that_places_it_elsewhere_fails_it(change, words):
    asked, right = (
        pbtxt.parse(f"instance_group {{ count: 1 kind: KIND_GPU {g} }}") for g in ("", "gpus: 0")
    )
    check_effective(asked, right)
    with pytest.raises(ConfigFailed) as caught:
        check_effective(asked, pbtxt.parse(f"instance_group {{ count: 1 {change} }}"))
    assert words in str(caught.value)


def test_a_ready_plan(tmp_path):
    config = """platform: "tensorrt_plan" max_batch_size: 16 instance_group { profile: "0" }
      optimization { cuda { graphs: true graph_spec [{ batch_size: 4 }, { batch_size: 16 }] } }"""
    model = folder_model(tmp_path, config, "model.plan")
    baseline = as_given(model, ngc())
    assert (str(baseline), offered(model, ngc())[0]) == (
        "tensorrt, batch 16, 1 instance",
        (baseline.variant,),
    )
    served = pbtxt.parse(
        render(served_as(model.config, baseline.variant, True), baseline.but(max_batch_size=8))
    )
    assert (served.platform, served.instance_group[0].profile) == ("tensorrt_plan", ["0"])
    assert [spec.batch_size for spec in served.optimization.cuda.graph_spec] == [4]
    assert open_model("m/1/model.plan", tmp_path, "model").backend == "tensorrt"
    with pytest.raises(BadInput, match="a TensorRT plan needs a GPU"):
        as_given(model, Site(2, backends=NGC))


def test_the_likeliest_winners_are_built_first(tmp_path):
    kept, _ = offered(folder_model(tmp_path), ngc())
    engines = [v.precision for v in sorted(kept, key=build_order) if v.backend == "tensorrt"]
    assert engines == ["fp16", "int8", "fp8", "bf16", "tf32", "fp32"]
    assert min(kept, key=build_order).label == "tensorrt fp16"


def test_an_older_triton_is_asked_only_for_what_it_has(tmp_path):
    model = folder_model(tmp_path)
    kept, why = offered(model, ngc(triton=(2, 44)))
    for label in ("onnxruntime cuda fp32", "onnxruntime tensorrt bf16"):
        assert "Triton 2.44 is too old" in why[label]
        assert label not in offered(model, ngc(triton=(2, 71)))[1]
    [half] = (variant for variant in kept if variant.label == "onnxruntime cuda fp16")
    assert accelerator(served_as(model.config, half), "cuda") is None


@pytest.mark.parametrize(("size", "graphed"), [(4, [1, 2, 3, 4]), (128, [*range(1, 33), 128])])
def test_cuda_graphs_are_captured_for_each_small_batch(size, graphed):
    config = records.config(size, backend="tensorrt", runtime="native", device="gpu")
    config = config.but(threads_per_instance=None, cuda_graphs=True)
    text = render(pbtxt.parse("max_batch_size: 4"), config)
    assert [spec.batch_size for spec in pbtxt.parse(text).optimization.cuda.graph_spec] == graphed
    assert render(pbtxt.parse(text), config) == text


def test_the_runner_reads_the_cuda_providers_options_where_triton_does():
    config = pbtxt.parse("""optimization { execution_accelerators { gpu_execution_accelerator {
      name: "cuda" parameters { key: "use_tf32" value: "0" }
      parameters { key: "gpu_mem_limit" value: "5" }
      parameters { key: "cudnn_conv_algo_search" value: "DEFAULT" } } } }
      parameters { key: "cudnn_conv_algo_search" value { string_value: "1" } }""")
    [(_, options)] = runner.gpu_providers(
        MessageToDict(config, preserving_proto_field_name=True), 0
    )
    assert options == {"use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC", "device_id": 0}
    assert overwritten_cuda_options(config) == ["cudnn_conv_algo_search", "gpu_mem_limit"]


def test_the_runner_takes_its_providers_from_the_same_block(tmp_path):
    model = folder_model(tmp_path)
    config = records.config(
        device="gpu", provider="tensorrt", precision="fp16", threads_per_instance=None
    )
    measured = pbtxt.parse(render(served_as(model.config, config.variant, False, PROFILE), config))
    providers = runner.gpu_providers(MessageToDict(measured, preserving_proto_field_name=True), 0)
    assert [name for name, _ in providers] == ["TensorrtExecutionProvider", "CUDAExecutionProvider"]
    assert providers[0][1]["trt_fp16_enable"] == "True" and "precision_mode" not in providers[0][1]
    native = without_runner(measured, config, "model.onnx")
    assert (native.backend, native.optimization) == ("onnxruntime", measured.optimization)
    assert not native.parameters


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_the_runner_does_not_fall_back_to_the_cpu(tmp_path):
    classifier(tmp_path / "model.onnx")
    with pytest.raises(RuntimeError, match="fell back from CUDAExecutionProvider"):
        runner.load_onnxruntime(runner.Instance(tmp_path, "fp32", 1, 0, {}))


@pytest.mark.parametrize(
    ("path", "value", "written"),
    [
        ("optimization.priority", "priority_max", "optimization { priority: PRIORITY_MAX }"),
        ("optimization.cuda.busy_wait_events", "False", "optimization { cuda {} }"),
        ("parameters.a.b", '"}', 'parameters { key: "a.b" value { string_value: "\\"}" } }'),
        (
            "instance_group.rate_limiter.priority",
            "2",
            "instance_group { rate_limiter { priority: 2 } }",
        ),
        ("instance_group.0.profile", "[0, 1]", 'instance_group { profile: ["0", "1"] }'),
        ("metric_tags.team", "x", 'metric_tags { key: "team" value: "x" }'),
        ("optimization.graph", "{ level: -1 }", "optimization { graph { level: -1 } }"),
        (
            "dynamic_batching.priority_queue_policy.2.max_queue_size",
            "9",
            "dynamic_batching { priority_queue_policy { key: 2 value { max_queue_size: 9 } } }",
        ),
    ],
)
def test_any_field_is_set_by_its_path(path, value, written):
    set_field(config := pbtxt.empty(), path, value)
    assert config == pbtxt.parse(written)


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        ("optimisation.priority", "1", "did you mean 'optimization'"),
        ("optimization.priority", "high", "PRIORITY_MIN"),
        ("optimization.cuda.graphs", "true busy_wait_events: true", "as in config.pbtxt"),
        ("instance_group.0.count", "2", "instance_count"),
        ("instance_group.5.name", "a", "from 0 to 0"),
        ("parameters.runner_precision", "bf16", "search_space.backend or precision"),
        (f"dynamic_batching.priority_queue_policy.{'9' * 25}.max_queue_size", "1", "KEY.FIELD"),
        ("response_cache.enable", "true", "workload.repeats"),
    ],
)
def test_fields_that_cannot_be_set(path, value, words):
    with pytest.raises(Invalid) as caught:
        set_field(pbtxt.empty(), path, value)
    assert words in caught.value.fix


PARTS = ["optimization", "cuda", "graph_spec", "input", "0", "", "parameters", "model_warmup"]
PARTS += ["inputs", "dims", "dynamic_batching", "priority_queue_policy", "metric_tags", "9" * 25]


@given_values(st.lists(st.sampled_from(PARTS), min_size=1, max_size=5), st.text(max_size=6))
def test_a_path_is_set_or_refused_and_never_breaks(parts, value):
    try:
        set_field(config := pbtxt.empty(), ".".join(parts), value)
    except Invalid as error:
        assert error.fix
    else:
        assert pbtxt.parse(pbtxt.text(config)) == config


@pytest.mark.parametrize(
    ("server", "words"),
    [
        ({"url": "http://me:hunter2@h:1"}, "holds no password"),
        ({"url": "h:8000"}, "write http://HOST:PORT"),
        ({"url": "http://h:1", "headers": {"X-Api-Key": "hunter2"}}, "environment variable"),
        ({"url": "http://h:1", "headers": ["hunter2"]}, "not a header with a value"),
        ({"url": "http://h:1", "headers": {"X-Credential": "hunter2"}}, "environment variable"),
        ({"url": "http://h:1", "headers": {"Authorization:hunter2": None}}, "not a header"),
        ({"url": "http://h:1", "headers": {"Authorization: hunter2": "x"}}, "malformed"),
        ({"backend_config": "onnxruntime,enable-global-threadpool=1"}, "void"),
        ({"launch": "attach"}, "no URL to attach to"),
        ({"url": "http://h:1", "image": "i"}, "choose with server.launch"),
        ({"image": "--privileged"}, "not an image's name"),
        ({"gpus": "A100"}, "names no GPU"),
    ],
)
def test_faults_under_server(tmp_path, server, words):
    path = write_study(tmp_path / "s.yaml", model="m", target={"p99_ms": 5}, server=server)
    with pytest.raises(BadInput, match=words) as caught:
        read_study(path)
    assert "hunter2" not in str(caught.value)


def test_knobs_for_one_backend(tmp_path):
    own = {"TensorRT": {"max_batch_size": 64, "config": {"optimization": {"priority": ["a", "b"]}}}}
    space = {
        "max_batch_size": 8,
        "instance_count": 2,
        "config": {"parameters.k": 1},
        "backends": own,
    }
    path = write_study(tmp_path / "s.yaml", model="m", target={"p99_ms": 5}, search_space=space)
    asked = read_study(path).study.search_space
    tensorrt = asked.of("tensorrt")
    assert (tensorrt.max_batch_size, tensorrt.instance_count) == ((64,), (2,))
    assert tensorrt.config == {"parameters.k": ("1",), "optimization.priority": ("a", "b")}
    assert asked.of("onnxruntime").max_batch_size == (8,)
    with pytest.raises(BadInput, match="did you mean 'cuda_graphs'"):
        read_study(path, ["search_space.backends.openvino.cuda_graph=true"])
