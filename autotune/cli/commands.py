"""The commands. Each imports its workflow late, so that --help is quick."""

import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from autotune import __version__
from autotune.errors import BadInput, NothingMeetsStudy

if TYPE_CHECKING:
    from autotune.study.words import Run

app = typer.Typer(
    help="Finds how to serve a model with the most traffic within a latency target, by "
    "measurement on a real Triton server, without making its answers worse.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

MOST = 2**31 - 1
StudyPath = Annotated[Path, typer.Argument(metavar="STUDY", help="The study's YAML file.")]
Name = Annotated[str, typer.Argument(metavar="NAME", help="The study's name.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
StoreUrl = Annotated[
    str | None, typer.Option("--store", metavar="URL", help="Another database than the default.")
]
RunNumber = Annotated[
    int | None,
    typer.Option("--run", metavar="ID", min=0, max=MOST, help="By default the latest finished."),
]
TrialNumber = Annotated[int | None, typer.Option("--trial", metavar="N", help="A trial's number.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a key, as in target.p99_ms=20."),
]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"autotune {__version__}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def demo(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]")] = Path("autotune-demo"),
    overrides: Overrides = None,
    store: StoreUrl = None,
    as_json: AsJson = False,
) -> None:
    """Write the quickstart study and run it. Needs no network and no GPU."""
    from autotune.cli.output import print_line
    from autotune.workflows.demo import write_quickstart

    study = write_quickstart(folder)
    print_line(f"The quickstart study is {study}", stderr=True)
    run(study, overrides, fresh=False, store=store, as_json=as_json)


@app.command()
def init(
    model: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="A file, a folder or hf://...")
    ] = None,
    analyzer: Annotated[
        Path | None,
        typer.Option("--from-model-analyzer", metavar="FILE", help="Convert that tool's YAML."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="By default named after the model."),
    ] = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Write a commented study, fitted to a model and this machine."""
    from autotune.cli.output import print_json, print_line, print_warnings
    from autotune.report import documents
    from autotune.workflows.home import find_home
    from autotune.workflows.init import from_model_analyzer, init

    if model and not analyzer:
        written = [init(model, output, overrides or (), find_home())]
    elif analyzer and not model:
        written = from_model_analyzer(analyzer, output, overrides or ())
    else:
        raise BadInput("init", "it needs one source", "give MODEL or --from-model-analyzer FILE")
    warnings = [warning for study in written for warning in study.warnings]
    print_warnings(warnings)
    if as_json:
        studies = [{"path": str(s.path), "not_carried_over": s.not_carried_over} for s in written]
        print_json(documents.document(studies=studies, warnings=warnings))
        return
    for study in written:
        print_line(
            f"Wrote {study.path}. To tune: {shlex.join([_own_name(), 'run', str(study.path)])}"
        )


@app.command()
def check(
    study: StudyPath, overrides: Overrides = None, store: StoreUrl = None, as_json: AsJson = False
) -> None:
    """Validate a study, its data and the machine, without load."""
    from autotune.cli.output import print_json, print_page, print_warnings
    from autotune.report import documents, tables
    from autotune.study.reader import read_study

    file = read_study(study, overrides or ())
    from autotune.workflows.check import check
    from autotune.workflows.home import find_home

    checked = check(file, find_home(store))
    print_warnings(checked.warnings)
    if as_json:
        print_json(documents.document(status="ok", **checked.model_dump(mode="json")))
    else:
        print_page(tables.plan_page(checked))


@app.command()
def run(
    study: StudyPath,
    overrides: Overrides = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Use nothing of earlier runs.")] = False,
    store: StoreUrl = None,
    as_json: AsJson = False,
) -> None:
    """Tune. Carries on an unfinished run of the unchanged study."""
    from autotune.study.reader import read_study

    file = read_study(study, overrides or ())
    from autotune.cli.output import print_line
    from autotune.cli.progress import console_progress
    from autotune.workflows.home import find_home
    from autotune.workflows.tune import tune

    try:
        with console_progress() as progress:
            finished = tune(file, find_home(store), progress, fresh)
    except KeyboardInterrupt:
        print_line("Stopped. Finished trials are kept: run it again to carry on.", stderr=True)
        raise
    _print_result(finished, store, as_json, [])


@app.command()
def measure(
    study: StudyPath,
    rate: Annotated[float, typer.Option(metavar="R", help="Requests a second.")],
    seconds: Annotated[float, typer.Option(metavar="S", help="For how long.")] = 10,
    trial: TrialNumber = None,
    run: RunNumber = None,
    seed: Annotated[int | None, typer.Option(min=0, help="By default the study's.")] = None,
    overrides: Overrides = None,
    store: StoreUrl = None,
    as_json: AsJson = False,
) -> None:
    """One probe of the baseline, or of a trial."""
    from autotune.cli.output import print_json, print_page, print_warnings
    from autotune.report import documents, tables
    from autotune.study.reader import read_study
    from autotune.workflows.home import find_home
    from autotune.workflows.measure import measure

    file = read_study(study, overrides or ())
    found = measure(file, find_home(store), rate, seconds, trial, run, seed)
    print_warnings(found.warnings)
    if as_json:
        print_json(
            documents.measurement(found.probe, found.trial, found.conditions, found.warnings)
        )
    else:
        print_page(tables.probe_page(found.probe, found.trial, found.conditions))


@app.command("list")
def list_runs(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="One study's.")] = None,
    store: StoreUrl = None,
    as_json: AsJson = False,
) -> None:
    """List the runs in the store."""
    from autotune.cli.output import print_json, print_page
    from autotune.report import documents, tables
    from autotune.workflows.home import find_home

    with find_home(store).store() as opened:
        runs = opened.runs(name)
    if as_json:
        print_json(documents.listing(runs))
    else:
        print_page(tables.list_page(runs))


@app.command()
def front(
    name: Name, run: RunNumber = None, store: StoreUrl = None, as_json: AsJson = False
) -> None:
    """Show a run's front beside its baseline."""
    from autotune.workflows.home import find_home

    with find_home(store).store() as opened:
        found = opened.find(name, run)
    _print_result(found, store, as_json, [] if run is None else ["--run", str(run)])


