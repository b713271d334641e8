"""The command line: parse arguments, call one workflow, print."""

import io
import sys

from autotune.errors import AutotuneError


def main() -> None:
    from autotune.cli.commands import app

    if isinstance(sys.stdout, io.TextIOWrapper):  # a scheduler's locale may be ASCII
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except AutotuneError as error:
        _fail(error)
    except OSError as error:
        fix = "check that path, its permissions, and the free space"
        _fail(AutotuneError(error.filename or "autotune", error.strerror or str(error), fix))


def _fail(error: AutotuneError) -> None:
    from autotune.cli.output import print_error

    print_error(error)
    sys.exit(error.exit_code)
