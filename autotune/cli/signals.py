"""Makes Ctrl-C, SIGTERM and SIGHUP end a command cleanly, wherever they find it."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

RESEND_S = 0.05


@contextmanager
def ending_on_signals() -> Iterator[None]:
    """Within this, a signal unwinds the command, which exits with 128 plus its number."""
    received: list[int] = []

    def stop(number: int, _: object) -> None:
        received.append(number)
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    def resend(lost: "sys.UnraisableHookArgs") -> None:
        """Send a signal again that came where nothing can be raised, as in a finalizer."""
        if received and isinstance(lost.exc_value, KeyboardInterrupt | SystemExit):
            timer = threading.Timer(RESEND_S, os.kill, (os.getpid(), received[-1]))
            timer.daemon = True
            timer.start()
        else:
            sys.__unraisablehook__(lost)

    try:
        sys.unraisablehook = resend
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, stop)
        yield
    except (KeyboardInterrupt, Exception):  # a library may wrap the interruption in its own error
        if not received:
            raise
        sys.exit(128 + received[-1])
