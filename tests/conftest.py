import atexit
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from tests.forked import run_forked
from tests.postgres import running_postgres

os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # or each new process spins up threads as it imports numpy
for name in ("AUTOTUNE_HOME", "AUTOTUNE_STORE", "AUTOTUNE_WEBHOOK"):
    os.environ.pop(name, None)
# No verdict rests on speed, so each process of the tests may take the CPU for its own.
os.environ["AUTOTUNE_LOCKS"] = tempfile.mkdtemp(prefix="locks-")
atexit.register(shutil.rmtree, os.environ["AUTOTUNE_LOCKS"], ignore_errors=True)

# Only the tests marked gpu may see one.
VISIBLE_GPUS, os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES"), ""

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


# The files that take longest begin first, so that none is left running alone at the end.
LONGEST = ["tuning", "llm", "serving", "fleet", "report", "install", "survival", "nightly", "kinds"]
LONGEST += ["checkpoints", "pipelines", "traffic", "proof", "served", "levers", "bundle", "attach"]
LONGEST += [
    "launch",
    "structure",
    "scoring",
    "virtual_runs",
    "verdicts",
    "released",
    "gpu_benchmark",
]


def pytest_collection_modifyitems(items):
    order = {f"test_{name}": place for place, name in enumerate(LONGEST)}
    items.sort(key=lambda item: order.get(item.path.stem, len(order)))


class Cli:
    """The real command, in a folder of its own."""

    def __init__(self, folder):
        self.folder = folder

    def command(self, *arguments):
        return [sys.executable, "-m", "autotune", *map(str, arguments)]

    def run(self, *arguments):
        return run_forked(list(map(str, arguments)), self.folder, timeout_s=900)

    def __call__(self, *arguments, code=0):
        done = self.run(*arguments)
        assert done.returncode == code, done.stderr
        assert 'File "' not in done.stderr, done.stderr  # no traceback
        return done

    def json(self, *arguments, code=0):
        return json.loads(self(*arguments, "--json", code=code).stdout)


@pytest.fixture(scope="module")
def postgres():
    with running_postgres() as server:
        yield server


@pytest.fixture
def cli(tmp_path):
    return Cli(tmp_path)
