"""Tunes how a model is served, by measurement. These names are the whole Python API."""

import importlib
from typing import TYPE_CHECKING

from autotune.errors import AutotuneError, BadInput, NothingMeetsStudy

__version__ = "0.1.0"
__all__ = [
    "AutotuneError",
    "BadInput",
    "NothingMeetsStudy",
    "Result",
    "Study",
    "__version__",
    "load_result",
    "load_study",
]

if TYPE_CHECKING:
    from autotune.api import Result, Study, load_result, load_study
else:

    def __getattr__(name: str) -> object:
        """Late, since every command imports this file."""
        if name not in __all__:
            raise AttributeError(f"module 'autotune' has no attribute '{name}'")
        return getattr(importlib.import_module("autotune.api"), name)
