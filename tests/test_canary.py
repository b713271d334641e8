"""A canary is compared with the incumbent, then promoted or removed."""

import json
import shutil

import numpy as np
import pytest

from autotune.errors import BadInput
from autotune.export import holds
from autotune.export.folder import MANIFEST, read_manifest
from autotune.model import pbtxt
from autotune.model.files import files_under, hashes
from autotune.ops.home import Home
from autotune.ops.verifying.rivals import agreement, check_interface, paired_ratio
from autotune.workflows.canary import promote, remove
from autotune.workflows.rollback import rollback
from tests.conftest import Cli
from tests.exports import exported, kept_project, outcomes, replace_in
from tests.servers import eventually, running_triton


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return kept_project(tmp_path_factory.mktemp("project"))


@pytest.fixture
def canary(project, tmp_path):
    """An ensemble's canary, beside the export of its baseline."""
    exported(project, "pipe", tmp_path / "repo", trial=0)
    return exported(project, "pipe", tmp_path / "repo", "next", trial=1)


@pytest.fixture
def home(tmp_path):
    """A state folder with no store."""
    return Home(tmp_path / "state")


def models_in(repository):
    return {p.name: hashes(files_under(p)) for p in repository.iterdir() if p.is_dir()}


def test_a_promotion_writes_what_an_export_would_and_one_rollback_undoes_it(
    canary, project, home, tmp_path
):
    live, before = canary.with_name("pipe"), models_in(canary.parent)
    assert promote(canary, home).folders == [live.with_name("m"), live]
    direct = exported(project, "pipe", tmp_path / "direct", trial=1)
    for name in ("m", "pipe"):
        ours, theirs = read_manifest(live.with_name(name)), read_manifest(direct.with_name(name))
        assert ours.pop("promoted_from").startswith("next")
        assert ours | {"exported_at": ""} == theirs | {"exported_at": ""}
        assert ours["files"].items() < hashes(files_under(live.with_name(name))).items()
    assert not promote(canary, home).changed
    rollback(live, home)
    assert models_in(canary.parent) == before
    with pytest.raises(BadInput, match=r"not promoted(.|\n)*--lift"):
        promote(canary, home)
    holds.lift(live)
    assert promote(canary, Home(project / ".autotune")).changed
    with Home(project / ".autotune").store() as store:
        assert store.last_export("pipe") == live


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda repo: (repo / "next_m/1/model.py").write_text(""), "model.py has changed"),
        (lambda repo: shutil.rmtree(repo / "next_m"), "there is no"),
        (lambda repo: holds.place(repo / "m", "a step is held"), "a step is held"),
        (
            lambda repo: replace_in(repo / "next" / MANIFEST, "/project/models", str(repo)),
            "the study's own model",
        ),
    ],
)
def test_a_promotion_that_is_refused_changes_nothing(canary, home, spoil, words):
    spoil(canary.parent)
    before = models_in(canary.parent)
    with pytest.raises(BadInput, match=words):
        promote(canary, home)
    assert models_in(canary.parent) == before


def test_only_a_canary_is_removed_and_with_it_its_other_models(canary, home):
    before = models_in(canary.parent)
    for name, words in {
        "pipe": "not a canary",
        "next_m": "a part of next",
        "no": "no such",
    }.items():
        with pytest.raises(BadInput, match=words):
            remove(canary.with_name(name), home)
    with pytest.raises(BadInput, match="--remove"):
        rollback(canary, home)
    shutil.rmtree(canary)  # as someone might by hand
    assert remove(canary, home) == [canary.with_name("next_m")]
    assert models_in(canary.parent) == {name: before[name] for name in ("pipe", "m")}


@pytest.mark.parametrize(
    ("canary", "words"),
    [
        ('input { name: "x" dims: -1 } output [{ name: "y" }, { name: "z" }]', None),
        ('input { name: "x" dims: 4 }', "it has no output 'y'"),
        ('input { name: "x" dims: 5 } output { name: "y" }', "has the shape [5], not [4]"),
        ('input { name: "x" dims: 4 data_type: TYPE_FP16 } output { name: "y" }', "another type"),
        (
            'input [{ name: "x" dims: 4 }, { name: "w" }] output { name: "y" }',
            "needs the input 'w'",
        ),
    ],
)
def test_a_canary_must_take_the_incumbents_requests(canary, words):
    incumbent = pbtxt.parse('input { name: "x" dims: 4 } output { name: "y" }')
    found = check_interface(pbtxt.parse(canary), incumbent)
    assert found.outcome == ("differs" if words else "ok") and (words or "") in found.words


def test_answers_and_times_are_compared_in_pairs(tmp_path):
    (tmp_path / "autotune-client").mkdir()
    (tmp_path / "autotune-client/preprocess.json").write_text('{"classes": {"output": "y"}}')
    theirs = [{"y": np.array([[3.0, 4.0]])}] * 3
    ours = [{"y": np.array([row])} for row in ([3.0, 4.1], [3.0, 5.0], [6.0, 4.0])]
    found = agreement(ours, theirs, tmp_path)
    assert (found.alike, found.same_class, found.largest_difference) == (1, 2, 0.6)
    assert paired_ratio([(2, 1), (20, 10), (200, 100)]) == (2, (2, 2))  # drift cancels
    ratio, (low, high) = paired_ratio([(2, 1), (1, 2), (1, 1)])
    assert low < ratio == 1 < high


@pytest.mark.slow
def test_a_canary_on_a_live_server(canary, tmp_path):
    cli, explicit = Cli(tmp_path), ("--model-control-mode=explicit", "--load-model=*")
    assert "one of three" in cli("canary", canary, code=2).stderr
    with running_triton(canary.parent, *explicit) as triton:
        lenient = "--url", triton.url, "--max-slowdown", "inf"
        done = cli.run("canary", canary, *lenient, "--rate", 20, "--seconds", 0.3, "--json")
        done = json.loads(done.stdout)
        sound = ("files", "served", "config", "answers", "interface")
        assert outcomes(done).items() >= dict.fromkeys(sound, "ok").items()
        assert (done["agreement"]["alike"], done["agreement"]["examples"]) == (8, 8)
        for role, trial in {"canary": 1, "incumbent": 0}.items():
            side = done[role]
            assert (side["trial"], side["requests"], side["probe"]["requests"]) == (trial, 0, 6)
            assert side["lone_ms"] >= 10
        assert done["lone_interval"][0] <= done["lone_ratio"] <= done["lone_interval"][1]

        promoted = cli("canary", canary, "--promote", "--reload", triton.url)
        assert "To undo this: autotune rollback" in promoted.stdout
        assert triton.http.json("/v2/models/m/config")["max_batch_size"] == 2
        removed = cli.json("canary", canary, "--remove", "--reload", triton.url)["removed"]
        assert removed == [str(canary), f"{canary}_m"]
        eventually(lambda: sorted(triton.loaded()) == ["m", "pipe"])
        assert models_in(canary.parent).keys() == {"m", "pipe"}
