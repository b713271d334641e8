"""Writes the model folders that a trial measured, each with its manifest."""

import contextlib
import hashlib
import json
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from autotune import __version__
from autotune.errors import AutotuneError
from autotune.export.alerts import alert_rules
from autotune.export.client import write_client
from autotune.export.launcher import launchers
from autotune.export.manifest import MANIFEST, MANIFEST_VERSION, Manifest
from autotune.export.native import make_native, native_warnings
from autotune.measure.examples import read_examples
from autotune.model import pbtxt
from autotune.model.files import files_under, hashes
from autotune.model.source import ALERTS, CLIENT, EXAMPLES
from autotune.records import MAIN, Artifact, Run, Trial
from autotune.variants.cache import variant_folder
from autotune.variants.launch import LAUNCH, Launch

__all__ = ["MANIFEST", "Package", "read_manifest", "write_promoted"]


@dataclass(frozen=True)
class Package:
    """The model folders that one export writes. A `part` is a member's name, or MAIN."""

    run: Run
    trial: Trial
    cache: Path
    native: bool = False  # export for Triton's native backend, in the place of the runner
    alias: str | None = None

    @property
    def artifacts(self) -> dict[str, Artifact]:
        """The measured files of each model, by part. A model comes before any that calls it."""
        assert self.trial.artifact is not None
        return self.trial.artifact.members | {MAIN: self.trial.artifact}

    def name(self, part: str = MAIN) -> str:
        if self.alias:
            return self.alias if part == MAIN else f"{self.alias}_{part}"
        return str(self.run.conditions.model["name"]) if part == MAIN else part

    def converts(self, part: str) -> bool:
        """Say whether that model is converted from the runner to Triton's native backend."""
        return self.native and self.trial.config.parts[part].runtime == "runner"

    def write(self, folder: Path, part: str = MAIN) -> None:
        artifact, config = self.artifacts[part], self.trial.config.parts[part]
        self._copy(artifact, folder)
        texts = self._texts(part)
        if LAUNCH in texts:
            texts |= launchers(Launch.model_validate_json(texts[LAUNCH]))
        for name, text in texts.items():
            (folder / name).write_text(text, encoding="utf-8")
            (folder / name).chmod(0o755 if name.endswith(".sh") else 0o644)
        requirements = artifact.requirements
        if convert := self.converts(part):
            requirements = ()
            make_native(folder, config)
        if part == MAIN and artifact.examples:
            write_client(self.cache, artifact.examples, folder / CLIENT)
            with contextlib.suppress(FileNotFoundError):  # --no-verify exports without them
                (folder / EXAMPLES).write_text(self._examples(artifact.examples))
        _stop_bytecode(folder)
        if requirements:
            taken = "requirements.txt" in artifact.files
            pins = "autotune-requirements.txt" if taken else "requirements.txt"
            (folder / pins).write_text("".join(f"{pin}\n" for pin in requirements))
        run, internal = self.run, {"artifact", "timing"}
        manifest: dict[str, Any] = {
            "schema_version": MANIFEST_VERSION,
            "autotune": __version__,
            "exported_at": _now(),
            "study": run.study,
            "run": run.run,
            "member": None if part == MAIN else part,
            "models": list(map(self.name, self.artifacts)),
            "runtime": "native" if convert else config.runtime,
            "as_measured": not any(map(self.converts, self.artifacts)),
            "measured": self.trial.model_dump(mode="json", exclude=internal),
            "baseline": run.baseline and run.baseline.model_dump(mode="json", exclude=internal),
            "conditions": run.conditions.model_dump(mode="json"),
            "warnings": [*run.warnings, *(native_warnings(config) if convert else ())],
            "requirements": requirements,
            "batch_ms": self._batch_ms(),
            "contention": self.trial.timing.contention if self.trial.timing else 0.0,
        }
        if self.alias:  # so that a promotion, which needs no store, spares them too
            manifest["model_paths"] = [run.model_path, *run.member_paths]
        _write_manifest(folder, manifest)

    def is_in(self, target: Path) -> bool:
        """Say whether `target`, and its members beside it, already hold these files and configs."""
        for part, artifact in self.artifacts.items():
            folder = target if part == MAIN else target.with_name(self.name(part))
            files = files_under(folder) if folder.is_dir() else {}
            texts = self._texts(part).items()
            written = {name: hashlib.sha256(text.encode()).hexdigest() for name, text in texts}
            wanted = artifact.files | written
            versions = {name.split("/")[0] for name in files if name.split("/")[0].isdecimal()}
            if len(versions) > 1 or hashes({n: files[n] for n in files.keys() & wanted}) != wanted:
                return False
        return True

    def _examples(self, key: str) -> str:
        """Return the kept requests and answers as JSON, under the names that the models get."""
        return _renamed_examples(read_examples(self.cache, key), self.name(), self.name)

    def _batch_ms(self) -> dict[int, tuple[float, int]]:
        """Return the measured batch times. Those of several models are pooled, so are left out."""
        if (timing := self.trial.timing) is None or self.trial.config.members:
            return {}
        scale = max(1.0, timing.scale)
        return {size: (round(ms * scale, 4), n) for size, (ms, n) in timing.batch_ms.items()}

    def _texts(self, part: str) -> dict[str, str]:
        """Return a model's config files by path, with the models renamed if there is an alias."""
        artifact = self.artifacts[part]
        if not (self.alias and artifact.config_pbtxt):
            return artifact.configs
        config = _renamed_config(artifact.config_pbtxt, self.name(part), self.name)
        return artifact.configs | {"config.pbtxt": config}

    def _copy(self, artifact: Artifact, folder: Path) -> None:
        source = variant_folder(self.cache, artifact.variant_key)
        folder.mkdir()
        for name in artifact.files:
            if (source / name).is_file():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(source / name, folder / name)
        if hashes(files_under(folder)) != artifact.files:
            cause = "the files that were measured are missing from the cache, or have changed"
            fix = f"export from the AUTOTUNE_HOME of {self.trial.worker}, or run the study again"
            raise AutotuneError(source, cause, fix)


