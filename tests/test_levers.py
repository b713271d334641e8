"""What makes a winner faster: mixed precision, trimmed padding, compiling and shared memory."""

import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx.helper import make_node as node
from onnx.reference import ReferenceEvaluator

from autotune.errors import BadInput
from autotune.records import MAIN
from autotune.variants import half, quantize, runner
from autotune.variants.backend import Unbuildable
from autotune.variants.mixing import Mix, Plan
from autotune.variants.sensitivity import session_of
from tests.models import classifier_data, known_model, save_graph, torch_classifier
from tests.servers import QUALITY, bench_for, eventually, job_for, study_in
from tests.test_graphs import answer_of
from tests.virtual.catalogue import PLAIN, STAGE
from tests.virtual.model import Effect, Precision
from tests.virtual.runs import tune, without_optuna_tables

FLOAT, RANDOM = TensorProto.FLOAT, np.random.default_rng(0)
ROWS = [{"x": RANDOM.normal(size=(1, 64)).astype("f")} for _ in range(16)]


def chain(path, stretch):
    """Five layers. Before the third, values are multiplied by `stretch`; its weight undoes that."""
    weights = {f"w{n}": np.linalg.qr(RANDOM.normal(size=(64, 64)))[0].astype("f") for n in range(5)}
    weights["w2"] /= stretch[:, None]
    nodes = [node("MatMul", [f"h{n}", f"w{n}"], [f"y{n}"], f"layer{n}") for n in range(5)]
    for n in reversed(range(5)):
        before = [f"y{n - 1}" if n else "x", *["stretch"] * (n == 2)]
        nodes.insert(n, node("Mul" if n == 2 else "Identity", before, [f"h{n}"]))
    ends = [("x", FLOAT, ["b", 64])], [("y4", FLOAT, ["b", 64])]
    return save_graph(path, nodes, *ends, weights | {"stretch": stretch})


def error_of(path, original, rows=ROWS):
    ours, theirs = ([session_of(p).run(None, row)[0] for row in rows] for p in (path, original))
    return np.linalg.norm(np.subtract(ours, theirs)) / np.linalg.norm(theirs)


def test_a_mix_keeps_only_the_harmful_layer_in_floats(tmp_path):
    source = chain(tmp_path / "m.onnx", np.float32([300] + [1] * 63))
    plain, mixed, memo = (tmp_path / name for name in ("plain.onnx", "mixed.onnx", "plan"))
    quantize.dynamically(source, plain, tmp_path, ROWS, None)
    quantize.dynamically(source, mixed, tmp_path, ROWS, Mix(1, memo))
    assert error_of(mixed, source) < 0.05 and error_of(plain, source) > 0.3
    [kept] = [n for n in onnx.load(mixed).graph.node if n.op_type == "MatMul"]
    assert kept.input[1] == "w2"
    with pytest.raises(Unbuildable, match="in floats"):
        quantize.dynamically(source, mixed, tmp_path, ROWS, Mix(5, memo))


def test_a_mix_clips_ranges_where_min_max_wastes_them(tmp_path):
    """One value in a few thousand is huge, and the model ignores it."""
    weight = RANDOM.normal(size=(64, 64)).astype("f") * (np.arange(64) > 0)[:, None]
    ends = [("x", FLOAT, ["b", 100, 64])], [("y", FLOAT, ["b", 100, 64])]
    source = save_graph(
        tmp_path / "m.onnx", [node("MatMul", ["x", "w"], ["y"])], *ends, {"w": weight}
    )
    rows = [{"x": RANDOM.normal(size=(1, 100, 64)).astype("f")} for _ in range(8)]
    for row in rows:
        row["x"][0, 0, 0] = 85
    plain, mixed, memo = (tmp_path / name for name in ("plain.onnx", "mixed.onnx", "plan"))
    quantize.for_cpu(source, plain, tmp_path, rows)
    quantize.for_cpu(source, mixed, tmp_path, rows, Mix(1, memo))
    assert Plan.model_validate_json(memo.read_text()).percentile < 100
    assert error_of(mixed, source, rows) < error_of(plain, source, rows) / 2


