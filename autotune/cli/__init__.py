"""The command line: parse arguments, call one workflow, print."""

import sys

from autotune.errors import AutotuneError


def main() -> None:
    from autotune.cli.commands import app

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
