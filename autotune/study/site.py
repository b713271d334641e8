"""Describes what a server offers a model: its backends, its processor and its GPU."""

import os
from dataclasses import dataclass
from pathlib import Path

from autotune.records import Record
from autotune.records.backends import RUNNER_HOST


class Gpu(Record):
    """Describes a GPU. Unknown facts are None, as when a server is seen only by its metrics."""

    uuid: str | None = None
    name: str | None = None
    compute_capability: tuple[int, int] | None = None
    memory_mb: float | None = None
    driver: str | None = None
    power_limit_w: float | None = None
    mig: bool = False

    @property
    def has_tf32(self) -> bool:
        """Say whether the GPU has TF32. If its age is unknown, assume so: all since 2020 do."""
        return self.compute_capability is None or self.compute_capability >= (8, 0)


@dataclass(frozen=True)
class Site:
    cores: int  # 0 where the processor is not known
    half_precisions: tuple[str, ...] = ()
    backends: frozenset[str] = frozenset({RUNNER_HOST})
    gpu: Gpu | None = None
    own_python: bool = True  # Python models run in this interpreter's environment
    cpu_only: frozenset[str] = frozenset()  # the runner's libraries that were built without CUDA
    tensorrt: str | None = None  # the version of the server's trtexec
    triton: tuple[int, ...] | None = None  # its release, where a backend's options depend on it
    other_gpus: tuple[Gpu, ...] = ()  # further GPUs of the same kind, which an LLM may use

    def runtime(self, backend: str) -> str:
        return "native" if backend in self.backends else "runner"


def state_folder() -> Path:
    """Return the folder where autotune keeps its store, its caches and its logs."""
    return Path(os.environ.get("AUTOTUNE_HOME") or ".autotune").expanduser().absolute()
