"""The commands that look at a model that is being served."""

from typer import Typer

app = Typer()
