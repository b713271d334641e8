"""The command that sizes a fleet from a finished run."""

from typer import Typer

app = Typer()
