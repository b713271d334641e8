"""Finds each backend's code: one file here for each row in `records/backends.py`."""

import importlib

from autotune.records.backends import BACKENDS
from autotune.variants.backend import Backend


def backend_named(name: str) -> Backend:
    """Return a backend's code, or the defaults where it is not registered or needs none."""
    row = BACKENDS.get(name)
    if row is None or not row.executes:
        return Backend(name)
    found: Backend = importlib.import_module(row.module or f"{__name__}.{name}").BACKEND
    return found


def all_backends() -> list[Backend]:
    return list(map(backend_named, BACKENDS))