@pytest.mark.filterwarnings("ignore")
def test_what_would_overflow_fp16_stays_in_fp32(tmp_path):
    source = chain(tmp_path / "m.onnx", np.full(64, 5e4, "f"))
    answers = {}
    for name, rows in (("plain", None), ("mixed", ROWS)):
        half.convert(source, tmp_path / name, "fp16", rows)
        answers[name] = ReferenceEvaluator(onnx.load(tmp_path / name)).run(None, ROWS[0])[0]
    assert not np.isfinite(answers["plain"]).all()
    assert np.allclose(answers["mixed"], session_of(source).run(None, ROWS[0])[0], atol=0.02)
    with pytest.raises(Unbuildable, match="no value overflows"):
        half.convert(chain(source, np.ones(64, "f")), tmp_path / "mixed", "fp16", ROWS)


def test_a_mix_keeps_a_masks_cast_and_a_weight_that_overflows(tmp_path):
    nodes = [node("Mul", ["x", "small"], ["a"]), node("Cast", ["mask"], ["shown"], to=FLOAT)]
    nodes += [node("Mul", ["a", "huge"], ["b"]), node("Mul", ["b", "large"], ["c"])]
    nodes += [node("Mul", ["c", "shown"], ["d"]), node("Mul", ["d", "small"], ["y"])]
    weights = {"small": np.float32(1e-3), "huge": np.float32(1e6), "large": np.float32(100)}
    inputs = [("x", FLOAT, ["b", 64]), ("mask", TensorProto.INT64, ["b", 64])]
    source = save_graph(tmp_path / "m.onnx", nodes, inputs, [("y", FLOAT, ["b", 64])], weights)
    rows = [ROWS[0] | {"mask": np.ones((1, 64), np.int64)}]
    half.convert(source, tmp_path / "mixed", "fp16", rows)
    found = session_of(tmp_path / "mixed").run(None, rows[0])[0]
    assert np.allclose(found, 100 * rows[0]["x"], rtol=0.01, atol=0.05)


@pytest.mark.parametrize(
    ("change", "mixes", "winner", "tried"),
    [
        (0, [Precision(2)], None, {None}),
        (-0.2, [Precision(2.5, -0.05), Precision(2), Precision(1.5)], 2, {None, 1, 2}),
        (-0.2, [Precision(builds=False), Precision(2)], None, {None}),
    ],
)
def test_a_mix_is_built_only_once_the_last_has_failed(tmp_path, change, mixes, winner, tried):
    int8 = Precision(3, change, mixes=tuple(mixes))
    model = PLAIN.but(stages={MAIN: replace(STAGE, precisions={"fp32": Precision(), "int8": int8})})
    with without_optuna_tables():
        done = tune(model, tmp_path)
        assert done.winner.config.mix == winner
        assert {trial.config.mix for trial in done.trials} == tried
        assert {variant.mix for _, variant in done.bench._built} == tried
        assert [out.variant.mix for out in done.run.left_out] == [1] * (not mixes[0].builds)
        assert tune(model, tmp_path, seed=1).winner.config.mix == winner


def test_the_leaders_engine_is_rebuilt_for_its_batch_size(tmp_path):
    sizes = [4, 8, 128]
    effects = [
        Effect({"max_batch_size": 128}, 0.3),
        *(Effect({"built_for": n}, 1.3) for n in sizes),
    ]
    model = PLAIN.but(
        stages={MAIN: replace(STAGE, effects=tuple(effects), given_batch=1)}, backend="tensorrt"
    )
    with without_optuna_tables():
        done = tune(model.with_keys(search_space={"max_batch_size": sizes}), tmp_path)
    assert done.winner.config.built_for == done.winner.config.max_batch_size == 8
    assert [decision.code for decision in done.decisions].count("rebuilt") == 1


