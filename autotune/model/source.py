"""The model as the user gave it: an .onnx file, hf://..., or a Triton model folder."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tritonclient.grpc import model_config_pb2

from autotune.errors import BadInput, suggest
from autotune.model import hub, pbtxt
from autotune.model.files import files_under, hashes
from autotune.model.graph import Graph, read_graph
from autotune.model.signature import Tensor, tensors
from autotune.study.words import Config, digest

KINDS = "give an .onnx file, hf://ORG/REPO/FILE.onnx, or a Triton model folder"
EXPORT_FILES = ("config.pbtxt", "autotune-manifest.json")


@dataclass(frozen=True)
class Model:
    source: str
    path: Path
    revision: str | None
    version: int
    config: pbtxt.ModelConfig  # complete, as Triton would serve it
    files: dict[str, Path]  # by path in the model folder, config.pbtxt apart
    graph: Graph | None  # None for a Python model
    notes: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return str(self.config.name)

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return tensors(self.config.input, self.config.max_batch_size > 0)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return tensors(self.config.output, self.config.max_batch_size > 0)

    @cached_property
    def hash(self) -> str:
        return digest(hashes(self.files))

    @property
    def own_threads(self) -> int | None:
        setting = self.config.parameters.get("intra_op_thread_count")
        return (int(setting.string_value) or None) if setting and self.graph else None

    def baseline(self, cores: int) -> Config:
        graph, config = self.graph, self.config
        return Config(
            backend="onnxruntime" if graph else "python",
            runtime="runner" if graph else "native",
            precision=graph.precision if graph else None,
            quantization=graph.quantization if graph else None,
            max_batch_size=config.max_batch_size,
            dynamic_batching=config.HasField("dynamic_batching"),
            queue_delay_us=config.dynamic_batching.max_queue_delay_microseconds,
            instance_count=pbtxt.instance_count(config),
            threads_per_instance=(self.own_threads or cores) if graph else None,
        )


def open_model(source: str, folder: Path, place: str) -> Model:
    if source.startswith("hf://"):
        path, name, revision = hub.fetch(source, place)
        return _from_onnx(source, path, name, revision)
    path = folder / Path(source).expanduser()
    try:
        if path.is_dir():
            model = _from_folder(source, path)
        elif not path.exists():
            raise BadInput(place, f"{path} does not exist", f"{KINDS}, from the study's folder")
        elif path.suffix.lower() != ".onnx":
            raise BadInput(place, f"{path} is not an .onnx file or a folder", KINDS)
        else:
            model = _from_onnx(source, path, path.stem, None)
        _ = model.hash
    except OSError as error:
        cause = f"cannot read {error.filename}: {error.strerror}"
        raise BadInput(place, cause, "restore that file, or make it readable") from None
    return model


def _safe(name: str) -> str:
    """The name is a folder, part of a URL, and a path for a process that reads only ASCII."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", name).lstrip(".") or "model"


def _onnx_files(path: Path, graph: Graph, version: int) -> dict[str, Path]:
    files = {"model.onnx": path} | {name: path.parent / name for name in graph.external_files}
    return {f"{version}/{name}": file for name, file in files.items()}


def _from_onnx(source: str, path: Path, name: str, revision: str | None) -> Model:
    graph = read_graph(path)
    config = pbtxt.empty()
    config.name, config.backend = _safe(name), "onnxruntime"
    config.max_batch_size = int(graph.batchable)
    config.instance_group.add(count=1, kind=model_config_pb2.ModelInstanceGroup.KIND_CPU)
    _declare_tensors(config, graph)
    return Model(source, path, revision, 1, config, _onnx_files(path, graph, 1), graph)


def _declare_tensors(config: pbtxt.ModelConfig, graph: Graph) -> None:
    for entries, found in ((config.input, graph.inputs), (config.output, graph.outputs)):
        for tensor in () if entries else found:
            data_type = f"TYPE_{tensor.datatype.replace('BYTES', 'STRING')}"
            entry = entries.add(name=tensor.name, data_type=data_type)
            pbtxt.set_dims(entry, list(tensor.shape[config.max_batch_size > 0 :]))


