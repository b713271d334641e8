"""Fits a study's search space to the presets of its LLM servers."""

import math
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from autotune.errors import BadInput, suggest
from autotune.kinds.llm.flags import Help, knobs_help
from autotune.kinds.llm.model import VLLM_BACKEND
from autotune.model.source import Model
from autotune.records import Config, LeftOut, Variant
from autotune.records.knobs import knob_names
from autotune.search.choices import SIMULATED, KnobChoices, VariantLimits
from autotune.search.space import Space
from autotune.study.recipe import Recipe
from autotune.study.site import Site
from autotune.study.space import Knobs, SearchSpace
from autotune.study.spec import StudyFile
from autotune.variants.launch import spelt

PRESET_KNOBS = knob_names(taken_by="presets")
TAKEN = {"precision", "max_batch_size", "instance_count", "device", "config", *PRESET_KNOBS}
SPLITS = ("tensor_parallel", "pipeline_parallel", "data_parallel")  # each multiplies the GPUs
NO_SPECULATION = "none"
FINDS = "import importlib.util, sys; sys.exit(not importlib.util.find_spec(sys.argv[1]))"


def start_obstacle(recipe: Recipe, devices: Sequence[str] | None, has_gpu: bool) -> str | None:
    """Say why a preset's server cannot start here on these `devices`, or return None if it can."""
    for program, *arguments in recipe.commands:
        if not shutil.which(program):
            is_path = "/" in program
            return f"there is no program {program}" if is_path else f"{program} is not on PATH"
        if Path(program).name.startswith("python") and arguments[:1] == ["-m"] and arguments[1:]:
            package = arguments[1].partition(".")[0]
            if subprocess.run([program, "-c", FINDS, package], capture_output=True).returncode:
                return f"{program} has no package {package}"
    on_cpu = "cpu" in recipe.devices and devices != ("gpu",)
    return None if has_gpu or on_cpu else "it needs a GPU, and there is none to use"


def most_gpus(asked: SearchSpace, backends: Mapping[str, Recipe]) -> int:
    def gpus(knobs: Knobs, recipe: Recipe) -> int:
        names = ["instance_count", *(name for name in SPLITS if name in recipe.knobs)]
        return math.prod(max(getattr(knobs, name) or [1]) for name in names)

    return max(gpus(asked.of(name), recipe) for name, recipe in backends.items())


def default_config(backend: str, model: Model, on_gpu: bool, name: str | None = None) -> Config:
    """Return the config that sets no knob, and so has the server's defaults."""
    return Config(
        backend=backend,
        runtime="native",
        device="gpu" if on_gpu else "cpu",
        precision=model.precision,
        name=name,
        max_batch_size=0,
        dynamic_batching=False,
        continuous_batching=True,
        queue_delay_us=0,
        instance_count=1,
    )


