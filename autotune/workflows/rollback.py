"""autotune rollback: puts back what a model's last export replaced."""

from dataclasses import dataclass
from pathlib import Path

from autotune.errors import AutotuneError, BadInput
from autotune.export.folder import read_manifest
from autotune.export.repository import opened
from autotune.export.swapping import in_order, reload
from autotune.ops.home import Home
from autotune.serving.server import ConfigFailed
from autotune.serving.triton import Endpoint


@dataclass(frozen=True)
class RolledBack:
    restored: list[Path]
    undone: Path | None  # where the export that was undone is kept


def rollback(model: Path, home: Home, server: Endpoint | None = None) -> RolledBack:
    """Put back what the last export replaced, for a model and those exported with it. Done again,
    it goes one export further back."""
    model = model.absolute()
    fix = "give REPOSITORY/MODEL, as 'autotune export' printed it"
    if not model.parent.is_dir():
        raise BadInput(model, "there is no such repository", fix)
    with opened(model.parent, home.replaced) as repository:
        if not (earlier := repository.replaced(model.name)):
            fix = "to undo a first export or a canary, remove its folder" if model.exists() else fix
            raise BadInput(model, "nothing that an export replaced here is left to put back", fix)
        names = [*(n for n in read_manifest(model).get("models", ()) if "/" not in n), model.name]
        stamp = earlier[-1].name  # the models of one export share it
        kept = {n: path for n in names for path in repository.replaced(n) if path.name == stamp}
        order = in_order(repository, kept)
        undone = {name: repository.restore(name, kept[name]) for name in order}
        try:
            if server:
                reload(server, repository.folder, order)
        except ConfigFailed as error:
            cause = f"the files are back, but the server did not load them: {error}"
            raise AutotuneError("--reload", cause, "have it load the model") from None
    return RolledBack([model.with_name(name) for name in order], undone[model.name])