def _renamed_config(text: str, name: str, rename: Callable[[str], str]) -> str:
    """Return a config under another name, with each model that it calls renamed too."""
    config = pbtxt.parse(text)
    config.name = name
    for step in config.ensemble_scheduling.step:
        step.model_name = rename(step.model_name)
    return pbtxt.text(config)


def _renamed_examples(examples: list[Any], name: str, rename: Callable[[str], str]) -> str:
    main, *others = examples
    renamed = (other | {"model": rename(other["model"])} for other in others)
    return json.dumps([main | {"model": name}, *renamed])


def write_promoted(canary: Path, live_names: Mapping[str, str], folder: Path) -> None:
    """Copy one of a canary's folders as it would have been exported under the live names."""
    manifest, name, rename = read_manifest(canary), live_names[canary.name], live_names.__getitem__
    folder.mkdir()
    for file in manifest["files"]:
        if (canary / file).is_file():
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(canary / file, folder / file)
    _stop_bytecode(folder)
    if (path := folder / "config.pbtxt").is_file():
        path.write_text(_renamed_config(path.read_text("utf-8"), name, rename), "utf-8")
    if (path := folder / EXAMPLES).is_file():
        path.write_text(_renamed_examples(json.loads(path.read_text()), name, rename))
    manifest.pop("model_paths", None)
    renamed = {"models": list(map(rename, manifest["models"])), "exported_at": _now()}
    _write_manifest(folder, manifest | renamed | {"promoted_from": canary.name})


def _stop_bytecode(folder: Path) -> None:
    """Add the files that stop Python from writing bytecode, on which a polling Triton reloads."""
    for place in {path.parent for path in folder.rglob("*.py")}:
        (place / "__pycache__").touch()


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    """Finish an exported folder: write its alert rules, then its manifest with each file's hash."""
    path = folder / "config.pbtxt"
    config = path.read_text(encoding="utf-8") if path.is_file() else ""
    manifest = manifest | {"config_pbtxt": config, "files": {}}
    if config and manifest["member"] is None:  # only Triton's metrics are known
        rules = alert_rules(Manifest.model_validate(manifest))
        (folder / ALERTS).write_text(rules, encoding="utf-8")
    manifest["files"] = hashes(files_under(folder))
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")


def read_manifest(folder: Path) -> dict[str, Any]:
    """Return a model folder's manifest, or an empty dict if the folder is not an export."""
    try:
        return dict(json.loads((folder / MANIFEST).read_text()))
    except (OSError, TypeError, ValueError):
        return {}
