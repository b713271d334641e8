"""Fits a study's search space to its models and its server."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from autotune.data.rows import Rows
from autotune.data.sets import DataSets
from autotune.errors import BadInput, suggest
from autotune.kinds.shapes import can_pad, lengths_vary, most_carried
from autotune.kinds.subject import PlacedModel
from autotune.model import pbtxt
from autotune.model.backends import CUDA_PARAMETERS
from autotune.model.fields import set_field
from autotune.model.placement import own_threads
from autotune.model.source import Model
from autotune.records.backends import selectable_backends
from autotune.records.config import Variant
from autotune.search.choices import KnobChoices, VariantLimits, make_choices
from autotune.search.space import Space
from autotune.study.site import Site
from autotune.study.space import ModelSpace
from autotune.study.spec import StudyFile
from autotune.study.values import Invalid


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
) -> tuple[Space, list[str]]:
    """A stage gets its requests from another model, in shapes that the data does not show."""
    study, own_model = file.study, main.model.name not in file.study.shared_with and not is_stage
    if own_model and study.workload.repeats and not asked.response_cache:
        asked = asked.model_copy(update={"response_cache": (False, True)})
    # A BLS model would hold the device while it waits for the models that it calls.
    takes_turns = study.shared_with and not (main.model.backend == "python" and main.model.calls)
    lacks = {
        *["response_cache"] * (not (own_model and study.workload.repeats)),
        *["rate_limiter", "priority"] * (not takes_turns),
    }
    _check_fields(file, asked, [main, *own])
    by_variant: dict[Variant, KnobChoices] = {}
    notes: list[str] = []
    for subject, variant in [*((main, v) for v in variants), *((s, s.given.variant) for s in own)]:
        limits = _limits(subject.model, variant, site, data)
        limits = replace(limits, lacks=frozenset(lacks))
        if is_stage:
            limits = replace(limits, least_batch=carried)
            if not subject.model.config.max_batch_size:
                limits = replace(limits, cannot_batch="its max_batch_size is 0")
        given = subject.given.but(**dict(variant))
        by_variant[variant], more = make_choices(given, asked.of(variant.backend), limits)
        notes += more
    notes += (
        _without_effect(asked, by_variant) if study.search_space and not main.model.calls else ()
    )
    if own_model and asked.response_cache and not study.workload.repeats:
        notes.append("response_cache is not tuned: state the share of workload.repeats")
    if own_model and (asked.rate_limiter or asked.priority) and not takes_turns:
        notes.append("rate_limiter and priority are not tuned: they need 'shared_with', and no BLS")
    return Space(main.given, by_variant, site.cores, main.model.name), list(dict.fromkeys(notes))


def _without_effect(asked: ModelSpace, by_variant: dict[Variant, KnobChoices]) -> Iterator[str]:
    if asked.cuda_graphs and not any(
        "cuda_graphs" in choices.settings for choices in by_variant.values()
    ):
        yield "cuda_graphs is not tuned, since only the tensorrt backend has them"
    if not asked.pad_batches and any(choices.limits.pads for choices in by_variant.values()):
        yield "requests differ in length, and only equal ones merge: try 'pad_batches: true'"
    if asked.pad_batches and not any(choices.limits.pads for choices in by_variant.values()):
        yield "pad_batches is not tuned, since it takes the runner, a mask, and lengths that differ"
    if asked.provider and not any(variant.provider for variant in by_variant):
        yield "provider is not tuned, since it is for ONNX Runtime on a GPU"
    named = {*(asked.backend or ()), *(variant.backend for variant in by_variant)}
    for name in (name for name in asked.backends if name not in named):
        yield f"backends.{name} does nothing: add {name} to search_space.backend"
    for variant, choices in by_variant.items():
        largest = max(choices.batch_sizes)
        if any(
            n > largest for sizes in choices.settings.get("preferred_batch_size", ()) for n in sizes
        ):
            yield f"preferred batch sizes above {largest} do nothing: raise max_batch_size"
        for path in choices.settings if variant.runtime == "runner" else ():
            is_option = path.removeprefix("parameters.") in CUDA_PARAMETERS
            providers = variant.provider and ("execution_accelerators" in path or is_option)
            if path.startswith(("optimization.", "parameters.")) and not providers:
                yield f"the runner does not read {path}: use a server with the native backend"


def _limits(model: Model, variant: Variant, site: Site, data: DataSets) -> VariantLimits:
    how = "export it with a dynamic first axis on every input and output"
    fixed = model.torch == "compiled" or not (model.convertible or model.backend == "python")
    # Triton's PyTorch backend sets its threads once in a server's life.
    once = variant.backend == "pytorch" and variant.runtime == "native" and not site.cores
    return VariantLimits(
        cannot_batch=None
        if _can_batch(model, data.workload)
        else (how if model.graph else "its max_batch_size is 0"),
        most_batch=model.config.max_batch_size if fixed else None,
        threaded=model.convertible and not variant.on_gpu and not once,
        cores=site.cores,
        own_threads=own_threads(model),
        least_batch=most_carried(model, data),
        pads=variant.runtime == "runner" and can_pad(model) and lengths_vary(data.workload),
    )


def _can_batch(model: Model, workload: Rows) -> bool:
    """A config without batching may gain it when the graph, and every request, has a batch axis."""
    if model.config.max_batch_size > 0:
        return model.graph is None or model.graph.batchable
    declared = (*model.config.input, *model.config.output)
    return (
        model.graph is not None
        and model.graph.batchable
        and all(entry.dims[0] == -1 and not entry.HasField("reshape") for entry in declared)
        and all(shape[0] == 1 for name in workload.columns for shape in workload.shapes(name))
    )


def _check_fields(file: StudyFile, asked: ModelSpace, subjects: Sequence[PlacedModel]) -> None:
    known = dict.fromkeys(
        [*selectable_backends(), *(subject.model.backend for subject in subjects)]
    )
    sections = {"search_space": asked.config}
    for name, knobs in asked.backends.items():
        key = f"search_space.backends.{name}"
        if name not in known:
            raise BadInput(file.place(key), "this is not a backend", suggest(name, known))
        sections[key] = knobs.config
    for section, fields in sections.items() if subjects[0].model.backend != "ensemble" else ():
        for path, values in fields.items():
            try:
                for value in values:
                    set_field(pbtxt.copy(subjects[0].model.config), path, value)
            except Invalid as error:
                place = file.place(f"{section}.config.{path}")
                raise BadInput(place, error.cause, error.fix) from None
