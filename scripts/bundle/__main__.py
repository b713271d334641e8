"""Packs autotune, the embedded Triton and their dependencies for a host with no network."""

import argparse
import os
import sys
import tempfile
import tomllib
from collections.abc import Sequence
from pathlib import Path

from packaging.requirements import Requirement

from autotune.errors import AutotuneError, BadInput, suggest
from scripts.bundle import layout
from scripts.bundle.freeze import read_freeze
from scripts.bundle.selection import TRITON, for_python, select
from scripts.bundle.wheels import Pip

PYTHONS = ("3.11", "3.12", "3.13")


def read_pins(python: str) -> list[Requirement]:
    """Return the lines of constraints.txt that apply to that version of Python."""
    lines = (layout.ROOT / "constraints.txt").read_text().splitlines()
    return for_python((Requirement(line) for line in lines if line[:1].isalnum()), python)


def read_requirements(extras: Sequence[str], python: str) -> list[Requirement]:
    """Return what autotune requires with these extras and the embedded Triton."""
    project = tomllib.loads((layout.ROOT / "pyproject.toml").read_text())["project"]
    known = project["optional-dependencies"]
    lines = [*project["dependencies"], "packaging>=22"]  # the check on the host uses packaging
    for extra in extras if "embedded-gpu" in extras else ["embedded", *extras]:
        if extra not in known:
            raise BadInput("--extra", f"autotune has no extra '{extra}'", suggest(extra, known))
        lines += known[extra]
    # The extras leave Triton out on Python 3.13, where pip could not install its requirements.
    triton = [pin for pin in read_pins(python) if pin.name == TRITON]
    return for_python(map(Requirement, lines), python) + triton


def make_bundle(archive: Path, python: str, freeze: Path | None, extras: Sequence[str]) -> None:
    """Write the bundle, and print what it holds."""
    if not archive.name.endswith(".tar.xz") or archive.is_dir():
        raise BadInput(archive, "a bundle is a .tar.xz file", "give a name like autotune.tar.xz")
    if not archive.parent.is_dir() or not os.access(archive.parent, os.W_OK):
        cause = "there is no such folder, or it cannot be written"
        raise BadInput(archive.parent, cause, "make the folder, or name another")
    have = read_freeze(freeze) if freeze else {}
    wanted = read_requirements(extras, python)
    with tempfile.TemporaryDirectory() as scratch:
        bundle = Path(scratch) / "autotune-bundle"
        pip = Pip(python, read_pins(python), Path(scratch))
        print(f"Downloading packages for Python {python}", file=sys.stderr)
        selection = select(wanted, have, python, pip.resolve)
        pip.unpack(selection.packed.values(), bundle / "packages")
        layout.trim(bundle / "packages", python)
        layout.add_autotune(bundle)
        layout.write_manifest(bundle, python, selection)
        print("Compressing", file=sys.stderr)
        layout.compress(bundle, archive)
    print("packed:", ", ".join(sorted(selection.packed)))
    print("left to the host:", ", ".join(sorted(selection.from_host)) or "nothing")
    print(f"{archive}: {archive.stat().st_size / 2**20:.1f} MiB, for Python {python}")


def main() -> int:
    """Run the command, and return its exit code."""
    parser = argparse.ArgumentParser(prog="scripts/bundle.sh", description=__doc__)
    parser.add_argument("archive", type=Path, metavar="OUT.tar.xz", help="the file to write")
    parser.add_argument(
        "--python", choices=PYTHONS, default="3.12", help="the host's Python (default: 3.12)"
    )
    parser.add_argument(
        "--have", type=Path, metavar="FILE", help="the host's pip freeze: what it has is left out"
    )
    parser.add_argument(
        "--extra", action="append", default=[], metavar="NAME", help="also pack this extra"
    )
    options = parser.parse_args()
    extras = [name.strip() for given in options.extra for name in given.split(",")]
    try:
        make_bundle(options.archive, options.python, options.have, extras)
    except OSError as error:
        print(f"error: {AutotuneError.of(error)}", file=sys.stderr)
        return 1
    except AutotuneError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code
    return 0


if __name__ == "__main__":
    sys.exit(main())
