"""The arguments and options that commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from autotune.errors import AutotuneError, BadInput

MOST = 2**31 - 1


def _studies(context: Context, incomplete: str) -> list[str]:
    """List the stored studies whose names begin with `incomplete`, for the shell's completion."""
    from autotune.ops.home import find_home

    try:
        with find_home(context.params.get("store")).store() as store:
            return [name for name in store.studies() if name.startswith(incomplete)]
    except AutotuneError:
        return []


StudyPath = Annotated[Path, Argument(metavar="STUDY", help="The study's YAML file.")]
Name = Annotated[str, Argument(metavar="NAME", help="The study's name.", autocompletion=_studies)]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
StoreUrl = Annotated[
    str | None, Option("--store", metavar="URL", help="Another database than the default.")
]
RunNumber = Annotated[
    int | None,
    Option("--run", metavar="ID", min=0, max=MOST, help="By default the latest finished."),
]
TrialNumber = Annotated[int | None, Option("--trial", metavar="N", help="A trial's number.")]
Overrides = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Override a key, as in target.p99_ms=20."),
]
WaitMinutes = Annotated[
    float,
    Option("--wait", metavar="MINUTES", min=0, max=10_000, help="For a device that is in use."),
]
RayAddress = Annotated[
    str | None, Option("--ray", metavar="ADDRESS", help="Use each GPU of this Ray cluster.")
]
Verbose = Annotated[bool, Option("--verbose", "-v", help="Show each decision, with its figures.")]
Details = Annotated[
    bool, Option("--details", help="Also show the lesser figures, and all conditions.")
]
AsCsv = Annotated[bool, Option("--csv", help="Print CSV.")]
AsMarkdown = Annotated[bool, Option("--markdown", help="Print Markdown.")]


def one_format(**asked: bool) -> str:
    """Return the output format whose flag is set, or "text". Refuse two at once."""
    chosen = [name for name, wanted in asked.items() if wanted]
    if len(chosen) > 1:
        raise BadInput(f"--{chosen[0]} and --{chosen[1]}", "these are two formats", "keep one")
    return chosen[0] if chosen else "text"
