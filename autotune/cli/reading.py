"""The commands that read the store."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from autotune.cli import options as opt
from autotune.errors import Regression

app = Typer()


@app.command("list")
def list_runs(
    name: Annotated[str | None, Argument(metavar="[NAME]", help="One study's.")] = None,
    store: opt.StoreUrl = None,
    as_json: opt.AsJson = False,
) -> None:
    """List the runs in the store."""
    from autotune.cli.late import documents, find_home, output, tables

    with find_home(store).store() as opened:
        runs = opened.runs(name)
    if as_json:
        output.print_json(documents.listing(runs))
    else:
        output.print_page(tables.list_page(runs))


@app.command()
def front(
    name: opt.Name,
    run: opt.RunNumber = None,
    store: opt.StoreUrl = None,
    as_json: opt.AsJson = False,
    as_csv: opt.AsCsv = False,
    as_markdown: opt.AsMarkdown = False,
    details: opt.Details = False,
) -> None:
    """Show a run's result: what to deploy, what it saves, the risks, and the front."""
    from autotune.cli.late import find_home, output

    home, form = find_home(store), opt.one_format(json=as_json, csv=as_csv, markdown=as_markdown)
    with home.store() as opened:
        found = opened.find(name, run)
    flags = [] if run is None else ["--run", str(run)]
    output.print_result(found, form, [*flags, *home.flags], details)


@app.command()
def trials(
    name: opt.Name,
    run: opt.RunNumber = None,
    store: opt.StoreUrl = None,
    as_json: opt.AsJson = False,
    as_csv: opt.AsCsv = False,
    as_markdown: opt.AsMarkdown = False,
    details: opt.Details = False,
) -> None:
    """Show each config that a run measured, and why any was infeasible."""
    from autotune.cli.late import documents, find_home, output, tables

    form = opt.one_format(json=as_json, csv=as_csv, markdown=as_markdown)
    with find_home(store).store() as opened:
        found = opened.find(name, run)
        journal, decisions = opened.trials(found), opened.decisions(found)
    if form == "json":
        output.print_json(documents.journal(found, journal, decisions))
    elif form == "text":
        output.print_page(tables.trials_page(found, journal, details))
    else:
        output.print_rows(found, journal, form)


@app.command()
def explain(
    name: opt.Name,
    trial: Annotated[
        int | None, Option(metavar="N", min=0, max=opt.MOST, help="Follow one trial's decisions.")
    ] = None,
    run: opt.RunNumber = None,
    store: opt.StoreUrl = None,
    as_json: opt.AsJson = False,
    details: opt.Details = False,
) -> None:
    """Say why the winner won, what limits it, why its rivals lost and what was skipped."""
    from autotune.cli.late import documents, find_home, output, tables
    from autotune.workflows.explain import explain

    found = explain(name, find_home(store), run, trial)
    if as_json:
        output.print_json(documents.explained(found.run, found.explanation, trial, found.decisions))
    else:
        shown = found.run, found.explanation, found.trials, found.trial, found.decisions
        output.print_page(tables.explanation_page(*shown, details))


@app.command()
def report(
    name: opt.Name,
    path: Annotated[Path, Option("--output", "-o", metavar="FILE")] = Path("report.html"),
    run: opt.RunNumber = None,
    store: opt.StoreUrl = None,
    as_json: opt.AsJson = False,
) -> None:
    """Write a run as one page that works offline."""
    from autotune.cli.late import documents, find_home, output
    from autotune.workflows.report import report

    found, path = report(name, run, path, find_home(store))
    if as_json:
        written = str(path.absolute())
        output.print_json(documents.document(study=found.study, run=found.run, path=written))
    else:
        output.print_line(f"Wrote {path}")


@app.command()
def compare(
    name: opt.Name,
    against: Annotated[
        int | None, Option(metavar="RUN", min=0, max=opt.MOST, help="By default the one before.")
    ] = None,
    run: opt.RunNumber = None,
    store: opt.StoreUrl = None,
    as_json: opt.AsJson = False,
    as_markdown: opt.AsMarkdown = False,
    details: opt.Details = False,
) -> None:
    """Say what changed between two runs. Exits with 4 on a regression."""
    from autotune.cli.late import documents, find_home, markdown, output, tables
    from autotune.workflows.compare import compare

    form = opt.one_format(json=as_json, markdown=as_markdown)
    found = compare(name, find_home(store), run, against)
    if form == "json":
        output.print_json(documents.comparison(found))
    elif form == "markdown":
        print(markdown.comparison(found), end="")
    else:
        output.print_page(tables.comparison_page(found, details))
    raise Exit(Regression.exit_code if found.outcome == "worse" else 0)
