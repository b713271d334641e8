"""The command line: parse arguments, call one workflow, print."""

import io
import signal
import sys

from autotune.errors import AutotuneError


def main() -> None:
    from autotune.cli.commands import app

    if isinstance(sys.stdout, io.TextIOWrapper):  # a scheduler's locale may be ASCII
        sys.stdout.reconfigure(errors="backslashreplace")
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that it ends as it would on Ctrl-C
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        app()
    except (AutotuneError, OSError) as raised:
        from autotune.cli.output import print_error

        error = AutotuneError.of(raised) if isinstance(raised, OSError) else raised
        print_error(error)
        sys.exit(error.exit_code)
