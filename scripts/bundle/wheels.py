"""Has pip resolve, download and unpack wheels for the host's version of Python."""

import platform
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib.metadata import PathDistribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

from autotune.errors import AutotuneError
from scripts.bundle.selection import TRITON, Wheel

GLIBC_MINOR = 35  # the embedded Triton needs glibc 2.35, so other wheels may as well


@dataclass(frozen=True)
class Pip:
    """Runs pip for a version of Python, within `constraints`, with its files in `scratch`."""

    python: str
    constraints: Sequence[Requirement]
    scratch: Path

    def resolve(self, requirements: Sequence[Requirement]) -> dict[str, Wheel]:
        """Download wheels that meet the requirements and their own, and return them by name."""
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        constraints = folder / "constraints.txt"
        constraints.write_text("".join(f"{each}\n" for each in self.constraints))
        download = ["download", f"--dest={folder}", f"--constraint={constraints}"]
        triton = [str(each) for each in requirements if canonicalize_name(each.name) == TRITON]
        if others := [str(each) for each in requirements if str(each) not in triton]:
            self._run(*download, *others)
        if triton:
            self._run(*download, "--no-deps", *triton)
        return dict(map(_read_wheel, folder.glob("*.whl")))

    def unpack(self, wheels: Iterable[Wheel], folder: Path) -> None:
        """Install the wheels, and nothing else, into a folder."""
        flags = ["--no-deps", "--no-index", "--no-compile", "--no-warn-conflicts"]
        self._run("install", f"--target={folder}", *flags, *(str(each.path) for each in wheels))

    def _run(self, *arguments: str) -> None:
        systems = [f"manylinux_2_{minor}" for minor in range(GLIBC_MINOR, 16, -1)]
        platforms = [
            f"--platform={each}_{platform.machine()}" for each in (*systems, "manylinux2014")
        ]
        host = [f"--python-version={self.python}", "--only-binary=:all:", *platforms]
        command = [sys.executable, "-m", "pip", *arguments, "--quiet", *host]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if done.returncode:
            cause = f"it failed for Python {self.python}:\n{done.stderr.strip()[-2000:]}"
            fix = "check that pip reaches its index, and that constraints.txt suits that Python"
            raise AutotuneError(f"pip {arguments[0]}", cause, fix)


def _read_wheel(path: Path) -> tuple[str, Wheel]:
    name, version, _, _ = parse_wheel_filename(path.name)
    with zipfile.ZipFile(path) as archive:
        [info] = (each for each in zipfile.Path(archive).iterdir() if each.suffix == ".dist-info")
        requires = PathDistribution(info).requires or []
    return name, Wheel(path, version, tuple(map(Requirement, requires)))
