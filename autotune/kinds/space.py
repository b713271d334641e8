"""Fits a study's search space to its models and its server."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from autotune.data.rows import Rows
from autotune.data.sets import DataSets
from autotune.errors import BadInput, suggest
from autotune.kinds.callees import is_bls
from autotune.kinds.defaults import default_search_space
from autotune.kinds.placing import PlacedModel
from autotune.kinds.shapes import can_pad, lengths_vary, most_carried
from autotune.model import pbtxt
from autotune.model.fields import set_field
from autotune.model.source import Model
from autotune.records import Caveat, Variant
from autotune.records.backends import INDUCTOR, selectable_backends
from autotune.records.knobs import knob_names
from autotune.search.choices import KnobChoices, VariantLimits, make_choices
from autotune.search.space import Space
from autotune.study.site import Site
from autotune.study.space import ModelSpace
from autotune.study.spec import StudyFile
from autotune.study.values import Invalid
from autotune.variants.backends import all_backends, backend_named
from autotune.variants.placement import own_threads


def fit_space(
    file: StudyFile,
    asked: ModelSpace,
    main: PlacedModel,
    variants: Sequence[Variant],
    own: Sequence[PlacedModel],
    site: Site,
    data: DataSets,
    is_stage: bool = False,
    carried: int = 1,
) -> tuple[Space, list[str | Caveat]]:
    """Return one model's space, with notes on what cannot be tuned. A stage gets its requests from
    another model, in shapes that the data does not show."""
    study, own_model = file.study, main.model.name not in file.study.shared_with and not is_stage
    if own_model and study.workload.repeats and not asked.response_cache:
        asked = asked.model_copy(update={"response_cache": (False, True)})
    # A BLS model would hold the device while it waits for the models that it calls.
    takes_turns = study.shared_with and not is_bls(main.model)
    lacks = set() if own_model and study.workload.repeats else {"response_cache"}
    if not takes_turns:
        lacks |= {"rate_limiter", "priority"}
    _check_fields(file, asked, [main, *own])
    by_variant: dict[Variant, KnobChoices] = {}
    notes: list[str | Caveat] = []
    for each, variant in [*((main, v) for v in variants), *((s, s.given.variant) for s in own)]:
        limits = _limits(each.model, variant, site, data, variant == each.given.variant)
        limits = replace(limits, lacks=limits.lacks | lacks)
        if is_stage:
            limits = replace(limits, least_batch=carried)
            if not each.model.config.max_batch_size:
                limits = replace(limits, cannot_batch="its max_batch_size is 0")
        given = each.given.but(**dict(variant))
        by_variant[variant], more = make_choices(given, asked.of(variant.backend), limits)
        notes += more
    if study.search_space and not main.model.calls:
        notes += _without_effect(asked, by_variant)
    if own_model and asked.response_cache and not study.workload.repeats:
        notes.append("response_cache is not tuned: state the share of workload.repeats")
    if own_model and (asked.rate_limiter or asked.priority) and not takes_turns:
        notes.append("rate_limiter and priority are not tuned: they need 'shared_with', and no BLS")
    return Space(main.given, by_variant, site.cores, main.model.name), list(dict.fromkeys(notes))


def _without_effect(asked: ModelSpace, by_variant: dict[Variant, KnobChoices]) -> Iterator[str]:
    """Yield a note on each of a study's knobs that does nothing for these variants."""
    for name in knob_names(taken_by="listing backends"):
        if getattr(asked, name) and not any(name in each.settings for each in by_variant.values()):
            takers = " or ".join(each.name for each in all_backends() if name in each.knobs)
            yield f"{name} is not tuned, since it takes {takers} on a GPU, and known shapes"
    pads = any(choices.limits.pads for choices in by_variant.values())
    if pads and not asked.pad_batches:
        yield "requests differ in length, and only equal ones merge: try 'pad_batches: true'"
    if asked.pad_batches and not pads:
        yield "pad_batches is not tuned, since it takes the runner, a mask, and lengths that differ"
    trims = any("trim_padding" in each.settings for each in by_variant.values())
    if asked.trim_padding == (True,) and not trims:
        yield "trim_padding is not tuned, since it takes the runner, a mask, and padded requests"
    if asked.compiled == (True,) and not any(v.provider == INDUCTOR for v in by_variant):
        yield "nothing is compiled, since that is for a PyTorch model"
    if asked.provider and not any(variant.provider for variant in by_variant):
        yield "provider is not tuned, since it is for ONNX Runtime on a GPU"
    named = {*(asked.backend or ()), *(variant.backend for variant in by_variant)}
    for name in (name for name in asked.backends if name not in named):
        yield f"backends.{name} does nothing: add {name} to search_space.backend"
    for variant, choices in by_variant.items():
        largest, backend = max(choices.batch_sizes), backend_named(variant.backend)
        preferred = choices.settings.get("preferred_batch_size", ())
        if any(size > largest for sizes in preferred for size in sizes):
            yield f"preferred batch sizes above {largest} do nothing: raise max_batch_size"
        for path in choices.settings if variant.runtime == "runner" else ():
            is_tritons = path.startswith(("optimization.", "parameters."))
            if is_tritons and not backend.runner_reads(variant, path):
                yield f"the runner does not read {path}: use a server with the native backend"