def masked_sum(path, length, by_token=False):
    """Its second column counts the places that it was given, so that a test can see a cut."""
    nodes = [
        node("Mul", ["ids", "mask"], ["shown"]),
        node("Pow", ["mask", "zero"], ["ones"]),
        *(node("ReduceSum", [name, "axis"], [f"{name} sum"]) for name in ("shown", "ones")),
        node("Concat", ["shown sum", "ones sum"], ["y"], axis=1),
    ]
    inputs = [(name, FLOAT, ["b", length]) for name in ("ids", "mask")]
    outputs = [("shown", FLOAT, ["b", length]) if by_token else ("y", FLOAT, ["b", 2])]
    save_graph(path, nodes, inputs, outputs, {"axis": np.array([1]), "zero": np.float32(0)})
    mask = np.arange(8) < np.arange(2, 6)[:, None]
    np.savez(path.with_name("rows.npz"), ids=np.full((4, 8), 3), mask=mask)
    return {"workload": {"inputs": "rows.npz"}}


@pytest.mark.slow
@pytest.mark.parametrize(("length", "backend"), [("tokens", "onnxruntime"), (8, "openvino")])
def test_padding_is_cut_off_before_the_model_sees_it(tmp_path, length, backend):
    keys = masked_sum(tmp_path / "m.onnx", length)
    bench, baseline = bench_for(tmp_path, "m.onnx", **keys)
    config = baseline.but(backend=backend, instance_count=1)
    bench.build(MAIN, config.variant, 300)
    row = {"ids": np.full((2, 8), 3, "f"), "mask": np.float32(np.arange(8) < [[2], [5]])}
    for trims, places in ((False, 8), (True, 5)):
        answer = answer_of(bench, config.but(trim_padding=trims), row)
        assert answer["y"].tolist() == [[6, places], [15, places]]


@pytest.mark.parametrize(
    ("length", "by_token", "trimmed"),
    [("n", False, {"onnxruntime", "openvino"}), (8, False, {"openvino"}), ("n", True, set())],
)
def test_where_padding_may_be_trimmed(tmp_path, length, by_token, trimmed):
    space = job_for(tmp_path, "m.onnx", **masked_sum(tmp_path / "m.onnx", length, by_token)).space
    assert {config.backend for config in space.configs() if config.trim_padding} == trimmed


def test_an_input_that_is_only_as_wide_as_the_request_is_not_trimmed():
    inputs = [{"name": "mask", "dims": ["-1"]}, {"name": "extra", "dims": ["4"]}]
    engine = runner.trimmed(lambda feed: [feed["mask"], feed["extra"]], "mask", inputs)
    found = engine({"mask": np.array([[1, 1, 0, 0]]), "extra": np.ones((1, 4))})
    assert [each.shape for each in found] == [(1, 2), (1, 4)]


@pytest.mark.parametrize("shapes", [[(4, 40), (4, 32)], [(4, 32), (3, 32)], [(65, 32), (65, 32)]])
def test_a_package_refuses_shapes_that_it_was_not_compiled_for(shapes):
    compiled = [[["s0", 1, 64], ["32", 32, 32]]] * 2
    runner.check_shapes({"ids": (1, 32), "mask": (1, 32)}, compiled)
    with pytest.raises(RuntimeError, match="not compiled for"):
        runner.check_shapes(dict(zip(("ids", "mask"), shapes, strict=True)), compiled)


def test_a_batch_is_replayed_in_the_next_bucket():
    """A function that is called again stands in for a CUDA graph."""
    settings = {"runner_mask": {"string_value": "mask"}, "runner_longest": {"string_value": "40"}}
    inputs = [{"name": name, "dims": ["-1"], "data_type": "TYPE_INT64"} for name in ("ids", "mask")]
    config = {"max_batch_size": 6, "input": inputs, "parameters": settings}
    seen, captured = [], []

    def run(tensors):
        seen.append(tensors["ids"].shape)
        return [(tensors["ids"] * tensors["mask"]).sum(axis=1)]

    instance = runner.Instance(Path(), "fp32", 0, 0, config)
    replayed = runner.bucketed(run, instance, np.array, lambda work: captured.append(work) or work)
    assert len(captured) == 4 * 3 and not seen
    for rows, length in ((3, 30), (3, 17), (6, 40), (1, 2), (2, 41)):
        ids = RANDOM.integers(1, 9, (rows, length))
        [sums] = replayed({"ids": ids, "mask": np.ones_like(ids)})
        assert sums.tolist() == ids.sum(axis=1).tolist()
    assert seen == [(4, 32), (4, 32), (6, 40), (1, 16), (2, 41)]


