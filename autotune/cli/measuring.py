"""The commands that start a server."""

import os
import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from autotune.cli import options as opt
from autotune.errors import BadInput
from autotune.log import log

app = Typer()


@app.command()
def demo(
    folder: Annotated[Path, Argument(metavar="[DIR]")] = Path("autotune-demo"),
    overrides: opt.Overrides = None,
    store: opt.StoreUrl = None,
    as_json: opt.AsJson = False,
    verbose: opt.Verbose = False,
    details: opt.Details = False,
) -> None:
    """Write the quickstart study and run it. Needs no network and no GPU."""
    from autotune.cli.late import output
    from autotune.workflows.demo import write_quickstart

    study = write_quickstart(folder)
    output.print_note(f"The quickstart study is {study}")
    run(
        study,
        overrides,
        fresh=False,
        store=store,
        as_json=as_json,
        verbose=verbose,
        details=details,
    )


@app.command()
def init(
    model: Annotated[
        str | None, Argument(metavar="[MODEL]", help="A file, a folder or ORG/REPO")
    ] = None,
    analyzer: Annotated[
        Path | None,
        Option("--from-model-analyzer", metavar="FILE", help="Convert that tool's YAML."),
    ] = None,
    path: Annotated[
        Path | None,
        Option(
            "--output", "-o", metavar="FILE", help="By default named after the model; - prints."
        ),
    ] = None,
    overrides: opt.Overrides = None,
    wait: opt.WaitMinutes = 0,
    as_json: opt.AsJson = False,
) -> None:
    """Write a commented study, fitted to a model and this machine."""
    from autotune.cli.late import documents, find_home, output
    from autotune.workflows.init import STDOUT, from_model_analyzer, init

    if model and not analyzer:
        output.print_note("Loading the model, to time a few requests")
        with output.notes_shown():
            written = [init(model, path, overrides or (), find_home(), wait * 60)]
    elif analyzer and not model:
        written = from_model_analyzer(analyzer, path, overrides or ())
    else:
        raise BadInput("init", "it needs one source", "give MODEL or --from-model-analyzer FILE")
    warnings = [warning for study in written for warning in study.warnings]
    output.print_warnings(warnings)
    if as_json:
        studies = [
            {"path": str(s.path), "not_carried_over": s.not_carried_over, "text": s.text}
            for s in written
        ]
        output.print_json(documents.document(studies=studies, warnings=warnings))
        return
    if path == STDOUT:
        print(written[0].text, end="")
        return
    for study in written:
        command = shlex.join([output.own_name(), "run", str(study.path)])
        output.print_line(f"Wrote {study.path}. To tune: {command}")


@app.command()
def check(
    study: opt.StudyPath,
    overrides: opt.Overrides = None,
    wait: opt.WaitMinutes = 0,
    store: opt.StoreUrl = None,
    as_json: opt.AsJson = False,
) -> None:
    """Validate a study, its data and the machine, without load."""
    from autotune.cli.late import documents, find_home, output, read_study, tables

    file = read_study(study, overrides or ())  # first, so that a mistake in it shows at once
    from autotune.workflows.check import check

    with output.notes_shown():
        checked = check(file, find_home(store), wait * 60)
    output.print_warnings(checked.warnings)
    if as_json:
        output.print_json(documents.document(status="ok", **checked.model_dump(mode="json")))
    else:
        output.print_page(tables.plan_page(checked))


@app.command()
def run(
    study: opt.StudyPath,
    overrides: opt.Overrides = None,
    fresh: Annotated[bool, Option("--fresh", help="Use nothing of earlier runs.")] = False,
    wait: opt.WaitMinutes = 0,
    ray: opt.RayAddress = None,
    store: opt.StoreUrl = None,
    as_json: opt.AsJson = False,
    verbose: opt.Verbose = False,
    details: opt.Details = False,
) -> None:
    """Tune a study's model, or carry on an unfinished run of the unchanged study."""
    from autotune.cli.late import find_home, output, read_study

    file = read_study(study, overrides or ())  # first, so that a mistake in it shows at once
    from autotune.cli.progress import console_progress
    from autotune.workflows.fleet import tune_on_ray
    from autotune.workflows.report import report
    from autotune.workflows.tune import RunOptions, tune

    home, options = find_home(store), RunOptions(fresh, wait * 60)
    try:
        with console_progress(verbose) as progress:
            if ray is None:
                finished = tune(file, home, progress, options)
            else:
                finished, *others = tune_on_ray(ray, file, home, progress, options)
                for other in others:
                    log.info("other hardware has a run of its own: see --run %d", other.run)
    except (KeyboardInterrupt, SystemExit):
        output.print_note("Stopped. Finished trials are kept: run it again to carry on.")
        raise
    try:
        _, page = report(finished.study, finished.run, None, home)
        output.print_note(f"The report is {min(str(page), os.path.relpath(page), key=len)}")
    except OSError as error:
        output.print_note(f"warning: the report could not be written: {error}")
    flags = ["--run", str(finished.run)] if ray else []
    output.print_result(finished, "json" if as_json else "text", [*flags, *home.flags], details)


@app.command()
def measure(
    study: opt.StudyPath,
    rate: Annotated[float, Option(metavar="R", help="Requests a second.")],
    seconds: Annotated[float, Option(metavar="S", help="For how long.")] = 10,
    trial: opt.TrialNumber = None,
    run: opt.RunNumber = None,
    seed: Annotated[int | None, Option(min=0, help="By default the study's.")] = None,
    wait: opt.WaitMinutes = 0,
    overrides: opt.Overrides = None,
    store: opt.StoreUrl = None,
    as_json: opt.AsJson = False,
    details: opt.Details = False,
) -> None:
    """Send load at one rate to the baseline, or to a trial, and show its latency."""
    from autotune.cli.late import documents, find_home, output, read_study, tables
    from autotune.workflows.measure import measure

    file = read_study(study, overrides or ())
    found = measure(file, find_home(store), rate, seconds, trial, run, seed, wait * 60)
    output.print_warnings(found.warnings)
    measured = found.probe, found.trial, found.conditions
    if as_json:
        output.print_json(documents.measurement(*measured, found.warnings))
    else:
        output.print_page(tables.probe_page(*measured, details))
