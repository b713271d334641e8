"""The real GPU, with whichever of the real servers this machine has. scripts/gpu-check.sh runs
these. Each skips with the name of what is missing."""

import os
import shutil

import numpy as np
import pytest

from autotune.errors import distribution, installed
from autotune.hardware.nvml import choose_card
from autotune.kinds.baseline import open_bench
from autotune.measure import calibration
from autotune.measure.warmup import warm_up
from autotune.model import pbtxt
from autotune.records import MAIN
from autotune.serving.docker import DockerFailed, newest_image
from autotune.serving.local import INSTALLATION, find_binary
from autotune.serving.server import FellBack
from tests.conftest import VISIBLE_GPUS
from tests.models import (
    classifier,
    classifier_data,
    known_model,
    onnx_convolutions,
    torch_classifier,
    torch_convolutions,
)
from tests.servers import QUALITY, bench_for, job_for, running_triton

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


@pytest.fixture(autouse=True)
def card(monkeypatch, tmp_path):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    if VISIBLE_GPUS is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", VISIBLE_GPUS)
    classifier_data(tmp_path / "eval.npz", rows=200)
    return choose_card(None, "")[0] or pytest.skip("this machine lacks an NVIDIA GPU")


@pytest.fixture
def cuda_torch():
    if not pytest.importorskip("torch", reason="this machine lacks torch").cuda.is_available():
        pytest.skip("this machine lacks a CUDA build of torch")


@pytest.fixture
def embedded():
    if not installed("pytriton"):
        pytest.skip("this machine lacks nvidia-pytriton")


@pytest.fixture
def image():
    if not os.environ.get("GPU_CHECK_DOCKER"):
        pytest.skip("this check asks Docker for a Triton image only if GPU_CHECK_DOCKER is set")
    try:
        return {"image": newest_image()}
    except DockerFailed as error:
        pytest.skip(f"this machine lacks a Triton image: {error}")


@pytest.fixture
def native(request):
    if find_binary("tritonserver", INSTALLATION / "bin"):
        return {"launch": "local"}
    return request.getfixturevalue("image")


def serves_each(folder, model, server, **space):
    """Every variant answers rightly, alone and batched, and holds memory on the GPU."""
    space = {"device": "gpu", "max_batch_size": 8} | space
    job = job_for(folder, model, quality=QUALITY, server=server, search_space=space)
    bench = open_bench(job, folder / "cache")
    assert bench.score(job.space.baseline).score > 0.95
    for config in job.space.configs():
        bench.build(MAIN, config.variant, 120)
        with bench.open(config) as session:
            assert bench.scorer.batched(session).score > 0.9, config
            probe, _ = session.probe(200, 200, 0, "measure")
        assert probe.errors == 0 and (not config.on_gpu or probe.gpu.peak_memory_mb > 0), config
    return [variant.precision for variant in job.space.variants]


def test_nvml_reads_the_card(card):
    assert card.gpu.compute_capability >= (6, 0) and card.gpu.memory_mb > 1000
    assert 0 <= card.read().used_mb <= card.gpu.memory_mb


def test_python_that_ignores_its_gpu_fails(tmp_path, embedded):
    known_model(tmp_path / "m", extra="instance_group { kind: KIND_GPU }")
    bench, baseline = bench_for(tmp_path)
    with pytest.raises(FellBack):
        bench.score(baseline)


@pytest.mark.parametrize("file", ["model.pt", "model.pt2"])
def test_pytorch_in_the_runner(tmp_path, embedded, cuda_torch, file):
    torch_classifier(tmp_path / "m", file)
    assert "fp16" in serves_each(tmp_path, "m", {}, precision=["fp32", "fp16", "bf16"])


@pytest.mark.parametrize("compiled", [False, True])
def test_cuda_graphs_in_the_runner(tmp_path, embedded, cuda_torch, compiled):
    torch_classifier(tmp_path / "m", "model.pt2")
    space = {"precision": "fp16", "compiled": compiled, "cuda_graphs": True}
    assert serves_each(tmp_path, "m", {}, **space) == ["fp16"]


def test_cuda_shared_memory(tmp_path, embedded, cuda_torch):
    pytest.importorskip("cuda", reason="this machine lacks cuda-python")
    torch_classifier(tmp_path / "m", "model.pt")
    assert serves_each(tmp_path, "m", {"transport": "cuda_shared_memory"}, precision="fp16")


