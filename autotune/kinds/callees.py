"""Finds the models that an ensemble or a BLS model calls, in the folders beside its own."""

import ast
import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from autotune.errors import BadInput, suggest
from autotune.model import pbtxt
from autotune.model.source import Model
from autotune.variants.backends import backend_named
from autotune.variants.opening import open_model

MOST_DEPTH = 20


def with_members(model: Model, place: str, named: Sequence[str] = ()) -> Model:
    """Return a model with all the models that it calls. `named` lists those whose names its code
    computes; if it lists any, no name is guessed."""
    return _open(model, place, named, (model.name,), {})


def _open(
    model: Model, place: str, named: Sequence[str], callers: Sequence[str], known: dict[str, Model]
) -> Model:
    repository = (model.path.resolve() if len(callers) == 1 else model.path).parent
    calls = dict(_calls(model, repository, named, callers))
    calls = dict.fromkeys(named) | calls if len(callers) == 1 else calls
    members: dict[str, Model] = {}
    for name, version in calls.items():
        if name in callers or len(callers) > MOST_DEPTH:
            cause = f"these models call each other without end: {', '.join((*callers, name))}"
            raise BadInput(place, cause, "break the circle")
        if name not in (beside := _folder_names(repository)):
            cause = f"{model.name} calls '{name}', which is not a folder of {repository}"
            raise BadInput(place, cause, suggest(name, beside)[:400])
        if name not in known:
            opened = open_model(name, repository, place, version=version)
            if opened.name != name:
                cause = f"the model in the folder '{name}' is named '{opened.name}'"
                fix = "make them one, of ASCII letters, digits and _.-"
                raise BadInput(opened.path, cause, fix)
            known[name] = _open(opened, place, named, (*callers, name), known)
        if version not in (None, known[name].version):
            cause = f"'{name}' is called at the versions {known[name].version} and {version}"
            raise BadInput(place, cause, "have its steps name one version")
        members |= known[name].members | {name: known[name]}
    return replace(model, calls=tuple(calls), members=members)


def _folder_names(repository: Path) -> list[str]:
    return sorted(path.name for path in repository.iterdir() if path.is_dir())


def _calls(
    model: Model, repository: Path, named: Sequence[str], callers: Sequence[str]
) -> Iterator[tuple[str, int | None]]:
    """Yield the name and any version of each model that this one's steps or code call."""
    for step in model.config.ensemble_scheduling.step:
        yield step.model_name, step.model_version if step.model_version > 0 else None
    if not backend_named(model.backend).runs_user_code:
        return
    nodes: list[ast.AST] = []
    for path in model.files.values():
        with contextlib.suppress(SyntaxError, ValueError):
            nodes += ast.walk(ast.parse(path.read_bytes())) if path.suffix == ".py" else ()
    computes_a_name = False
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        if ast.unparse(call.func).endswith("InferenceRequest"):
            args = {k.arg: v.value for k in call.keywords if isinstance(v := k.value, ast.Constant)}
            version = args.get("model_version")
            if isinstance(name := args.get("model_name"), str) and name != model.name:
                yield name, version if isinstance(version, int) and version > 0 else None
            computes_a_name |= name is None
    if not computes_a_name:
        return
    words = {node.value for node in nodes if isinstance(node, ast.Constant)}
    words |= {value.string_value for value in model.config.parameters.values()}
    for name in _folder_names(repository):
        is_model = name in named if named else _is_model_folder(repository / name)
        if name in words and name not in callers and is_model:
            yield name, None


def _is_model_folder(folder: Path) -> bool:
    try:
        return any(path.name.isdecimal() or path.suffix == ".pbtxt" for path in folder.iterdir())
    except OSError:
        return False


def is_bls(model: Model) -> bool:
    """Say whether a model calls others from its own code."""
    return bool(model.calls) and not pbtxt.is_ensemble(model.config)
