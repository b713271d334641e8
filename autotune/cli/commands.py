"""The commands. Each imports its workflow late, so that --help is quick."""

from typing import Annotated

import typer

from autotune import __version__
from autotune.cli import deploying, measuring, planning, reading, verifying

app = typer.Typer(
    help="Finds how to serve a model with the most traffic within a latency target, by "
    "measurement on a real Triton or LLM server, without making its answers worse.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for group in (measuring, reading, planning, deploying, verifying):
    app.add_typer(group.app)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"autotune {__version__}")
        raise typer.Exit


VERSION = typer.Option("--version", callback=_print_version, help="Print the version.")


@app.callback()
def options(version: Annotated[bool, VERSION] = False) -> None:
    pass
