"""PyTorch models in the runner, on the real server and the CPU."""

import shutil
import zipfile
from dataclasses import replace

import pytest

from autotune.errors import BadInput
from autotune.export.native import make_native
from autotune.kinds.baseline import open_bench
from autotune.model import pbtxt
from autotune.records import MAIN, Variant
from autotune.serving.process import run_command
from autotune.study.site import Gpu, Site
from autotune.study.space import ModelSpace
from autotune.variants import runner
from autotune.variants.builder import Builder
from autotune.variants.catalogue import choose_variants
from autotune.variants.opening import open_model
from autotune.variants.placement import as_given
from autotune.variants.rendering import render, served_as
from tests import records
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
    bench, baseline = open_bench(job, tmp_path / "cache"), job.space.baseline
    assert (baseline.label, baseline.runtime) == ("pytorch fp32", "runner")
    assert bench.score(baseline).score > 0.95
    assert bench.deployer.artifact(baseline).requirements[1].startswith("torch==")
    half = baseline.but(precision="bf16" if file == "model.pt" else "fp16", dynamic_batching=True)
    bench.build(MAIN, half.variant, 600)
    with bench.open(half) as session:
        assert bench.scorer.batched(session).score > 0.95
        scores = session.load.wire.decode(session.answers(session.load.mix.payloads[:1], [1])[0])[
            "scores"
        ]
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
    bench = open_bench(job, tmp_path / "cache")
    with bench.open(job.space.baseline) as session:
        assert session.probe(100, 5, 0, "measure")[0].errors == 0


def test_a_native_export_is_refused_where_the_runner_casts(tmp_path):
    torch_classifier(tmp_path / "m", "model.pt")
    job = job_for(tmp_path)
    deployer = open_bench(job, tmp_path / "cache").deployer

    def exported(config):
        built = deployer.built[MAIN][config.variant] = job.build(
            tmp_path / "cache", MAIN, config.variant, 600
        )
        folder = shutil.copytree(built.folder, tmp_path / config.precision)
        (folder / "config.pbtxt").write_text(deployer.artifact(config).config_pbtxt)
        make_native(folder, config)
        return pbtxt.read(folder / "config.pbtxt")

    native = exported(job.space.baseline)
    assert (native.backend, list(native.parameters)) == ("pytorch", ["INTRA_OP_THREAD_COUNT"])
    with pytest.raises(BadInput, match="the runner casts this model to bf16"):
        exported(job.space.baseline.but(precision="bf16"))


def test_a_program_is_served_under_the_names_that_triton_gives_its_tensors(tmp_path, torch):
    class Nested(torch.nn.Module):
        def forward(self, first, options, *, last):
            return {"sum": first + options["more"], "pair": (last, first - last)}

    one = torch.ones(1, 2)
    program = torch.export.export(Nested(), (one, {"more": one + 1}), {"last": one + 2})
    torch.export.save(program, tmp_path / "model.pt2")
    namings = {
        ("KWARGS[last]", "ARGS[1][more]", "ARGS[0]"): ("RESULT[pair][1]", "RESULT[sum]"),
        ("INPUT__2", "INPUT__1", "INPUT__0"): ("OUTPUT__2", "OUTPUT__0"),
    }
    for inputs, outputs in namings.items():
        config = {
            "input": [{"name": name} for name in inputs],
            "output": [{"name": name, "data_type": "TYPE_FP32"} for name in outputs],
        }
        infer = runner.load_pytorch(runner.Instance(tmp_path, "as_saved", 1, None, config))
        feed = {name: n * one.numpy() for name, n in zip(inputs, (1, 20, 300), strict=True)}
        assert [output[0, 0] for output in infer(feed)] == [299, 320]


