"""Prints a run's result, and the command that would export it."""

import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from autotune.errors import NothingMeetsStudy

if TYPE_CHECKING:
    from autotune.study.words import Run


def print_result(run: "Run", store: str | None, as_json: bool, flags: Sequence[str]) -> None:
    from autotune.cli.output import print_json, print_line, print_page, print_warnings
    from autotune.report import documents, tables
    from autotune.store.connect import parse_url, shown

    print_warnings(run.warnings)
    if as_json:
        print_json(documents.result(run))
    else:
        print_page(tables.front_page(run))
    if run.nearest_miss:
        raise typer.Exit(NothingMeetsStudy.exit_code)
    if run.front and not as_json:
        if store:
            flags = [
                *flags,
                "--store",
                shown(parse_url(store)) if "@" in store or "password" in store else store,
            ]
        names = ["--", run.study] if run.study.startswith("-") else [run.study]
        command = shlex.join([own_name(), "export", *flags, *names, "model_repository"])
        print_line(f"\nTo export the winner:\n  {command}")


def own_name() -> str:
    """As the user can type it, even where the environment is not activated."""
    script = sys.argv[0]
    if Path(script).name != "autotune":
        return "autotune"
    found = shutil.which("autotune")
    near = os.path.relpath(script)
    return "autotune" if found and Path(found).samefile(script) else min(near, script, key=len)
