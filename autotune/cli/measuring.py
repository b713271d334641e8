"""The commands that start a server."""

import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from autotune.cli.options import (
    AsJson,
    Overrides,
    RayAddress,
    RunNumber,
    StoreUrl,
    StudyPath,
    TrialNumber,
    Verbose,
    WaitMinutes,
)
from autotune.cli.result import own_name, print_result
from autotune.errors import BadInput
from autotune.log import log

app = typer.Typer()


@app.command()
def demo(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]")] = Path("autotune-demo"),
    overrides: Overrides = None,
    store: StoreUrl = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Write the quickstart study and run it. Needs no network and no GPU."""
    from autotune.cli.output import print_line
    from autotune.workflows.demo import write_quickstart

    study = write_quickstart(folder)
    print_line(f"The quickstart study is {study}", stderr=True)
    run(study, overrides, fresh=False, store=store, as_json=as_json, verbose=verbose)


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
    wait: WaitMinutes = 0,
    as_json: AsJson = False,
) -> None:
    """Write a commented study, fitted to a model and this machine."""
    from autotune.cli.output import print_json, print_line, print_warnings
    from autotune.ops.home import find_home
    from autotune.report import documents
    from autotune.workflows.init import from_model_analyzer, init

    if model and not analyzer:
        print_line("Loading the model, to time a few requests", stderr=True)
        written = [init(model, output, overrides or (), find_home(), wait * 60)]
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
            f"Wrote {study.path}. To tune: {shlex.join([own_name(), 'run', str(study.path)])}"
        )


@app.command()
def check(
    study: StudyPath,
    overrides: Overrides = None,
    wait: WaitMinutes = 0,
    store: StoreUrl = None,
    as_json: AsJson = False,
) -> None:
    """Validate a study, its data and the machine, without load."""
    from autotune.cli.output import print_json, print_page, print_warnings
    from autotune.report import documents, tables
    from autotune.study.reader import read_study

    file = read_study(study, overrides or ())
    from autotune.ops.home import find_home
    from autotune.workflows.check import check

    checked = check(file, find_home(store), wait * 60)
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
    wait: WaitMinutes = 0,
    ray: RayAddress = None,
    store: StoreUrl = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Tune. Carries on an unfinished run of the unchanged study."""
    from autotune.study.reader import read_study

    file = read_study(study, overrides or ())
    from autotune.cli.output import print_line
    from autotune.cli.progress import console_progress
    from autotune.ops.home import find_home
    from autotune.workflows.report import report
    from autotune.workflows.tune import RunOptions, tune

    home, options = find_home(store), RunOptions(fresh, wait * 60)
    try:
        with console_progress(verbose) as progress:
            if ray is None:
                finished = tune(file, home, progress, options)
            else:
                from autotune.workflows.fleet import tune_on_ray

                finished, *others = tune_on_ray(ray, file, home, progress, options)
                for other in others:
                    log.info("other hardware has a run of its own: see --run %d", other.run)
    except (KeyboardInterrupt, SystemExit):
        print_line("Stopped. Finished trials are kept: run it again to carry on.", stderr=True)
        raise
    try:
        _, page = report(finished.study, finished.run, None, home)
        print_line(f"The report is {min(str(page), os.path.relpath(page), key=len)}", stderr=True)
    except OSError as error:
        print_line(f"warning: the report could not be written: {error}", stderr=True)
    flags = ["--run", str(finished.run)] if ray else []
    print_result(finished, home, "json" if as_json else "text", flags)


@app.command()
def measure(
    study: StudyPath,
    rate: Annotated[float, typer.Option(metavar="R", help="Requests a second.")],
    seconds: Annotated[float, typer.Option(metavar="S", help="For how long.")] = 10,
    trial: TrialNumber = None,
    run: RunNumber = None,
    seed: Annotated[int | None, typer.Option(min=0, help="By default the study's.")] = None,
    wait: WaitMinutes = 0,
    overrides: Overrides = None,
    store: StoreUrl = None,
    as_json: AsJson = False,
) -> None:
    """One probe of the baseline, or of a trial."""
    from autotune.cli.output import print_json, print_page, print_warnings
    from autotune.ops.home import find_home
    from autotune.report import documents, tables
    from autotune.study.reader import read_study
    from autotune.workflows.measure import measure

    file = read_study(study, overrides or ())
    found = measure(file, find_home(store), rate, seconds, trial, run, seed, wait * 60)
    print_warnings(found.warnings)
    if as_json:
        print_json(
            documents.measurement(found.probe, found.trial, found.conditions, found.warnings)
        )
    else:
        print_page(tables.probe_page(found.probe, found.trial, found.conditions))
