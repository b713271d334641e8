"""A virtual model's baseline and search space, fitted by the product's own rules."""

from itertools import product

from autotune.records import MAIN, Config
from autotune.search.choices import VariantLimits, make_choices
from autotune.search.space import Space

NAME, CORES = "m", 4


def baseline_of(model):
    """Return the model as given: each stage has one instance, of its first precision."""
    parts = {
        name: Config(
            backend="vllm" if model.is_llm else model.backend,
            device=model.device,
            precision=next(iter(stage.precisions)),
            max_batch_size=stage.given_batch,
            dynamic_batching=stage.given_batch > 1 and not model.is_llm,
            continuous_batching=model.is_llm,
            queue_delay_us=0,
            instance_count=1,
        )
        for name, stage in model.stages.items()
    }
    if not model.is_pipeline:
        return parts[MAIN]
    knobs = {"max_batch_size": 1, "dynamic_batching": False, "queue_delay_us": 0}
    return Config(backend="ensemble", instance_count=1, members=parts, **knobs)


def space_of(model):
    baseline, asked, spaces = baseline_of(model), model.study().search_space, {}
    limits = VariantLimits(batches_itself=model.is_llm)
    for name, part in baseline.parts.items():
        knobs = asked.under(asked.members[name]) if name in asked.members else asked
        precisions = model.stages[name].precisions if part.executes else [None]
        given = [part.but(precision=precision) for precision in precisions]
        given += [
            each.but(mix=level + 1)
            for each in given
            if each.executes
            for level in range(len(precisions[each.precision].mixes))
        ]
        by_variant = {each.variant: make_choices(each, knobs, limits)[0] for each in given}
        spaces[name] = Space(part, by_variant, CORES, name or NAME)
    main, steps = spaces.pop(MAIN), {MAIN: tuple(model.stages)} if model.is_pipeline else {}
    return Space(baseline, main.by_variant, CORES, NAME, members=spaces, steps=steps)


def every_config(model):
    """List all that a search could try: each variant, knob and setting of each stage."""
    space = space_of(model)
    members = product(*map(_own_configs, space.members.values()))
    named = [dict(zip(space.members, parts, strict=True)) for parts in members]
    return [main.but(members=each) for main in _own_configs(space) for each in named]


def _own_configs(space):
    configs = (
        choices.config(knobs, dict(zip(choices.settings, settings, strict=True)))
        for choices in space.by_variant.values()
        for knobs in product(*choices.knobs.values())
        for settings in product(*choices.settings.values())
    )
    return list(dict.fromkeys(configs))
