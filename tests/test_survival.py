"""A run outlasts signals, a crash and a full disk, and keeps other runs off its device."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from autotune.errors import AutotuneError
from autotune.hardware.locks import holding
from autotune.workflows.tune import _new_run
from tests.models import known_data, known_model, write_study
from tests.servers import QUALITY, eventually, job_for, nothing_left, on_log, orphaned_memory

slow = pytest.mark.slow
TARGET = {"p50_ms": 100}


@slow
def test_a_run_carries_on_after_each_signal_and_past_a_crash(cli, tmp_path):
    known_model(tmp_path / "m", base_ms=30, die_at=3)
    space = {"max_batch_size": [2, 4]}
    write_study(tmp_path / "s.yaml", model="m", target=TARGET, search_space=space)
    stops = [
        ("best so far", signal.SIGKILL, -9),
        ("trial 1", signal.SIGTERM, 143),
        ("taking over", signal.SIGINT, 130),
    ]
    before, regions = None, orphaned_memory()
    for words, number, code in stops:
        command = cli.command("run", "s.yaml")
        with subprocess.Popen(
            command,
            cwd=tmp_path,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(
                signal.SIGINT, signal.SIG_DFL
            ),  # also in a background job
        ) as run:
            assert any(words in line for line in run.stderr)
            run.send_signal(number)
            assert run.wait() == code
        journal = cli.json("trials", "s", "--run", 1)
        assert journal["status"] == "interrupted"
        before = before or journal["trials"][0]
    eventually(lambda: orphaned_memory() <= regions)
    result = cli.json("run", "s.yaml", "--set", "budget.trials=2")
    trials = cli.json("trials", "s")["trials"]
    assert result["run"] == 1 and trials[1]["failure"] == "crash"
    assert trials[0]["probes"][: len(before["probes"])] == before["probes"]


@slow
def test_a_full_disk_is_no_fault_of_a_config(tmp_path):
    """On a real file system of 2 MB, which fills up as the run goes on."""
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("this machine gives no mount namespace")
    known_model(tmp_path / "m", base_ms=20)
    budget = {"minutes": 0.02, "trials": 1}
    write_study(tmp_path / "s.yaml", model="m", target=TARGET, budget=budget)
    script = """
        mkdir .autotune; mount -t tmpfs -o size=2m none .autotune
        head -c 3M /dev/zero > .autotune/ballast; "$0" -m autotune run s.yaml; echo "exit $?"
        truncate -s 1M .autotune/ballast
        "$0" -m autotune run s.yaml 2>&1 > result | while read -r line; do case "$line" in
            *measuring*) head -c 3M /dev/zero >> .autotune/ballast;;
            *"the store failed"*) echo "$line"; rm .autotune/ballast;;
        esac; done
        cat result
    """
    command = ["unshare", "-rm", "sh", "-c", script, sys.executable]
    with nothing_left():
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert "Traceback" not in done.stderr and "exit 0" not in done.stdout
    assert "disk is full" in done.stdout and "s, run 1: throughput" in done.stdout


def test_a_second_command_says_who_holds_the_device_or_waits():
    refused = pytest.raises(AutotuneError, match=f"process {os.getpid()}.*'first'")
    with holding("GPU-1", "first"), holding("GPU-2", "other"), refused:
        holding("GPU-1", "second").__enter__()
    holder = holding("GPU-1", "first")
    holder.__enter__()
    with on_log(lambda: holder.__exit__(None, None, None)), holding("GPU-1", "second", 60):
        assert "'second'" in Path(os.environ["AUTOTUNE_LOCKS"], "GPU-1").read_text()


def test_what_begins_a_new_run(tmp_path, monkeypatch):
    def fingerprint(folder, **keys):
        return _new_run(job_for(folder, **{"quality": QUALITY} | keys), None).fingerprint

    known_model(tmp_path / "here" / "m")
    first = fingerprint(tmp_path / "here")
    there = shutil.copytree(tmp_path / "here", tmp_path / "there")
    assert fingerprint(there, budget={"minutes": 99}) == first
    others = [fingerprint(there, target={"p99_ms": 7})]
    known_data(there / "eval.npz", rows=399)
    others.append(fingerprint(there))
    (there / "m" / "1" / "weights").touch()
    others.append(fingerprint(there))
    monkeypatch.setattr("autotune.hardware.host.usable_cores", lambda: 77)
    assert len({first, *others, fingerprint(there)}) == 5