def test_onnx_runtime_in_the_runner(tmp_path, embedded):
    if not (distribution("onnxruntime") or [""])[0].endswith("-gpu"):
        pytest.skip("this machine lacks onnxruntime-gpu")
    classifier(tmp_path / "m.onnx")
    assert serves_each(tmp_path, "m.onnx", {}, precision=["fp32", "fp16"]) == ["fp32", "fp16"]


def test_attached_and_read_through_its_metrics(tmp_path, embedded, card, cuda_torch):
    torch_classifier(tmp_path / "m", "model.pt")
    with running_triton(
        tmp_path / "none", "--model-control-mode=explicit", gpu=card.gpu.uuid
    ) as own:
        if b"nv_gpu_memory" not in own.metrics.call("/metrics"):
            pytest.skip("this machine lacks DCGM, which Triton's GPU metrics need")
        server = {"url": own.url, "metrics_url": f"http://127.0.0.1:{own.ports['metrics']}"}
        assert serves_each(tmp_path, "m", server) == ["fp32"]


def test_tensorrt_engines(tmp_path, native):
    classifier(tmp_path / "m.onnx")
    precisions = ["fp32", "tf32", "fp16", "bf16", "int8", "fp8"]
    space = {"backend": "tensorrt", "precision": precisions, "cuda_graphs": True}
    assert {"fp32", "fp16", "int8"} <= set(serves_each(tmp_path, "m.onnx", native, **space))


def test_onnx_runtimes_own_backend(tmp_path, native):
    classifier(tmp_path / "m.onnx")
    space = {"provider": ["cuda", "tensorrt"], "precision": "fp16"}
    assert serves_each(tmp_path, "m.onnx", native, **space) == ["fp16", "fp16"]


def test_a_container_builds_and_serves(tmp_path, image):
    classifier(tmp_path / "m.onnx")
    assert serves_each(tmp_path, "m.onnx", image, backend="tensorrt", precision="fp16") == ["fp16"]


def test_openvinos_own_backend(tmp_path, native):
    classifier(tmp_path / "m.onnx")
    space = {"backend": "openvino", "precision": "int8", "device": "cpu"}
    assert serves_each(tmp_path, "m.onnx", native, **space) == ["int8"]


def test_pytorchs_own_backend(tmp_path, native, cuda_torch):
    torch_classifier(tmp_path / "m", "model.pt", output="scores__0")
    assert serves_each(tmp_path, "m", native) == ["fp32"]


# What autotune assumes of CUDA, cuDNN and the native backends, which only a GPU can settle. A
# failure below means that a statement in docs/gpu.md is wrong.
IMAGES = {"inputs": "requests.npz"}


def bench_and_configs(folder, model, **keys):
    """Return a bench in which every variant is built, the baseline, and the space's configs."""
    job = job_for(folder, model, **{"workload": IMAGES} | keys)
    bench = open_bench(job, folder / "cache")
    for variant in job.space.variants:
        bench.build(MAIN, variant, 120)
    return bench, job.space.baseline, list(job.space.configs())


def engines(folder, server, **space):
    onnx_convolutions(folder / "m.onnx")
    space = {"backend": "tensorrt", "precision": "fp16", "instance_count": 1} | space
    bench, _, configs = bench_and_configs(folder, "m.onnx", server=server, search_space=space)
    return bench, configs


def first_answer(session, request):
    wire = session.load.wire
    return wire.decode(session.answers([wire.encode("m", request)], [1])[0])


def test_smaller_batches_fit_in_the_memory_of_the_largest_and_clocks_are_read(
    tmp_path, embedded, cuda_torch
):
    torch_convolutions(tmp_path / "m", side=224)
    bench, baseline, _ = bench_and_configs(tmp_path, "m")
    with bench.open(baseline.but(dynamic_batching=True, instance_count=2)) as session:
        session.run_batches(32)
        largest_mb = session.deployment.meter.held_mb()
        warm_up(session)
        ran = {size: count for size, (_, count) in session.deployment.totals().batches.items()}
        use = session.probe(200, 400, 0, "measure")[0].gpu
    assert use.peak_memory_mb < 2 * largest_mb
    assert all(ran[size] == 2 for size in set(range(2, 32)) - session.cold_sizes)
    assert 0 < use.lowest_sm_clock_mhz <= use.sm_clock_mhz and use.other_processes == 0


