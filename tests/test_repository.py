"""Exports, undoes, rollbacks and holds, on folders that need no server."""

import errno
import itertools
import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from autotune.errors import AutotuneError, BadInput
from autotune.export import repository, swapping
from autotune.export.contents import was_exported
from autotune.export.folder import MANIFEST, Package
from autotune.export.history import History
from autotune.export.repository import opened, refuse_source
from autotune.export.swapping import swap_in
from autotune.model.files import files_under, hashes
from autotune.ops.home import Home
from autotune.records import Artifact
from autotune.report.deployment import status_facts
from autotune.serving.server import ConfigFailed
from autotune.variants.cache import variant_folder
from autotune.workflows.export import _runner_words
from autotune.workflows.rollback import RollbackOptions, hold, lift, rollback
from autotune.workflows.status import status
from tests import records

RUNS = {"one": 1, "two": 2, "three": 3, "half": 4}
MEASURED = records.trial(7).model_dump(mode="json")


def install(target, text, others=(), server=None, home=None):
    def write(folder):
        (folder / "1").mkdir(parents=True)
        (folder / "1" / "file").write_text(text)
        manifest = {"study": "s", "run": RUNS[text], "models": [*others, target.name]}
        manifest |= {"measured": MEASURED, "conditions": records.CONDITIONS.model_dump()}
        manifest |= {"exported_at": "2026-01-02T03:04:05Z", "files": hashes(files_under(folder))}
        (folder / MANIFEST).write_text(json.dumps(manifest))
        if text == "half":
            raise OSError("the disk is full")

    with opened(target.parent, (home or home_of(target)).replaced) as into:
        staged = {name: into.stage(name, write) for name in (*others, target.name)}
        return swap_in(into, staged, server)[target.name]


def home_of(target):
    return Home(target.parents[1] / "home")


def elsewhere(target):
    """The state folder of someone who has nothing but the repository."""
    return Home(target.parents[1] / "elsewhere")


def text_of(folder):
    return (folder / "1" / "file").read_text()


def folders_in(folder):
    return [path for path in folder.iterdir() if path.is_dir()]


def history_of(target):
    kept = History(target.parent, elsewhere(target).replaced).replaced(target.name)
    return [text_of(entry.path) for entry in kept]


class Refusing:
    """A server that loads nothing. It calls `meanwhile` when it is asked to."""

    address = ("127.0.0.1", 0)

    def __init__(self, meanwhile=lambda: None):
        self.meanwhile = meanwhile

    def call(self, *_):
        self.meanwhile()
        raise ConfigFailed("load", "no")


