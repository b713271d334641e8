"""Prints a run's result, and the command that would export it."""

import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from autotune.errors import NothingMeetsStudy

if TYPE_CHECKING:
    from autotune.ops.home import Home
    from autotune.records.run import Run
    from autotune.records.trial import Trial


def print_result(run: "Run", home: "Home", form: str, flags: Sequence[str]) -> None:
    from autotune.cli.output import print_json, print_line, print_page, print_warnings
    from autotune.report import documents, tables
    from autotune.report.text import export_command

    print_warnings(run.warnings)
    if form == "json":
        print_json(documents.result(run))
    elif form == "text":
        print_page(tables.front_page(run))
    else:
        apart = run.baseline and all(trial.trial for trial in run.front)
        print_rows(run, [*run.front, *filter(None, [run.baseline] if apart else [])], form)
    if run.nearest_miss:
        raise typer.Exit(NothingMeetsStudy.exit_code)
    if run.front and form == "text" and not run.is_of_an_endpoint:
        command = export_command(own_name(), run.study, [*flags, *home.flags])
        print_line(f"\nTo export the winner:\n  {command}")


def print_rows(run: "Run", trials: Sequence["Trial"], form: str) -> None:
    from autotune.report import markdown, records

    print((records.csv_text if form == "csv" else markdown.trials)(run, trials), end="")


def own_name() -> str:
    """As the user can type it, even where the environment is not activated."""
    script = sys.argv[0]
    if Path(script).name != "autotune":
        return "autotune"
    found = shutil.which("autotune")
    near = os.path.relpath(script)
    return "autotune" if found and Path(found).samefile(script) else min(near, script, key=len)
