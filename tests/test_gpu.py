"""The real GPU, with whichever of the real servers this machine has. scripts/gpu-check.sh runs
these. Each skips with the name of what is missing."""

import pytest

from autotune.errors import distribution, installed
from autotune.hardware.nvml import choose_card
from autotune.serving.docker import DockerFailed, newest_image
from autotune.serving.local import INSTALLATION, find_binary
from autotune.serving.server import FellBack
from autotune.workflows.baseline import build, open_lab
from tests.conftest import VISIBLE_GPUS
from tests.models import classifier, classifier_data, known_model, torch_classifier
from tests.servers import QUALITY, job_for, lab_for, running_triton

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
    lab = open_lab(job, folder / "cache")
    assert lab.quality(job.space.baseline).score > 0.95
    for config in job.space.configs():
        lab.deployer.built[config.variant] = build(job, config.variant, folder / "cache", 120)
        with lab.deployed(config) as rig:
            assert lab.scorer.batched(rig).score > 0.9, config
            probe, _ = rig.probe(200, 200, 0, "measure")
        assert probe.errors == 0 and (not config.on_gpu or probe.gpu.peak_memory_mb > 0), config
    return [variant.precision for variant in job.space.variants]


def test_nvml_reads_the_card(card):
    assert card.gpu.compute_capability >= (6, 0) and card.gpu.memory_mb > 1000
    assert 0 <= card.read().used_mb <= card.gpu.memory_mb


def test_python_that_ignores_its_gpu_fails(tmp_path, embedded):
    known_model(tmp_path / "m", extra="instance_group { kind: KIND_GPU }")
    lab, baseline = lab_for(tmp_path)
    with pytest.raises(FellBack):
        lab.quality(baseline)


@pytest.mark.parametrize("file", ["model.pt", "model.pt2"])
def test_pytorch_in_the_runner(tmp_path, embedded, cuda_torch, file):
    torch_classifier(tmp_path / "m", file)
    assert "fp16" in serves_each(tmp_path, "m", {}, precision=["fp32", "fp16", "bf16"])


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
