"""Runs a server's own trtexec, wherever that is."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from autotune.serving.process import Guarded, ending, scratch_folder
from autotune.variants.backend import Trtexec
from autotune.variants.backends.tensorrt import OUT_OF_MEMORY

USUAL_PLACE = Path("/usr/src/tensorrt/bin")
HELP_TIMEOUT_S = 120
Starter = Callable[[Sequence[str], Path], Guarded]  # starts trtexec with flags, in a folder


def find_trtexec(start: Starter, origin: str = "") -> Trtexec | None:
    """Return the trtexec that `start` runs, or None if it does not tell its version."""
    with start(["--help"], scratch_folder()) as process:
        process.exit_code(HELP_TIMEOUT_S)
        banner = re.search(r"\[TensorRT v(\d+)\]", "\n".join(process.output(whole=True)))
    if banner is None:
        return None
    number = int(banner[1])
    major, rest = divmod(number, 10_000 if number >= 10_000 else 1000)  # version 8 has four digits

    @contextmanager
    def run(flags: Sequence[str], timeout_s: float, folder: Path) -> Iterator[str | None]:
        with start(flags, folder) as process:
            code = process.exit_code(timeout_s)
            if code is None:
                yield f"trtexec was stopped after {timeout_s:.0f} s: raise budget.build_minutes"
            else:
                yield f"trtexec {ending(code)}: {_first_errors(process)}" if code else None

    return Trtexec(f"{major}.{rest // 100}.{rest % 100}", origin, run)


def _first_errors(process: Guarded) -> str:
    lines = process.output(whole=True)
    errors = [line.partition("[E] ")[2] for line in lines if "[E] " in line]
    causes = [error for error in errors if OUT_OF_MEMORY.search(error)][:1]
    return "; ".join(dict.fromkeys([*causes, *errors[:2]] or lines[-2:]))[:1000]
