"""Runs a tritonserver that is installed on this machine, as it is inside NVIDIA's image."""

import os
import shutil
from functools import cached_property
from pathlib import Path

from autotune.errors import BadInput
from autotune.hardware.nvml import Card
from autotune.serving.launched import LaunchedServer, Start
from autotune.serving.process import Guarded, server_environment
from autotune.serving.trtexec import USUAL_PLACE, find_trtexec
from autotune.study.spec import StudyFile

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
        usual = beside if beside.is_dir() else INSTALLATION / "backends"
        self._binary, self._folder = binary, spec.backend_directory or usual
        if not self._folder.is_dir():
            cause = f"there are no backends in {spec.backend_directory or beside}"
            raise BadInput(file.place("server.backend_directory"), cause, "name their folder")
        program = spec.trtexec or find_binary("trtexec", USUAL_PLACE)
        if card and program and self._builds_engines():
            environment = os.environ | server_environment(card.gpu.uuid)
            self.trtexec = find_trtexec(
                lambda flags, folder: Guarded([str(program), *flags], folder, environment, cwd=True)
            )

    @cached_property
    def _backends(self) -> frozenset[str]:
        return frozenset(path.name for path in self._folder.iterdir() if path.is_dir())

    def _start(self, start: Start) -> Guarded:
        command = [str(self._binary), f"--backend-directory={self._folder}", *start.on_this_host]
        if (caches := self._folder.parent / "caches").is_dir():
            command.append(f"--cache-directory={caches}")
        environment = os.environ | server_environment(start.gpu)
        return Guarded(command, start.scratch, environment, start.identity)
