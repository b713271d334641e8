"""Finds a Transformers checkpoint's files, here or on the hub, and has them converted.

The libraries are shown only the files that a study trusts, so they can run no other.
"""

import json
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from autotune.converters.cache import converted
from autotune.converters.job import Trust
from autotune.errors import BadInput, require
from autotune.model.conversion import TOKENIZER, Conversion
from autotune.model.files import files_under, hashes
from autotune.model.hub import Repository, commit_of, repository_of
from autotune.study.sizes import small

CONFIG = "config.json"
PLAIN = (".json", ".txt", ".model", ".spm", ".codes", ".tiktoken")
PICKLED = ("pytorch_model*.bin",)
TRUST_CODE = "if you trust it, set 'trust_remote_code: true'"
TRUST_PICKLE = "if you trust it, set 'allow_pickle: true'"
Fetch = Callable[[str], Path | None]


def is_checkpoint(folder: Path) -> bool:
    is_for_triton = any(p.name.isdecimal() or p.name == "config.pbtxt" for p in folder.iterdir())
    return (folder / CONFIG).is_file() and not is_for_triton


def from_folder(folder: Path, trust: Trust, place: str) -> Conversion:
    files = files_under(folder)
    names = _trusted(files, files.get, trust, place, folder.name)
    stage = partial(_stage, names, files.get, place)
    return converted(
        "checkpoint", hashes({n: files[n] for n in names}), trust, stage, folder.name, place
    )


def from_hub(repository: Repository, trust: Trust) -> tuple[Conversion, Path, str]:
    """Return a repository's conversion, its folder in the hub's cache, and its commit."""
    inside, place = f"{repository.path}/".lstrip("/"), repository.place
    if (config := repository.download(inside + CONFIG)) is None:
        graphs = [name for name in repository.files() if name.endswith(".onnx")]
        raise repository.missing(inside + CONFIG, graphs)
    commit = commit_of(config, inside + CONFIG)

    def fetch(name: str) -> Path | None:
        return repository.download(inside + name, commit)

    def stage(scratch: Path) -> Path:
        listed = [n.removeprefix(inside) for n in repository.files(commit) if n.startswith(inside)]
        names = _trusted(listed, fetch, trust, place, f"hf://{repository.id}/{inside}".rstrip("/"))
        return _stage(names, fetch, place, scratch)

    identity = [repository.id, commit, inside]
    return (
        converted("checkpoint", identity, trust, stage, repository.id, place),
        config.parent,
        commit,
    )


def _trusted(
    listed: Iterable[str], fetch: Fetch, trust: Trust, place: str, source: str
) -> list[str]:
    """Choose the files that a checkpoint is loaded from, or raise if it needs more trust."""
    modules = (
        _read(fetch("modules.json"), list) if "modules.json" in (names := list(listed)) else []
    )
    for kind in (str(module.get("type")) for module in modules):
        if not (kind.startswith("sentence_transformers.") or trust.remote_code):
            raise BadInput(place, f"it runs code of its own, as {kind}", TRUST_CODE)
    folders = {Path(), *(Path(module.get("path", "")) for module in modules)}
    graphs = [f"{source}/{name}" for name in names if name.endswith(".onnx")]
    own = [name for name in names if Path(name).parent in folders]
    weights = [name for name in own if name.endswith(".safetensors")]
    pickled = [
        name
        for name in own
        if any(map(Path(name).match, PICKLED))
        and not any(Path(safe).parent == Path(name).parent for safe in weights)
    ]
    if pickled and not trust.pickle:
        fix = f"{TRUST_PICKLE}; or save it again, as safetensors"
        raise BadInput(place, f"its weights are in {pickled[0]}, a pickle, which can run code", fix)
    if not weights and not pickled:
        fix = f"name its ONNX file: {', '.join(graphs[:6])}" if graphs else "add model.safetensors"
        raise BadInput(place, f"it has {CONFIG}, and no weights as safetensors", fix)
    suffixes = (*PLAIN, ".py") if trust.remote_code else PLAIN
    return [*(name for name in own if name.endswith(suffixes)), *weights, *pickled]


def _stage(names: list[str], fetch: Fetch, place: str, scratch: Path) -> Path:
    """Check that the libraries are there, and link the files into a folder of their own."""
    for module in ("transformers", "torch", "onnxscript"):
        require(module, "transformers", place)
    if "modules.json" in names:
        require("sentence_transformers", "transformers", place)
    if "pretrained_cfg" in _read(fetch(CONFIG), dict):
        require("timm", "timm", place)
    return _linked(names, fetch, scratch)


def _linked(names: list[str], fetch: Fetch, scratch: Path) -> Path:
    folder = scratch / "checkpoint"
    for name in names:
        if (path := fetch(name)) and ".." not in Path(name).parts:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).symlink_to(path.resolve())
    return folder


def _read(path: Path | None, kind: type) -> Any:
    assert path
    try:
        found = json.loads(small(path, "a checkpoint's config").read_bytes())
    except ValueError as error:
        raise BadInput(path, f"this is not JSON: {error}", "restore the file") from None
    if not isinstance(found, kind) or (isinstance(found, list) and {*map(type, found)} - {dict}):
        raise BadInput(path, "this is not as a checkpoint has it", "restore the file")
    return found


def tokenizer_file(source: str, folder: Path, place: str) -> Path:
    """Return the tokenizer.json of a file, a folder or a repository. Where there is only a
    vocabulary, Transformers makes one."""
    fix = "give ORG/REPO on Hugging Face, or the path of a tokenizer.json or of its folder"
    local = folder / Path(source).expanduser()
    is_name = "/" not in source and not local.exists() and not local.suffix  # such as gpt2
    if repository := repository_of(f"hf://{source}" if is_name else source, folder, place):
        inside = f"{repository.path.removesuffix(TOKENIZER).strip('/')}/".lstrip("/")
        if path := repository.download(inside + TOKENIZER):
            return path
        listed = [name for name in repository.files() if Path(name).parent == Path(inside)]
        files = {
            Path(n).name: p for n in listed if n.endswith(PLAIN) and (p := repository.download(n))
        }
    elif local.is_file() and local.suffix == ".json" and local.name != "vocab.json":
        return local
    elif (local / TOKENIZER).is_file():
        return local / TOKENIZER
    elif local.exists():
        beside = (local if local.is_dir() else local.parent).iterdir()
        files = {path.name: path for path in beside if path.suffix in PLAIN and path.is_file()}
    else:
        raise BadInput(place, f"cannot load '{source}': {local} does not exist", fix)
    if not files.keys() & {CONFIG, "tokenizer_config.json"}:
        cause = f"'{source}' has no {TOKENIZER}, and no {CONFIG} that says how to read a vocabulary"
        raise BadInput(place, cause, f"put the model's {CONFIG} beside it; or {fix}")

    def stage(scratch: Path) -> Path:
        require("transformers", "transformers", place)
        return _linked(list(files), files.get, scratch)

    return converted("tokenizer", hashes(files), Trust(), stage, source, place).folder / TOKENIZER
