"""Bad input ends in exit 2 with a place, a cause and a fix, and no run is started."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.models import classifier, classifier_data, save_graph, write_study

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def study(tmp_path):
    classifier(tmp_path / "m.onnx")
    classifier_data(tmp_path / "eval.npz")
    np.savez(tmp_path / "narrow.npz", x=np.ones((9, 31)), label=np.ones(9))
    np.savez(tmp_path / "classes.npz", x=np.ones((90, 32)), label=np.arange(90) // 20)
    np.savez(
        tmp_path / "nan.npz",
        x=np.where(np.arange(90)[:, None] == 77, np.nan, np.ones(32)),
        label=np.ones(90),
    )
    quality = {"data": "eval.npz", "labels": "label"}
    write_study(tmp_path / "s.yaml", model="m.onnx", target={"p99_ms": 100}, quality=quality)


def refused(cli, *arguments):
    done = cli(*arguments, code=2)
    assert done.stdout == "" and "\nfix: " in done.stderr
    return done.stderr


@pytest.mark.parametrize("command", ["check", "run"])
@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("target.p99ms=5", "did you mean 'p99_ms'"),
        ("model=gone.onnx", "gone.onnx does not exist"),
        ("quality.data=gone.npz", "there is no file"),
        ("quality.data=narrow.npz", "shape [31], and the model takes [32]"),
        ("quality.data=classes.npz", "the label 4 is not a class"),
        ("quality.data=nan.npz", "the model fails on row 77 of nan.npz"),
        ("search_space={backend: onnxruntime, precision: bf16}", "no bf16 kernels"),
    ],
)
def test_a_broken_study(cli, command, override, words):
    assert words in refused(cli, command, "s.yaml", "--set", override)
    assert not (cli.folder / ".autotune" / "autotune.db").exists() or not cli.json("list")["runs"]


def test_a_row_that_the_model_rejects_is_named(cli, tmp_path):
    ids, out = ("ids", TensorProto.INT64, ["batch", 1]), ("out", TensorProto.FLOAT, ["batch", 1, 3])
    lookup = [helper.make_node("Gather", ["table", "ids"], ["out"])]
    save_graph(tmp_path / "m.onnx", lookup, [ids], [out], {"table": np.eye(3, dtype=np.float32)})
    np.savez(tmp_path / "eval.npz", ids=np.where(np.arange(99) == 42, 7, 1), label=np.ones(99, int))
    message = refused(cli, "run", "s.yaml")
    assert "s.yaml:5: quality.data: the model fails on row 42 of eval.npz" in message


def test_other_commands(cli):
    assert "No such file" in refused(cli, "run", "gone.yaml")
    assert "--rate" in refused(cli, "measure", "s.yaml", "--rate", "nan")
    assert "no study of this name" in refused(cli, "front", "s")
    assert "--store" in refused(cli, "list", "--store", "://")


def test_check_passes_a_sound_study(cli):
    plan = cli.json("check", "s.yaml")
    assert plan["status"] == "ok" and plan["knobs"]["max_batch_size"] == [1, 2, 4, 8, 16, 32]
    assert "ready to run" in cli("check", "s.yaml").stdout
    assert cli.json("list")["runs"] == []
