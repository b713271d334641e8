"""Results go to stdout; progress, warnings and errors to stderr."""

import json
import sys
from collections.abc import Iterable

from rich.console import Console, RenderableType

from autotune.errors import AutotuneError
from autotune.report.text import plain


def console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, highlight=False, markup=False, emoji=False)


def print_json(document: object) -> None:
    json.dump(document, sys.stdout, indent=2, allow_nan=False)
    print()


def print_page(page: Iterable[RenderableType]) -> None:
    for part in page:
        console().print(part)


def print_line(words: str, stderr: bool = False, style: str = "") -> None:
    """Unwrapped, so that it can be copied or searched."""
    console(stderr).print(plain(words, style), soft_wrap=True)


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print_line(f"warning: {warning}", stderr=True, style="yellow")


def print_error(error: AutotuneError) -> None:
    print_line(f"error: {error.place}: {error.cause}", stderr=True, style="red")
    print_line(f"fix: {error.fix}", stderr=True)
    if error.log:
        print_line(f"log: {error.log}", stderr=True)