def _from_folder(source: str, folder: Path) -> Model:
    place = folder / "config.pbtxt"
    config = pbtxt.read(place) if place.exists() else pbtxt.empty()
    config.name = _safe(config.name or folder.resolve().name)
    _refuse_unsupported(config, place)
    version, notes = _served_version(config, folder)
    everything = files_under(folder)
    shared = {
        name: path
        for name, path in everything.items()
        if name not in EXPORT_FILES and not name.split("/")[0].isdecimal()
    }
    home = folder / str(version)
    script = home / (config.default_model_filename or "model.py")
    unnamed = not config.backend and not config.platform
    if config.backend == "python" or (unnamed and script.suffix == ".py" and script.exists()):
        config.backend = "python"
        if not script.is_file():
            raise BadInput(script, "this file is missing", "put the model's code there")
        if not config.input or not config.output:
            raise BadInput(place, "inputs or outputs are not declared", "list them in this file")
        _check_tensors(config, place, None)
        own = {name: path for name, path in everything.items() if name.startswith(f"{version}/")}
        return Model(source, folder, None, version, config, shared | own, None, notes)

    if not unnamed and not pbtxt.is_onnx(config):
        cause = f"the embedded server has no '{config.backend or config.platform}' backend"
        raise BadInput(place, cause, "give an ONNX model, or one for the Python backend")
    path = home / (config.default_model_filename or "model.onnx")
    path = path / "model.onnx" if path.is_dir() else path
    if not path.is_file():
        raise BadInput(path, "this file is missing", "put the model there")
    graph = read_graph(path)
    config.backend = "onnxruntime"
    _auto_complete(config, graph)
    _check_tensors(config, place, graph)
    threads = config.parameters.get("intra_op_thread_count")
    if threads and not threads.string_value.isdecimal():
        raise BadInput(place, "intra_op_thread_count is not a number", "use 0 for all cores")
    if config.HasField("optimization"):
        notes += ("the runner ignores the 'optimization' block of config.pbtxt, which is kept",)
    files = shared | _onnx_files(path, graph, version)
    return Model(source, folder, None, version, config, files, graph, notes)


def _auto_complete(config: pbtxt.ModelConfig, graph: Graph) -> None:
    """As Triton's ONNX Runtime backend does, when inputs or outputs are not declared."""
    if config.input and config.output:
        return
    if graph.batchable and not (config.max_batch_size or config.input or config.output):
        config.max_batch_size = 4
    if config.max_batch_size > 1:
        config.dynamic_batching.SetInParent()
    _declare_tensors(config, graph)


def _check_tensors(config: pbtxt.ModelConfig, place: Path, graph: Graph | None) -> None:
    for entry in (*config.input, *config.output):
        if not entry.name or not entry.data_type or not entry.dims:
            cause = f"the tensor '{entry.name}' lacks its name, data_type or dims"
            raise BadInput(place, cause, "give all three")
    pairs = ((config.input, graph.inputs), (config.output, graph.outputs)) if graph else ()
    for entries, found in pairs:
        names = [tensor.name for tensor in found]
        for entry in entries:
            if entry.name not in names:
                cause = f"the ONNX graph has no tensor '{entry.name}' there"
                raise BadInput(place, cause, suggest(entry.name, names))


def _refuse_unsupported(config: pbtxt.ModelConfig, place: Path) -> None:
    kinds = {
        "an ensemble": config.HasField("ensemble_scheduling"),
        "a sequence model": config.HasField("sequence_batching"),
        "a decoupled model": config.model_transaction_policy.decoupled,
    }
    for kind in (kind for kind, found in kinds.items() if found):
        fix = "give a single, stateless model with one response per request"
        raise BadInput(place, f"this is {kind}, which this version cannot tune", fix)
    if any(group.kind == group.KIND_GPU or group.gpus for group in config.instance_group):
        cause = "instance_group asks for a GPU, and this version serves on the CPU alone"
        raise BadInput(place, cause, "to tune it for the CPU, use a copy with KIND_CPU")


def _served_version(config: pbtxt.ModelConfig, folder: Path) -> tuple[int, tuple[str, ...]]:
    present = [int(p.name) for p in folder.iterdir() if p.is_dir() and p.name.isdecimal()]
    listed = config.version_policy.specific.versions
    served = [version for version in present if not listed or version in listed]
    if not served:
        fix = "name the model's own folder, which holds config.pbtxt and 1/model.onnx or 1/model.py"
        raise BadInput(folder, "there is no version folder to serve", fix)
    version = max(served)
    if listed:
        listed[:] = [version]
    note = f"{folder.name} has several versions: only version {version} is tuned and exported"
    return version, (note,) if len(present) > 1 else ()
