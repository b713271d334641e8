"""Runs autotune's real `main` in a process of its own, without paying for its imports each time.

Each command is forked from one process that has imported them. Tests of signals, of the installed
package and of the bundle start a new interpreter instead.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

COMMANDS = ("check", "init", "measure", "nightly", "prune", "rollback")
LIBRARIES = ("alembic.command", "onnx", "optuna.storages._rdb.storage", "pandas", "sklearn.metrics")
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [__name__, "autotune.cli.commands", *(f"autotune.workflows.{c}" for c in COMMANDS), *LIBRARIES]
)


def _main(arguments, folder, environment, outputs):
    from autotune.cli import main

    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    for number, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
    sys.argv = ["autotune", *arguments]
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
