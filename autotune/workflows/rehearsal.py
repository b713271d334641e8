"""Loads an export in a scratch server of the kind that measured it, before it is swapped in."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from autotune.errors import AutotuneError, BadInput
from autotune.export.folder import Package
from autotune.hardware.locks import holding
from autotune.measure.examples import check_examples, first_request, read_examples
from autotune.model import pbtxt
from autotune.model.files import files_under
from autotune.model.source import Model
from autotune.serving.choice import choose_server, device_of
from autotune.serving.server import ConfigFailed, Folder
from autotune.study.reader import apply_override, make_study

SKIP = "name a server that can run it with --set server.KEY=VALUE, or skip this with --no-verify"


def rehearse(
    package: Package, staged: Mapping[str, Path], overrides: Sequence[str], wait_s: float
) -> None:
    """`staged` is by name, the study's own model last."""
    run, artifact, on_gpu = package.run, package.artifacts[""], package.trial.config.uses_gpu
    try:
        examples = read_examples(package.cache, str(artifact.examples))
    except (OSError, ValueError):
        cause = "the answers that were recorded to check it by are missing from the cache"
        raise AutotuneError(
            package.cache, cause, "run the study again, or use --no-verify"
        ) from None
    for other in examples[1:]:
        other["model"] = package.name(other["model"])
    models: dict[str, Model] = {}
    for name, folder in staged.items():
        config = pbtxt.read(folder / "config.pbtxt")
        calls = tuple(step.model_name for step in config.ensemble_scheduling.step)
        own = Model(
            name, folder, None, 1, config, files_under(folder), calls=calls, members=dict(models)
        )
        models[name] = own
    file = make_study(*_values(package, overrides), Path("export"))
    wanted = frozenset(model.backend for model in models.values()) - {"ensemble"}
    try:
        server = choose_server(file, False, wanted).server
        server.expect(own)
        lacking = sorted(wanted - server.site.backends) + ["GPU"] * (on_gpu and not server.site.gpu)
    except BadInput as error:
        cause = f"there is no scratch server to check the export in: {error.cause}"
        raise BadInput(error.place, cause, f"{error.fix}; or {SKIP}") from None
    if lacking:
        raise BadInput(
            "export", f"the scratch server cannot check it: it has no {lacking[0]}", SKIP
        )
    *members, main = (Folder(n, m.files, pbtxt.text(m.config)) for n, m in models.items())
    request = server.wire.encode(main.name, first_request(examples))
    try:
        with (
            holding(device_of(server, on_gpu), run.study, wait_s),
            server.deploy(main.name, main.files, main.config_pbtxt, request, on_gpu, members) as up,
        ):
            check_examples(
                examples, main.name, server.wire, up.address, file.study.server.load_timeout_s
            )
    except ConfigFailed as error:
        cause = f"it fails in a scratch server, so nothing was changed: {error}"
        raise AutotuneError(
            "export", cause, "check the server's packages, or run the study again"
        ) from None


def _values(package: Package, overrides: Sequence[str]) -> tuple[dict[str, Any], dict[str, str]]:
    run = package.run
    server = {key: value for key, value in run.spec["server"].items() if value or key == "gpus"}
    server |= {"launch": run.conditions.software["server"]}
    values, places = (
        {"model": run.study, "target": {"p99_ms": 1}, "server": server},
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
