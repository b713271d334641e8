"""Swaps the folders of one export together, and has a running server load them."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from autotune.errors import AutotuneError, BadInput
from autotune.export.repository import Repository
from autotune.load.kserve import HTTP
from autotune.model import pbtxt
from autotune.serving.server import ConfigFailed
from autotune.serving.triton import Control, Endpoint

LOAD_TIMEOUT_S = 1800


class UndoFailed(AutotuneError):
    """An export failed, and what it had swapped in could not be taken out."""


def in_order(repository: Repository, folders: Mapping[str, Path]) -> list[str]:
    """Return the order in which to swap models in: that of `folders`, where callers come last. But
    an ensemble whose batch size shrinks goes first, since it may never exceed its steps'."""

    def shrinks(name: str) -> bool:
        with suppress(BadInput):
            new = pbtxt.read(folders[name] / "config.pbtxt")
            old = pbtxt.read(repository.folder / name / "config.pbtxt")
            return pbtxt.is_ensemble(new) and bool(new.max_batch_size < old.max_batch_size)
        return False

    first = list(filter(shrinks, reversed(list(folders))))
    return [*first, *(name for name in folders if name not in first)]


def swap_in(
    repository: Repository, staged: Mapping[str, Path], server: Endpoint | None
) -> dict[str, Path | None]:
    """Swap all staged folders in, or on failure none. Return where each old one is kept."""
    order, told = in_order(repository, staged), False
    absent = {name for name in order if not os.path.lexists(repository.folder / name)}
    try:
        replaced = {name: repository.swap(name, staged[name]) for name in order}
        if server:
            told = True
            reload(server, repository.folder, order)
    except BaseException as error:
        _undo(repository, order, absent, error)
        if server and told:
            for name in reversed(order):
                with suppress(ConfigFailed):
                    _ask(server, name, "unload" if name in absent else "load")
        if isinstance(error, ConfigFailed):
            fix = "check that it serves this repository in explicit mode, and has the packages"
            cause = f"the server did not load it, so the export was undone: {error}"
            raise AutotuneError("--reload", cause, fix) from None
        raise
    return replaced


def _undo(repository: Repository, order: list[str], absent: set[str], why: BaseException) -> None:
    """Take back whichever swaps of a failed export were made, or raise UndoFailed. The history says
    which, since a signal may have come in the middle of one."""
    try:
        repository.tidy()
        for name in reversed(order):
            if name not in absent:
                repository.undo(name)
            elif os.path.lexists(repository.folder / name):
                repository.remove(name)
    except OSError as error:
        failed = str(why) or "it was stopped"
        cause = f"the export failed ({failed}), and so did undoing it ({error.strerror or error})"
        fix = "see what is there with 'autotune status', then use 'autotune rollback'"
        target = repository.folder / order[-1]
        raise UndoFailed(target, f"{cause}: the new model may be live", fix) from None


def _ask(server: Endpoint, name: str, verb: str) -> None:
    server.call(f"/v2/repository/models/{quote(name)}/{verb}", {}, "load", LOAD_TIMEOUT_S)


def unload(server: Endpoint, names: Sequence[str]) -> None:
    """Have a server unload these models, or raise ConfigFailed."""
    for name in names:
        _ask(server, name, "unload")


def reload(server: Endpoint, folder: Path, names: Sequence[str]) -> None:
    """Have a server load these models. Raise ConfigFailed unless it then serves their configs."""
    for name in names:
        control = Control(server, quote(name), HTTP, server.address)
        control.load(LOAD_TIMEOUT_S)
        if not (path := folder / name / "config.pbtxt").exists():
            continue
        written, served = pbtxt.read(path), control.effective()
        delays = {pbtxt.delayed(each).max_queue_delay_microseconds for each in (written, served)}
        sized = written.max_batch_size in (0, served.max_batch_size)
        told = all(served.parameters[key] == value for key, value in written.parameters.items())
        if len(delays) > 1 or not (sized and told):
            raise ConfigFailed("load", f"it serves another config of {name} than {path}")
