"""What a server offers a model: its backends, its processor and its GPU."""

from dataclasses import dataclass

from autotune.records.backends import RUNNER_HOST
from autotune.records.base import Record


class Gpu(Record):
    """What is not known of it is None, as on a server that is seen through its metrics alone."""

    uuid: str | None = None
    name: str | None = None
    compute_capability: tuple[int, int] | None = None
    memory_mb: float | None = None
    driver: str | None = None
    power_limit_w: float | None = None
    mig: bool = False

    @property
    def has_tf32(self) -> bool:
        """A GPU of unknown age is taken to have it, as those since 2020 do."""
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
    other_gpus: tuple[Gpu, ...] = ()  # of the same kind, for an LLM

    def runtime(self, backend: str) -> str:
        return "native" if backend in self.backends else "runner"
