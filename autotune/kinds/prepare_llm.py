"""Checks a study of an LLM against its servers and its prompts."""

import json
from dataclasses import replace

import numpy as np

from autotune.data.column import column_of
from autotune.data.reading import read_rows
from autotune.data.rows import Rows
from autotune.data.sets import DataSets, scored_columns
from autotune.data.trace import read_lengths
from autotune.errors import BadInput
from autotune.hardware.nvml import choose_cards
from autotune.kinds.llm_space import as_given, fit_llm_space, most_gpus, obstacle
from autotune.kinds.prepared import Llm, Prepared
from autotune.kinds.subject import open_subjects
from autotune.load.schedule import Pattern
from autotune.model.llm import open_llm
from autotune.model.placement import leaves_device_open, needs_gpu
from autotune.model.source import Model
from autotune.quality.judge import make_judge
from autotune.records.config import Variant
from autotune.records.run import LeftOut
from autotune.serving.openai import AttachedOpenAi, StartedOpenAi
from autotune.serving.server import Server
from autotune.study.arrays import Array
from autotune.study.lengths import Lengths
from autotune.study.presets import preset_recipe, with_defaults
from autotune.study.recipe import Recipe
from autotune.study.space import SearchSpace
from autotune.study.spec import StudyFile

PROMPT_TOKENS, OUTPUT_TOKENS, SCORED_TOKENS = 512, 128, 64
IN_TRITON = "triton-vllm"
Found = tuple[Server, str, dict[str, Recipe], dict[Variant, Model], list[LeftOut], list[str]]


def prepare_llm(file: StudyFile, model: Model, pattern: Pattern) -> Prepared:
    study = file.study
    _refuse_others_keys(file)
    if model.backend == "vllm":
        file = with_defaults(file, IN_TRITON)
        found = _in_triton(file, model)
    else:
        found = _attached(file, model) if study.server.url else _started(file, model)
    server, launch, recipes, models, left_out, notes = found
    attached = not recipes
    model = next(iter(models.values()))
    spaceless = file.model_copy(update={"study": study.model_copy(update={"search_space": None})})
    recipes = recipes or {"openai": Recipe()}
    replicas = model.backend != "vllm"
    space, lacking, more = fit_llm_space(
        spaceless if attached else file, recipes, models, server.site, replicas
    )
    if not space.by_variant:
        raise BadInput(
            file.place("search_space.precision"), "no variant is left", "list one that a preset has"
        )
    if "energy" in study.objectives and not space.baseline.on_gpu:
        raise BadInput(file.place("objectives"), "energy is measured on a GPU alone", "remove it")
    data, llm = _data(file, model), _llm(file, recipes, models)
    notes += [
        *more,
        *data.notes,
        *(n for rows in (data.workload, data.evaluation) if rows for n in rows.notes),
    ]
    unstated = ["prompt_tokens"] * (data.workload.source == "generated") + ["output_tokens"]
    for key in unstated:
        if isinstance(getattr(llm, key), Lengths) and not getattr(study.workload, key):
            notes.append(f"{key} is taken to be {getattr(llm, key)}: set workload.{key}")
    if study.quality is None:
        notes.append("quality is unchecked: set quality.data to check it")
    judge = make_judge(file, model.outputs, data.evaluation, of_texts=True)
    own = {variant: each for variant, each in models.items() if variant.name}
    every, words = (*left_out, *lacking), tuple(dict.fromkeys(notes))
    return Prepared(
        file, model, own, data, pattern, judge, server, launch, space, every, words, {}, llm
    )


def _refuse_others_keys(file: StudyFile) -> None:
    study = file.study
    keys = study.model_fields_set & {"calibration", "members", "preprocess", "shared_with"}
    others = {"repeats", "sequence_by", "sequence_length", "step_gap_ms"}
    for key in (*keys, *(f"workload.{key}" for key in study.workload.model_fields_set & others)):
        raise BadInput(file.place(key), "this is not for an LLM", "leave it out")
    output = study.workload.output_tokens
    if (
        output
        and output.is_always_one
        and any(b.measure in ("tpot", "itl") for b in study.goal.bounds)
    ):
        cause = "an answer of one token has no tpot or itl"
        raise BadInput(file.place("workload.output_tokens"), cause, "raise it, or bound ttft alone")
    if study.workload.inputs and study.workload.prompt_tokens:
        raise BadInput(
            file.place("workload.prompt_tokens"), "workload.inputs has the prompts", "keep one"
        )


def _attached(file: StudyFile, model: Model) -> Found:
    study, place = file.study, file.place("server.url")
    server = AttachedOpenAi(study.server, model.source, place)
    notes = ["the endpoint is measured as it runs, with any other traffic that it has"]
    notes += ["search_space is not used on a running server"] * bool(
        study.search_space or study.variants
    )
    models = {as_given("openai", model, False).variant.but(device="unknown"): model}
    return server, "attach, since server.url is set", {}, models, [], notes


