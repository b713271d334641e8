"""Loads an export in a scratch server of the kind that measured it, before it is swapped in."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from autotune.errors import AutotuneError, BadInput
from autotune.export.folder import Package
from autotune.hardware.locks import holding_all
from autotune.kinds import kind_of
from autotune.load.transport import Wire
from autotune.measure.examples import check_examples, first_request, read_examples
from autotune.model import pbtxt
from autotune.model.files import files_under
from autotune.model.source import Model
from autotune.records.backends import backend_row
from autotune.records.config import MAIN
from autotune.serving.choice import choose_server, devices_of
from autotune.serving.server import ConfigFailed, Folder, Servable, Server
from autotune.study.reader import apply_override, make_study
from autotune.study.spec import StudyFile

SKIP = "name a server that can run it with --set server.KEY=VALUE, or skip this with --no-verify"


def rehearse(
    package: Package, staged: Mapping[str, Path], overrides: Sequence[str], wait_s: float
) -> None:
    """`staged` is by name, the study's own model last."""
    run, artifact, on_gpu = package.run, package.artifacts[MAIN], package.trial.config.uses_gpu
    try:
        examples = read_examples(package.cache, str(artifact.examples))
    except (OSError, ValueError):
        cause = "the answers that were recorded to check it by are missing from the cache"
        raise AutotuneError(
            package.cache, cause, "run the study again, or use --no-verify"
        ) from None
    for other in examples[1:]:
        other["model"] = package.name(other["model"])
    file = make_study(*_values(package, overrides), Path("export"))
    *members, main = (_folder(name, folder) for name, folder in staged.items())
    kind = kind_of(package.trial.config)
    server = kind.scratch_server(file, main, package.trial.config)
    server = server or _triton(file, [*members, main], on_gpu, kind.adapt_wire)
    servable = Servable(
        main, server.wire.encode(main.name, first_request(examples)), on_gpu, members
    )
    try:
        with (
            holding_all(devices_of(server, on_gpu), run.study, wait_s),
            server.deploy(servable) as up,
        ):
            check_examples(examples, main.name, up)
    except ConfigFailed as error:
        cause = f"it fails in a scratch server, so nothing was changed: {error}"
        raise AutotuneError(
            "export", cause, "check the server's packages, or run the study again"
        ) from None


def _folder(name: str, folder: Path) -> Folder:
    files = files_under(folder)
    config = files.get("config.pbtxt")
    return Folder(name, files, config.read_text(encoding="utf-8") if config else "")


def _triton(
    file: StudyFile, folders: Sequence[Folder], on_gpu: bool, adapt: Callable[[Wire], Wire] | None
) -> Server:
    models: dict[str, Model] = {}
    for folder in folders:
        config = pbtxt.parse(folder.config_pbtxt)
        calls = tuple(step.model_name for step in config.ensemble_scheduling.step)
        model = Model(folder.name, Path(), None, 1, config, {}, calls=calls, members=dict(models))
        models[folder.name] = model
    wanted = frozenset(m.backend for m in models.values() if backend_row(m.backend).executes)
    try:
        server = choose_server(file, False, wanted).server
        server.expect(model, adapt)
        lacking = sorted(wanted - server.site.backends)
        if on_gpu and not server.site.gpu:
            lacking.append("GPU")
    except BadInput as error:
        cause = f"there is no scratch server to check the export in: {error.cause}"
        raise BadInput(error.place, cause, f"{error.fix}; or {SKIP}") from None
    if lacking:
        raise BadInput(
            "export", f"the scratch server cannot check it: it has no {lacking[0]}", SKIP
        )
    return server


def _values(package: Package, overrides: Sequence[str]) -> tuple[dict[str, Any], dict[str, str]]:
    run = package.run
    server = {key: value for key, value in run.spec["server"].items() if value or key == "gpus"}
    server |= {"launch": run.conditions.software["server"]}
    values, places = (
        {"model": "exported", "target": {"p99_ms": 1}, "server": server},
        dict[str, str](),
    )
    for override in overrides:
        if not override.startswith("server."):
            raise BadInput("--set", "here it is for the scratch server", "name a key under server")
    if any(
        override.startswith(("server.url", "server.image", "server.binary"))
        for override in overrides
    ):
        values["server"] = {}
    for override in overrides:
        apply_override(override, values, places)
    return values, places
