"""Writes the model folder that a trial measured, with its manifest."""

import json
import shutil
from datetime import UTC, datetime
from pathlib import Path

from autotune import __version__
from autotune.errors import AutotuneError
from autotune.export.native import make_native, native_warnings
from autotune.model.files import files_under, hashes
from autotune.study.words import Run, Trial
from autotune.variants.cache import variant_folder

MANIFEST = "autotune-manifest.json"
MANIFEST_VERSION = 1


def write_folder(
    folder: Path, run: Run, trial: Trial, cache: Path, convert: bool = False, member: str = ""
) -> None:
    """With `convert`, for the native backend in the place of the runner."""
    assert trial.artifact is not None
    artifact, config = (
        trial.artifact.members.get(member, trial.artifact),
        trial.config.parts[member],
    )
    convert &= config.runtime == "runner"
    source = variant_folder(cache, artifact.variant_key)
    for name in artifact.files:
        if (source / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source / name, folder / name)
    if not folder.exists() or hashes(files_under(folder)) != artifact.files:
        raise AutotuneError(
            source,
            "the files that were measured are missing from the cache, or have changed",
            "export where the study ran, with the same AUTOTUNE_HOME; or run the study again",
        )
    (folder / "config.pbtxt").write_text(artifact.config_pbtxt, encoding="utf-8")
    requirements = () if convert else artifact.requirements
    if convert:
        make_native(folder, config)
    pins = (
        "autotune-requirements.txt" if "requirements.txt" in artifact.files else "requirements.txt"
    )
    if requirements:
        (folder / pins).write_text("".join(f"{pin}\n" for pin in requirements))

    internal = {"artifact", "timing"}
    manifest = {
        "schema_version": MANIFEST_VERSION,
        "autotune": __version__,
        "exported_at": datetime.now(UTC).isoformat(timespec="seconds"),
        "study": run.study,
        "run": run.run,
        "member": member or None,
        "runtime": "native" if convert else config.runtime,
        "as_measured": not convert,
        "measured": trial.model_dump(mode="json", exclude=internal),
        "baseline": run.baseline and run.baseline.model_dump(mode="json", exclude=internal),
        "conditions": run.conditions.model_dump(mode="json"),
        "warnings": [*run.warnings, *(native_warnings(config) if convert else ())],
        "requirements": requirements,
        "files": hashes(files_under(folder)),
    }
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
