"""Runs autotune's real `main` in a process of its own, without paying for its imports each time.

Each command is forked from one process that has imported them. Tests of signals, of the installed
package and of the bundle start a new interpreter instead. A forked command also makes briefer
probes: what their true lengths decide is tested on the virtual bench.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

from autotune.cli import main
from autotune.records import MEASURE

COMMANDS = ("check", "init", "measure", "nightly", "prune", "rollback")
LIBRARIES = ("alembic.command", "onnx", "optuna.storages._rdb.storage", "pandas", "sklearn.metrics")
BRIEF_PROBES = {
    "brief_span": (0.3, 4),
    "search_span": (0.5, 6),
    "confirm_span": (0.7, 10),
    "speed_reading_s": 0.05,
    "extended_probe_s": 4,
    "recovery_bursts": 4,
    "most_spanning_requests": 1000,
    "simulated_requests": 5000,
}
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [__name__, "autotune.cli.commands", *(f"autotune.workflows.{c}" for c in COMMANDS), *LIBRARIES]
)


def brief_probes():
    return mock.patch.dict(vars(MEASURE), BRIEF_PROBES)


def _main(arguments, folder, environment, outputs):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    for number, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
    sys.argv = ["__main__.py", *arguments]
    with brief_probes():
        main()


def run_forked(arguments, folder, timeout_s):
    with tempfile.TemporaryDirectory() as scratch:
        outputs = [Path(scratch, name) for name in ("stdout", "stderr")]
        process = CONTEXT.Process(target=_main, args=(arguments, folder, dict(os.environ), outputs))
        process.start()
        process.join(timeout_s)
        process.kill()
        process.join()
        texts = (path.read_text() for path in outputs)
        return subprocess.CompletedProcess(arguments, process.exitcode, *texts)


def is_the_forker(process):
    """Whether a process is the one that commands are forked from, or its resource tracker."""
    return process.ppid() == os.getpid() and "from multiprocessing." in " ".join(process.cmdline())
