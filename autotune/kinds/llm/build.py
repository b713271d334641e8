"""Builds an LLM's variant. A file is kept in the cache, where a preset's command may convert it. A
folder or a name stays where the server finds it, since it may hold hundreds of gigabytes."""

import json
import re
import shutil
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from autotune.kinds.llm.model import VLLM_BACKEND
from autotune.model import pbtxt
from autotune.model.source import Model
from autotune.records import Config, Variant, digest
from autotune.study.recipe import Recipe
from autotune.variants.backend import Unbuildable
from autotune.variants.builder import Builder
from autotune.variants.cache import Built, keep, variant_folder
from autotune.variants.launch import engine_file, filled, launch_files
from autotune.variants.rendering import set_instances


def build_llm(
    builder: Builder, model: Model, recipe: Recipe, variant: Variant, version: str, timeout_s: float
) -> Built:
    """Build an LLM's variant, or raise Unbuildable. `version` is that of the converting server."""
    as_given = variant.precision in (None, model.precision) or variant.name is not None
    effects = [] if as_given else recipe.knobs["precision"].effects(str(variant.precision))
    command = next((effect.build for effect in effects[::-1] if effect.build), ())
    in_triton, one_file = model.backend == VLLM_BACKEND, model.path.is_file()
    files = model.files if in_triton or one_file else {}
    if command and not one_file:
        raise Unbuildable("only a model that is a file can be converted")
    key = digest([model.hash, list(files), command and [command, variant.precision, version]])[:20]
    if command:
        stem = re.sub(rf"(?i)[-_.]{model.precision}$", "", model.name)
        files = {f"1/{stem}-{variant.precision}{model.path.suffix}": model.path}

    def make(scratch: Path, seconds: float) -> str | None:
        folder = scratch / "entry" / "model"
        folder.mkdir(parents=True)
        try:
            for name, source in files.items():
                (output := folder / name).parent.mkdir(parents=True, exist_ok=True)
                if not command:
                    shutil.copyfile(source, output)
                    continue
                values = {"model": source.absolute(), "output": output, "value": variant.precision}
                (work := scratch / "work").mkdir()
                if fault := builder.run([filled(word, values) for word in command], seconds, work):
                    return fault
            keep(scratch, variant, builder.cache / key)
        except OSError as error:
            return str(error)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        return None

    made = builder.cached(key, make, time.monotonic() + timeout_s)
    texts: Callable[..., dict[str, str]]
    if in_triton:
        path = f"{model.version}/model.json"
        given = json.loads(model.files[path].read_text(encoding="utf-8-sig"))
        texts = partial(engine_file, recipe, path, given, as_given)
    else:
        place = str(model.path.resolve()) if model.files else model.source
        place = f"{{folder}}/{next(iter(files))}" if one_file else place
        name = model.name if model.files else model.source
        texts = partial(launch_files, recipe, place, name, as_given, builder.site.cores)
    folder, written = variant_folder(builder.cache, key), partial(llm_pbtxt, model.config)
    return Built(key, folder, made, (), model.config, written, texts)


def llm_pbtxt(given: pbtxt.ModelConfig, config: Config) -> str:
    """Return the config.pbtxt of an LLM in Triton, whose knobs are in a file of their own."""
    set_instances(tuned := pbtxt.copy(given), config)
    return pbtxt.text(tuned) if tuned.backend else ""
