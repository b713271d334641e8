"""Finds the tritonserver binary in NVIDIA's nvidia-pytriton wheel, and what it needs to start.

The "stub" is the program in which Triton's Python backend runs each instance of a model.
"""

from __future__ import annotations  # a bundle's host check imports this under older Pythons

import importlib.util
import os
import platform
import re
import site
import subprocess
import sys
import sysconfig
from pathlib import Path

from autotune.errors import BadInput, install_command

PLACE = "server.launch"
# For each library, its package on Debian and Ubuntu, and on Fedora and RHEL.
SYSTEM_PACKAGES = {
    "libz.so.1": ("zlib1g", "zlib"),
    "libstdc++.so.6": ("libstdc++6", "libstdc++"),
    "libgcc_s.so.1": ("libgcc-s1", "libgcc"),
    "libexpat.so.1": ("libexpat1", "expat"),
}


def find_server() -> Path:
    """Return the wheel's tritonserver folder, or raise BadInput if it cannot run here."""
    root, python = server_folder(), sysconfig.get_python_version()
    if root is None:
        fix = install_command("embedded")
        if sys.version_info >= (3, 13):
            fix += ", and then: pip install --no-deps nvidia-pytriton==0.7.0"
        missing = BadInput(PLACE, "the embedded Triton (nvidia-pytriton) is not installed", fix)
        raise glibc_problem() or missing
    if not _stub(root, python).exists():
        cause = f"this nvidia-pytriton has no support for Python {platform.python_version()}"
        raise BadInput(PLACE, cause, "use nvidia-pytriton 0.7.0, with Python 3.11 to 3.13")
    if problems := system_problems(root, python):
        causes = "; ".join(problem.cause for problem in problems)
        raise BadInput(PLACE, causes, "; ".join(dict.fromkeys(problem.fix for problem in problems)))
    return root


def server_folder() -> Path | None:
    """Return the wheel's tritonserver folder if it is installed, without importing the package."""
    package = importlib.util.find_spec("pytriton")
    return Path(package.origin).parent / "tritonserver" if package and package.origin else None


def glibc_problem() -> BadInput | None:
    """Return an error if this system's C library is too old for the wheel, or is not glibc."""
    library, release = platform.libc_ver()
    if library == "glibc" and tuple(map(int, release.split(".")[:2])) >= (2, 35):
        return None
    found = f"glibc {release}" if library == "glibc" else "no glibc"
    cause = f"the embedded Triton needs Linux with glibc 2.35 or newer, and this system has {found}"
    return BadInput(PLACE, cause, "use Ubuntu 22.04, Debian 12 or newer")


def system_problems(root: Path, python: str) -> list[BadInput]:
    """List all that this system lacks to run the server, with the stub for that version of Python.

    Triton does not notice a stub that cannot start, and waits for it until the load times out.
    """
    problems = [problem] if (problem := glibc_problem()) else []
    if platform.libc_ver()[0] != "glibc":
        return problems
    programs = [root / "bin" / "tritonserver", _stub(root, python)]
    if not all(os.access(program, os.X_OK) for program in programs):
        fix = "install or unpack it again, on a file system that is not mounted noexec"
        return [*problems, BadInput(PLACE, f"the programs in {root} may not be run", fix)]
    ldd = ["ldd", *map(str, programs), str(root / "backends" / "python" / "libtriton_python.so")]
    done = subprocess.run(ldd, capture_output=True, env=dict(environment(), LC_ALL="C"))
    report = (done.stdout + done.stderr).decode(errors="replace")
    # The wheel's libraries find each other only by way of the program that loads them.
    own = {path.name for path in (root.parents[1] / "nvidia_pytriton.libs").glob("*")}
    for library in sorted(set(re.findall(r"(\S+) => not found", report)) - own):
        cause = f"the embedded Triton needs {library}, which is missing"
        problems.append(BadInput(PLACE, cause, _how_to_get(library, python)))
    if versions := set(re.findall(r"version .((?:GLIBCXX|CXXABI)_[\d.]+). not found", report)):
        cause = f"libstdc++.so.6 is too old for the embedded Triton: it lacks {max(versions)}"
        fix = "put the folder of a libstdc++.so.6 from GCC 12 or newer first on LD_LIBRARY_PATH"
        problems.append(BadInput(PLACE, cause, fix))
    return problems


