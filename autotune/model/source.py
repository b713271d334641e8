"""The model as the user gave it: a file, hf://..., or a Triton model folder."""

import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from autotune.errors import BadInput, suggest
from autotune.model import hub, pbtxt
from autotune.model.backends import BY_SUFFIX, named_backend
from autotune.model.files import files_under, hashes
from autotune.model.graph import Graph, read_graph
from autotune.model.knobs import THREADS
from autotune.model.pytorch import read_archive
from autotune.model.signature import Tensor, tensors
from autotune.records.base import digest

KINDS = "give an .onnx or .plan file, hf://ORG/REPO/FILE.onnx, or a Triton model folder"
EXPORT_FILES = ("config.pbtxt", "autotune-manifest.json")
DEFAULT_MAX_BATCH_SIZE = 4  # Triton's, for an ONNX model that can batch and states no limit


@dataclass(frozen=True)
class Model:
    source: str
    path: Path
    revision: str | None
    version: int
    config: pbtxt.ModelConfig
    files: dict[str, Path]  # by path in the model folder, config.pbtxt apart
    graph: Graph | None = None  # of an ONNX model
    torch: str | None = None  # the kind of a PyTorch model: script, exported or compiled
    convolves: bool = False  # a PyTorch model has convolutions
    has_default_batch: bool = False  # its max_batch_size is Triton's default, and not its own
    is_given_a_batcher: bool = False  # the server adds a dynamic batcher whenever it has none
    notes: tuple[str, ...] = ()
    given_precision: str | None = None
    generative: bool = False  # an LLM: its requests are prompts, whatever its server's tensors
    calls: tuple[str, ...] = ()  # the models of its steps, or that its code names
    members: dict[str, "Model"] = field(default_factory=dict)  # nested ones too, callees first

    @property
    def name(self) -> str:
        return str(self.config.name)

    @property
    def backend(self) -> str:
        return "ensemble" if pbtxt.is_ensemble(self.config) else str(self.config.backend)

    @property
    def sequencers(self) -> list[Any]:
        """The batchers that its clients send sequences to. An iterative one makes its own."""
        found = (c.sequence_batching for c in self._facing if c.HasField("sequence_batching"))
        return [batcher for batcher in found if not batcher.iterative_sequence]

    @property
    def stateful(self) -> bool:
        return bool(self.sequencers)

    @property
    def decoupled(self) -> bool:
        return self.generative or any(c.model_transaction_policy.decoupled for c in self._facing)

    @property
    def _facing(self) -> list[pbtxt.ModelConfig]:
        """An ensemble passes its clients' sequences in, and its members' streams out."""
        inner = self.calls if self.backend == "ensemble" else ()
        return [self.config, *(c for name in inner for c in self.members[name]._facing)]

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        if self.generative:
            return (Tensor("prompt", "BYTES", (1,)),)
        return tensors(self.config.input, self.config.max_batch_size > 0)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        """A decoupled model's are as its responses come to together."""
        if self.generative:
            return (Tensor("text", "BYTES", (1,)),)
        declared = tensors(self.config.output, self.config.max_batch_size > 0)
        grows = self.decoupled
        return tuple(
            replace(t, shape=(*t.shape[:-1], -1)) if grows and t.datatype != "BYTES" else t
            for t in declared
        )

    @property
    def convertible(self) -> bool:
        """Whether the runner can serve it. Any other is tuned on its serving knobs alone."""
        return bool(self.graph or self.torch)

    @property
    def needs_runner(self) -> bool:
        """Triton's PyTorch backend takes TorchScript and AOTInductor packages alone."""
        return self.torch == "exported"

    @property
    def precision(self) -> str | None:
        return self.graph.precision if self.graph else self.given_precision

    @property
    def server_may_complete(self) -> bool:
        """Whether only a server can tell what its backend would add to the config."""
        if not (self.config.input and self.config.output):
            return True
        if self.backend == "python":
            code = (path.read_bytes() for path in self.files.values() if path.suffix == ".py")
            return any(b"auto_complete_config" in text for text in code)
        return self.backend not in ("ensemble", "onnxruntime", "pytorch")

    @cached_property
    def hash(self) -> str:
        return digest(hashes(self.files))

    def completed(self, served: pbtxt.ModelConfig) -> "Model":
        """With the tensors and the batch limit that a server has read from its files."""
        config = pbtxt.copy(self.config)
        config.max_batch_size = served.max_batch_size
        for name in ("input", "output"):
            config.ClearField(name)
            getattr(config, name).extend(getattr(served, name))
        if served.HasField("dynamic_batching") and not config.HasField("sequence_batching"):
            config.dynamic_batching.SetInParent()
        if served.model_transaction_policy.decoupled:
            config.model_transaction_policy.decoupled = True
        added = config.HasField("dynamic_batching") and not self.config.HasField("dynamic_batching")
        return replace(self, config=config, is_given_a_batcher=added)

    def with_default_batch(self, size: int) -> "Model":
        """Return it as a server that was started with that default-max-batch-size completes it."""
        if not self.has_default_batch:
            return self
        config = pbtxt.copy(self.config)
        config.max_batch_size = max(1, size)  # 0 and 1 alike run each request by itself
        if size <= 1 and not config.dynamic_batching.ByteSize():
            config.ClearField("dynamic_batching")
        return replace(self, config=config)


