"""The commands that look at a model that is being served."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option, Typer

from autotune.cli import options as opt
from autotune.errors import Regression

if TYPE_CHECKING:
    from autotune.records.verification import Check, Verification

app = Typer()

URL_HELP = "The running server, as in http://localhost:8000."
GrpcUrl = Annotated[
    str | None, Option("--grpc-url", metavar="URL", help="For a model that streams its answers.")
]
Headers = Annotated[
    list[str] | None,
    Option("--header", metavar="'NAME: ${VARIABLE}'", help="To send with each request."),
]
Rate = Annotated[
    float | None, Option("--rate", metavar="R", help="Also send this many requests a second.")
]
Seconds = Annotated[
    float | None,
    Option(
        "--seconds", metavar="S", help="Of --rate (10), or of watching the traffic that it has."
    ),
]
Slowdown = Annotated[
    float,
    Option("--max-slowdown", metavar="FACTOR", help="How many times as long the model may take."),
]


@app.command()
def verify(
    model: Annotated[Path, Argument(metavar="REPOSITORY/MODEL", help="An exported folder.")],
    url: Annotated[str, Option("--url", metavar="URL", help=URL_HELP)],
    rate: Rate = None,
    seconds: Seconds = None,
    slowdown: Slowdown = 1.5,
    grpc_url: GrpcUrl = None,
    headers: Headers = None,
    as_json: opt.AsJson = False,
) -> None:
    """Check that a served model has the exported config, answers and speed. Exits 4 if not."""
    from autotune.cli.late import documents, output
    from autotune.ops.verifying.connection import Connection
    from autotune.workflows.verify import VerifyOptions, verify

    options = VerifyOptions(rate, seconds, slowdown)
    done = verify(model, Connection.to(url, grpc_url, headers or ()), options)
    output.print_warnings(done.warnings)
    if as_json:
        output.print_json(documents.document(**_published(done)))
    else:
        _print_verification(done)
    raise Exit(Regression.exit_code if done.differences else 0)


def _published(done: "Verification") -> dict[str, Any]:
    from autotune.cli.late import documents

    probe = done.probe and done.probe.model_dump(
        mode="json", include={*documents.MEASUREMENT.split()}
    )
    return done.model_dump(mode="json") | {"probe": probe, "passed": not done.differences}


def _print_verification(done: "Verification") -> None:
    from autotune.cli.late import output
    from autotune.report.text import figure, target_words

    rate = f"{figure(done.promised_rps)} requests/s" if done.promised_rps else "no confirmed rate"
    output.print_line(
        f"{done.model} at {done.url}: {done.study}, run {done.run}, trial {done.trial}"
    )
    output.print_line(f"Promised: {rate} at {target_words(done.target)} ({done.measured_on})\n")
    _print_checks(done.checks)
    unchecked = [check.name for check in done.checks if check.outcome == "unchecked"]
    if differing := [check.name for check in done.differences]:
        output.print_line(f"\nIt differs from the export in: {', '.join(differing)}.")
    elif unchecked:
        output.print_line(f"\nNo difference was found. Not checked: {', '.join(unchecked)}.")
    else:
        output.print_line("\nIt is served as it was exported.")


def _print_checks(checks: Sequence["Check"]) -> None:
    from autotune.cli.late import output

    outcomes = {"ok": "ok", "differs": "DIFFERS", "unchecked": "not checked"}
    width = max(len(outcomes[check.outcome]) for check in checks)
    for check in checks:
        output.print_line(f"  {check.name:<10}{outcomes[check.outcome]:<{width}}  {check.words}")