def _how_to_get(library: str, python: str) -> str:
    elsewhere = "copy it from the same release of this system to a folder on LD_LIBRARY_PATH"
    if library in SYSTEM_PACKAGES:
        debian, fedora = SYSTEM_PACKAGES[library]
        return f"install the package {debian} (on RHEL, {fedora}), or {elsewhere}"
    if not library.startswith("libpython"):
        return f"install the package that has {library}, or {elsewhere}"
    # Debian compiles modules such as math into libpython, so another build's will not do.
    if sys.base_prefix == "/usr":
        debian = "libpython3.12t64 or libpython3.12" if python == "3.12" else f"libpython{python}"
        return (
            f"install the package {debian} (on RHEL, python{python}-libs), or unpack that package "
            "and put the library's folder on LD_LIBRARY_PATH. Another Python build's will not work"
        )
    return f"use a Python {python} that has it: the system's, or one built with --enable-shared"


def _stub(root: Path, python: str) -> Path:
    return root / "python_backend_stubs" / python / "triton_python_backend_stub"


def link_backends(root: Path, folder: Path) -> None:
    """Lay out the Python backend in a folder, with the stub that matches this interpreter."""
    (folder / "python").mkdir(parents=True)
    stub = _stub(root, sysconfig.get_python_version())
    for file in (*(root / "backends" / "python").iterdir(), stub):
        if file.is_file():
            (folder / "python" / file.name).symlink_to(file)


def _python_for_stub(scratch: Path) -> Path:
    """Return the folder of a Python in which the stub imports the same packages as this process.

    The stub ignores PYTHONPATH, where a bundle has its packages, and the user's site-packages.
    If either is in use, it gets a virtual environment in `scratch` that points to all of them.
    """
    ignored = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if site.ENABLE_USER_SITE:
        ignored.append(site.getusersitepackages())
    if not any(map(os.path.isdir, ignored)):
        return Path(sys.executable).parent
    import venv  # late, since a bundle's host check imports this file before every command

    folder, lines = scratch / "python", []
    venv.create(folder, symlinks=True)
    for number, entry in enumerate(filter(os.path.isdir, (*ignored, *site.getsitepackages()))):
        path = Path(entry).absolute()
        if not str(path).isascii():  # the stub cannot open such a path, but can a link to it
            (folder / f"link-{number}").symlink_to(path)
            path = folder / f"link-{number}"
        lines.append(f"import site; site.addsitedir({str(path)!r})\n")
    packages = folder / "lib" / f"python{sysconfig.get_python_version()}" / "site-packages"
    (packages / "autotune.pth").write_text("".join(lines))
    return folder / "bin"


def environment(scratch: Path | None = None) -> dict[str, str]:
    """Return the environment in which Triton's Python stub finds libpython and, by PATH, its
    packages. With a `scratch` that lasts as long as the server, it finds PYTHONPATH's too."""
    # A relocated interpreter's LIBDIR may name the place where it was built.
    libraries = [sysconfig.get_config_var("LIBDIR"), f"{sys.base_prefix}/lib"]
    environment = dict(os.environ)

    def prepend(name: str, *paths: str) -> None:
        environment[name] = os.pathsep.join(filter(None, (*paths, environment.get(name))))

    prepend("PATH", str(Path(sys.executable).parent))
    if scratch:
        prepend("PATH", str(_python_for_stub(scratch)))
    prepend("LD_LIBRARY_PATH", *libraries)
    if sys.version_info >= (3, 13):
        # The wheel bundles libpython 3.13.0, which cannot run a later 3.13's standard library.
        own = (Path(folder) / "libpython3.13.so.1.0" for folder in libraries if folder)
        prepend("LD_PRELOAD", *[str(path) for path in own if path.exists()][:1])
    return environment
