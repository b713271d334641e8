import pytest

from autotune.errors import BadInput
from autotune.export import repository
from autotune.export.repository import install, refuse_source


def writer(text):
    def write(folder):
        folder.mkdir()
        (folder / "file").write_text(text)
        if text == "half":
            raise OSError("the disk is full")

    return write


@pytest.fixture(params=["beside", "on a mount of its own", "without atomic swaps"])
def target(request, tmp_path, monkeypatch):
    if request.param == "on a mount of its own":
        monkeypatch.setattr(repository, "_beside", lambda *_: None)
    elif request.param == "without atomic swaps":
        monkeypatch.setattr(repository, "RENAME_EXCHANGE", -1)
    return tmp_path / "models" / "m"


def test_everything_replaced_is_kept_outside_the_repository(target, tmp_path):
    kept = [install(target, writer(text), tmp_path / "spare") for text in ("one", "two", "three")]
    assert kept[0] is None
    assert [(folder / "file").read_text() for folder in (*kept[1:], target)] == [
        "one",
        "two",
        "three",
    ]
    assert list(target.parent.iterdir()) == [target]


def test_a_failed_export_changes_nothing(target, tmp_path):
    install(target, writer("one"), tmp_path / "spare")
    before = set(tmp_path.rglob("*"))
    with pytest.raises(OSError, match="full"):
        install(target, writer("half"), tmp_path / "spare")
    assert set(tmp_path.rglob("*")) == before
    assert (target / "file").read_text() == "one"


def test_never_onto_the_source(tmp_path):
    source = tmp_path / "models" / "m"
    source.mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "models")
    refuse_source(tmp_path / "models" / "other", source)
    for target, model in (
        (source, source),
        (tmp_path / "link" / "m", source),
        (source / "nested" / "m", source),
        (source, source / "1" / "model.onnx"),
    ):
        with pytest.raises(BadInput, match="the study's own model"):
            refuse_source(target, model)