def _limits(
    model: Model, variant: Variant, site: Site, data: DataSets, is_given: bool
) -> VariantLimits:
    backend = backend_named(variant.backend)
    fixed = model.torch == "compiled" or not (model.convertible or backend.runs_user_code)
    once = backend.sets_threads_once and variant.runtime == "native" and not site.cores
    form = model.read_by(backend.reads)
    lacks = {knob for knob in backend.knobs if not backend.takes(knob, variant, form)}
    # Where the graph fixes the length, it is freed as a variant is built; never in the given file.
    padding, in_runner = model.padding, variant.runtime == "runner"
    can_trim = padding and padding.is_sent and not (padding.fixed and is_given)
    if not (can_trim and in_runner) or backend.needs_shapes(variant):
        lacks.add("trim_padding")
    return VariantLimits(
        lacks=frozenset(lacks),
        cannot_batch=_why_unbatched(model, data.workload),
        most_batch=model.config.max_batch_size if fixed else None,
        threaded=model.convertible and not variant.on_gpu and not once,
        cores=site.cores,
        own_threads=own_threads(model),
        least_batch=most_carried(model, data),
        pads=variant.runtime == "runner" and can_pad(model) and lengths_vary(data.workload),
    )


def _why_unbatched(model: Model, workload: Rows) -> str | None:
    """Say why a model's requests cannot be merged into batches, and what would let them. Even with
    a max_batch_size of 0 they can, if the graph and every request have a batch axis."""
    config, graph = model.config, model.graph
    if graph and graph.no_batch:
        if all(tensor.shape[:1] == (-1,) for tensor in (*graph.inputs, *graph.outputs)):
            return f"its first axis is no batch, as {graph.no_batch}"
        fix = "export it with a dynamic first axis on every input and output"
        return f"{graph.no_batch}; {fix}"
    if config.max_batch_size > 0:
        return None
    if graph is None:
        return "its max_batch_size is 0"
    fix = "in config.pbtxt, set max_batch_size above 0 and take the first axis out of each dims"
    for entry in (*config.input, *config.output):
        if entry.dims[0] != -1 or entry.HasField("reshape"):
            return f"its config fixes the first axis of '{entry.name}'; {fix}"
    if any(shape[0] > 1 for name in workload.columns for shape in workload.shapes(name)):
        return f"a request carries several rows; {fix}"
    return None


def _check_fields(file: StudyFile, asked: ModelSpace, models: Sequence[PlacedModel]) -> None:
    """Refuse unknown backends, and config.pbtxt fields or values that Triton does not have."""
    known = dict.fromkeys([*selectable_backends(), *(each.model.backend for each in models)])
    sections = {"search_space": asked.config}
    for name, knobs in asked.backends.items():
        key = f"search_space.backends.{name}"
        if name not in known:
            raise BadInput(file.place(key), "this is not a backend", suggest(name, known))
        sections[key] = knobs.config
    if not models[0].given.executes:
        return
    for section, fields in sections.items():
        for path, values in fields.items():
            try:
                for value in values:
                    set_field(pbtxt.copy(models[0].model.config), path, value)
            except Invalid as error:
                place = file.place(f"{section}.config.{path}")
                raise BadInput(place, error.cause, error.fix) from None


def asked_of(file: StudyFile, placed: PlacedModel, cores: int, judged: bool) -> ModelSpace:
    """Return the search space that a study asks of one model; keys under the model's name win."""
    study, name = file.study, placed.model.name
    asked = study.search_space or default_search_space(
        placed.given, study, cores, judged, placed.model.forms
    )
    return asked.under(asked.members[name]) if name in asked.members else asked
