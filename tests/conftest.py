import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
for name in ("AUTOTUNE_HOME", "AUTOTUNE_STORE"):
    os.environ.pop(name, None)

# Only the tests marked gpu may see one.
VISIBLE_GPUS, os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES"), ""

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


class Cli:
    """The real command, in a folder of its own."""

    def __init__(self, folder):
        self.folder = folder

    def command(self, *arguments):
        return [sys.executable, "-m", "autotune", *map(str, arguments)]

    def __call__(self, *arguments, code=0):
        done = subprocess.run(
            self.command(*arguments), cwd=self.folder, capture_output=True, text=True, timeout=900
        )
        assert done.returncode == code, done.stderr
        assert 'File "' not in done.stderr, done.stderr  # no traceback
        return done

    def json(self, *arguments, code=0):
        return json.loads(self(*arguments, "--json", code=code).stdout)


@pytest.fixture
def cli(tmp_path):
    return Cli(tmp_path)
