"""What a backend of the runner provides. A new one is a file, and a line in `catalogue`."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from autotune.hardware.host import Host
from autotune.study.words import Variant


class Unbuildable(Exception):
    """The variant is left out. The message is the reason."""


@dataclass(frozen=True)
class Backend:
    package: str  # both the module and the distribution that the runner needs
    extra: str
    # Why the variant cannot run as named on this host, as far as is known without building it.
    obstacle: Callable[[Variant, Host], str | None]
    # Turns the folder's model.onnx into what the runner loads, given a scratch folder. Raises
    # Unbuildable unless the result computes in the variant's precision.
    finish: Callable[[Path, Variant, Path], None]