def open_model(
    source: str, folder: Path, place: str, like: Model | None = None, version: int | None = None
) -> Model:
    """A PyTorch file does not tell its tensors, and takes those of the model that it is `like`."""
    if source.startswith("hf://"):
        path, name, revision = hub.fetch(source, place)
        return _from_onnx(source, path, name, revision)
    path = folder / Path(source).expanduser()
    backend = BY_SUFFIX.get(path.suffix.lower())
    try:
        if path.is_dir():
            model = _from_folder(source, path, version)
        elif not path.exists():
            raise BadInput(
                place,
                f"{path} does not exist",
                f"{KINDS}, from the study's folder; or for an LLM's name, set "
                "server.protocol: openai",
            )
        elif backend == "onnxruntime":
            model = _from_onnx(source, path, path.stem, None)
        elif backend == "tensorrt":
            config = _plain_config(path.stem, backend)
            model = Model(source, path, None, 1, config, {"1/model.plan": path})
        elif backend == "pytorch" and like:
            config = _plain_config(path.stem, backend)
            model = _with_torch(Model(source, path, None, 1, config, {}), path)
            model = replace(model.completed(like.config), is_given_a_batcher=False)
        elif backend == "pytorch":
            fix = f"put it in a folder as 1/model{path.suffix}, with a config.pbtxt that does"
            raise BadInput(place, "a PyTorch file does not declare its inputs and outputs", fix)
        else:
            raise BadInput(place, f"{path} is not a model's file or folder", KINDS)
        _ = model.hash
    except OSError as error:
        cause = f"cannot read {error.filename}: {error.strerror}"
        raise BadInput(place, cause, "restore that file, or make it readable") from None
    return model


def safe_name(name: str) -> str:
    """The name is a folder, part of a URL, and a path for a process that reads only ASCII."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", name).lstrip(".") or "model"


def _plain_config(name: str, backend: str) -> pbtxt.ModelConfig:
    config = pbtxt.empty()
    config.name, config.backend = safe_name(name), backend
    return config


def _onnx_files(path: Path, graph: Graph, version: int) -> dict[str, Path]:
    files = {"model.onnx": path} | {name: path.parent / name for name in graph.external_files}
    return {f"{version}/{name}": file for name, file in files.items()}


def _from_onnx(source: str, path: Path, name: str, revision: str | None) -> Model:
    graph, config = read_graph(path), _plain_config(name, "onnxruntime")
    return _auto_completed(
        Model(source, path, revision, 1, config, _onnx_files(path, graph, 1), graph)
    )


def _declare_tensors(config: pbtxt.ModelConfig, graph: Graph) -> None:
    for entries, found in ((config.input, graph.inputs), (config.output, graph.outputs)):
        for tensor in () if entries else found:
            data_type = f"TYPE_{tensor.datatype.replace('BYTES', 'STRING')}"
            entry = entries.add(name=tensor.name, data_type=data_type)
            pbtxt.set_dims(entry, list(tensor.shape[config.max_batch_size > 0 :]))


def _from_folder(source: str, folder: Path, pinned: int | None) -> Model:
    place = folder / "config.pbtxt"
    config = pbtxt.read(place) if place.exists() else pbtxt.empty()
    config.name = safe_name(config.name or folder.resolve().name)
    version, notes = _served_version(config, folder, pinned)
    everything, home = files_under(folder), folder / str(version)
    shared = {
        name: path
        for name, path in everything.items()
        if name not in EXPORT_FILES and not name.split("/")[0].isdecimal()
    }
    if not pbtxt.is_ensemble(config):
        config.backend = named_backend(config) or _backend(config, home)
    model = Model(source, folder, None, version, config, shared, notes=notes)
    # The runner has no control inputs or implicit state, so a sequence model stays as it is.
    plain = not config.HasField("sequence_batching")
    if config.backend == "onnxruntime" and plain:
        path = _main_file(config, home, "model.onnx")
        graph = read_graph(path)
        files = shared | _onnx_files(path, graph, version)
        model = _auto_completed(replace(model, files=files, graph=graph))
    elif config.backend == "pytorch" and plain and not config.runtime.endswith(".py"):
        model = _with_torch(model, _main_file(config, home, "model.pt", "model.pt2"))
        if not config.input or not config.output:
            raise BadInput(place, "inputs or outputs are not declared", "list them in this file")
    else:
        if config.backend == "python":
            _main_file(config, home, "model.py")
        own = {name: path for name, path in everything.items() if name.startswith(f"{version}/")}
        model = replace(model, files=shared | own)
    _check_tensors(config, place, model.graph)
    if model.convertible:  # its file now has the usual name
        config.ClearField("default_model_filename")
        config.ClearField("cc_model_filenames")
        threads = config.parameters.get(THREADS[config.backend])
        if threads and not threads.string_value.isdecimal():
            cause = f"{THREADS[config.backend]} is not a number"
            raise BadInput(place, cause, "use 0 for all cores")
    return model


def _backend(config: pbtxt.ModelConfig, home: Path) -> str:
    """By the model's file, as Triton does when the config names none."""
    names = [config.default_model_filename or f"model{suffix}" for suffix in BY_SUFFIX]
    for name in names:
        if (home / name).exists() and Path(name).suffix in BY_SUFFIX:
            return BY_SUFFIX[Path(name).suffix]
    fix = "put model.onnx, model.plan, model.pt or model.py there, or name the backend"
    raise BadInput(home, "the model's file is missing, and config.pbtxt names no backend", fix)


