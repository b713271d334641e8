"""Finds an LLM's server: one that is running, a preset's, or Triton's vLLM backend."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from autotune.errors import BadInput
from autotune.hardware.nvml import choose_cards
from autotune.kinds.llm.model import VLLM_BACKEND, open_llm
from autotune.kinds.llm.space import default_config, most_gpus, start_obstacle
from autotune.kinds.placing import with_server
from autotune.load.generating import triton_wire
from autotune.model.source import Model
from autotune.records import LeftOut, Variant
from autotune.serving.openai import AttachedOpenAi, StartedOpenAi
from autotune.serving.server import Server
from autotune.study.presets import preset_recipe
from autotune.study.recipe import Recipe
from autotune.study.space import SearchSpace
from autotune.study.spec import StudyFile
from autotune.variants.placement import leaves_device_open, needs_gpu

IN_TRITON = "triton-vllm"


@dataclass(frozen=True)
class LlmServer:
    server: Server
    launch: str  # which kind of server, and why
    recipes: dict[str, Recipe]  # by backend; none for a server that is running already
    models: dict[Variant, Model]  # as each backend is given it, and the user's variants
    notes: list[str]
    left_out: Sequence[LeftOut] = ()


def find_llm_server(file: StudyFile, model: Model) -> LlmServer:
    if model.backend == VLLM_BACKEND:
        return _in_triton(file, model)
    return _attached(file, model) if file.study.server.url else _started(file, model)


def _attached(file: StudyFile, model: Model) -> LlmServer:
    study, place = file.study, file.place("server.url")
    server = AttachedOpenAi(study.server, model.source, place)
    notes = ["the endpoint is measured as it runs, with any other traffic that it has"]
    if study.search_space or study.variants:
        notes.append("search_space is not used on a running server")
    models = {default_config("openai", model, False).variant.but(device="unknown"): model}
    return LlmServer(server, "attach, since server.url is set", {}, models, notes)


def _started(file: StudyFile, model: Model) -> LlmServer:
    study, asked = file.study, file.study.search_space or SearchSpace()
    if study.server.launch not in ("auto", "local") or study.server.implied:
        fix = "leave it out; a preset's commands say how it starts, in Docker too"
        raise BadInput(file.place("server"), "launch, image and binary are for Triton", fix)
    recipes = {name: asked.servers[name].at(file.path.parent) for name in asked.backend or ()}
    if bare := [name for name, recipe in recipes.items() if not recipe.commands]:
        place = file.place(f"search_space.servers.{bare[0]}")
        raise BadInput(place, "nothing says how to start it", "give it 'commands', as in a preset")
    on_cpu = all(asked.of(name).device == ("cpu",) for name in recipes)
    wanted = () if on_cpu else study.server.gpus
    cards, note = choose_cards(wanted, file.place("server.gpus"), most_gpus(asked, recipes))
    reasons = {n: start_obstacle(r, asked.of(n).device, bool(cards)) for n, r in recipes.items()}
    variants = {name: default_config(name, model, bool(cards)).variant for name in recipes}
    left_out = [LeftOut(variant=variants[name], reason=why) for name, why in reasons.items() if why]
    recipes = {name: recipe for name, recipe in recipes.items() if not reasons[name]}
    if not recipes:
        cause = "; ".join(f"{name}: {reason}" for name, reason in reasons.items())
        fix = "install it, or name another server, or attach to one with server.url"
        raise BadInput(file.place("search_space.backend"), cause, fix)
    models, folder = {}, file.path.parent
    for name, recipe in recipes.items():
        on_gpu = bool(cards) and "gpu" in recipe.devices and asked.of(name).device != ("cpu",)
        place = file.place(f"search_space.servers.{name}.model")
        own = open_llm(recipe.model, folder, place) if recipe.model else model
        models[default_config(name, own, on_gpu).variant] = own
        for label, variant in study.variants.items():
            own = open_llm(variant.model, folder, file.place(f"variants.{label}"))
            config = default_config(name, own, on_gpu, label)
            models[config.variant.but(precision=variant.precision or config.precision)] = own
    server, launch = StartedOpenAi(study.server, recipes, cards), " and ".join(recipes)
    notes = [note] if note else []
    return LlmServer(server, f"{launch}, started here", recipes, models, notes, left_out)


def _in_triton(file: StudyFile, model: Model) -> LlmServer:
    study, place = file.study, model.path / str(model.version) / "model.json"
    try:
        dict(json.loads(place.read_text(encoding="utf-8-sig")).items())
    except (AttributeError, OSError, ValueError) as error:
        fix = "give vLLM's arguments as a JSON object"
        raise BadInput(place, f"cannot read it: {error}", fix) from None
    if study.variants:
        raise BadInput(file.place("variants"), "this backend has none", "give each a study")
    model, _, _, choice = with_server(file, model, {})
    choice.server.expect(model, triton_wire)
    if not any(tensor.name == "return_num_output_tokens" for tensor in model.config.input):
        cause = "this vLLM backend cannot tell how many tokens it has made"
        fix = "use a later Triton, with return_num_output_tokens"
        raise BadInput(file.place("server"), cause, fix)
    asked = study.search_space or SearchSpace()
    recipe = asked.servers.get(IN_TRITON) or preset_recipe(IN_TRITON)
    on_gpu = needs_gpu(model) or (leaves_device_open(model) and choice.server.site.gpu is not None)
    models = {default_config(IN_TRITON, model, on_gpu).variant: model}
    notes = list(choice.notes)
    if asked.instance_count:
        notes.append("instance_count is not tuned, since vLLM takes the whole GPU")
    return LlmServer(choice.server, str(choice), {IN_TRITON: recipe}, models, notes)
