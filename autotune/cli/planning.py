"""The command that sizes a fleet from a finished run."""

from pathlib import Path
from typing import Annotated

from typer import Option, Typer

from autotune.cli import options as opt

app = Typer()
HEADINGS = {
    "confirm": "To confirm the estimate:",
    "retune": "To search again, for configs that this run did not try:",
    "export": "To export this config:",
}


@app.command()
def plan(
    name: opt.Name,
    p99: Annotated[
        str | None, Option("--p99", metavar="MS", help="The p99 target. By default the run's.")
    ] = None,
    bounds: Annotated[
        list[str] | None,
        Option("--target", metavar="KEY=MS", help="Any other bound, as in ttft_p99_ms=500."),
    ] = None,
    rate: Annotated[
        float | None, Option(metavar="R", help="Requests a second at the peak, over all replicas.")
    ] = None,
    trace: Annotated[
        Path | None, Option(metavar="FILE", help="Your traffic: a series of rates, or a log.")
    ] = None,
    column: Annotated[
        str | None, Option(metavar="NAME", help="The trace's column of times, or of rates.")
    ] = None,
    price: Annotated[
        float | None, Option(metavar="P", help="What one device costs for an hour.")
    ] = None,
    spare: Annotated[
        int, Option(metavar="N", min=0, max=1_000_000, help="Replicas to add, for failures.")
    ] = 0,
    run: opt.RunNumber = None,
    store: opt.StoreUrl = None,
    as_json: opt.AsJson = False,
) -> None:
    """Say which config, how many replicas and what cost a target and a load call for."""
    from autotune.cli.late import find_home, output
    from autotune.report import sizing
    from autotune.workflows.plan import Question, plan

    asked = Question(p99, bounds or (), rate, trace, column, price, spare)
    found = plan(name, find_home(store), run, asked)
    output.print_warnings(found.warnings)
    if as_json:
        output.print_json(sizing.sizing_document(found, output.own_name()))
        return
    output.print_page(sizing.sizing_page(found))
    for kind, command in sizing.commands(found, output.own_name()).items():
        if command:
            output.print_line(f"\n{HEADINGS[kind]}\n  {command}")
