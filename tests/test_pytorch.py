"""PyTorch models in the runner, on the real server and the CPU."""

import shutil

import pytest

from autotune.errors import BadInput
from autotune.export.native import make_native
from autotune.model import pbtxt
from autotune.model.source import open_model
from autotune.variants import runner
from autotune.workflows.baseline import build, open_lab
from tests.models import classifier_data, torch_classifier
from tests.servers import QUALITY, job_for

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*torch.jit")]


@pytest.fixture(autouse=True)
def torch():
    return pytest.importorskip("torch", reason="torch is not installed")


@pytest.mark.parametrize("file", ["model.pt", "model.pt2"])
def test_each_precision_is_served_and_scored(tmp_path, file):
    torch_classifier(tmp_path / "m", file)
    classifier_data(tmp_path / "eval.npz", rows=60)
    job = job_for(tmp_path, quality=QUALITY)
    lab, baseline = open_lab(job, tmp_path / "cache"), job.space.baseline
    assert (baseline.label, baseline.runtime) == ("pytorch fp32", "runner")
    assert lab.quality(baseline).score > 0.95
    assert lab.deployer.artifact(baseline).requirements[1].startswith("torch==")
    half = baseline.but(precision="bf16" if file == "model.pt" else "fp16", dynamic_batching=True)
    lab.deployer.built[half.variant] = build(job, half.variant, tmp_path / "cache", 600)
    with lab.deployed(half) as rig:
        assert lab.scorer.batched(rig).score > 0.95
        scores = rig.load.wire.decode(rig.answers(rig.load.mix.payloads[:1], [1])[0])["scores"]
    assert scores.dtype == "float32" and (scores.view("uint32") & 0x1FFF == 0).all()


def test_numbered_tensors_go_by_their_numbers(tmp_path, torch):
    class Difference(torch.nn.Module):
        def forward(self, left, right):
            return left - right, right

    ones = torch.ones(1, 2)
    torch.jit.trace(Difference(), (ones, ones)).save(str(tmp_path / "model.pt"))
    config = {
        "input": [{"name": "IN__1"}, {"name": "IN__0"}],
        "output": [{"name": name, "data_type": "TYPE_FP32"} for name in ("OUT__1", "OUT__0")],
    }
    infer = runner.load_pytorch(runner.Instance(tmp_path, "fp32", 1, None, config))
    outputs = infer({"IN__0": 5 * ones.numpy(), "IN__1": ones.numpy()})
    assert [output[0, 0] for output in outputs] == [1, 4]
    with pytest.raises(RuntimeError, match="would fall back to the CPU"):
        runner.load_pytorch(runner.Instance(tmp_path, "fp32", 1, 0, config))


@pytest.mark.parametrize("file", ["model.pt", "model.pt2"])
def test_a_model_saved_in_bf16_is_known_as_that_and_never_cast(tmp_path, torch, file):
    class Mixed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(32, 4, dtype=torch.bfloat16))

        def forward(self, x):
            return (x.bfloat16() @ self.weight).float()

    path, example = torch_classifier(tmp_path / "m", file) / "1" / file, (torch.ones(1, 32),)
    if file == "model.pt":
        torch.jit.trace(Mixed(), example).save(str(path))
    else:
        torch.export.save(torch.export.export(Mixed(), example), path)
    job = job_for(tmp_path, search_space={"precision": ["fp16", "bf16"]})
    assert [v.label for v in job.space.variants] == ["pytorch bf16"]
    assert "already bf16" in job.left_out[0].reason
    lab = open_lab(job, tmp_path / "cache")
    with lab.deployed(job.space.baseline) as rig:
        assert rig.probe(100, 5, 0, "measure")[0].errors == 0


def test_a_native_export_is_refused_where_the_runner_casts(tmp_path):
    torch_classifier(tmp_path / "m", "model.pt")
    job = job_for(tmp_path)
    deployer = open_lab(job, tmp_path / "cache").deployer

    def exported(config):
        built = deployer.built[config.variant] = build(job, config.variant, tmp_path / "cache", 600)
        folder = shutil.copytree(built.folder, tmp_path / config.precision)
        (folder / "config.pbtxt").write_text(deployer.artifact(config).config_pbtxt)
        make_native(folder, config)
        return pbtxt.read(folder / "config.pbtxt")

    native = exported(job.space.baseline)
    assert (native.backend, list(native.parameters)) == ("pytorch", ["INTRA_OP_THREAD_COUNT"])
    with pytest.raises(BadInput, match="the runner casts this model to bf16"):
        exported(job.space.baseline.but(precision="bf16"))


def test_files_that_triton_cannot_take(tmp_path, torch):
    folder = torch_classifier(tmp_path / "m", "model.pt")
    assert pbtxt.read(folder / "config.pbtxt").backend == ""
    with pytest.raises(BadInput, match="does not declare its inputs"):
        open_model("m/1/model.pt", tmp_path, "model")
    torch.save({"weights": torch.ones(2)}, folder / "1" / "model.pt")
    with pytest.raises(BadInput, match="keeps no graph"):
        open_model("m", tmp_path, "model")