def test_dictionaries_are_served_and_one_in_the_result_is_not_exported_natively(tmp_path, torch):
    class Keyed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = torch.nn.Identity()

        def forward(self, tensors: dict[str, torch.Tensor]):
            return {"scores": self.inner(tensors["x"][:, :4])}

    path = torch_classifier(tmp_path / "m", "model.pt") / "1" / "model.pt"
    torch.jit.script(Keyed()).save(str(path))
    job = job_for(tmp_path)
    bench, baseline = open_bench(job, tmp_path / "cache"), job.space.baseline
    assert bench.score(baseline).verdict == "unchecked"
    folder = shutil.copytree(
        bench.deployer.built[MAIN][baseline.variant].folder, tmp_path / "exported"
    )
    (folder / "config.pbtxt").write_text(bench.deployer.artifact(baseline).config_pbtxt)
    with pytest.raises(BadInput, match=r"it returns Dict\[str, Tensor\]"):
        make_native(folder, baseline)


@pytest.mark.parametrize(
    ("size", "name", "words"),
    [(8, "INPUT__0", "does not batch"), (1, "x", "not 'x'"), (1, "ARGS[0]", None)],
)
def test_what_the_native_backend_takes_of_a_compiled_package(tmp_path, size, name, words):
    (tmp_path / "1").mkdir()
    (tmp_path / "1" / "model.py").touch()
    with zipfile.ZipFile(tmp_path / "1" / "model.pt2", "w") as archive:
        archive.writestr("model/data/aotinductor/model/kernel.so", "")
    config = records.config(size, backend="pytorch", precision=None)
    given = pbtxt.parse(f'max_batch_size: 8 input {{ name: "{name}" }} output {{ name: "RESULT" }}')
    (tmp_path / "config.pbtxt").write_text(render(served_as(given, config.variant, True), config))
    if words:
        with pytest.raises(BadInput, match=words):
            make_native(tmp_path, config)
    else:
        make_native(tmp_path, config)
        assert pbtxt.read(tmp_path / "config.pbtxt").platform == "torch_aoti"


@pytest.mark.parametrize("file", ["model.pt", "model.pt2"])
def test_convolutions_are_tf32_by_default_and_exact_in_the_fp32_variant(
    tmp_path, torch, file, monkeypatch
):
    site = Site(2, gpu=Gpu(compute_capability=(9, 0)))
    path = torch_classifier(tmp_path / "m", file) / "1" / file
    assert as_given(open_model("m", tmp_path, ""), site).label == "pytorch gpu fp32"
    network, example = torch.nn.Sequential(torch.nn.Conv1d(1, 1, 29)), (torch.ones(1, 32),)
    if file == "model.pt":
        torch.jit.trace(network, example).save(str(path))
    else:
        torch.export.save(torch.export.export(network, example), path)
    model = open_model("m", tmp_path, "")

    def labels(site, **space):
        given = as_given(model, site).variant
        return [v.label for v in choose_variants(model, given, ModelSpace(**space), site, None)[0]]

    native = replace(site, backends=frozenset({"pytorch", "python"}))
    assert labels(site) == ["pytorch cudnn tf32"]
    assert labels(site, precision=["fp32", "tf32"]) == ["pytorch gpu fp32", "pytorch gpu tf32"]
    if file == "model.pt":
        assert labels(native, precision=["fp32", "tf32"]) == ["pytorch cudnn tf32"]
    exact = Variant(backend="pytorch", device="gpu", precision="fp32")
    built = Builder(tmp_path / "cache", site, run_command).build(model, exact, 600)
    assert built.config.parameters["runner_precision"].string_value == "fp32"
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    config = {"input": [{"name": "x"}], "output": []}
    runner.load_pytorch(runner.Instance(path.parent, "fp32", 1, None, config))
    assert not torch.backends.cudnn.allow_tf32


def test_files_that_triton_cannot_take(tmp_path, torch):
    folder = torch_classifier(tmp_path / "m", "model.pt")
    assert pbtxt.read(folder / "config.pbtxt").backend == ""
    with pytest.raises(BadInput, match="does not declare its inputs"):
        open_model("m/1/model.pt", tmp_path, "model")
    torch.save({"weights": torch.ones(2)}, folder / "1" / "model.pt")
    with pytest.raises(BadInput, match="keeps no graph"):
        open_model("m", tmp_path, "model")
