"""Writes an LLM's config as the commands that serve it, or as the model.json for Triton's vLLM."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any

import yaml

from autotune.records import Config, Record
from autotune.study.recipe import PLACEHOLDER, Effect, Recipe

LAUNCH = "launch.json"


class Launch(Record):
    """The commands that serve one LLM config. Its placeholders are filled in as replicas start."""

    model: str  # its name in requests
    commands: tuple[tuple[str, ...], ...]
    environment: dict[str, str]
    ready: str
    stop: tuple[str, ...]
    forcing: dict[str, Any]
    image: str | None
    replicas: int
    gpus: int  # for each replica
    weights: str | None = None  # a folder that the commands refer to, and an export leaves in place


def filled(template: str, values: Mapping[str, object]) -> str:
    """Return the final text of a template."""
    return PLACEHOLDER.sub(lambda m: m["literal"] or str(values.get(m["name"], m[0])), template)


def _partly_filled(template: str, values: Mapping[str, object]) -> str:
    """Return a template with these values in it, and the rest left for a server's start."""
    return PLACEHOLDER.sub(lambda match: str(values.get(match["name"], match[0])), template)


def spelt(value: object) -> str:
    """Write a knob's value as a server reads it. A config holds some of its switches as text."""
    return str(value).lower() if str(value) in ("True", "False") else str(value)


def _effects(recipe: Recipe, config: Config, as_given: bool) -> Iterator[tuple[Effect, str]]:
    precision = None if as_given else config.precision
    chosen = {"precision": precision, "max_batch_size": config.max_batch_size or None}
    for name, value in (chosen | config.settings).items():
        if value is not None:
            for effect in recipe.knobs[name].effects(spelt(value)):
                yield effect, spelt(value)


def launch_files(
    recipe: Recipe, model: str, name: str, as_given: bool, cores: int, config: Config
) -> dict[str, str]:
    """Return an LLM server's launch files for a config. With `as_given`, no precision is set."""
    known = {"model": model, "name": name, "threads": max(1, cores // config.instance_count)}
    known["tensor_parallel"] = config.tensor_parallel or 1
    environment = {key: _partly_filled(text, known) for key, text in recipe.environment.items()}
    groups, files = list[list[str]](), dict[str, str]()
    for effect, value in _effects(recipe, config, as_given):
        values = known | {"value": value}
        # Knobs that write to one file each name it.
        if (group := [_partly_filled(text, values) for text in effect.arguments]) not in groups:
            groups.append(group)
        for key, text in effect.environment.items():
            added = _partly_filled(text, values)
            environment[key] = f"{environment.get(key, '')} {added}".strip()
        for path, text in effect.files.items():
            files[path] = _joined(
                path, files.get(path, ""), filled(text, values).rstrip("\n") + "\n"
            )
    commands = [list(command) for command in recipe.commands]
    if commands and not any("{knobs}" in command for command in commands):
        commands[-1].append("{knobs}")

    def words(text: str) -> list[str]:
        return list(chain(*groups)) if text == "{knobs}" else [_partly_filled(text, known)]

    launch = Launch(
        model=name,
        commands=[[word for text in command for word in words(text)] for command in commands],
        environment=environment,
        ready=recipe.ready,
        stop=recipe.stop,
        forcing=json.loads(recipe.forcing),
        image=recipe.image,
        replicas=config.instance_count,
        gpus=config.devices // config.instance_count if config.on_gpu else 0,
        weights=model if model.startswith("/") else None,
    )
    return files | {LAUNCH: launch.model_dump_json(indent=2) + "\n"}


def _joined(path: str, text: str, more: str) -> str:
    """Add one knob's text to a file. In YAML, a key that both have must be written only once."""
    if text and path.endswith((".yaml", ".yml")):
        with suppress(yaml.YAMLError):
            first, second = yaml.safe_load(text), yaml.safe_load(more)
            if isinstance(first, dict) and isinstance(second, dict) and first.keys() & second:
                return yaml.safe_dump(_merged(first, second), sort_keys=False)
    return text + more


def _merged(first: Any, second: Any) -> Any:
    if isinstance(first, dict) and isinstance(second, dict):
        return first | {key: _merged(first.get(key), value) for key, value in second.items()}
    return second


def engine_file(
    recipe: Recipe, path: str, given: dict[str, Any], as_given: bool, config: Config
) -> dict[str, str]:
    """Return the model.json of Triton's vLLM backend: `given`, with a config's knobs set."""
    engine = dict(given)
    for effect, value in _effects(recipe, config, as_given):
        for key, template in effect.engine.items():
            text = filled(template, {"value": value})
            try:
                engine[key] = json.loads(text)
            except ValueError:
                engine[key] = text
    return {path: json.dumps(engine, indent=2) + "\n"}
