"""What a backend provides. A new one is a file, and a line in `catalogue`."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from autotune.records.config import Variant
from autotune.study.site import Gpu, Site

# The compute capability from which a GPU computes in each precision.
CAPABILITIES = {"tf32": (8, 0), "fp16": (5, 3), "bf16": (8, 0), "int8": (6, 1), "fp8": (8, 9)}


class Unbuildable(Exception):
    """The variant is left out. The message is the reason."""


class OutOfMemory(Unbuildable):
    """An engine's build ran out of the GPU's memory, and a smaller one might not."""


@dataclass(frozen=True)
class Backend:
    reads: str  # the backend whose models it can be given
    devices: tuple[str, ...]
    # Why the variant cannot run as named there, as far as is known without building it.
    obstacle: Callable[[Variant, Site], str | None]
    package: str | None = None  # what the runner needs for it; None if only the server has it
    extra: str = ""
    # Turns the folder's model into what the backend loads, given a scratch folder. Raises
    # Unbuildable unless the result computes in the variant's precision.
    finish: Callable[[Path, Variant, Path], None] = lambda *_: None


@dataclass(frozen=True)
class Trtexec:
    """A server's own. `run` takes its flags, a time limit in seconds and a folder to work in,
    which goes when the context ends. It gives None on success, and otherwise what went wrong."""

    version: str
    origin: str  # the image, if any
    run: Callable[[Sequence[str], float, Path], AbstractContextManager[str | None]]


def release(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")))


def gpu_obstacle(precision: str | None, gpu: Gpu) -> str | None:
    needed, has = CAPABILITIES.get(precision or "", (0, 0)), gpu.compute_capability
    words = "{} needs compute capability {}.{}".format(precision, *needed)
    if has is None:
        known = precision in ("fp32", "tf32", "fp16", "int8")
        return None if known else f"{words}, and this GPU's is not known"
    return None if has >= needed else "{}, and this GPU has {}.{}".format(words, *has)
