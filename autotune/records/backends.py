"""The registry of backends. The code for each is in `variants/backends`, in a file of its name."""

from dataclasses import dataclass


@dataclass(frozen=True)
class BackendRow:
    """What must be known of a backend in order to read a study or to show a stored run."""

    module: str | None = None  # the module that holds its code, if not the usual one
    selectable: bool = True  # search_space.backend may name it
    executes: bool = True  # it runs requests itself, and so has instances and a batcher
    gpu_only: bool = False
    always_batches: bool = False  # Triton gives it a dynamic batcher unasked
    default_cpu_instances: int = 1
    abbreviation: tuple[str, str] | None = None  # for narrow tables, and what it stands for


BACKENDS = {
    "onnxruntime": BackendRow(default_cpu_instances=2, abbreviation=("ort", "ONNX Runtime")),
    "tensorrt": BackendRow(gpu_only=True, always_batches=True),
    "pytorch": BackendRow(),
    "openvino": BackendRow(),
    "tensorflow": BackendRow(selectable=False, default_cpu_instances=2),
    "python": BackendRow(),
    "ensemble": BackendRow(selectable=False, executes=False),
}
PROVIDERS = ("cuda", "tensorrt")  # through which ONNX Runtime can use a GPU
INDUCTOR = "inductor"  # the provider of a PyTorch variant that was compiled
RUNNER_HOST = "python"  # the backend that runs `variants/runner.py`


def backend_row(name: str) -> BackendRow:
    """Return a backend's row, or the defaults for one that is not registered."""
    return BACKENDS.get(name, BackendRow())


def selectable_backends() -> list[str]:
    """List the backends that a study may name."""
    return [name for name, row in BACKENDS.items() if row.selectable]
