"""Results go to stdout; progress, warnings and errors to stderr."""

import json
import logging
import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import typer
from rich.console import Console, RenderableType

from autotune.errors import AutotuneError, NothingMeetsStudy
from autotune.log import converting
from autotune.ranking.concerns import concerns
from autotune.records import Run, Trial
from autotune.report import documents, markdown, records, tables
from autotune.report.answers import sized_rps
from autotune.report.text import export_command, plain, plan_command


def console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, highlight=False, markup=False, emoji=False)


def print_json(document: object) -> None:
    json.dump(document, sys.stdout, indent=2, allow_nan=False)
    print()


def print_page(page: Iterable[RenderableType]) -> None:
    for part in page:
        console().print(part)


def print_line(words: str) -> None:
    """Print a line without wrapping it, so that it can be copied or searched."""
    console().print(plain(words), soft_wrap=True)


def print_note(words: str, style: str = "") -> None:
    """Print a line on stderr, without wrapping it."""
    console(stderr=True).print(plain(words, style), soft_wrap=True)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_note(record.getMessage())


@contextmanager
def notes_shown() -> Iterator[None]:
    """Within the block, say when a model is being converted, which takes a while."""
    converting.addHandler(handler := _Notes())
    try:
        yield
    finally:
        converting.removeHandler(handler)


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print_note(f"warning: {warning}", style="yellow")


def print_error(error: AutotuneError) -> None:
    print_note(f"error: {error.place}: {error.cause}", style="red")
    print_note(f"fix: {error.fix}")
    if error.log:
        print_note(f"log: {error.log}")


def print_result(run: Run, form: str, flags: Sequence[str], details: bool = False) -> None:
    """Print a run's result and how to export it with `flags`. Exit with 3 if no config will do."""
    if form != "text" or not _shares_one_screen():  # the text has them too
        print_warnings(map(str, concerns(run)))
    if form == "json":
        print_json(documents.result(run))
    elif form == "text":
        print_page(tables.front_page(run, details))
    elif run.baseline and not any(trial.is_baseline for trial in run.front):
        print_rows(run, [*run.front, run.baseline], form)
    else:
        print_rows(run, run.front, form)
    if run.nearest_miss:
        raise typer.Exit(NothingMeetsStudy.exit_code)
    if run.front and form == "text":
        plan = plan_command(own_name(), run.study, flags, sized_rps(run)[0])
        print_line(f"\nTo count replicas and cost at another load, price or target:\n  {plan}")
        if not run.is_of_an_endpoint:
            print_line(f"To export the winner:\n  {export_command(own_name(), run.study, flags)}")


def _shares_one_screen() -> bool:
    """Say whether stdout and stderr go to the same terminal, pipe or file."""
    try:
        return os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno())
    except (OSError, ValueError):  # one is closed, or is no file
        return False


def print_rows(run: Run, trials: Sequence[Trial], form: str) -> None:
    """Print trials as CSV or as Markdown."""
    print((records.csv_text if form == "csv" else markdown.trials)(run, trials), end="")


def own_name() -> str:
    """Return this program's name as the user can type it, even in an inactive environment."""
    script = sys.argv[0]
    if Path(script).name != "autotune":
        return "autotune"
    found = shutil.which("autotune")
    near = os.path.relpath(script)
    return "autotune" if found and Path(found).samefile(script) else min(near, script, key=len)
