"""Loads an export in a scratch server of the kind that measured it, before it is swapped in."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from autotune.errors import AutotuneError, BadInput
from autotune.export.folder import Package
from autotune.hardware.locks import holding_all
from autotune.kinds import kind_of
from autotune.load.transport import Wire
from autotune.measure.examples import check_examples, first_request, read_examples
from autotune.model import pbtxt
from autotune.model.files import files_under
from autotune.model.source import Model
from autotune.records import MAIN, Run
from autotune.records.backends import backend_row
from autotune.serving.choice import choose_server, devices_of
from autotune.serving.server import ConfigFailed, Folder, Servable, Server
from autotune.study.reader import apply_override, make_study
from autotune.study.spec import StudyFile

SKIP = "name a server that can run it with --set server.KEY=VALUE, or skip this with --no-verify"


def rehearse(
    package: Package, staged: Mapping[str, Path], overrides: Sequence[str], wait_s: float
) -> None:
    """Serve an export in a scratch server, and raise unless it gives its recorded answers. `staged`
    has each model's folder by name, the study's own last."""
    run, config, on_gpu = package.run, package.trial.config, package.trial.config.uses_gpu
    try:
        examples = read_examples(package.cache, str(package.artifacts[MAIN].examples))
    except (OSError, ValueError):
        cause = "the answers that were recorded to check it by are missing from the cache"
        fix = "run the study again, or use --no-verify"
        raise AutotuneError(package.cache, cause, fix) from None
    for other in examples[1:]:
        other["model"] = package.name(other["model"])
    file, kind = _scratch_study(run, overrides), kind_of(config)
    *members, main = (_folder(name, folder) for name, folder in staged.items())
    server = kind.scratch_server(file, main, config)
    server = server or _triton(file, [*members, main], on_gpu, kind.adapt_wire)
    request = server.wire.encode(main.name, first_request(examples))
    locked = holding_all(devices_of(server, on_gpu), run.study, wait_s)
    try:
        with locked, server.deploy(Servable(main, request, on_gpu, members)) as deployment:
            check_examples(examples, main.name, deployment)
    except ConfigFailed as error:
        cause = f"it fails in a scratch server, so nothing was changed: {error}"
        fix = "check the server's packages, or run the study again"
        raise AutotuneError("export", cause, fix) from None


def _folder(name: str, folder: Path) -> Folder:
    files = files_under(folder)
    config = files.get("config.pbtxt")
    return Folder(name, files, config.read_text(encoding="utf-8") if config else "")


def _triton(
    file: StudyFile, folders: Sequence[Folder], on_gpu: bool, adapt: Callable[[Wire], Wire] | None
) -> Server:
    """Return a scratch Triton that can serve these folders, or raise BadInput."""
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
        cause = f"the scratch server cannot check it: it has no {lacking[0]}"
        raise BadInput("export", cause, SKIP)
    return server


def _scratch_study(run: Run, overrides: Sequence[str]) -> StudyFile:
    """Return a dummy study that holds the run's `server` keys, with the overrides applied."""
    if not all(override.startswith("server.") for override in overrides):
        raise BadInput("--set", "here it is for the scratch server", "name a key under server")
    server = {key: value for key, value in run.spec["server"].items() if value or key == "gpus"}
    server |= {"launch": run.conditions.software["server"]}
    if any(each.startswith(("server.url", "server.image", "server.binary")) for each in overrides):
        server = {}
    values = {"model": "exported", "target": {"p99_ms": 1}, "server": server}
    places: dict[str, str] = {}
    for override in overrides:
        apply_override(override, values, places)
    return make_study(values, places, Path("export"))
