"""Names all that a host lacks to run a bundle: `host_check.py BUNDLE [PACKAGE...]`.

The packages are those that one command needs beyond autotune's own. This file runs before every
command, on any Python from 3.8, so it imports little.
"""

from __future__ import annotations

import importlib.metadata
import json
import platform
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from autotune.errors import BadInput, installed
from autotune.serving import wheel

REPACK = "make the bundle again, with this interpreter's 'pip freeze' as --have"


def host_problems(manifest: Mapping[str, Any], also: Sequence[str] = ()) -> list[BadInput]:
    """List what this interpreter and system lack of all that a bundle's manifest asks for."""
    python, machine = manifest["python"], manifest["machine"]
    if platform.machine() != machine:
        cause = f"the bundle is for {machine} processors, and this is {platform.machine()}"
        return [BadInput("this machine", cause, "make the bundle on a machine of this kind")]
    problems = []
    if sysconfig.get_python_version() != python:
        cause = f"this is Python {platform.python_version()}, and the bundle is for {python}"
        fix = f"set PYTHON to a Python {python}, or make the bundle again with another --python"
        problems.append(BadInput(sys.executable, cause, fix))
    else:
        problems += package_problems(manifest["from_host"])
        for name in also:
            if not installed(name):
                fix = f"set PYTHON to an interpreter that has {name}"
                if name != "torch":
                    fix += f", or put a folder with {name} in it on PYTHONPATH"
                problems.append(BadInput(sys.executable, f"this command needs {name}", fix))
    root = wheel.server_folder()
    for problem in wheel.system_problems(root, python) if root else ():
        # The right interpreter may well have its own libpython.
        if sysconfig.get_python_version() == python or "libpython" not in problem.cause:
            problems.append(BadInput("this machine", problem.cause, problem.fix))
    return problems


def package_problems(from_host: Mapping[str, str]) -> list[BadInput]:
    """List the packages left to the host that are missing, or are at a version that will not do."""
    problems = []
    for name, allowed in from_host.items():
        try:
            version = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            cause = f"the bundle leaves {name} to the host, and it is not installed"
            fix = "set PYTHON to the interpreter that has it"
            if name != "torch":
                fix += f", or {REPACK}"
            problems.append(BadInput(sys.executable, cause, fix))
            continue
        if not _allows(allowed, version):
            cause = f"{name} is at {version}, and the bundle needs {name}{allowed}"
            fix = f"set PYTHON to an interpreter with torch{allowed}" if name == "torch" else REPACK
            problems.append(BadInput(sys.executable, cause, fix))
    return problems


def _allows(allowed: str, version: str) -> bool:
    if not installed("packaging"):  # which is then among the problems itself
        return True
    from packaging.specifiers import SpecifierSet

    return SpecifierSet(allowed).contains(version, prereleases=True)


def main(bundle: str, *also: str) -> int:
    """Print the problems, each fix once after those that it mends, and return the exit code."""
    problems = host_problems(json.loads((Path(bundle) / "bundle.json").read_text()), also)
    for fix in dict.fromkeys(problem.fix for problem in problems):
        for problem in problems:
            if problem.fix == fix:
                print(f"error: {problem.place}: {problem.cause}", file=sys.stderr)
        print(f"fix: {fix}", file=sys.stderr)
    return BadInput.exit_code if problems else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
