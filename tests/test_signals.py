"""A signal ends a command with its exit code and no traceback, wherever it comes."""

import signal
import subprocess
import sys

import pytest

PROGRAM = """
import signal, time
from autotune.cli.signals import ending_on_signals

signal.signal(signal.SIGINT, signal.default_int_handler)

class Finalized:
    def __del__(self):
        signal.raise_signal({number})

def wrapped():
    try:
        signal.raise_signal({number})
    except BaseException as error:
        raise RuntimeError from error

with ending_on_signals():
    {work}
    time.sleep(60)
"""


@pytest.mark.parametrize(
    ("work", "number"),
    [
        ("signal.raise_signal(2)", signal.SIGINT),
        ("Finalized()", signal.SIGINT),
        ("Finalized()", signal.SIGTERM),
        ("wrapped()", signal.SIGTERM),
    ],
)
def test_a_signal_is_neither_lost_nor_shown_as_a_fault(work, number):
    program = PROGRAM.format(work=work, number=int(number))
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (128 + number, "")
