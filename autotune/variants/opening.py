"""Opens the model that a study names: a file, a checkpoint, or a Triton model folder."""

import re
from dataclasses import replace
from pathlib import Path

from autotune.converters import checkpoints, tables
from autotune.converters.job import Trust
from autotune.errors import BadInput
from autotune.model import hub, pbtxt
from autotune.model.conversion import LABELS, ONNX, PROGRAM, Conversion
from autotune.model.declared import check_declared
from autotune.model.files import files_under
from autotune.model.pbtxt import ModelConfig
from autotune.model.source import EXPORT_FILES, Model, safe_name
from autotune.study.spec import StudyFile
from autotune.variants.backend import MODEL_SOURCES
from autotune.variants.backends import all_backends, backend_named

NO_TRUST = Trust()


def open_named(file: StudyFile, source: str, key: str, like: Model | None = None) -> Model:
    """Open a model that a study names under `key`, with the trust that the study gives."""
    trust = Trust(remote_code=file.study.trust_remote_code, pickle=file.study.allow_pickle)
    return open_model(source, file.path.parent, file.place(key), like, trust=trust)


def open_model(
    source: str,
    folder: Path,
    place: str,
    like: Model | None = None,
    version: int | None = None,
    trust: Trust = NO_TRUST,
) -> Model:
    """Open a model by its path from `folder`. If its file does not declare its tensors, take them
    from the model that it is `like`."""
    if repository := hub.repository_of(source, folder, place):
        if re.search(hub.FILE_SUFFIX, repository.path):
            path, commit = hub.fetch(repository)
            model = _from_file(source, path, repository.name, like, place, trust)
        else:
            conversion, path, commit = checkpoints.from_hub(repository, trust)
            model = _converted(source, path, repository.name, conversion, place)
        return replace(model, revision=commit)
    path = folder / Path(source).expanduser()
    try:
        if path.is_dir() and checkpoints.is_checkpoint(path):
            conversion = checkpoints.from_folder(path, trust, place)
            model = _converted(source, path, path.resolve().name, conversion, place)
        elif path.is_dir():
            model = _from_folder(source, path, version)
        elif path.exists():
            model = _from_file(source, path, path.stem, like, place, trust)
        else:
            fix = "from the study's folder; or for an LLM's name, set server.protocol: openai"
            raise BadInput(place, f"{path} does not exist", f"{MODEL_SOURCES}, {fix}")
        _ = model.hash  # read every file now, to report any that is unreadable
    except OSError as error:
        cause = f"cannot read {error.filename}: {error.strerror}"
        raise BadInput(place, cause, "restore that file, or make it readable") from None
    return model


def named_backend(config: ModelConfig) -> str:
    """Return the backend that a config names, itself or by its platform; or an empty string."""
    by_platform = (each.name for each in all_backends() if config.platform in each.platforms)
    return str(config.backend or next(by_platform, ""))


def _by_suffix() -> dict[str, str]:
    return {suffix: backend.name for backend in all_backends() for suffix in backend.suffixes}


def _from_file(
    source: str, path: Path, name: str, like: Model | None, place: str, trust: Trust = NO_TRUST
) -> Model:
    if path.suffix.lower() not in _by_suffix() and (kind := tables.tabular_kind(path)):
        return _converted(source, path, name, tables.from_file(path, kind, trust, place), place)
    if path.suffix == ".safetensors" or path.name == checkpoints.CONFIG:
        raise BadInput(place, f"{path.name} is only part of a checkpoint", "name its folder")
    config = pbtxt.empty()
    config.name, config.backend = safe_name(name), _by_suffix().get(path.suffix.lower(), "")
    model = Model(source, path, None, 1, config, {})
    return backend_named(config.backend).open_file(model, like, place)


def _converted(source: str, path: Path, name: str, conversion: Conversion, place: str) -> Model:
    """Open the ONNX file of a conversion, with its labels, and any form of it for PyTorch."""
    folder = conversion.folder
    model = _from_file(source, folder / ONNX, name, None, place)
    labels = {}
    for output in model.config.output:
        if output.name == conversion.output and list(output.dims) == [len(conversion.classes)]:
            output.label_filename, labels = LABELS, {LABELS: folder / LABELS}
    forms = {}
    if (folder / PROGRAM).exists():
        form = _from_file(source, folder / PROGRAM, name, model, place)
        forms[form.backend] = replace(form, files=form.files | labels)
    found = replace(model, path=path, files=model.files | labels, forms=forms)
    return replace(found, conversion=conversion, notes=(*model.notes, *conversion.notes))


def _from_folder(source: str, folder: Path, pinned: int | None) -> Model:
    place = folder / "config.pbtxt"
    config = pbtxt.read(place) if place.exists() else pbtxt.empty()
    config.name = safe_name(config.name or folder.resolve().name)
    version, notes = _served_version(config, folder, pinned)
    shared = {
        name: path
        for name, path in files_under(folder).items()
        if (top := name.split("/")[0]) not in EXPORT_FILES and not top.isdecimal()
    }
    home = folder / str(version)
    if not pbtxt.is_ensemble(config):
        config.backend = named_backend(config) or _backend_of_files(config, home)
    model = Model(source, folder, None, version, config, shared, notes=notes)
    backend = backend_named(model.backend)
    model = backend.open_folder(model, home)
    _check_tensors(model, place)
    if model.convertible:  # its file now has the usual name
        config.ClearField("default_model_filename")
        config.ClearField("cc_model_filenames")
        threads = config.parameters.get(backend.threads_parameter or "")
        if threads and not threads.string_value.isdecimal():
            cause = f"{backend.threads_parameter} is not a number"
            raise BadInput(place, cause, "use 0 for all cores")
    return model


def _backend_of_files(config: ModelConfig, home: Path) -> str:
    """Return the backend that the model's file implies, as Triton does if the config names none."""
    for suffix, backend in _by_suffix().items():
        file = home / (config.default_model_filename or f"model{suffix}")
        if file.suffix == suffix and file.exists():
            return backend
    fix = "put model.onnx, model.plan, model.pt or model.py there, or name the backend"
    raise BadInput(home, "the model's file is missing, and config.pbtxt names no backend", fix)


def _check_tensors(model: Model, place: Path) -> None:
    config, graph = model.config, model.graph
    for entry in (*config.input, *config.output):
        if not entry.name or not entry.data_type or not entry.dims:
            cause = f"the tensor '{entry.name}' lacks its name, data_type or dims"
            raise BadInput(place, cause, "give all three")
    if graph:
        check_declared(config, graph, place)


def _served_version(
    config: ModelConfig, folder: Path, pinned: int | None
) -> tuple[int, tuple[str, ...]]:
    """Return the version to serve and any note on it, and drop the others from the config."""
    present = [int(p.name) for p in folder.iterdir() if p.is_dir() and p.name.isdecimal()]
    listed = config.version_policy.specific.versions
    served = [v for v in present if (not listed or v in listed) and pinned in (None, v)]
    if not present and pbtxt.is_ensemble(config):  # git does not keep its empty folder
        served = [pinned or max(listed, default=1)]
    if not served:
        fix = "name the model's own folder, which holds config.pbtxt and a folder such as 1/"
        cause = "there is no version folder to serve"
        if pinned:
            cause = f"an ensemble asks for its version {pinned}"
            fix = "add that, or correct the step"
        raise BadInput(folder, cause, fix)
    version = max(served)
    if listed:
        listed[:] = [version]
    note = f"{folder.name} has several versions: only version {version} is tuned and exported"
    return version, (note,) if len(present) > 1 else ()
