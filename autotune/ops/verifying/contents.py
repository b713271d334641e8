"""Checks that an export's files, and the config that a server has of it, are as exported."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf import json_format, text_format

from autotune.errors import BadInput
from autotune.export.folder import read_manifest
from autotune.export.manifest import MANIFEST, Manifest
from autotune.model import pbtxt
from autotune.model.files import files_under, sha256
from autotune.model.source import ALERTS, CLIENT
from autotune.records import Config
from autotune.records.verification import Check

MOST_LISTED = 5
# What Triton, or a backend's auto-complete, fills in where a config is silent.
FILLED_IN = (
    "name",
    "platform",
    "backend",
    "runtime",
    "default_model_filename",
    "version_policy",
    "input",
    "output",
    "instance_group.name",
    "instance_group.kind",
    "instance_group.count",
    "instance_group.gpus",
    "optimization.input_pinned_memory",
    "optimization.output_pinned_memory",
    "dynamic_batching.preferred_batch_size",
    "sequence_batching.oldest.preferred_batch_size",
    "sequence_batching.max_sequence_idle_microseconds",
)
# These act even when they are empty. Any other part is then as if it were absent.
SCHEDULERS = ("dynamic_batching", "sequence_batching", "sequence_batching.oldest")


@dataclass(frozen=True)
class ExportedModel:
    """One model of an export: its folder, and what the manifest there says of it."""

    name: str
    folder: Path
    knobs: Config | None
    files: dict[str, str] | None  # their hashes; None unless the folder is of this export
    config: pbtxt.ModelConfig | None  # as it was exported, if that can still be known

    @property
    def version(self) -> int | None:
        tops = (name.partition("/")[0] for name in self.files or ())
        return max((int(top) for top in tops if top.isdecimal()), default=None)


def exported_models(folder: Path, manifest: Manifest) -> list[ExportedModel]:
    """List the models of an export, the study's own last. The others lie beside its folder."""
    models, parts = [], manifest.measured.config.members
    for name in manifest.models[:-1]:
        beside = (
            folder.resolve().parent / name if folder.name in ("", "..") else folder.parent / name
        )
        own, knobs = read_manifest(beside), parts.get(manifest.live_names.get(name, name))
        files = own.get("files") if manifest.is_of(own) else None
        config = _config(beside, files, own.get("config_pbtxt")) if files else None
        models.append(ExportedModel(name, beside, knobs, files, config))
    config = _config(folder, manifest.files, manifest.config_pbtxt)
    main = ExportedModel(manifest.name, folder, manifest.measured.config, manifest.files, config)
    return [*models, main]


def _config(folder: Path, files: dict[str, str], text: str | None) -> pbtxt.ModelConfig | None:
    """Return the exported config: the manifest's, or the file if that is still unchanged."""
    path = folder / "config.pbtxt"
    if not text:
        is_unchanged = path.is_file() and sha256(path) == files.get(path.name)
        return pbtxt.read(path) if is_unchanged else None
    try:
        return pbtxt.parse(text)
    except text_format.ParseError as error:
        raise BadInput(folder / MANIFEST, f"it is damaged: {error}", "export it again") from None


def listed(faults: Sequence[str]) -> str:
    more = f"; and {len(faults) - MOST_LISTED} more" if len(faults) > MOST_LISTED else ""
    return "; ".join(faults[:MOST_LISTED]) + more


def _is_served(name: str) -> bool:
    """Say whether a file bears on serving. Users may adapt the others, or leave them behind."""
    return name.partition("/")[0] not in (CLIENT, ALERTS) and not name.endswith("__pycache__")


def check_files(models: Sequence[ExportedModel]) -> Check:
    faults, absent, count = list[str](), list[str](), 0
    for model in models:
        if not model.folder.is_dir():
            absent.append(str(model.folder))
        elif model.files is None:
            faults.append(f"{model.name} is no longer the one that was exported with it")
        else:
            faults += (f"{model.name}/{fault}" for fault in _changes(model.folder, model.files))
            count += sum(map(_is_served, model.files))
    if faults:
        return Check(name="files", outcome="differs", words=listed(faults))
    words = f"{count} files in the folder have the hashes that they were exported with"
    if absent:
        words = f"{words}, but there is no {' or '.join(absent)} to check"
    return Check(name="files", outcome="unchecked" if absent else "ok", words=words)


