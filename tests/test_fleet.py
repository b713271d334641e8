"""Several workers on one run, through a real PostgreSQL and a real Ray cluster."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from autotune.kinds import prepare
from autotune.ops import shipping
from tests.models import known_data, known_model, write_study
from tests.python_models import ensemble
from tests.servers import QUALITY, study_in


@pytest.mark.slow
def test_a_run_on_ray_outlives_a_worker(cli, tmp_path, postgres):
    isolated = ["unshare", "-rn" if os.geteuid() else "-n"]
    if subprocess.run([*isolated, "true"], capture_output=True).returncode:
        pytest.skip("this machine gives no network namespace, and Ray must reach only loopback")
    known_model(tmp_path / "m", base_ms=20)
    known_data(tmp_path / "eval.npz", rows=20)
    write_study(
        tmp_path / "s.yaml",
        model="m",
        target={"p50_ms": 100},
        quality=QUALITY,
        search_space={"max_batch_size": 2},
        objectives=["throughput"],
        budget={"trials": 2, "minutes": 0.1},
    )
    url = postgres.new_database()
    command = [*isolated, sys.executable, "-m", "tests.ray_cluster", tmp_path, url]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stderr
    assert "starting 2 worker(s)" in done.stderr and "a worker failed" in done.stderr
    result, (number, pid) = json.loads(done.stdout), (tmp_path / "killed").read_text().split()
    trials = cli.json("trials", "s", "--store", url)["trials"]
    assert (result["status"], len(trials)) == ("finished", 2)
    assert trials[int(number)]["limit_rps"] and not trials[int(number)]["worker"].endswith(
        f":{pid}"
    )
    cli("export", "s", "models", "--store", url)  # from the files that came back
    assert "own model" in cli("export", "s", ".", "--store", url, code=2).stderr


def test_a_shipped_study_needs_nothing_of_its_first_machine(tmp_path):
    first = tmp_path / "first"
    known_model(first / "models" / "stage")
    ensemble(first / "models" / "m", "stage")
    (first / "studies").mkdir()
    (first / "metric.py").write_text("def f(outputs, labels): return 1")
    quality = QUALITY | {"metric": f"{first}/metric.py:f"}
    file = study_in(first / "studies", "../models/m", quality=quality)
    job, packed = prepare(file), shipping.pack(shipping.study_files(file))
    before = job.hash, job.data.evaluation.hash
    shutil.rmtree(first)
    shipping.unpack(packed, tmp_path / "second")
    after = prepare(shipping.relocated(file, tmp_path / "second" / "root"))
    assert (after.hash, after.data.evaluation.hash) == before


def test_ray_needs_a_shared_store(cli, tmp_path):
    write_study(tmp_path / "s.yaml", model="m", target={"p99_ms": 9})
    assert "postgresql://" in cli("run", "s.yaml", "--ray", "127.0.0.1:1", code=2).stderr