def test_pytorch_convolves_in_tf32_unless_the_variant_is_fp32(tmp_path, card, embedded, cuda_torch):
    if not card.gpu.has_tf32:
        pytest.skip("this machine lacks a GPU with tf32")
    network, images = torch_convolutions(tmp_path / "m")
    space = {"precision": "fp32", "instance_count": 1}
    bench, baseline, [exact] = bench_and_configs(tmp_path, "m", search_space=space)
    right, errors = network.double()(images.double()).detach().numpy(), []
    for config in (baseline, exact):
        with bench.open(config) as session:
            found = first_answer(session, {"x": images.numpy()})["y"]
        errors.append(np.linalg.norm(found - right) / np.linalg.norm(right))
    assert baseline.label == "pytorch cudnn tf32"
    assert errors[0] > 10 * errors[1]


def test_a_bare_onnx_files_baseline_is_what_the_backend_makes_of_it(tmp_path, native):
    classifier(tmp_path / "m.onnx")
    job = job_for(tmp_path, "m.onnx", server=native | {"gpus": "none"})
    served = job.server.complete(pbtxt.parse('name: "m" backend: "onnxruntime"'), job.model.files)
    ours = job.space.baseline
    assert (ours.max_batch_size, ours.dynamic_batching, ours.instance_count) == (
        served.max_batch_size,
        served.HasField("dynamic_batching"),
        served.instance_group[0].count,
    )


def test_a_plan_without_a_batch_limit_takes_its_engines(tmp_path, native):
    bench, [config] = engines(tmp_path, native, max_batch_size=16)
    given = pbtxt.parse(bench.deployer.artifact(config).config_pbtxt)
    for field in ("name", "max_batch_size", "dynamic_batching"):
        given.ClearField(field)
    shutil.copytree(bench.deployer.built[MAIN][config.variant].folder, tmp_path / "plan")
    (tmp_path / "plan" / "config.pbtxt").write_text(pbtxt.text(given))
    baseline = job_for(tmp_path, "plan", server=native).space.baseline
    assert (baseline.max_batch_size, baseline.dynamic_batching) == (16, True)


def test_fp8_convolutions_graphs_and_a_part_of_the_outputs_are_served(tmp_path, native, card):
    if card.gpu.compute_capability < (8, 9):
        pytest.skip("this machine lacks a GPU with fp8")
    file = onnx_convolutions(tmp_path / "m.onnx")
    (tmp_path / "m" / "1").mkdir(parents=True)
    file.rename(tmp_path / "m" / "1" / "model.onnx")
    (tmp_path / "m" / "config.pbtxt").write_text(
        'output { name: "y" data_type: TYPE_FP32 dims: [64, 1, 1] }'
    )
    space = {"backend": "tensorrt", "precision": "fp8", "max_batch_size": 8, "cuda_graphs": True}
    bench, baseline, [engine] = bench_and_configs(tmp_path, "m", server=native, search_space=space)
    request, answers = {"x": np.load(tmp_path / "requests.npz")["x"][:3]}, []
    for config in (baseline, engine):
        with bench.open(config) as session:
            answers.append(first_answer(session, request))
    assert list(answers[1]) == ["y"]
    assert np.linalg.norm(answers[1]["y"] - answers[0]["y"]) < 0.1 * np.linalg.norm(answers[0]["y"])


def test_an_engines_memory_is_that_of_its_largest_batch(tmp_path, native):
    held_mb = []
    for sizes in ([2], [2, 128]):
        (tmp_path / str(sizes[-1])).mkdir()
        bench, configs = engines(tmp_path / str(sizes[-1]), native, max_batch_size=sizes)
        with bench.open(configs[0]) as session:
            held_mb.append(session.deployment.meter.held_mb())
    # At batch 128, one of its activations alone is 256 MB in fp16.
    assert held_mb[1] > held_mb[0] + 128


def test_an_engines_lone_batches_explain_its_rate_under_load(tmp_path, native):
    bench, [config] = engines(tmp_path, native, max_batch_size=16)
    with bench.open(config) as session:
        timing, reached = calibration.loaded(session, calibration.idle(session).timing)
    assert reached.rps <= 1.3 * 16 / timing.batch_ms[16][0] * 1e3


def test_the_cuda_provider_plans_its_convolutions_again_at_each_change_of_size(tmp_path, native):
    onnx_convolutions(tmp_path / "m.onnx")
    bench, baseline, _ = bench_and_configs(tmp_path, "m.onnx", server=native, search_space={})
    mean_ms = []
    with bench.open(baseline) as session:
        warm_up(session)
        for sizes in ([3] * 40, [3, 4] * 20):
            session.run_batches(3)
            session.batches()
            for size in sizes:
                session.run_batches(size)
            mean_ms.append(session.batches()[3][0])
    assert mean_ms[1] > 1.2 * mean_ms[0]
