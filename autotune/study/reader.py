"""Reads a study file and its --set overrides, and reports the first fault with its line."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from autotune.errors import BadInput, suggest
from autotune.study.document import parse_document, read_document
from autotune.study.presets import inline_search_space, inline_servers
from autotune.study.spec import Study, StudyFile, place_of
from autotune.study.values import Invalid, listed

EXAMPLES = {
    "model": "model: model.onnx",
    "target": "target: {p99_ms: 50}",
    "share": "share: 30%",
    "quality.data": "data: eval.npz",
    "calibration.data": "data: train.npz",
}
KEYED_BY_NAME = ("backends", "knobs", "members", "servers", "shared_with", "values", "variants")


def read_study(path: Path, overrides: Sequence[str] = ()) -> StudyFile:
    values, places = read_document(path, path)
    if not isinstance(values, dict):
        fix = f"write at least the lines '{EXAMPLES['model']}' and '{EXAMPLES['target']}'"
        raise BadInput(path, "a study is a mapping of keys to values", fix)
    for override in overrides:
        if override.startswith("search_space."):
            inline_search_space(values, places, path)
        apply_override(override, values, places)
    return make_study(values, places, path)


def make_study(values: dict[str, Any], places: dict[str, str], path: Path) -> StudyFile:
    """Validate plain values as a study whose file is, or will be, at `path`."""
    inline_search_space(values, places, path)
    values = {"name": path.stem} | _without_blanks(values)
    objectives = values.get("objectives")
    if isinstance(objectives, str | list) and "throughput" not in str(objectives).lower():
        values.setdefault("pick", next(iter(listed(objectives)), ""))
    context = {"folder": path.absolute().parent, "llm": inline_servers(values, places, path)}
    try:
        study = Study.model_validate(values, context=context)
    except ValidationError as error:
        # A misspelt key also leaves the right one missing, and the misspelling is the cause.
        first = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
        key = ".".join(part for part in first["loc"] if isinstance(part, str))
        key = "server.headers" if key.startswith("server.headers") else key  # it may hold a secret
        raise BadInput(place_of(key, places, path), *_explain(first, key)) from None
    return StudyFile(study=study, path=path.absolute(), places=places)


def apply_override(override: str, values: dict[str, Any], places: dict[str, str]) -> None:
    key, equals, text = override.partition("=")
    source = f"--set {key if key.startswith('server') else override}"  # it may hold a secret
    if not equals or not all(key.split(".")):
        raise BadInput(source, "this is not KEY=VALUE", "write it like --set target.p99_ms=20")
    *parents, last = key.split(".")
    for depth, parent in enumerate(parents, 1):
        if not isinstance(values.get(parent), dict):
            values[parent] = {}
            places[".".join(parents[:depth])] = source
        values = values[parent]
    values[last], inner = parse_document(text, source, key)
    places.update(dict.fromkeys([key, *inner], source))


def _without_blanks(values: dict[str, Any], section: type[BaseModel] | None = Study) -> Any:
    """Drop each known key that has nothing after its colon, so that it takes its default."""
    known = section.model_fields if section else {}
    return {
        key: _without_blanks(value, _subsection(section, key)) if isinstance(value, dict) else value
        for key, value in values.items()
        if value is not None or key not in known
    }


def _subsection(section: type[BaseModel] | None, key: str) -> type[BaseModel] | None:
    if section is None or key not in section.model_fields:
        return None
    kind = section.model_fields[key].annotation
    options = (kind, *get_args(kind))
    return next((k for k in options if isinstance(k, type) and issubclass(k, BaseModel)), None)


def _keys_under(path: Sequence[object]) -> list[str]:
    section: type[BaseModel] | None = Study
    for key, above in zip(path, ["", *path], strict=False):
        if above not in KEYED_BY_NAME:
            section = _subsection(section, str(key))
    return list(section.model_fields) if section else []


def _explain(fault: ErrorDetails, key: str) -> tuple[str, str]:
    cause = fault.get("ctx", {}).get("error")
    if isinstance(cause, Invalid):
        return cause.cause, cause.fix
    if key == "server.headers":
        return "this is not a header with a value", "write lines like 'Authorization: ${TOKEN}'"
    match fault["type"]:
        case "dict_type":
            return f"{fault['input']!r} is not a mapping", "write a line 'NAME: VALUE' for each"
        case "bool_parsing" | "bool_type":
            return f"{fault['input']!r} is not valid here", "write true or false"
        case "extra_forbidden":
            return "unknown key", suggest(str(fault["loc"][-1]), _keys_under(fault["loc"][:-1]))
        case "less_than" if fault.get("ctx", {}).get("lt") == 1:
            return f"{fault['input']!r} is not a share", "write it like 30% or 0.3"
        case "missing":
            example = EXAMPLES.get(key) or EXAMPLES.get(key.split(".")[-1], key)
            return "this key is required", f"add a line such as '{example}'"
        case "model_type":
            keys = ", ".join(_keys_under(fault["loc"]))
            return f"{fault['input']!r} is not a mapping", f"indent its keys under it: {keys}"
    wanted = fault["msg"].replace("Input should be", "make it").replace("Input is not", "make it")
    return f"{fault['input']!r} is not valid here", wanted.partition(", got ")[0]
