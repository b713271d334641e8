"""The commands that show or change a model repository, or run unattended."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option, Typer

from autotune.cli import options as opt
from autotune.errors import BadInput

if TYPE_CHECKING:
    from autotune.serving.triton import Endpoint

app = Typer()

ReloadUrl = Annotated[
    str | None, Option("--reload", metavar="URL", help="A Triton in explicit mode that serves it.")
]
Headers = Annotated[
    list[str] | None,
    Option("--header", metavar="'NAME: ${VARIABLE}'", help="To send with --reload."),
]
Model = Annotated[Path, Argument(metavar="REPOSITORY/MODEL")]
Reason = Annotated[
    str | None, Option(metavar="TEXT", help="Why it is on hold, for status and nightly to show.")
]
DryRun = Annotated[bool, Option("--dry-run", help="Show it, and change nothing.")]


def live_endpoint(url: str | None, headers: list[str] | None) -> "Endpoint | None":
    """Return the live server that --reload and --header name, if any."""
    from autotune.serving.remote import live_server

    if headers and not url:
        raise BadInput("--header", "there is no server to send it to", "add --reload URL")
    return live_server(url, headers or ()) if url else None


@app.command()
def export(
    name: opt.Name,
    repository: Annotated[Path, Argument(metavar="REPOSITORY", help="A model repository.")],
    trial: opt.TrialNumber = None,
    pick: Annotated[
        str | None, Option(metavar="OBJECTIVE", help="The front's best by this.")
    ] = None,
    rate: Annotated[
        float | None, Option(metavar="R", help="With --pick cost: requests a second.")
    ] = None,
    alias: Annotated[
        str | None, Option("--as", metavar="NAME", help="Beside the live model, as a canary.")
    ] = None,
    native: Annotated[
        bool, Option("--native", help="For Triton's own backend, if the runner was measured.")
    ] = False,
    dry_run: DryRun = False,
    verify: Annotated[bool, Option(help="Load it in a scratch server first.")] = True,
    reload: ReloadUrl = None,
    headers: Headers = None,
    overrides: opt.Overrides = None,
    wait: opt.WaitMinutes = 0,
    run: opt.RunNumber = None,
    store: opt.StoreUrl = None,
    as_json: opt.AsJson = False,
) -> None:
    """Write the winner, or another trial, as REPOSITORY/<model name>/."""
    from autotune.cli.late import documents, find_home, output
    from autotune.workflows.export import ExportOptions, TrialChoice, export

    server = live_endpoint(reload, headers)
    options = ExportOptions(native, alias, dry_run, verify, server, overrides or (), wait * 60)
    done = export(name, repository, find_home(store), TrialChoice(run, trial, pick, rate), options)
    output.print_warnings(done.warnings)
    if as_json:
        shown = documents.exported(done.run, done.trial, done.folder, done.replaced, done.warnings)
        shown |= {"as_measured": done.as_measured, "dry_run": dry_run}
        output.print_json(shown | {"diff": done.diff, "members": done.members, "usage": done.usage})
        return
    what = f"run {done.run.run}, trial {done.trial.trial}, {done.trial.config}"
    output.print_line(f"{'Would write' if dry_run else 'Wrote'} {done.folder}: {what}")
    if done.members:
        output.print_line(f"and beside it: {', '.join(done.members)}")
    if dry_run:
        output.print_line(done.diff.rstrip() or "Its config would not change.")
    for line in done.usage:
        output.print_line(line)
    if done.requirements:
        output.print_line(f"Triton's Python environment needs {', '.join(done.requirements)}")
    if done.replaced:
        output.print_line(f"What it replaced is now {done.replaced}")


@app.command()
def status(
    repository: Annotated[
        Path, Argument(metavar="REPOSITORY", help="A model repository, or one model's folder.")
    ],
    repair: Annotated[
        bool, Option("--repair", help="First finish a killed export's or rollback's swap.")
    ] = False,
    as_json: opt.AsJson = False,
) -> None:
    """Say what is deployed, from which run, and what a rollback would restore."""
    from autotune.cli.late import documents, find_home, output
    from autotune.report.deployment import status_commands, status_facts
    from autotune.report.text import facts, plain
    from autotune.workflows.status import status

    models = status(repository, find_home(), repair)
    output.print_warnings(f"{model.name}: {words}" for model in models for words in model.warnings)
    if as_json:
        output.print_json(documents.status(models))
        return
    if not models:
        output.print_line(f"{repository} holds no model.")
    for place, model in enumerate(models):
        title = plain(f"\n{model.name}" if place else model.name, "bold")
        output.print_page([title, facts(status_facts(model))])
        for line in status_commands(model):
            output.print_line(line)


@app.command()
def rollback(
    model: Model,
    reload: ReloadUrl = None,
    headers: Headers = None,
    hold: Annotated[bool, Option(help="Keep nightly from replacing it again.")] = True,
    reason: Reason = None,
    as_json: opt.AsJson = False,
) -> None:
    """Put back what the last export replaced, and put the model on hold."""
    from autotune.cli.late import documents, find_home, output
    from autotune.workflows.rollback import RollbackOptions, rollback

    waiting = partial(output.print_note, "waiting for another command that has the repository")
    options = RollbackOptions(live_endpoint(reload, headers), hold, reason, waiting)
    done = rollback(model, find_home(), options)
    restored, undone = list(map(str, done.restored)), done.undone and str(done.undone)
    output.print_warnings(done.warnings)
    if as_json:
        shown = documents.document(restored=restored, undone=undone, warnings=done.warnings)
        shown |= {"deployed": documents.contents(done.now), "hold": documents.hold(done.hold)}
        output.print_json(shown)
        return
    output.print_line(f"Restored {', '.join(restored)}")
    output.print_line(f"It is {done.now}")
    if not reload:
        output.print_line("A Triton that polls loads it. Any other needs a reload or a restart.")
    if undone:
        output.print_line(f"The export that it undid is now {undone}")
    if done.hold:
        output.print_line(f"Nightly will not replace it until you run: {done.hold.lift_command}")


@app.command()
def hold(
    model: Model,
    lift: Annotated[bool, Option("--lift", help="Let nightly replace it again.")] = False,
    reason: Reason = None,
    as_json: opt.AsJson = False,
) -> None:
    """Keep nightly from replacing a model, or lift that hold."""
    from autotune.cli.late import documents, output
    from autotune.workflows import rollback

    if lift and reason:
        raise BadInput("--reason", "it is kept with a hold", "leave out --lift or --reason")
    held, lifted = (None, rollback.lift(model)) if lift else (rollback.hold(model, reason), None)
    if as_json:
        shown = documents.document(hold=documents.hold(held), lifted=documents.hold(lifted))
        output.print_json(shown)
    elif held:
        output.print_line(str(held))
        output.print_line(f"Nightly will not replace it until you run: {held.lift_command}")
    elif lifted:
        output.print_line(f"Lifted the hold, so the next nightly may replace {model}")
    else:
        output.print_line(f"{model} was not on hold")


@app.command()
def nightly(
    studies: Annotated[list[Path], Argument(metavar="STUDY...")],
    repository: Annotated[
        Path | None,
        Option("--export-to", metavar="REPOSITORY", help="Export there what clearly wins."),
    ] = None,
    summary: Annotated[
        Path | None, Option(metavar="FILE", help="Markdown. By default in the state's folder.")
    ] = None,
    metrics: Annotated[
        Path | None, Option(metavar="FILE", help="For Prometheus. Likewise.")
    ] = None,
    webhook: Annotated[
        str | None, Option(metavar="URL", envvar="AUTOTUNE_WEBHOOK", help="Post the JSON.")
    ] = None,
    reload: ReloadUrl = None,
    headers: Headers = None,
    overrides: opt.Overrides = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Measure, say what would be exported, and post nothing.")
    ] = False,
    wait: opt.WaitMinutes = 60,
    ray: opt.RayAddress = None,
    store: opt.StoreUrl = None,
    as_json: opt.AsJson = False,
    verbose: opt.Verbose = False,
) -> None:
    """Run studies, compare each with its last run, and export what clearly wins."""
    from autotune.cli.late import documents, find_home, output, tables
    from autotune.cli.progress import console_progress
    from autotune.ops.notify import Notices
    from autotune.records import Night
    from autotune.workflows.export import ExportOptions
    from autotune.workflows.nightly import NightlyOptions, nightly

    if reload and not repository:
        raise BadInput("--reload", "nothing would be exported", "add --export-to REPOSITORY")
    home = find_home(store)
    server = live_endpoint(reload, headers)
    exporting = ExportOptions(dry_run=dry_run, reload=server, wait_s=wait * 60)
    if not dry_run:  # which must not pass for a real night with those who watch these files
        summary = summary or home.folder / "nightly" / "summary.md"
        metrics = metrics or home.folder / "nightly" / "autotune.prom"
    notices = Notices(summary, metrics, webhook, posts=not dry_run)
    done: list[Night] = []

    def stopped(night: Night) -> None:
        notices.write([*done, night])
        output.print_warnings([f"{night.study}: {night.reason}", *notices.finish([*done, night])])

    watching = partial(console_progress, verbose)
    options = NightlyOptions(home, watching, overrides or (), repository, exporting, ray, stopped)
    for night in nightly(studies, options):
        done.append(night)
        output.print_warnings(f"{night.study}: {warning}" for warning in night.warnings)
        if not as_json:
            output.print_page(tables.night_page(night))
            if night.would_export and night.diff:
                output.print_line(night.diff)
        notices.write(done)  # after each, in case this command is killed
    faults = notices.finish(done)
    output.print_warnings(faults)
    if as_json:
        output.print_json(documents.nights(done))
    codes = [night.exit_code for night in done if night.exit_code]
    raise Exit(min(codes, default=1 if faults else 0))


@app.command()
def prune(
    keep: Annotated[
        int, Option(metavar="N", min=0, help="Each study's latest runs, to keep whole.")
    ] = 10,
    forget: Annotated[
        float | None, Option(metavar="DAYS", min=0, help="Also drop older runs, fronts and all.")
    ] = None,
    dry_run: DryRun = False,
    store: opt.StoreUrl = None,
    as_json: opt.AsJson = False,
) -> None:
    """Delete old runs' trials, and the built variants that nothing refers to."""
    from autotune.cli.late import documents, find_home, output
    from autotune.workflows.prune import prune

    freed = prune(find_home(store), keep, forget, dry_run)
    if as_json:
        output.print_json(documents.document(**asdict(freed), dry_run=dry_run))
        return
    stored = f"{freed.trials:,} trial(s), {freed.runs:,} run(s)"
    cached = f"{freed.cache_entries:,} of the cache's entries with {freed.cache_mb:,} MB"
    output.print_line(f"{'Would drop' if dry_run else 'Dropped'} {stored}, and {cached}")
