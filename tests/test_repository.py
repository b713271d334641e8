import os

import pytest

from autotune.errors import BadInput
from autotune.export import repository
from autotune.export.repository import opened, refuse_source
from autotune.export.swapping import swap_in
from autotune.ops.home import Home
from autotune.workflows.rollback import rollback


def install(target, text, others=()):
    def write(folder):
        folder.mkdir()
        (folder / "file").write_text(text)
        (folder / "autotune-manifest.json").write_text(
            f'{{"models": {list(others)}}}'.replace("'", '"')
        )
        if text == "half":
            raise OSError("the disk is full")

    with opened(target.parent, home_of(target).replaced) as into:
        staged = {name: into.stage(name, write) for name in (*others, target.name)}
        return swap_in(into, staged, None)[target.name]


def home_of(target):
    return Home(target.parents[1] / "home")


def text_of(folder):
    return (folder / "file").read_text()


@pytest.fixture(params=["beside", "on a mount of its own", "without atomic swaps"])
def target(request, tmp_path, monkeypatch):
    if request.param == "on a mount of its own":
        monkeypatch.setattr(repository, "_beside", lambda *_: None)
    elif request.param == "without atomic swaps":
        monkeypatch.setattr(repository, "RENAME_EXCHANGE", -1)
    return tmp_path / "models" / "m"


def test_everything_replaced_is_kept_outside_the_repository(target):
    kept = [install(target, text) for text in ("one", "two", "three")]
    assert kept[0] is None
    assert list(map(text_of, (*kept[1:], target))) == ["one", "two", "three"]
    assert list(target.parent.iterdir()) == [target]


def test_each_rollback_goes_one_export_back_with_its_members(target):
    for text in ("one", "two", "three"):
        install(target, text, ["stage"])
    for text, undone in (("two", "three"), ("one", "two")):
        assert text_of(rollback(target, home_of(target)).undone) == undone
        assert text_of(target) == text_of(target.with_name("stage")) == text
    with pytest.raises(BadInput, match="left to put back"):
        rollback(target, home_of(target))


def test_a_model_that_was_a_link_comes_back_as_one(target, tmp_path):
    install(tmp_path / "releases" / "v1", "theirs")
    target.parent.mkdir()
    target.symlink_to("../releases/v1")
    install(target, "ours")
    rollback(target, home_of(target))
    assert target.is_symlink() and text_of(target) == "theirs"


def test_a_failed_export_changes_nothing(target, tmp_path):
    install(target, "one")
    before = {path for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(OSError, match="full"):
        install(target, "half")
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == before
    assert text_of(target) == "one"


@pytest.mark.parametrize("swapped", [False, True])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_kill_at_the_swap_leaves_a_true_history(target, swapped):
    for text in ("one", "two"):
        install(target, text)
    exchange = repository._exchange
    if not (child := os.fork()):
        repository._exchange = lambda *paths: (swapped and exchange(*paths), os._exit(0))
        install(target, "three")
    os.waitpid(child, 0)
    assert text_of(target) == ("three" if swapped else "two")
    rollback(target, home_of(target))
    assert text_of(target) == ("two" if swapped else "one")
    assert list(target.parent.iterdir()) == [target]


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