def _started(file: StudyFile, model: Model) -> Found:
    study, asked = file.study, file.study.search_space or SearchSpace()
    if study.server.launch not in ("auto", "local") or study.server.implied:
        fix = "leave it out; a preset's commands say how it starts, in Docker too"
        raise BadInput(file.place("server"), "launch, image and binary are for Triton", fix)
    recipes = {name: asked.servers[name].at(file.path.parent) for name in asked.backend or ()}
    for name in (name for name, recipe in recipes.items() if not recipe.commands):
        place = file.place(f"search_space.servers.{name}")
        raise BadInput(place, "nothing says how to start it", "give it 'commands', as in a preset")
    on_cpu = all(asked.of(name).device == ("cpu",) for name in recipes)
    wanted = () if on_cpu else study.server.gpus
    cards, note = choose_cards(wanted, file.place("server.gpus"), most_gpus(asked, recipes))
    reasons = {
        name: obstacle(recipe, asked.of(name).device, bool(cards))
        for name, recipe in recipes.items()
    }
    left_out = [
        LeftOut(variant=as_given(name, model, bool(cards)).variant, reason=reason)
        for name, reason in reasons.items()
        if reason
    ]
    recipes = {name: recipe for name, recipe in recipes.items() if not reasons[name]}
    if not recipes:
        cause = "; ".join(f"{name}: {reason}" for name, reason in reasons.items())
        fix = "install it, or name another server, or attach to one with server.url"
        raise BadInput(file.place("search_space.backend"), cause, fix)
    models, folder = {}, file.path.parent
    for name, recipe in recipes.items():
        on_gpu = bool(cards) and "gpu" in recipe.devices and asked.of(name).device != ("cpu",)
        own = (
            open_llm(recipe.model, folder, file.place(f"search_space.servers.{name}.model"))
            if recipe.model
            else model
        )
        models[as_given(name, own, on_gpu).variant] = own
        for label, variant in study.variants.items():
            own = open_llm(variant.model, folder, file.place(f"variants.{label}"))
            config = as_given(name, own, on_gpu, label)
            models[config.variant.but(precision=variant.precision or config.precision)] = own
    server = StartedOpenAi(study.server, recipes, cards)
    return (
        server,
        f"{' and '.join(recipes)}, started here",
        recipes,
        models,
        left_out,
        [note] if note else [],
    )


def _in_triton(file: StudyFile, model: Model) -> Found:
    study, place = file.study, model.path / str(model.version) / "model.json"
    try:
        dict(json.loads(place.read_text(encoding="utf-8-sig")).items())
    except (AttributeError, OSError, ValueError) as error:
        raise BadInput(
            place, f"cannot read it: {error}", "give vLLM's arguments as a JSON object"
        ) from None
    if study.variants:
        raise BadInput(file.place("variants"), "this backend has none", "give each a study")
    model, _, _, choice = open_subjects(file, model, {})
    if not any(tensor.name == "return_num_output_tokens" for tensor in model.config.input):
        cause = "this vLLM backend cannot tell how many tokens it has made"
        raise BadInput(
            file.place("server"), cause, "use a later Triton, with return_num_output_tokens"
        )
    asked = study.search_space or SearchSpace()
    recipe = asked.servers.get(IN_TRITON) or preset_recipe(IN_TRITON)
    on_gpu = needs_gpu(model) or (leaves_device_open(model) and choice.server.site.gpu is not None)
    models = {as_given(IN_TRITON, model, on_gpu).variant: model}
    notes = [
        *choice.notes,
        *["instance_count is not tuned, since vLLM takes the whole GPU"]
        * bool(asked.instance_count),
    ]
    return choice.server, str(choice), {IN_TRITON: recipe}, models, [], notes


def _data(file: StudyFile, model: Model) -> DataSets:
    study, spec, evaluation = file.study, file.study.quality, None

    def answered(rows: Rows, tokens: int) -> Rows:
        most = column_of(np.full((len(rows), 1), tokens))
        return replace(rows, columns=rows.columns | {"most_tokens": most}).shuffled(study.seed)

    if spec:
        rows = read_rows(spec.data, model.inputs, file.place("quality.data"), *scored_columns(file))
        if len(rows) < 2:
            raise BadInput(
                file.place("quality.data"),
                "one row cannot show a change in quality",
                "give a few hundred",
            )
        evaluation = answered(rows, spec.max_tokens or SCORED_TOKENS)
    traced = study.workload.arrivals.trace and _traced(file)
    if study.workload.inputs:
        place = file.place("workload.inputs")
        workload = answered(read_rows(study.workload.inputs, model.inputs, place), 4)
    elif evaluation is not None and not (study.workload.prompt_tokens or traced):
        workload = replace(evaluation, labels=None, groups=None)
    else:
        workload = answered(Rows.of("generated", {"prompt": np.array([[b"One"], [b"Two"]])}), 4)
    return DataSets(workload, evaluation, None, ())


def _traced(file: StudyFile) -> tuple[Array, Array] | None:
    arrivals = file.study.workload.arrivals
    place = file.place("workload.arrivals.trace")
    return read_lengths(arrivals.trace, arrivals.column, place) if arrivals.trace else None


def _llm(file: StudyFile, recipes: dict[str, Recipe], models: dict[Variant, Model]) -> Llm:
    workload = file.study.workload
    prompts, outputs = _traced(file) or (Lengths(mean=PROMPT_TOKENS), Lengths(mean=OUTPUT_TOKENS))
    return Llm(
        recipes, models, workload.prompt_tokens or prompts, workload.output_tokens or outputs
    )
