"""Writes an LLM's config as the commands that serve it, or as the model.json for Triton's vLLM."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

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
    return PLACEHOLDER.sub(lambda match: str(values.get(match[1], match[0])), template)


def spelt(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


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
    environment = {key: filled(text, known) for key, text in recipe.environment.items()}
    arguments, files = list[str](), dict[str, str]()
    for effect, value in _effects(recipe, config, as_given):
        values = known | {"value": value}
        arguments += (filled(text, values) for text in effect.arguments)
        for key, text in effect.environment.items():
            environment[key] = f"{environment.get(key, '')} {filled(text, values)}".strip()
        for path, text in effect.files.items():
            files[path] = files.get(path, "") + filled(text, values).rstrip("\n") + "\n"
    commands = [list(command) for command in recipe.commands]
    if commands and not any("{knobs}" in command for command in commands):
        commands[-1].append("{knobs}")

    def words(text: str) -> list[str]:
        return arguments if text == "{knobs}" else [filled(text, known)]

    launch = Launch(
        model=name,
        commands=[[word for text in command for word in words(text)] for command in commands],
        environment=environment,
        ready=recipe.ready,
        stop=recipe.stop,
        forcing=json.loads(recipe.forcing),
        image=recipe.image,
        replicas=config.instance_count,
        gpus=(config.tensor_parallel or 1) if config.on_gpu else 0,
        weights=model if model.startswith("/") else None,
    )
    return files | {LAUNCH: launch.model_dump_json(indent=2) + "\n"}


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
