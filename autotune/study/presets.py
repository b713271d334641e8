"""Finds the search spaces that have names. An LLM server's also says how to start it."""

import glob
from pathlib import Path
from typing import Any

from autotune.errors import BadInput, suggest
from autotune.records.backends import selectable_backends
from autotune.study.document import read_document
from autotune.study.recipe import Recipe
from autotune.study.space import SearchSpace
from autotune.study.spec import StudyFile, place_of
from autotune.study.values import listed


def presets() -> dict[str, Path]:
    package = Path(__file__).parent.parent
    # A wheel carries the folder inside the package; a checkout has it at the top level.
    inside = package / "search_spaces"
    folder = inside if inside.is_dir() else package.parent / "search_spaces"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def _servers() -> dict[str, Any]:
    documents = (read_document(path, path)[0] for path in presets().values())
    return {name: keys for each in documents for name, keys in each.get("servers", {}).items()}


def preset_recipe(name: str) -> Recipe:
    return Recipe.model_validate(_servers()[name])


def with_defaults(file: StudyFile, preset: str) -> StudyFile:
    if file.study.search_space:
        return file
    values = read_document(presets()[preset], preset)[0]
    space = SearchSpace.model_validate(values, context={"llm": True})
    return file.model_copy(update={"study": file.study.model_copy(update={"search_space": space})})


def inline_search_space(values: dict[str, Any], places: dict[str, str], study: Path) -> None:
    name = values.get("search_space")
    if not isinstance(name, str):
        return
    place = place_of("search_space", places, study)
    own = study.parent / Path(name).expanduser()
    path = own if own.is_file() else presets().get(name.lower())
    if path is None:
        fix = f"give a file's path from the study's folder, or a preset: {suggest(name, presets())}"
        raise BadInput(place, f"'{name}' is neither a file nor a preset", fix)
    values["search_space"], inner = read_document(path, place, "search_space")
    if not isinstance(values["search_space"], dict):
        raise BadInput(path, "this is no search space", "write lines like 'instance_count: [1, 2]'")
    places |= inner


def inline_servers(values: dict[str, Any], places: dict[str, str], study: Path) -> bool:
    """Say whether the study is of an LLM. If so, merge each backend's preset into `values`, where
    the study's own keys win."""
    server, model = values.setdefault("server", {}), str(values.get("model"))
    if not isinstance(server, dict) or not isinstance(values.get("search_space", {}), dict):
        return False
    implied = "openai" if str(server.get("url")).rstrip("/").endswith("/v1") else None
    is_openai = str(server.get("protocol", implied)).lower() == "openai"
    is_gguf = model.endswith(".gguf")
    default = "llamacpp" if is_gguf else "vllm"
    if "search_space" not in values and (is_gguf or is_openai) and not server.get("url"):
        values["search_space"] = default
        inline_search_space(values, places, study)
    space = values.get("search_space", {})
    own, asked = space.get("servers") or {}, space.get("backend") or []
    if not isinstance(own, dict):
        return False
    if not is_openai and glob.glob("*/model.json", root_dir=study.parent / model.replace("\0", "")):  # noqa: PTH207
        asked = ["triton-vllm"]
    names = [str(name).strip().lower() for name in listed(asked)]
    if is_openai or is_gguf or own:
        names = names or list(own) or [default]
    elif set(names) <= set(selectable_backends()) or _servers().keys().isdisjoint(names):
        return False
    known = _servers()
    if unknown := [name for name in names if name not in known and name not in own]:
        place = place_of("search_space.backend", places, study)
        fix = f"describe it under search_space.servers, or {suggest(unknown[0], known)}"
        raise BadInput(place, f"'{unknown[0]}' has no preset", fix)
    if space:
        space["backend"] = names
        space["servers"] = own | {n: _merged(known.get(n, {}), own.get(n, {})) for n in names}
    if names != ["triton-vllm"]:
        server.setdefault("protocol", "openai")
    return True


def _merged(preset: dict[str, Any], own: Any) -> Any:
    if not isinstance(own, dict):
        return own
    if "commands" in own:  # the preset's help is that of its own commands
        preset = preset | {"help": []}
    both = (key for key in ("environment", "knobs") if isinstance(own.get(key), dict))
    return preset | own | {key: preset.get(key, {}) | own[key] for key in both}
