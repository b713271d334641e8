"""The commands that change a model repository, or run unattended."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from autotune.cli.options import (
    AsJson,
    Name,
    Overrides,
    RayAddress,
    RunNumber,
    StoreUrl,
    TrialNumber,
    Verbose,
    WaitMinutes,
)
from autotune.errors import BadInput

if TYPE_CHECKING:
    from autotune.serving.triton import Endpoint

app = typer.Typer()

ReloadUrl = Annotated[
    str | None,
    typer.Option("--reload", metavar="URL", help="A Triton in explicit mode that serves it."),
]
Headers = Annotated[
    list[str] | None,
    typer.Option("--header", metavar="'NAME: ${VARIABLE}'", help="To send with --reload."),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Show it, and change nothing.")]


def _endpoint(url: str | None, headers: list[str] | None) -> "Endpoint | None":
    from autotune.serving.remote import live_server

    if headers and not url:
        raise BadInput("--header", "there is no server to send it to", "add --reload URL")
    return live_server(url, headers or ()) if url else None


@app.command()
def export(
    name: Name,
    repository: Annotated[Path, typer.Argument(metavar="REPOSITORY", help="A model repository.")],
    trial: TrialNumber = None,
    pick: Annotated[
        str | None, typer.Option(metavar="OBJECTIVE", help="The front's best by this.")
    ] = None,
    rate: Annotated[
        float | None, typer.Option(metavar="R", help="With --pick cost: requests a second.")
    ] = None,
    alias: Annotated[
        str | None, typer.Option("--as", metavar="NAME", help="Beside the live model, as a canary.")
    ] = None,
    native: Annotated[
        bool, typer.Option("--native", help="For Triton's own backend, if the runner was measured.")
    ] = False,
    dry_run: DryRun = False,
    verify: Annotated[bool, typer.Option(help="Load it in a scratch server first.")] = True,
    reload: ReloadUrl = None,
    headers: Headers = None,
    overrides: Overrides = None,
    wait: WaitMinutes = 0,
    run: RunNumber = None,
    store: StoreUrl = None,
    as_json: AsJson = False,
) -> None:
    """Write the winner, or another trial, as REPOSITORY/<model name>/."""
    from autotune.cli.output import print_json, print_line, print_warnings
    from autotune.ops.home import find_home
    from autotune.report import documents
    from autotune.workflows.export import ExportOptions, TrialChoice, export

    server = _endpoint(reload, headers)
    options = ExportOptions(native, alias, dry_run, verify, server, overrides or (), wait * 60)
    done = export(name, repository, find_home(store), TrialChoice(run, trial, pick, rate), options)
    print_warnings(done.warnings)
    if as_json:
        print_json(
            documents.exported(done.run, done.trial, done.folder, done.replaced, done.warnings)
            | {
                "as_measured": done.as_measured,
                "dry_run": dry_run,
                "diff": done.diff,
                "members": done.members,
            }
        )
        return
    what = f"run {done.run.run}, trial {done.trial.trial}, {done.trial.config}"
    print_line(f"{'Would write' if dry_run else 'Wrote'} {done.folder}: {what}")
    if done.members:
        print_line(f"and beside it: {', '.join(done.members)}")
    if dry_run:
        print_line(done.diff.rstrip() or "Its config would not change.")
    if done.requirements:
        print_line(f"Triton's Python environment needs {', '.join(done.requirements)}")
    if done.replaced:
        print_line(f"What it replaced is now {done.replaced}")


@app.command()
def rollback(
    model: Annotated[Path, typer.Argument(metavar="REPOSITORY/MODEL")],
    reload: ReloadUrl = None,
    headers: Headers = None,
    as_json: AsJson = False,
) -> None:
    """Put back what the last export replaced."""
    from autotune.cli.output import print_json, print_line
    from autotune.ops.home import find_home
    from autotune.report import documents
    from autotune.workflows.rollback import rollback

    done = rollback(model, find_home(), _endpoint(reload, headers))
    restored, undone = list(map(str, done.restored)), done.undone and str(done.undone)
    if as_json:
        print_json(documents.document(restored=restored, undone=undone))
        return
    print_line(f"Restored {', '.join(restored)}")
    if undone:
        print_line(f"The export that it undid is now {undone}")


@app.command()
def nightly(
    studies: Annotated[list[Path], typer.Argument(metavar="STUDY...")],
    repository: Annotated[
        Path | None,
        typer.Option("--export-to", metavar="REPOSITORY", help="Export there what clearly wins."),
    ] = None,
    summary: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Markdown. By default in the state's folder."),
    ] = None,
    metrics: Annotated[
        Path | None, typer.Option(metavar="FILE", help="For Prometheus. Likewise.")
    ] = None,
    webhook: Annotated[
        str | None, typer.Option(metavar="URL", envvar="AUTOTUNE_WEBHOOK", help="Post the JSON.")
    ] = None,
    reload: ReloadUrl = None,
    headers: Headers = None,
    overrides: Overrides = None,
    wait: WaitMinutes = 60,
    ray: RayAddress = None,
    store: StoreUrl = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Run studies, compare each with its last run, and export what clearly wins."""
    from autotune.cli.output import print_json, print_page, print_warnings
    from autotune.cli.progress import console_progress
    from autotune.ops.home import find_home
    from autotune.ops.notify import Notices
    from autotune.records.changes import Night
    from autotune.report import documents, tables
    from autotune.workflows.export import ExportOptions
    from autotune.workflows.nightly import Plan, nightly

    if reload and not repository:
        raise BadInput("--reload", "nothing would be exported", "add --export-to REPOSITORY")
    home, options = (
        find_home(store),
        ExportOptions(reload=_endpoint(reload, headers), wait_s=wait * 60),
    )
    folder = home.folder / "nightly"
    notices = Notices(
        summary or folder / "summary.md", metrics or folder / "autotune.prom", webhook
    )
    done: list[Night] = []

    def stopped(night: Night) -> None:
        notices.write([*done, night])
        print_warnings([f"{night.study}: {night.reason}", *notices.finish([*done, night])])

    watching = partial(console_progress, verbose)
    plan = Plan(home, watching, overrides or (), repository, options, ray, stopped)
    for night in nightly(studies, plan):
        done.append(night)
        print_warnings(f"{night.study}: {warning}" for warning in night.warnings)
        if not as_json:
            print_page(tables.night_page(night))
        notices.write(done)  # after each, in case this command is killed
    faults = notices.finish(done)
    print_warnings(faults)
    if as_json:
        print_json(documents.nights(done))
    raise typer.Exit(
        min((night.exit_code for night in done if night.exit_code), default=bool(faults))
    )


@app.command()
def prune(
    keep: Annotated[
        int, typer.Option(metavar="N", min=0, help="Each study's latest runs, to keep whole.")
    ] = 10,
    forget: Annotated[
        float | None,
        typer.Option(metavar="DAYS", min=0, help="Also drop older runs, fronts and all."),
    ] = None,
    dry_run: DryRun = False,
    store: StoreUrl = None,
    as_json: AsJson = False,
) -> None:
    """Drop old runs' journals, and the variants that nothing refers to."""
    from dataclasses import asdict

    from autotune.cli.output import print_json, print_line
    from autotune.ops.home import find_home
    from autotune.report import documents
    from autotune.workflows.prune import prune

    freed = prune(find_home(store), keep, forget, dry_run)
    if as_json:
        print_json(documents.document(**asdict(freed), dry_run=dry_run))
        return
    print_line(
        f"{'Would drop' if dry_run else 'Dropped'} {freed.trials:,} trial(s), "
        f"{freed.runs:,} run(s), and"
        f" {freed.cache_entries:,} of the cache's entries with {freed.cache_mb:,} MB"
    )
