"""The commands that read the store."""

from pathlib import Path
from typing import Annotated

import typer

from autotune.cli.options import (
    MOST,
    AsCsv,
    AsJson,
    AsMarkdown,
    Name,
    RunNumber,
    StoreUrl,
    one_format,
)
from autotune.cli.result import print_result, print_rows
from autotune.errors import Regression

app = typer.Typer()


@app.command("list")
def list_runs(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="One study's.")] = None,
    store: StoreUrl = None,
    as_json: AsJson = False,
) -> None:
    """List the runs in the store."""
    from autotune.cli.output import print_json, print_page
    from autotune.ops.home import find_home
    from autotune.report import documents, tables

    with find_home(store).store() as opened:
        runs = opened.runs(name)
    if as_json:
        print_json(documents.listing(runs))
    else:
        print_page(tables.list_page(runs))


@app.command()
def front(
    name: Name,
    run: RunNumber = None,
    store: StoreUrl = None,
    as_json: AsJson = False,
    as_csv: AsCsv = False,
    as_markdown: AsMarkdown = False,
) -> None:
    """Show a run's front beside its baseline."""
    from autotune.ops.home import find_home

    home, form = find_home(store), one_format(json=as_json, csv=as_csv, markdown=as_markdown)
    with home.store() as opened:
        found = opened.find(name, run)
    print_result(found, home, form, [] if run is None else ["--run", str(run)])


@app.command()
def trials(
    name: Name,
    run: RunNumber = None,
    store: StoreUrl = None,
    as_json: AsJson = False,
    as_csv: AsCsv = False,
    as_markdown: AsMarkdown = False,
) -> None:
    """Show each config that a run measured, and why any was infeasible."""
    from autotune.cli.output import print_json, print_page
    from autotune.ops.home import find_home
    from autotune.report import documents, tables

    form = one_format(json=as_json, csv=as_csv, markdown=as_markdown)
    with find_home(store).store() as opened:
        found = opened.find(name, run)
        journal, decisions = opened.trials(found), opened.decisions(found)
    if form == "json":
        print_json(documents.journal(found, journal, decisions))
    elif form == "text":
        print_page(tables.trials_page(found, journal))
    else:
        print_rows(found, journal, form)


@app.command()
def report(
    name: Name,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE")] = Path("report.html"),
    run: RunNumber = None,
    store: StoreUrl = None,
    as_json: AsJson = False,
) -> None:
    """Write a run as one page that works offline."""
    from autotune.cli.output import print_json, print_line
    from autotune.ops.home import find_home
    from autotune.report import documents
    from autotune.workflows.report import report

    found, path = report(name, run, output, find_home(store))
    if as_json:
        print_json(documents.document(study=found.study, run=found.run, path=str(path.absolute())))
    else:
        print_line(f"Wrote {path}")


@app.command()
def compare(
    name: Name,
    against: Annotated[
        int | None, typer.Option(metavar="RUN", min=0, max=MOST, help="By default the one before.")
    ] = None,
    run: RunNumber = None,
    store: StoreUrl = None,
    as_json: AsJson = False,
    as_markdown: AsMarkdown = False,
) -> None:
    """Say what changed between two runs. Exits with 4 on a regression."""
    from autotune.cli.output import print_json, print_page
    from autotune.ops.home import find_home
    from autotune.report import documents, markdown, tables
    from autotune.workflows.compare import compare

    form = one_format(json=as_json, markdown=as_markdown)
    found = compare(name, find_home(store), run, against)
    if form == "json":
        print_json(documents.comparison(found))
    elif form == "markdown":
        print(markdown.comparison(found), end="")
    else:
        print_page(tables.comparison_page(found))
    raise typer.Exit(Regression.exit_code if found.outcome == "worse" else 0)
