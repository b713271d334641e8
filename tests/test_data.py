import numpy as np
import pytest

from autotune.data.generated import generate_rows
from autotune.data.kept import Kept
from autotune.data.reading import read_rows
from autotune.data.sets import read_sets
from autotune.errors import BadInput
from autotune.model.signature import Tensor
from autotune.study.reader import read_study
from tests.models import write_study

IDS = Tensor("ids", "INT32", (1, 3))
ROWS = np.arange(3000).reshape(1000, 3)


def read(tmp_path, tensor=IDS, labels=None, **arrays):
    np.savez(tmp_path / "d.npz", **arrays)
    return read_rows(
        tmp_path / "d.npz", [tensor], "quality.data", Kept(labels and (labels, "quality.labels"))
    )


@pytest.mark.parametrize("array", [ROWS, ROWS[:, None], ROWS.astype(float), ROWS.astype(">i8")])
def test_rows_take_the_models_shape_and_type(tmp_path, array):
    request = read(tmp_path, ids=array).request(1)["ids"]
    assert (request.dtype, request.tolist()) == (np.int32, [[3, 4, 5]])


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"input_ids": ROWS}, "nothing for the model's input 'ids'.*\n.*input_ids"),
        ({"ids": ROWS[:, :2]}, r"shape \[2\], and the model takes \[3\]\n.*\(rows, 3\)"),
        ({"ids": ROWS + 0.5}, "row 0, 'ids': it holds 0.5"),
        ({"ids": ROWS * 2**29}, "row 1, 'ids': it holds 2147483648"),
        ({"ids": ROWS.astype(str)}, "holds text"),
        ({"ids": ROWS.astype(object)}, "Python objects"),
        ({"ids": ROWS[:0]}, "'ids' has 0"),
        ({"ids": ROWS, "y": ROWS[:5], "labels": "y"}, "'ids' has 1000, 'y' has 5"),
        ({"ids": ROWS, "label": ROWS, "labels": "lable"}, "quality.labels.*\n.*mean 'label'"),
    ],
)
def test_data_that_does_not_fit(tmp_path, arrays, words):
    with pytest.raises(BadInput, match=words):
        read(tmp_path, **arrays)


def test_a_damaged_archive(tmp_path):
    read(tmp_path, ids=ROWS)
    whole = (tmp_path / "d.npz").read_bytes()
    for damaged in (b"", whole[:500], whole[:500] + b"\xff" * 9 + whole[509:]):
        (tmp_path / "d.npz").write_bytes(damaged)
        with pytest.raises(BadInput, match=r"d\.npz"):
            read_rows(tmp_path / "d.npz", [IDS], "quality.data")


def sets(tmp_path, **keys):
    np.savez(tmp_path / "eval.npz", ids=ROWS, y=ROWS[:, 0])
    quality = {"data": "eval.npz", "labels": "y"}
    path = write_study(
        tmp_path / "s.yaml", model="m", target={"p99_ms": 1}, quality=quality, **keys
    )
    return read_sets(read_study(path), (IDS,))


def test_rows_are_shuffled_by_the_seed_with_their_labels(tmp_path):
    first, again, other = (sets(tmp_path, seed=seed).evaluation for seed in (1, 1, 2))
    assert first.hash == again.hash != other.hash
    assert [first.request(row)["ids"][0, 0] for row in range(1000)] == list(first.labels)
    assert first.place(0) == f"row {first.labels[0] // 3} of eval.npz"


def test_calibration_rows_never_score(tmp_path):
    held_out = sets(tmp_path).with_calibration()
    assert (len(held_out.calibration), len(held_out.evaluation)) == (128, 872)
    assert not set(held_out.calibration.keys()) & set(held_out.evaluation.keys())

    np.savez(tmp_path / "train.npz", ids=np.concatenate([ROWS, -ROWS[1:11]]))
    given = sets(tmp_path, calibration={"data": "train.npz"})
    assert (len(given.calibration), len(given.evaluation)) == (10, 1000)
    with pytest.raises(BadInput, match="also an evaluation row"):
        sets(tmp_path, calibration={"data": "eval.npz"})


def test_generated_rows_are_valid():
    rows = generate_rows([Tensor("ids", "INT64", (1, -1)), Tensor("mask", "INT64", (1, -1))], 0)
    assert set(rows.request(0)["ids"].flat) == {0, 1}
    assert rows.request(0)["mask"].all()
