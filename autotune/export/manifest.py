"""Reads what an exported folder promises, as written by this release or any earlier one."""

import json
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

from pydantic import AfterValidator, Field, ValidationError

from autotune.errors import BadInput, suggest
from autotune.records import Conditions, Record, Trial
from autotune.study.target import Target

MANIFEST = "autotune-manifest.json"
MANIFEST_VERSION = 1


def _inside(path: str) -> str:
    if path.startswith("/") or ".." in PurePosixPath(path).parts:
        raise ValueError(f"{path} is outside the folder")
    return path


ModelName = Annotated[str, Field(pattern=r"^[^/.\s][^/\s]*$")]


class Manifest(Record):
    """The parts of autotune-manifest.json by which a served model is judged."""

    autotune: str
    exported_at: str
    study: str
    run: int
    member: str | None = None
    models: tuple[ModelName, ...] = Field(min_length=1)  # of the export, the study's own last
    as_measured: bool
    measured: Trial
    conditions: Conditions
    files: dict[Annotated[str, AfterValidator(_inside)], str]
    # Exports of version 0.1.0 lack the rest.
    config_pbtxt: str | None = None
    batch_ms: dict[int, tuple[float, int]] = Field(default_factory=dict)  # as in Timing
    contention: float = 0.0  # likewise
    model_paths: tuple[str, ...] = ()  # a canary's: where the study's own models are

    @property
    def name(self) -> str:
        """Return the name under which the study's own model is served."""
        return self.models[-1]

    @property
    def live_names(self) -> dict[str, str]:
        """Map each model of a canary to the one that it would replace. Others have none."""
        live = str(self.conditions.model["name"])
        if self.name == live:
            return {}
        members = {name: name.removeprefix(f"{self.name}_") for name in self.models[:-1]}
        return members | {self.name: live}

    @property
    def target(self) -> Target:
        return Target.model_validate(self.conditions.workload["target"])

    @property
    def promised_rps(self) -> float | None:
        """Return the confirmed rate of this model's own requests, on one replica."""
        others = (self.conditions.workload.get("shared_with") or {}).values()
        rps = self.measured.throughput_rps
        return rps and round(rps * (1 - sum(other["share"] for other in others)), 2)

    @property
    def measured_on(self) -> str:
        """Say in a line what machine and traffic the promise holds for."""
        host, triton = self.conditions.hardware, self.conditions.software.get("triton")
        cpu = host.get("cpu") and f"{host['cores']} cores of {host['cpu']}"
        machine = (host.get("gpu") or {}).get("name") or cpu or host.get("url") or "a GPU"
        server = f", Triton {triton}" if triton else ""
        return f"{machine}{server}, {self.conditions.workload['arrivals']} arrivals"

    def is_of(self, other: dict[str, Any]) -> bool:
        """Say whether another folder's manifest is of the same config of the same run."""
        theirs = other.get("study"), other.get("run"), other.get("measured", {}).get("trial")
        return theirs == (self.study, self.run, self.measured.trial)


def open_export(folder: Path) -> Manifest:
    """Return the manifest of an export's main model, or raise BadInput."""
    path, again = folder / MANIFEST, "export the model again"
    if not path.is_file():
        raise _not_an_export(folder)
    try:
        fields = json.loads(path.read_text(encoding="utf-8-sig"))
        if fields["schema_version"] > MANIFEST_VERSION:
            raise BadInput(path, "a later release of autotune wrote it", "upgrade autotune")
        manifest = Manifest.model_validate(fields)
        _ = manifest.target, manifest.promised_rps, manifest.measured_on, manifest.live_names
    except ValidationError as error:
        fault = error.errors()[0]
        cause = f"it is damaged: {'.'.join(map(str, fault['loc']))}: {fault['msg']}"
        raise BadInput(path, cause, again) from None
    except KeyError as error:
        raise BadInput(path, f"it is damaged: it has no {error}", again) from None
    except (AttributeError, TypeError, ValueError) as error:
        raise BadInput(path, f"it is damaged: {error}", again) from None
    if manifest.member is not None:
        main = folder.parent / manifest.name
        cause = f"it was exported as a part of {manifest.name}, which has the figures of both"
        raise BadInput(folder, cause, f"give {main}")
    return manifest


def _not_an_export(folder: Path) -> BadInput:
    fix = "give REPOSITORY/MODEL, as 'autotune export' printed it"
    if inside := sorted(str(path.parent) for path in folder.glob(f"*/{MANIFEST}")):
        return BadInput(folder, "this is a repository, not a model", f"give {' or '.join(inside)}")
    if folder.exists():
        return BadInput(folder, f"this is not an export, since it has no {MANIFEST}", fix)
    beside = sorted(path.parent.name for path in folder.parent.glob(f"*/{MANIFEST}"))
    fix = suggest(folder.name, beside) if beside else fix
    return BadInput(folder, "there is no such folder", fix)
