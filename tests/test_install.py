"""The built package, away from the checkout."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).resolve().parent.parent


def test_the_demo_runs_from_a_wheel(tmp_path):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
    subprocess.run([*pip, "--target", tmp_path / "site", ROOT], check=True)
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    where = "from autotune.study.presets import presets; print(presets()['cpu'])"
    assert (
        str(tmp_path) in subprocess.check_output([sys.executable, "-c", where], **options).decode()
    )

    brief = "budget={trials: 1, minutes: 0.05, soak_seconds: 0}"
    keys = [brief, "target.p99_ms=300", "search_space.precision=fp32"]
    flags = [*(f"--set={key}" for key in (*keys, "search_space.backend=onnxruntime")), "--json"]
    command = [sys.executable, "-m", "autotune", "demo", *flags]
    result = json.loads(subprocess.check_output(command, **options))
    assert result["baseline"]["quality"]["score"] > 0.97
    assert result["front"] and result["stopped_by"] == "trials" and result["untried"]
