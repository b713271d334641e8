"""A tritonserver that is installed on this machine, as it is inside NVIDIA's image."""

import os
import shutil
from functools import cached_property
from pathlib import Path
from typing import Any

from autotune.errors import BadInput
from autotune.hardware.nvml import Card
from autotune.serving.launched import LaunchedServer, Start
from autotune.serving.process import Guarded, server_environment
from autotune.serving.trtexec import USUAL_PLACE, find_trtexec
from autotune.study.spec import StudyFile
from autotune.variants.backends import backend_named

INSTALLATION = Path("/opt/tritonserver")


def find_binary(name: str, usual: Path) -> Path | None:
    found = shutil.which(name) or shutil.which(usual / name)
    return Path(found) if found else None


class LocalServer(LaunchedServer):
    launch = "local"
    remedy = "check that it starts from this shell, with its libraries on LD_LIBRARY_PATH"

    def __init__(self, file: StudyFile, card: Card | None) -> None:
        spec = file.study.server
        super().__init__(spec, card)
        self.place = file.place("server.binary")
        binary = spec.binary or find_binary("tritonserver", INSTALLATION / "bin")
        if binary is None:
            raise BadInput(self.place, "there is no tritonserver on PATH", "give its path here")
        for key, path in (("binary", binary), ("trtexec", spec.trtexec)):
            if path and not shutil.which(path):
                cause = f"{path} is not a program"
                raise BadInput(file.place(f"server.{key}"), cause, "give an executable's path")
        beside = binary.resolve().parent.parent / "backends"
        self._binary = binary
        self._backends = spec.backend_directory or (
            beside if beside.is_dir() else INSTALLATION / "backends"
        )
        if not self._backends.is_dir():
            cause = f"there are no backends in {spec.backend_directory or beside}"
            raise BadInput(file.place("server.backend_directory"), cause, "name their folder")
        program = spec.trtexec or find_binary("trtexec", USUAL_PLACE)
        if card and program and any(backend_named(name).builds_engines for name in self._names):
            environment = os.environ | server_environment(card.gpu.uuid)
            self.trtexec = find_trtexec(
                lambda flags, folder: Guarded([str(program), *flags], folder, environment, cwd=True)
            )

    @cached_property
    def _names(self) -> frozenset[str]:
        return frozenset(path.name for path in self._backends.iterdir() if path.is_dir())

    def _offers(self) -> dict[str, Any]:
        return {"backends": self._names, "own_python": False}

    def _start(self, start: Start) -> Guarded:
        command = [str(self._binary), f"--backend-directory={self._backends}", *start.on_this_host]
        if (caches := self._backends.parent / "caches").is_dir():
            command.append(f"--cache-directory={caches}")
        environment = os.environ | server_environment(start.gpu)
        return Guarded(command, start.scratch, environment, start.identity)