@pytest.mark.slow
def test_a_compiled_variant_needs_no_compiler_to_serve(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    torch_classifier(tmp_path / "m", "model.pt2", width=64)
    monkeypatch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "1")  # spares compiling a trial of each ISA
    classifier_data(tmp_path / "eval.npz", rows=20)
    bench, baseline = bench_for(tmp_path, quality=QUALITY, search_space={"compiled": True})
    compiled = baseline.but(provider="inductor")
    bench.build(MAIN, compiled.variant, 600)
    monkeypatch.setenv("CXX", "false")
    rows = {"x": RANDOM.normal(size=(5, 32)).astype("f")}
    ours, theirs = (answer_of(bench, config, rows)["scores"] for config in (compiled, baseline))
    assert np.allclose(ours, theirs, atol=1e-3)
    folder = bench.deployer.built[MAIN][compiled.variant].folder / "1"
    served = {"input": [{"name": "x"}], "output": [{"name": "scores", "data_type": "TYPE_FP32"}]}
    with pytest.raises(RuntimeError, match=r"not compiled for 'x' of the shape \[5, 40\]"):
        runner.load_pytorch(runner.Instance(folder, "fp32", 0, None, served))(
            {"x": np.ones((5, 40), "f")}
        )
    assert bench.artifact(compiled).files != bench.artifact(baseline).files


def test_torchscript_is_not_compiled(tmp_path):
    pytest.importorskip("torch")
    torch_classifier(tmp_path / "m", "model.pt", width=8)
    [out] = job_for(tmp_path, search_space={"compiled": [False, True]}).left_out
    assert out.variant.label == "pytorch inductor fp32" and "model.pt2 beside it" in out.reason


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_tensors_go_through_shared_memory(tmp_path, protocol):
    known_model(tmp_path / "m")
    server = {"transport": "system_shared_memory", "protocol": protocol, "http_threads": 2}
    bench, baseline = bench_for(tmp_path, quality=QUALITY, server=server)
    with bench.deployer.keeping(), bench.open(baseline) as session:
        region, rows = (
            session.deployment.control.endpoint.json("/v2/systemsharedmemory/status")[0],
            bench.scorer.rows,
        )
        assert not session.probe(200, 50, 0, "measure")[0].errors
        session.answers([session.load.mix.payloads[7]], [1])
        written = np.fromfile(Path("/dev/shm", region["name"]), "f")[-64:-60]  # the model echoes
        assert written.tolist() == rows.request(7)["INPUT"][0].tolist()
        commands = (Path(f"/proc/{pid}/cmdline").read_text() for pid in session.deployment.pids())
        assert any("--http-thread-count=2" in command for command in commands)


@pytest.mark.slow
def test_no_region_outlives_a_kill(tmp_path):
    known_model(tmp_path / "m")
    study_in(tmp_path, server={"transport": "system_shared_memory"})
    code = (
        "import time; from pathlib import Path; from autotune.kinds import prepare\n"
        "from autotune.study.reader import read_study\n"
        "job = prepare(read_study(Path('s.yaml'))); job.load()\n"
        "print(job.server.region.name, flush=True); time.sleep(300)"
    )
    with subprocess.Popen(
        [sys.executable, "-c", code], cwd=tmp_path, stdout=subprocess.PIPE
    ) as held:
        region = Path("/dev/shm", held.stdout.readline().decode().strip())
        assert region.is_file()
        os.kill(held.pid, signal.SIGKILL)
    eventually(lambda: not region.exists())


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"server": {"transport": "cuda_shared_memory"}}, "some configs run on the CPU"),
        (
            {"server": {"transport": "system_shared_memory"}, "workload": {"repeats": 0.5}},
            "a cache",
        ),
        ({"server": {"http_threads": 2, "url": "http://127.0.0.1:1"}}, "that autotune starts"),
    ],
)
def test_where_memory_cannot_be_shared(tmp_path, keys, words):
    known_model(tmp_path / "m")
    with pytest.raises(BadInput, match=words):
        job_for(tmp_path, **keys).load()
