"""The command line: parse arguments, call one workflow, print."""

import io
import sys

from autotune.cli.signals import ending_on_signals
from autotune.errors import AutotuneError


def main() -> None:
    with ending_on_signals():
        from autotune.cli.commands import app

        if isinstance(sys.stdout, io.TextIOWrapper):  # a scheduler's locale may be ASCII
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            app()
        except (AutotuneError, OSError) as raised:
            from autotune.cli.output import print_error

            error = AutotuneError.of(raised) if isinstance(raised, OSError) else raised
            print_error(error)
            sys.exit(error.exit_code)
