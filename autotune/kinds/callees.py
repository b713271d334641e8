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
    """Return a model with all those that it calls. `named` are those that its code calls by names
    which it does not spell out; with them, no name is guessed."""
    return _open(model, place, named, (model.name,), {})


def _open(
    model: Model,
    place: str,
    named: Sequence[str],
    callers: tuple[str, ...],
    known: dict[str, Model],
) -> Model:
    repository = (model.path.resolve() if len(callers) == 1 else model.path).parent
    calls = dict(_calls(model, repository, named, callers))
    calls = dict.fromkeys(named) | calls if len(callers) == 1 else calls
    members: dict[str, Model] = {}
    for name, version in calls.items():
        if name in callers or len(callers) > MOST_DEPTH:
            cause = f"these models call each other without end: {', '.join((*callers, name))}"
            raise BadInput(place, cause, "break the circle")
        if name not in (beside := _beside(repository)):
            cause = f"{model.name} calls '{name}', which is not a folder of {repository}"
            raise BadInput(place, cause, suggest(name, beside)[:400])
        if name not in known:
            opened = open_model(name, repository, place, version=version)
            if opened.name != name:
                cause = f"the model in the folder '{name}' is named '{opened.name}'"
                raise BadInput(
                    opened.path, cause, "make them one, of ASCII letters, digits and _.-"
                )
            known[name] = _open(opened, place, named, (*callers, name), known)
        if version not in (None, known[name].version):
            cause = f"'{name}' is called at the versions {known[name].version} and {version}"
            raise BadInput(place, cause, "have its steps name one version")
        members |= known[name].members | {name: known[name]}
    return replace(model, calls=tuple(calls), members=members)


def _beside(repository: Path) -> list[str]:
    return sorted(path.name for path in repository.iterdir() if path.is_dir())


def _calls(
    model: Model, repository: Path, named: Sequence[str], callers: Sequence[str]
) -> Iterator[tuple[str, int | None]]:
    for step in model.config.ensemble_scheduling.step:
        yield step.model_name, step.model_version if step.model_version > 0 else None
    nodes: list[ast.AST] = []
    is_code = backend_named(model.backend).runs_user_code
    for path in model.files.values() if is_code else ():
        with contextlib.suppress(SyntaxError, ValueError):
            nodes += ast.walk(ast.parse(path.read_bytes())) if path.suffix == ".py" else ()
    unspelt = False
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        if ast.unparse(call.func).endswith("InferenceRequest"):
            given = {
                k.arg: k.value.value for k in call.keywords if isinstance(k.value, ast.Constant)
            }
            version = given.get("model_version")
            if isinstance(name := given.get("model_name"), str) and name != model.name:
                yield name, version if isinstance(version, int) and version > 0 else None
            unspelt |= name is None
    if not unspelt:
        return
    words = {node.value for node in nodes if isinstance(node, ast.Constant)}
    words |= {value.string_value for value in model.config.parameters.values()}
    for name in _beside(repository):
        is_model = any(p.name.isdecimal() or p.suffix == ".pbtxt" for p in _in(repository / name))
        if name in words and name not in callers and (name in named if named else is_model):
            yield name, None


def _in(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except OSError:
        return []


def is_bls(model: Model) -> bool:
    """Say whether a model calls others from its own code."""
    return bool(model.calls) and not pbtxt.is_ensemble(model.config)