def fit_llm_space(
    file: StudyFile,
    asked: SearchSpace,
    recipes: Mapping[str, Recipe],
    models: Mapping[Variant, Model],
    site: Site,
    has_real_prompts: bool,
) -> tuple[Space, list[LeftOut], list[str]]:
    """Return an LLM's search space, the variants left out, and notes. `models` has each server's
    model as given, the baseline's first, and the user's variants."""
    by_variant, left_out = dict[Variant, KnobChoices](), list[LeftOut]()
    unused = sorted(asked.model_fields_set & (Knobs.model_fields.keys() - TAKEN))
    notes = [f"{name} is not tuned, since it is not an LLM server's knob" for name in unused]
    gpus = len(site.other_gpus) + 1 if site.gpu else 0
    for variant, model in models.items():
        knobs, recipe = asked.of(variant.backend), recipes[variant.backend]
        given = default_config(variant.backend, model, variant.on_gpu).but(**dict(variant))
        wanted = {name: getattr(knobs, name) for name in ("max_batch_size", *PRESET_KNOBS)}
        wanted |= knobs.config
        notes += _keep_to_the_site(wanted, knobs, gpus, has_real_prompts)
        place = file.place(f"search_space.servers.{variant.backend}")
        listed, unchecked = knobs_help(variant.backend, recipe, place)
        notes += unchecked
        settings: dict[str, tuple[Any, ...]] = {
            n: (own.default,) for n, own in recipe.knobs.items() if own.default
        }
        for name, values in ((name, values) for name, values in wanted.items() if values):
            kept = tuple(value for value in values if _takes(recipe, name, value))
            if len(kept) < len(values):
                lacking = [value for value in values if value not in kept]
                _refuse_unknown(file, recipes, name, lacking)
                what = f"{name} {', '.join(map(spelt, lacking))}" if kept else name
                notes.append(f"the preset of {variant.backend} has no {what}, so that is not tuned")
            settings[name] = kept
        for name, values in settings.items():
            faults = {value: _unlisted(listed, recipe, name, value) for value in values}
            notes += (f"{name} is not tuned in full: {why}" for why in faults.values() if why)
            settings[name] = tuple(value for value, why in faults.items() if not why)
        settings = {name: values for name, values in settings.items() if values}
        counts = None if model.backend == VLLM_BACKEND else knobs.instance_count
        chosen = {"max_batch_size": settings.pop("max_batch_size", None), "instance_count": counts}
        values_of = {name: chosen.get(name) or (None,) for name in SIMULATED}
        precisions = None if variant.name else knobs.precision
        for precision in precisions or [variant.precision]:
            own = variant.but(precision=precision)
            if precision == variant.precision:
                why = None
            elif _takes(recipe, "precision", precision):
                why = _unlisted(listed, recipe, "precision", precision)
            else:
                _refuse_unknown(file, recipes, "precision", [precision])
                why = "its preset has no such precision"
            if why:
                left_out.append(LeftOut(variant=own, reason=why))
            else:
                config, limits = given.but(precision=precision), VariantLimits(batches_itself=True)
                by_variant[own] = KnobChoices(config, values_of, settings, limits)
    first, model = next(iter(models.items()))
    baseline = default_config(first.backend, model, first.on_gpu).but(device=first.device)
    return Space(baseline, by_variant, 0, model.name, gpus=gpus), left_out, notes


def _keep_to_the_site(
    wanted: dict[str, Any], knobs: Knobs, gpus: int, has_real_prompts: bool
) -> list[str]:
    """Take from `wanted` the values that cannot be measured here, and return a note on each."""
    notes = []
    for name in SPLITS:
        if (counts := getattr(knobs, name)) and max(counts) > max(1, gpus):
            wanted[name] = tuple(count for count in counts if count <= max(1, gpus))
            notes.append(f"{name} is kept to the {gpus} GPU(s) that there are to use")
    if set(knobs.speculation or ()) - {NO_SPECULATION} and not has_real_prompts:
        wanted["speculation"] = ()
        words = "speculation is not tuned, since its gain on made-up prompts would mean nothing"
        notes.append(f"{words}: give real ones in workload.inputs")
    return notes


def _unlisted(listed: Help | None, recipe: Recipe, name: str, value: object) -> str | None:
    """Say which flags of a knob's value the installed server lacks, or return None if none."""
    arguments = (
        word for each in recipe.knobs[name].effects(spelt(value)) for word in each.arguments
    )
    if listed and (lacking := listed.lacks(arguments)):
        return f"'{listed.command}' does not list {', '.join(lacking)}"
    return None


def _takes(recipe: Recipe, name: str, value: object) -> bool:
    knob = recipe.knobs.get(name)
    return knob is not None and (not knob.values or spelt(value).lower() in knob.values)


def _refuse_unknown(
    file: StudyFile, recipes: Mapping[str, Recipe], name: str, values: list[Any]
) -> None:
    """Raise BadInput for a knob or a value, unless at least one server's preset has it."""
    knobs = [recipe.knobs[name] for recipe in recipes.values() if name in recipe.knobs]
    place = file.place(f"search_space.{name if name in TAKEN else f'config.{name}'}")
    if not knobs and name not in TAKEN:
        known = dict.fromkeys(knob for recipe in recipes.values() for knob in recipe.knobs)
        fix = f"add it to the server's 'knobs', or {suggest(name, known)}"
        raise BadInput(place, "no preset has this knob", fix)
    for value in values:
        if knobs and not any(_takes(recipe, name, value) for recipe in recipes.values()):
            valid = dict.fromkeys(word for knob in knobs for word in knob.values)
            raise BadInput(place, f"no preset has '{spelt(value)}'", suggest(spelt(value), valid))
