"""The commands that look at a model that is being served."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option, Typer

from autotune.cli import options as opt
from autotune.cli.deploying import live_endpoint
from autotune.errors import BadInput, Regression

if TYPE_CHECKING:
    from autotune.ops.home import Home
    from autotune.ops.verifying.connection import Connection
    from autotune.serving.triton import Endpoint
    from autotune.workflows.verify import VerifyOptions

app = Typer()

MOST_SLOWDOWN = 1.5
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
    slowdown: Slowdown = MOST_SLOWDOWN,
    grpc_url: GrpcUrl = None,
    headers: Headers = None,
    as_json: opt.AsJson = False,
) -> None:
    """Check that a served model has the exported config, answers and speed. Exits 4 if not."""
    from autotune.cli import output
    from autotune.ops.verifying.connection import Connection
    from autotune.report import verification as shown
    from autotune.workflows.verify import VerifyOptions, verify

    options = VerifyOptions(rate, seconds, slowdown)
    done = verify(model, Connection.to(url, grpc_url, headers or ()), options)
    output.print_warnings(done.warnings)
    if as_json:
        output.print_json(shown.verification_document(done))
    else:
        for line in (*shown.verification_lines(done), "", shown.verdict_words(done)):
            output.print_line(line)
    raise Exit(Regression.exit_code if done.differences else 0)


@app.command()
def canary(
    folder: Annotated[
        Path, Argument(metavar="REPOSITORY/CANARY", help="A folder that 'export --as' wrote.")
    ],
    url: Annotated[
        str | None, Option("--url", metavar="URL", help="Compare it on this running server.")
    ] = None,
    promote: Annotated[bool, Option("--promote", help="Make it the live model.")] = False,
    remove: Annotated[bool, Option("--remove", help="Delete it, with its other models.")] = False,
    reload: Annotated[
        str | None,
        Option("--reload", metavar="URL", help="A Triton in explicit mode, to load or unload it."),
    ] = None,
    rate: Rate = None,
    seconds: Seconds = None,
    slowdown: Slowdown = MOST_SLOWDOWN,
    grpc_url: GrpcUrl = None,
    headers: Headers = None,
    store: opt.StoreUrl = None,
    as_json: opt.AsJson = False,
) -> None:
    """Compare a canary with the live model on a server; or promote it; or remove it."""
    if (url is not None) + promote + remove != 1:
        fix = "give --url URL to compare it, or --promote, or --remove; those two take --reload URL"
        raise BadInput("canary", "it does one of three things", fix)
    if url is not None:
        if reload:
            raise BadInput("--reload", "a comparison loads nothing", "leave it out")
        from autotune.ops.verifying.connection import Connection
        from autotune.workflows.verify import VerifyOptions

        options = VerifyOptions(rate, seconds, slowdown)
        _compare(folder, Connection.to(url, grpc_url, headers or ()), options, as_json)
        return
    given = {"--rate": rate, "--seconds": seconds, "--grpc-url": grpc_url}
    given["--max-slowdown"] = None if slowdown == MOST_SLOWDOWN else slowdown
    if unused := [flag for flag, value in given.items() if value is not None]:
        raise BadInput(unused[0], "that is for a comparison", "compare it first, with --url URL")
    from autotune.cli.late import find_home

    act = _promote if promote else _remove
    act(folder, find_home(store), live_endpoint(reload, headers), as_json)


def _compare(
    folder: Path, connection: "Connection", options: "VerifyOptions", as_json: bool
) -> None:
    from autotune.cli import output
    from autotune.report import verification as shown
    from autotune.workflows.canary import compare

    done = compare(folder, connection, options)
    own = done.verification
    output.print_warnings(own.warnings)
    if as_json:
        output.print_json(shown.comparison_document(done))
    else:
        for line in (*shown.verification_lines(own), ""):
            output.print_line(line)
        output.print_page([shown.sides_table(done)])
        for line in ("", *shown.comparison_lines(done), shown.verdict_words(own)):
            output.print_line(line)
        if not own.differences:
            output.print_line(f"To promote it: {_command('canary', folder, '--promote')}")
        output.print_line(f"To remove it: {_command('canary', folder, '--remove')}")
        output.print_line("For a Triton in explicit mode, add --reload URL to either.")
    raise Exit(Regression.exit_code if own.differences else 0)


def _promote(folder: Path, home: "Home", server: "Endpoint | None", as_json: bool) -> None:
    from autotune.cli.late import documents, output
    from autotune.workflows.canary import promote

    done = promote(folder, home, server)
    manifest, (*members, live) = done.manifest, done.folders
    output.print_warnings(done.warnings)
    if as_json:
        of = {"study": manifest.study, "run": manifest.run, "trial": manifest.measured.trial}
        shown = documents.document(**of, path=str(live), members=[each.name for each in members])
        shown |= {"replaced": done.replaced and str(done.replaced), "changed": done.changed}
        output.print_json(shown | {"warnings": done.warnings})
        return
    what = f"run {manifest.run}, trial {manifest.measured.trial}, {manifest.measured.config}"
    output.print_line(f"{live} is {'now' if done.changed else 'already'} {what}")
    if members:
        output.print_line(f"and beside it: {', '.join(each.name for each in members)}")
    if done.changed and not server:
        output.print_line("A Triton that polls loads it. Any other needs a reload or a restart.")
    if done.replaced:
        output.print_line(f"To undo this: {_command('rollback', live)}")
    output.print_line(
        f"Once no traffic goes to the canary: {_command('canary', folder, '--remove')}"
    )


def _remove(folder: Path, home: "Home", server: "Endpoint | None", as_json: bool) -> None:
    from autotune.cli.late import documents, output
    from autotune.workflows.canary import remove

    removed = list(map(str, remove(folder, home, server)))
    if as_json:
        output.print_json(documents.document(removed=removed, unloaded=server is not None))
        return
    output.print_line(f"{'Unloaded and removed' if server else 'Removed'} {', '.join(removed)}")
    if not server:
        output.print_line("A Triton that polls unloads it. Any other keeps it until it restarts.")


def _command(*words: object) -> str:
    from autotune.cli.output import own_name

    return shlex.join([own_name(), *map(str, words)])