def _changes(folder: Path, hashes: dict[str, str]) -> Iterator[str]:
    present = files_under(folder)
    for name in filter(_is_served, hashes):
        if name not in present or not present[name].is_file():
            yield f"{name} is missing"
        elif sha256(present[name]) != hashes[name]:
            yield f"{name} has changed"
    # Triton would serve a later version, and Python may import any file beside the model's.
    added = (name for name in present if name not in hashes)
    yield from (f"{name} was added" for name in added if name.partition("/")[0].isdecimal())


def check_config(pairs: Sequence[tuple[ExportedModel, pbtxt.ModelConfig]]) -> Check:
    """Compare each model of an export with the config that the server has for it."""
    faults, partly = list[str](), list[str]()
    for model, served in pairs:
        prefix = f"{model.name}: " if len(pairs) > 1 else ""
        if model.config is not None:
            faults += (prefix + each for each in config_differences(model.config, served))
            continue
        partly.append(model.name)
        if model.knobs and model.knobs.executes:
            faults += (prefix + each for each in _knob_differences(model.knobs, served))
    if faults:
        return Check(name="config", outcome="differs", words=listed(faults))
    if partly:
        words = (
            f"the exported config.pbtxt of {', '.join(partly)} is not at hand, so only the batch "
            "size and the queue delay were compared"
        )
        return Check(name="config", outcome="unchecked", words=words)
    return Check(name="config", outcome="ok", words="the server has the config that was exported")


def _knob_differences(knobs: Config, served: pbtxt.ModelConfig) -> Iterator[str]:
    if served.max_batch_size != knobs.max_batch_size:
        yield f"max_batch_size is {served.max_batch_size}, not {knobs.max_batch_size}"
    if (delay := pbtxt.delayed(served).max_queue_delay_microseconds) != knobs.queue_delay_us:
        yield f"max_queue_delay_microseconds is {delay}, not {knobs.queue_delay_us}"


def config_differences(exported: pbtxt.ModelConfig, served: pbtxt.ModelConfig) -> Iterator[str]:
    """Name each field in which a served config differs, apart from what a server fills in."""
    exported, served = pbtxt.copy(exported), pbtxt.copy(served)
    if exported.max_batch_size <= 1 and not exported.HasField("dynamic_batching"):
        served.ClearField("dynamic_batching")  # some backends add one, which then merges nothing
    if pbtxt.is_ensemble(exported):
        for config in (exported, served):
            config.ClearField("model_transaction_policy")  # Triton takes it from the steps
    if not exported.instance_group:
        served.ClearField("instance_group")
    for config in (exported, served):
        for side in (config.input, config.output):
            side.sort(key=lambda tensor: tensor.name)
    ours, theirs = (
        json_format.MessageToDict(config, preserving_proto_field_name=True)
        for config in (exported, served)
    )
    return _differences(ours, theirs, "", "")


def _differences(ours: Any, theirs: Any, path: str, field: str) -> Iterator[str]:
    """Compare two parts of a config. `field` is their `path` without the places in lists."""
    if ours == theirs or (ours is None and field in FILLED_IN):
        return
    if field not in SCHEDULERS:
        ours, theirs = _alike_if_empty(ours, theirs), _alike_if_empty(theirs, ours)
    if isinstance(ours, dict) and isinstance(theirs, dict):
        for key in ours | theirs:
            paths = (f"{each}.{key}".lstrip(".") for each in (path, field))
            yield from _differences(ours.get(key), theirs.get(key), *paths)
    elif _are_messages(ours) and _are_messages(theirs) and len(ours) == len(theirs):
        for place, pair in enumerate(zip(ours, theirs, strict=True)):
            yield from _differences(*pair, f"{path}[{place}]" if len(ours) > 1 else path, field)
    else:
        yield f"{path.removesuffix('.string_value')} is {_shown(theirs)}, not {_shown(ours)}"


def _alike_if_empty(value: Any, other: Any) -> Any:
    return {} if value is None and isinstance(other, dict) else value


def _are_messages(value: Any) -> bool:
    return isinstance(value, list) and isinstance(value[0], dict)


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return str(value.get("string_value", "set"))
    if _are_messages(value):
        return f"a list of {len(value)}"
    if isinstance(value, list):
        return f"[{', '.join(map(str, value))}]"
    return "unset" if value is None else str(value)
