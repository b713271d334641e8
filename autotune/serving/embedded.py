"""Runs the real tritonserver from a wheel, which has the Python backend alone."""

from dataclasses import replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

from autotune.serving import wheel
from autotune.serving.launched import LaunchedServer, Start
from autotune.serving.process import Guarded, server_environment
from autotune.study.site import Site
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
        triton = "2.51.0" if wheel_version == "0.7.0" else f"of nvidia-pytriton {wheel_version}"
        return {"server": self.launch, "triton": triton, "nvidia-pytriton": wheel_version}

    @cached_property
    def site(self) -> Site:
        _ = self._root  # fail now if the wheel cannot run
        cpu_only = frozenset(each.name for each in all_backends() if not each.has_cuda())
        return replace(super().site, own_python=True, cpu_only=cpu_only)

    def _start(self, start: Start) -> Guarded:
        backends = start.scratch / "backends"
        wheel.link_backends(self._root, backends)
        folders = f"--backend-directory={backends}", f"--cache-directory={self._root / 'caches'}"
        command = [str(self._root / "bin" / "tritonserver"), *folders, *start.on_this_host]
        environment = wheel.environment(start.scratch) | server_environment(start.gpu)
        return Guarded(command, start.scratch, environment, start.identity)
