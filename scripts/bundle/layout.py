"""Fills the bundle's folder around the unpacked packages, and packs it."""

import json
import os
import platform
import shutil
import subprocess
from pathlib import Path

from autotune import __version__
from autotune.errors import AutotuneError
from scripts.bundle.selection import Selection

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]


def trim(packages: Path, python: str) -> None:
    """Delete the large parts of packages that autotune never reads."""
    _keep_only(packages / "pytriton", "__init__.py", "tritonserver")
    _keep_only(packages / "pytriton" / "tritonserver" / "python_backend_stubs", python)
    _keep_only(packages / "plotly", "__init__.py", "package_data")
    _keep_only(packages / "plotly" / "package_data", "plotly.min.js")
    if python != "3.13":
        for library in packages.glob("nvidia_pytriton.libs/libpython3-*"):
            library.unlink()
    # These hold a Jupyter extension, and commands that name the packing machine's interpreter.
    for name in ("share", "bin"):
        shutil.rmtree(packages / name, ignore_errors=True)


def _keep_only(folder: Path, *names: str) -> None:
    for path in list(folder.glob("*")):
        if path.name in names:
            continue
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def add_autotune(bundle: Path) -> None:
    """Copy in the package, the commands, and the parts of the checkout that they run."""
    _copy(ROOT / "autotune", bundle / "packages" / "autotune")
    _copy(ROOT / "search_spaces", bundle / "packages" / "autotune" / "search_spaces")
    for name in ("scripts", "tests"):
        _copy(ROOT / name, bundle / "checkout" / name)
    # Without this file, any package of the host's that is called "scripts" would hide these.
    (bundle / "checkout" / "scripts" / "__init__.py").touch()
    shutil.copy(ROOT / "pyproject.toml", bundle / "checkout")  # it has pytest's settings
    _copy(ROOT / "docs", bundle / "docs")
    shutil.copy(ROOT / "LICENSE", bundle)
    _copy(HERE / "commands", bundle)


def _copy(source: Path, target: Path) -> None:
    ignore = shutil.ignore_patterns("__pycache__", ".*")
    shutil.copytree(source, target, ignore=ignore, dirs_exist_ok=True)


def write_manifest(bundle: Path, python: str, selection: Selection) -> None:
    """Record what the bundle holds and what it needs, for the check on the host."""
    manifest = {
        "autotune": __version__,
        "python": python,
        "machine": platform.machine(),
        "packed": {name: str(wheel.version) for name, wheel in sorted(selection.packed.items())},
        "from_host": {name: str(allowed) for name, allowed in sorted(selection.from_host.items())},
    }
    (bundle / "bundle.json").write_text(json.dumps(manifest, indent=2) + "\n")
    (bundle / "python-version").write_text(f"{python}\n")  # for the commands' shell code


def compress(bundle: Path, archive: Path) -> None:
    """Write the folder as a tar.xz that any user can read. XZ_OPT overrides xz's level."""
    partial = archive.absolute().with_name(f"{archive.name}.partial")
    anonymous = ["--owner=0", "--group=0", "--numeric-owner", "--mode=a+rX,go-w", "--sort=name"]
    command = ["tar", "-cJf", str(partial), *anonymous, "-C", str(bundle.parent), bundle.name]
    try:
        if subprocess.call(command, env={"XZ_OPT": "-9"} | dict(os.environ)):
            fix = "check the free space there, and that GNU tar and xz are installed"
            raise AutotuneError(archive, "tar could not write it", fix)
        partial.replace(archive)
    finally:
        partial.unlink(missing_ok=True)