def _main_file(config: pbtxt.ModelConfig, home: Path, *usual: str) -> Path:
    names = [config.default_model_filename] if config.default_model_filename else usual
    for path in (home / name for name in names):
        if (path := path / "model.onnx" if path.is_dir() else path).is_file():
            return path
    raise BadInput(home / names[0], "this file is missing", "put the model there")


def _with_torch(model: Model, path: Path) -> Model:
    archive = read_archive(path)
    if archive.kind == "compiled":
        model.config.platform = "torch_aoti"
    name = f"{model.version}/model.{'pt' if archive.kind == 'script' else 'pt2'}"
    return replace(
        model,
        files=model.files | {name: path},
        torch=archive.kind,
        given_precision=archive.precision,
        convolves=archive.convolves,
    )


def _auto_completed(model: Model) -> Model:
    """Fill in the model's config as Triton's ONNX Runtime backend does when its inputs or its
    outputs are not declared. The runner needs this too, so no server is asked."""
    config, graph = model.config, model.graph
    assert graph is not None
    if config.input and config.output:
        return model
    # Triton would fail a tensor that is declared with its batch axis. We serve it unbatched.
    ranks = {tensor.name: len(tensor.shape) for tensor in (*graph.inputs, *graph.outputs)}
    declared = (*config.input, *config.output)
    has_axis = any(len(t.dims) == ranks.get(t.name) and not t.HasField("reshape") for t in declared)
    by_default = graph.batchable and not (config.max_batch_size or has_axis)
    if by_default:
        config.max_batch_size = DEFAULT_MAX_BATCH_SIZE
    if graph.batchable and config.max_batch_size > 1:
        config.dynamic_batching.SetInParent()
    _declare_tensors(config, graph)
    return replace(model, has_default_batch=by_default)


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


def _served_version(
    config: pbtxt.ModelConfig, folder: Path, pinned: int | None
) -> tuple[int, tuple[str, ...]]:
    present = [int(p.name) for p in folder.iterdir() if p.is_dir() and p.name.isdecimal()]
    listed = config.version_policy.specific.versions
    served = [v for v in present if (not listed or v in listed) and pinned in (None, v)]
    if not present and pbtxt.is_ensemble(config):  # git does not keep its empty folder
        served = [pinned or max(listed, default=1)]
    if not served:
        fix = "name the model's own folder, which holds config.pbtxt and a folder such as 1/"
        cause = "there is no version folder to serve"
        if pinned:
            cause, fix = (
                f"an ensemble asks for its version {pinned}",
                "add that, or correct the step",
            )
        raise BadInput(folder, cause, fix)
    version = max(served)
    if listed:
        listed[:] = [version]
    note = f"{folder.name} has several versions: only version {version} is tuned and exported"
    return version, (note,) if len(present) > 1 else ()