@app.command()
def trials(
    name: Name, run: RunNumber = None, store: StoreUrl = None, as_json: AsJson = False
) -> None:
    """Show each config that a run measured, and why any was infeasible."""
    from autotune.cli.output import print_json, print_page
    from autotune.report import documents, tables
    from autotune.workflows.home import find_home

    with find_home(store).store() as opened:
        found = opened.find(name, run)
        journal = opened.trials(found)
    if as_json:
        print_json(documents.journal(found, journal))
    else:
        print_page(tables.trials_page(found, journal))


@app.command()
def export(
    name: Name,
    repository: Annotated[Path, typer.Argument(metavar="REPOSITORY", help="A model repository.")],
    trial: TrialNumber = None,
    native: Annotated[
        bool, typer.Option("--native", help="For Triton's own backend, if the runner was measured.")
    ] = False,
    run: RunNumber = None,
    store: StoreUrl = None,
    as_json: AsJson = False,
) -> None:
    """Write the winner, or another trial, as REPOSITORY/<model name>/."""
    from autotune.cli.output import print_json, print_line, print_warnings
    from autotune.report import documents
    from autotune.workflows.export import export
    from autotune.workflows.home import find_home

    done = export(name, repository, find_home(store), run, trial, native)
    print_warnings(done.warnings)
    if as_json:
        print_json(
            documents.exported(done.run, done.trial, done.folder, done.replaced, done.warnings)
            | {"as_measured": done.as_measured}
        )
        return
    print_line(
        f"Wrote {done.folder}: run {done.run.run}, trial {done.trial.trial}, {done.trial.config}"
    )
    if done.as_measured and done.trial.artifact and done.trial.artifact.requirements:
        print_line(
            f"Triton's Python environment needs {', '.join(done.trial.artifact.requirements)}"
        )
    if done.replaced:
        print_line(f"What it replaced is now {done.replaced}")


def _print_result(run: "Run", store: str | None, as_json: bool, flags: Sequence[str]) -> None:
    from autotune.cli.output import print_json, print_line, print_page, print_warnings
    from autotune.report import documents, tables
    from autotune.store.connect import parse_url

    print_warnings(run.warnings)
    if as_json:
        print_json(documents.result(run))
    else:
        print_page(tables.front_page(run))
    if run.nearest_miss:
        raise typer.Exit(NothingMeetsStudy.exit_code)
    if run.front and not as_json:
        if store:
            flags = [*flags, "--store", str(parse_url(store)) if "@" in store else store]
        names = ["--", run.study] if run.study.startswith("-") else [run.study]
        command = shlex.join([_own_name(), "export", *flags, *names, "model_repository"])
        print_line(f"\nTo export the winner:\n  {command}")


def _own_name() -> str:
    """As the user can type it, even where the environment is not activated."""
    script = sys.argv[0]
    if Path(script).name != "autotune":
        return "autotune"
    found = shutil.which("autotune")
    near = os.path.relpath(script)
    return "autotune" if found and Path(found).samefile(script) else min(near, script, key=len)
