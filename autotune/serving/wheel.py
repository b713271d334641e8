"""The tritonserver binary in NVIDIA's nvidia-pytriton wheel, and what it needs to start."""

import importlib.util
import os
import platform
import sys
import sysconfig
from pathlib import Path

from autotune.errors import BadInput, install_command

PLACE = "server.launch"


def find_server() -> Path:
    """The wheel's tritonserver folder. The package itself is never imported."""
    library, release = platform.libc_ver()
    if library != "glibc" or tuple(map(int, release.split(".")[:2])) < (2, 35):
        fix = "use Ubuntu 22.04, Debian 12 or newer"
        raise BadInput(PLACE, "the embedded Triton needs Linux with glibc 2.35 or newer", fix)
    package = importlib.util.find_spec("pytriton")
    if package is None or package.origin is None:
        fix = install_command("embedded")
        if sys.version_info >= (3, 13):
            fix += ", and then: pip install --no-deps nvidia-pytriton==0.7.0"
        raise BadInput(PLACE, "the embedded Triton (nvidia-pytriton) is not installed", fix)
    root = Path(package.origin).parent / "tritonserver"
    if not _stub(root).exists():
        cause = f"this nvidia-pytriton has no support for Python {platform.python_version()}"
        raise BadInput(PLACE, cause, "use nvidia-pytriton 0.7.0, with Python 3.11 to 3.13")
    return root


def _stub(root: Path) -> Path:
    python = sysconfig.get_python_version()
    return root / "python_backend_stubs" / python / "triton_python_backend_stub"


def link_backends(root: Path, folder: Path) -> None:
    """The Python backend, with the stub that matches this interpreter."""
    (folder / "python").mkdir(parents=True)
    for file in (*(root / "backends" / "python").iterdir(), _stub(root)):
        if file.is_file():
            (folder / "python" / file.name).symlink_to(file)


def environment() -> dict[str, str]:
    """The stub finds its Python environment by PATH, and hangs if it cannot find libpython."""
    # A relocated interpreter's LIBDIR may name the place where it was built.
    libraries = [sysconfig.get_config_var("LIBDIR"), f"{sys.base_prefix}/lib"]
    environment = dict(os.environ)

    def prepend(name: str, *paths: str) -> None:
        environment[name] = os.pathsep.join(filter(None, (*paths, environment.get(name))))

    prepend("PATH", str(Path(sys.executable).parent))
    prepend("LD_LIBRARY_PATH", *libraries)
    if sys.version_info >= (3, 13):
        # The wheel bundles libpython 3.13.0, which cannot run a later 3.13's standard library.
        own = (Path(folder) / "libpython3.13.so.1.0" for folder in libraries if folder)
        prepend("LD_PRELOAD", *[str(path) for path in own if path.exists()][:1])
    return environment