@pytest.fixture
def plain(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    return tmp_path / "models" / "m"


@pytest.fixture(params=["beside", "on a mount of its own", "without atomic swaps"])
def target(request, plain, monkeypatch):
    if request.param == "on a mount of its own":
        monkeypatch.setattr(repository, "_can_rename", lambda path, to: path.is_relative_to(to))
    elif request.param == "without atomic swaps":
        monkeypatch.setattr(repository, "RENAME_EXCHANGE", -1)
    return plain


def test_everything_replaced_is_kept_out_of_tritons_sight(target):
    kept = [install(target, text) for text in ("one", "two", "three")]
    assert kept[0] is None
    assert list(map(text_of, (*kept[1:], target))) == ["one", "two", "three"]
    assert folders_in(target.parent) == [target]
    assert list(files_under(target)) == ["1/file", MANIFEST]


def test_each_rollback_goes_one_export_back_with_its_members(target):
    for text in ("one", "two", "three"):
        install(target, text, ["stage"])
    for text, undone in (("two", "three"), ("one", "two")):
        [foretold] = status(target, elsewhere(target))
        assert (foretold.rollback.run, foretold.rollback_with) == (RUNS[text], ("stage",))
        assert text_of(rollback(target, elsewhere(target)).undone) == undone
        assert text_of(target) == text_of(target.with_name("stage")) == text
    with pytest.raises(BadInput, match="left to put back") as raised:
        rollback(target, home_of(target))
    assert "autotune export s" in raised.value.fix and "remove" not in raised.value.fix


def test_a_model_that_was_a_link_comes_back_as_one(target, tmp_path):
    install(tmp_path / "releases" / "v1", "one")
    target.parent.mkdir()
    target.symlink_to("../releases/v1")
    install(target, "two")
    assert text_of(rollback(target, home_of(target)).undone) == "two"
    assert target.is_symlink() and sorted(os.listdir(target)) == ["1", MANIFEST]  # noqa: PTH208


def test_a_failed_export_changes_nothing(target, tmp_path):
    for text in ("one", "two"):
        install(target, text)
    before = set(tmp_path.rglob("*"))
    with pytest.raises(OSError, match="full"):
        install(target, "half")
    with pytest.raises(AutotuneError, match="was undone"):
        install(target, "three", ["new"], Refusing())
    assert set(tmp_path.rglob("*")) == before and text_of(target) == "two"
    made = [was_exported("s", home_of(target).replaced, target, run, 7) for run in (1, 2, 3)]
    assert made == [True, True, False]


def test_an_undo_that_fails_says_so(plain, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EIO, "it broke")

    install(plain, "one")
    server = Refusing(lambda: monkeypatch.setattr(repository, "_exchange", refuse))
    with pytest.raises(swapping.UndoFailed, match="the new model may be live"):
        install(plain, "two", server=server)
    assert (text_of(plain), history_of(plain)) == ("two", ["one"])


def test_a_signal_in_the_middle_of_a_swap_undoes_all_of_an_export(target, monkeypatch):
    install(target, "one", ["stage"])
    exchange, calls = repository._exchange, itertools.count()

    def interrupted(*paths):
        exchange(*paths)
        if next(calls) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(repository, "_exchange", interrupted)
    with pytest.raises(KeyboardInterrupt):
        install(target, "two", ["stage"])
    assert (text_of(target), text_of(target.with_name("stage"))) == ("one", "one")


class Killed(BaseException):
    pass


@contextmanager
def killed_at(step):
    """Stop all changes to folders from that one on, as the death of the process would."""
    steps = itertools.count()

    def mortal(function):
        def call(*arguments, **keys):
            if next(steps) >= step:
                raise Killed
            return function(*arguments, **keys)

        return call

    with pytest.MonkeyPatch.context() as patch, suppress(Killed):
        for owner, name in ((os, "rename"), (os, "unlink"), (repository, "_exchange")):
            patch.setattr(owner, name, mortal(getattr(owner, name)))
        yield


@pytest.mark.parametrize("work", ["an export and its undo", "rollback"])
def test_a_kill_at_any_step_leaves_one_whole_model_and_a_true_history(target, work):
    before, seen = ["one", "two"], set()
    for step in itertools.count():
        model, ended = target.parents[1] / str(step) / "models" / "m", False
        for text in before:
            install(model, text)
        with killed_at(step):
            if work == "rollback":
                rollback(model, home_of(model))
            else:
                with suppress(AutotuneError):
                    install(model, "three", server=Refusing())
            ended = True
        if model.exists():  # as `status` sees it, before anything is tidied
            found = [*history_of(model), text_of(model)]
        else:
            assert (
                repository.RENAME_EXCHANGE == -1
                and status(model.parent, home_of(model))[0].warnings
            )
            found = None
        with opened(model.parent, home_of(model).replaced):
            tidied = [*history_of(model), text_of(model)]
        assert tidied in (before, ["one"] if work == "rollback" else [*before, "three"])
        assert folders_in(model.parent) == [model] and status(model, home_of(model))[0].edits == ()
        assert found in (tidied, None)
        assert tidied != ["one"] or status(model, home_of(model))[0].hold
        seen.add(tidied[-1])
        if ended:
            break
    assert len(seen) == 2


def test_a_history_follows_a_renamed_repository_and_not_a_copy(plain):
    for text in ("one", "two"):
        install(plain, text)
    copy = shutil.copytree(plain.parent, plain.parents[1] / "copy") / "m"
    renamed = plain.parent.rename(plain.parents[1] / "renamed") / "m"
    assert (history_of(copy), history_of(renamed)) == ([], ["one"])
    (plain.parents[1] / ".models.autotune").rename(plain.parents[1] / "unmounted")
    with pytest.raises(BadInput, match=r"kept in \S+/.models.autotune/m, which cannot be read"):
        rollback(renamed, home_of(plain))


def test_a_history_that_the_first_version_kept_in_the_state_folder(target):
    install(target, "one")
    spare = History(target.parent, home_of(target).replaced).spare / "m"
    spare.mkdir(parents=True)
    target.rename(spare / "20260101T000000.000000Z")
    install(target, "two")
    install(target, "three")  # which notes in the repository where that history is
    for text in ("two", "one"):
        rollback(target, elsewhere(target))
        assert text_of(target) == text
    assert history_of(target) == [] and folders_in(target.parent) == [target]


def test_a_rollback_holds_until_it_is_lifted(plain):
    for text in ("one", "two", "three"):
        install(plain, text)
    assert rollback(plain, home_of(plain), RollbackOptions(hold=False)).hold is None
    held = rollback(plain, home_of(plain)).hold
    assert held.reason == "rollback of run 2, trial 7" and hold(plain, None) == held
    install(plain, "three")
    assert hold(plain, "ticket 5").reason == "ticket 5"
    assert "(ticket 5)" in status_facts(status(plain.parent, home_of(plain))[0])["hold"]
    assert (lift(plain).reason, lift(plain)) == ("ticket 5", None)


@pytest.mark.parametrize(
    ("path", "words"),
    [("models", "is a repository"), ("models/mm", "did you mean 'm'"), ("no/m", "no such repos")],
)
def test_a_path_that_is_no_model(plain, tmp_path, path, words):
    install(plain, "one")
    for command in (lift, lambda p: hold(p, None), lambda p: rollback(p, home_of(plain))):
        with pytest.raises(BadInput, match=words):
            command(tmp_path / path)


def test_status_names_edits_canaries_and_other_peoples_models(plain):
    for text in ("one", "two"):
        install(plain, text, ["stage"])
    install(plain.with_name("stage"), "three")
    install(plain.with_name("new"), "three")
    (plain / "1" / "file").write_text("edited")
    (plain / "notes").touch()
    (plain.with_name("theirs") / "1").mkdir(parents=True)
    (plain.with_name("theirs") / MANIFEST).write_text('{"models": 3}')
    ours, new, _, theirs = status(plain.parent, home_of(plain))
    facts = status_facts(ours)
    assert facts["deployed"].startswith("study s, run 2, trial 7: onnxruntime fp32")
    assert facts["measured"] == "100 requests/s at p99 <= 50 ms" and "a CPU" in facts["hardware"]
    assert facts["edited"] == "1/file was changed\nnotes was added"
    assert facts["rollback"].startswith("would restore study s, run 1,")
    assert ours.warnings[0].startswith("stage, which was exported with it, is now study s, run 3")
    assert (ours.deployed.canary_of, new.deployed.canary_of) == (None, "m")
    assert status_facts(theirs) == {
        "deployed": "a model that autotune did not export",
        "edited": f"{MANIFEST} is damaged",
        "rollback": "nothing to restore",
    }


@pytest.mark.parametrize(
    ("knobs", "is_advised"),
    [
        ({}, True),
        ({"pad_batches": True}, False),
        ({"backend": "openvino"}, True),
        ({"backend": "openvino", "precision": "fp16"}, False),
    ],
)
def test_native_is_advised_only_where_it_would_not_be_refused(tmp_path, knobs, is_advised):
    (variant_folder(tmp_path, "key") / "1").mkdir(parents=True)
    artifact = Artifact.model_construct(variant_key="key", config_pbtxt="", members={})
    trial = records.trial(1, runtime="runner", **knobs).model_copy(update={"artifact": artifact})
    [words] = _runner_words(Package(records.run(), trial, tmp_path))
    assert ("--native" in words) == is_advised


def test_a_full_disks_message_names_the_file(tmp_path):
    (full := tmp_path / "full").symlink_to("/dev/full")
    (small := tmp_path / "small").write_text("x")
    for write in (lambda: full.write_text("x" * 10**5), lambda: shutil.copyfile(small, full)):
        with pytest.raises(OSError, match="No space") as raised:
            write()
        assert AutotuneError.of(raised.value).place == str(full)
    assert Path(AutotuneError.of(OSError(errno.ENOSPC, "full")).place).is_dir()


def on_small_mounts(top):
    """Undo and roll back with no block free. This runs in a mount namespace of its own."""

    def mount(*arguments):
        subprocess.run(["mount", *map(str, arguments)], check=True)

    def fill(folder):
        with pytest.raises(OSError, match="No space"), (folder / "ballast").open("ab") as ballast:
            ballast.write(bytes(2**21))

    for disk, model in ((top / "a", top / "a/models/m"), (top / "b/models", top / "b/models/m")):
        disk.mkdir(parents=True)
        mount("-t", "tmpfs", "-o", "size=1m", "none", disk)
        for text in ("one", "two"):
            install(model, text)
        with pytest.raises(AutotuneError, match="was undone"):
            install(model, "three", server=Refusing(lambda disk=disk: fill(disk)))
        assert text_of(model) == "two"
        fill(disk)
        mount("-o", "remount,ro", disk)
        assert status(model, elsewhere(model))[0].rollback.run == 1
        with pytest.raises(AutotuneError, match="read-only here"):
            rollback(model, elsewhere(model))
        mount("-o", "remount,rw", disk)
        assert rollback(model, elsewhere(model)).hold and text_of(model) == "one"
        assert folders_in(model.parent) == [model]

    # As a container sees a repository that was written on its host.
    host, container = top / "c/models/m", top / "d/models/m"
    for text in ("one", "two"):
        install(host, text)
    container.parent.mkdir(parents=True)
    mount("--bind", host.parent, container.parent)
    install(container, "three")
    for model, text in ((host, "two"), (container, "one")):
        rollback(model, elsewhere(model))
        assert text_of(model) == text
    assert history_of(host) == []


@pytest.mark.slow
def test_no_free_space_is_needed_and_mounts_hide_no_history(tmp_path):
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("this machine gives no mount namespace")
    code = f"from {__name__} import *; on_small_mounts(Path(sys.argv[1]))"
    command = ["unshare", "-rm", sys.executable, "-c", code, tmp_path]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True)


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
