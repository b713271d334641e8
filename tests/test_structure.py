"""Each backend and kind of model is known in one place, so that adding one changes no other."""

import ast
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from autotune.model import pbtxt
from autotune.records.backends import BACKENDS
from autotune.study.presets import presets
from tests.conftest import Cli
from tests.models import classifier, classifier_data, write_study

ROOT = Path(__file__).parents[1]
LLM_SERVERS = {name for name, path in presets().items() if "servers:" in path.read_text()}
# study/presets.py tells an LLM's study from its text, before any model is opened.
LLM_FILES = ("kinds/llm/", "study/presets.py")
# For each word, the only places that may branch on it.
NAMES = {
    **{name: (f"variants/backends/{name}.py", "records/backends.py") for name in BACKENDS},
    **dict.fromkeys(LLM_SERVERS, LLM_FILES),
}
# The runner has each backend's loader, and TensorRT is also one of ONNX Runtime's providers.
NAMES |= {name: (*NAMES[name], "variants/runner.py") for name in BACKENDS}
NAMES["tensorrt"] += ("variants/backends/onnxruntime.py",)
NAMES["python"] += ("kinds/llm/space.py",)  # as the name of a program
MARKS = {
    "continuous_batching": (*LLM_FILES, "records/config.py"),  # a stored config words itself
    "Llm": ("kinds/llm/", "kinds/__init__.py"),
    "LanguageModel": ("kinds/llm/",),
    "VLLM_BACKEND": ("kinds/llm/",),
    "Pipeline": ("kinds/pipeline.py", "kinds/__init__.py"),
    "TensorModel": ("kinds/tensor.py", "kinds/pipeline.py", "kinds/served.py", "kinds/__init__.py"),
    "Served": ("kinds/served.py", "kinds/__init__.py"),
}


def deciding_parts(node):
    """The parts of a node that it compares with, matches or looks up by."""
    match node:
        case ast.Compare():
            return [node.left, *node.comparators]
        case ast.MatchValue():
            return [node.value]
        case ast.Subscript():
            return [node.slice]
        case ast.Set():
            return node.elts
        case ast.Dict() if sum(getattr(key, "value", None) in list(NAMES) for key in node.keys) > 1:
            return list(filter(None, node.keys))
        case ast.Call(func=ast.Attribute(attr="get" | "startswith" | "endswith")):
            return node.args[:1]
        case ast.Call(func=ast.Name(id="backend_named" | "backend_row")):
            return node.args
    return []


def misplaced(place, code):
    for node in ast.walk(ast.parse(code)):
        parts = (inner for part in deciding_parts(node) for inner in getattr(part, "elts", [part]))
        words = [(part.value, NAMES) for part in parts if isinstance(part, ast.Constant)]
        words.append((getattr(node, "attr", None) or getattr(node, "id", None), MARKS))
        for word, homes in words:
            if word in homes and not place.startswith(homes[word]):
                yield f"{place}:{node.lineno}: {word}"


def test_no_name_is_branched_on_outside_its_own_files():
    package = ROOT / "autotune"
    files = {str(path.relative_to(package)): path.read_text() for path in package.rglob("*.py")}
    assert [found for place, code in files.items() for found in misplaced(place, code)] == []


@pytest.mark.parametrize(
    "code",
    [
        'config.backend == "tensorrt"',
        'model.backend not in ("python", "x")',
        '{"openvino": 1, "pytorch": 2}[backend]',
        'match backend:\n case "ensemble": pass',
        'backend.startswith("vllm")',
        "1 if config.continuous_batching else 3",
        "isinstance(job, Llm)",
    ],
)
def test_that_check_can_fail(code):
    assert list(misplaced("measure/trial.py", code))


class WithToys(Cli):
    def run(self, *arguments):
        command = [sys.executable, "-m", "tests.toys", *map(str, arguments)]
        return subprocess.run(command, cwd=self.folder, capture_output=True, text=True)


@pytest.mark.slow
def test_toys_go_through_a_run_its_report_and_an_export(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    classifier(tmp_path / "m.onnx")
    classifier_data(tmp_path / "eval.npz", rows=100)
    write_study(
        tmp_path / "s.yaml",
        model="m.onnx",
        target={"p50_ms": 200},
        quality={"data": "eval.npz", "labels": "label"},
        search_space={"backend": "abacus", "nap_ms": 40, "instance_count": 1},
        objectives=["throughput", "setup"],
        budget={"minutes": 0.05, "trials": 2},
    )
    cli = WithToys(tmp_path)
    assert cli.json("run", "s.yaml")["objectives"] == ["throughput", "setup"]
    journal = cli.json("trials", "s")
    baseline, toy = journal["trials"]
    assert (toy["config"]["backend"], toy["config"]["fields"]) == ("abacus", {"nap_ms": "40"})
    assert toy["idle_latency_ms"] >= 40 and toy["quality"]["score"] == baseline["quality"]["score"]
    assert toy["calibrated_limit_rps"] is None  # its backend is not simulated
    page = (tmp_path / ".autotune" / "reports" / "s.html").read_text()
    assert "abacus fp32, batch 4, 1 instance" in page and "nap_ms 40" in page

    assert "it is a toy" in cli.json("export", "s", "models", "--trial", 1)["warnings"]
    folder = tmp_path / "models" / "m"
    assert pbtxt.read(folder / "config.pbtxt").parameters["nap_ms"].string_value == "40"
    assert "1/beads.npz" in json.loads((folder / "autotune-manifest.json").read_text())["files"]
    assert (
        "nap_ms: unknown key"
        in Cli(tmp_path)(
            "check",
            "s.yaml",
            "--set",
            "search_space={nap_ms: 1}",
            "--set",
            "objectives=memory",
            code=2,
        ).stderr
    )
