"""The real tritonserver from a wheel, with the Python backend alone."""

import os
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

from autotune.serving import wheel
from autotune.serving.launched import LaunchedServer, Start
from autotune.serving.process import Guarded, server_environment
from autotune.variants.backends import all_backends


class EmbeddedServer(LaunchedServer):
    launch = "embedded"
    remedy = "reinstall nvidia-pytriton, and check free memory"

    @cached_property
    def _root(self) -> Path:
        return wheel.find_server()

    @cached_property
    def software(self) -> dict[str, str]:
        wheel_version = version("nvidia-pytriton")
        known = {"0.7.0": "2.51.0"}
        triton = known.get(wheel_version, f"of nvidia-pytriton {wheel_version}")
        return {"server": self.launch, "triton": triton, "nvidia-pytriton": wheel_version}

    def _offers(self) -> dict[str, Any]:
        _ = self._root
        return {"cpu_only": frozenset(each.name for each in all_backends() if not each.has_cuda())}

    def _start(self, start: Start) -> Guarded:
        backends = start.scratch / "backends"
        wheel.link_backends(self._root, backends)
        binary = os.fspath(self._root / "bin" / "tritonserver")
        folders = f"--backend-directory={backends}", f"--cache-directory={self._root / 'caches'}"
        command = [binary, *folders, *start.on_this_host]
        environment = wheel.environment(start.scratch) | server_environment(start.gpu)
        return Guarded(command, start.scratch, environment, start.identity)
