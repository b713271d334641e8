"""Checks a study against its model, its data and its server, before any load is sent."""

from collections.abc import Iterator
from dataclasses import replace

from autotune.data.sets import read_sets
from autotune.data.trace import read_gaps
from autotune.errors import BadInput
from autotune.kinds.members import Member, asked_of, fit_member, open_members
from autotune.kinds.prepare_llm import prepare_llm
from autotune.kinds.prepared import Prepared
from autotune.kinds.shapes import most_carried, with_room
from autotune.kinds.space import fit_space
from autotune.kinds.subject import as_variant, main_model, open_subjects, placed
from autotune.load.schedule import Pattern
from autotune.model.members import with_members
from autotune.model.source import Model
from autotune.quality.classes import numbered
from autotune.quality.judge import make_judge
from autotune.records.knobs import knob_names
from autotune.search.space import Space
from autotune.study.spec import Study, StudyFile
from autotune.variants.catalogue import NO_CALIBRATION, choose_variants, is_converted

LLM_KEYS = {
    "prompt_tokens",
    "output_tokens",
    "shared_prefix",
    "max_tokens",
    "endpoint",
    *knob_names(taken_by="presets"),
}


def prepare(file: StudyFile) -> Prepared:
    study, pattern = file.study, _pattern(file)
    if study.timeout_ms < study.goal.longest_ms:
        cause = "it is below the target, so a request in good time would be an error"
        raise BadInput(file.place("workload.timeout_ms"), cause, "raise it, or leave it out")
    if "cost" in study.objectives and not study.server.price_per_hour:
        raise BadInput(file.place("objectives"), "cost needs a price", "set server.price_per_hour")
    model = main_model(file)
    if model.generative:
        return prepare_llm(file, model, pattern)
    model = with_members(model, file.place("model"), study.members)
    model, around, others, choice = open_subjects(file, model, open_members(file, model))
    _check_kind(file, model)
    server, site = choice.server, choice.server.site
    data = read_sets(file, model.inputs, model.stateful)
    if data.evaluation is not None:
        data = replace(data, evaluation=numbered(file, model, data.evaluation))
    carried = most_carried(model, data)
    model = with_room(model, carried, file.place("model"))
    others = {n: with_room(m, carried, file.place(f"variants.{n}")) for n, m in others.items()}
    main = placed(file, model, server, data.workload, file.place("model"))
    own = [as_variant(file, n, m, model, server, data.workload) for n, m in others.items()]

    asked = asked_of(file, main, site.cores, data.evaluation is not None)
    calibrated = data.with_calibration()
    no_rows = NO_CALIBRATION if calibrated.calibration is None else None
    variants, left_out = choose_variants(model, main.given.variant, asked, site, no_rows)
    if not variants and not own:
        reasons = "; ".join(dict.fromkeys(out.reason for out in left_out))
        fix = "; ".join(["add a device, a backend or a precision that can run here", *choice.notes])
        raise BadInput(file.place("search_space"), f"no variant is left ({reasons})", fix)
    if any(v.quantization == "static" and is_converted(v, model) for v in variants):
        data = calibrated
    space, knob_notes = fit_space(file, asked, main, variants, own, site, data)
    members = {
        name: fit_member(file, member, site, name in model.members, carried)
        for name, member in around.items()
    }
    space = _joined(space, model, members)
    parts = (space, *space.members.values())
    if "energy" in study.objectives and not any(all(v.on_gpu for v in p.variants) for p in parts):
        fix = "remove it, or keep search_space.device to gpu"
        raise BadInput(file.place("objectives"), "energy is measured on a GPU alone", fix)

    notes = (
        *choice.notes,
        *(note for subject in (main, *own) for note in subject.notes),
        *data.notes,
        *(
            note
            for rows in (data.workload, data.evaluation, data.calibration)
            if rows
            for note in rows.notes
        ),
        *knob_notes,
        *(note for member in members.values() for note in member.notes),
        *_unchecked(study, model, space),
    )
    return Prepared(
        file,
        model,
        {subject.given.variant: subject.model for subject in own},
        data,
        pattern,
        make_judge(file, model.outputs, data.evaluation),
        server,
        str(choice),
        space,
        (
            *(out for out in left_out if not model.calls),
            *(out for member in members.values() for out in member.left_out),
        ),
        tuple(dict.fromkeys(notes)),
        members,
    )


def _check_kind(file: StudyFile, model: Model) -> None:
    study, workload = file.study, file.study.workload
    asks_http = "protocol" in study.server.model_fields_set and study.server.protocol == "http"
    unfit = {
        "target": (
            study.target.of_streams and not model.decoupled,
            "only a decoupled model answers in parts",
            "bound the whole answer, as in 'p99_ms: 50'",
        ),
        "server.protocol": (asks_http and model.decoupled, "a stream needs gRPC", "leave it out"),
        "workload.repeats": (
            workload.repeats and (model.stateful or model.decoupled or study.shared_with),
            "the cache is not measured for sequences, streams or a shared device",
            "leave it out",
        ),
        "workload.step_gap_ms": (
            any(
                workload.step_gap_ms * 1e3 >= (b.max_sequence_idle_microseconds or 1e6)
                for b in model.sequencers
            ),
            "the server would end each sequence between its steps",
            "make it less than the model's max_sequence_idle_microseconds, by default 1 s",
        ),
        "variants": (study.variants and model.calls, "a pipeline has none", "give it a study"),
    } | {
        f"workload.{key}": (True, "the model has no sequences", "leave it out")
        for key in workload.model_fields_set & {"sequence_by", "sequence_length", "step_gap_ms"}
        if not model.stateful
    }
    sections = {
        "workload": workload,
        "quality": study.quality,
        "server": study.server,
        "search_space": study.search_space,
    }
    for name, section in sections.items():
        for key in sorted(section.model_fields_set & LLM_KEYS) if section else ():
            unfit[f"{name}.{key}"] = (
                True,
                "this is for an LLM",
                "leave it out, or set 'server.protocol: openai'",
            )
    for key, (found, cause, fix) in unfit.items():
        if found:
            raise BadInput(file.place(key), cause, fix)


def _joined(space: Space, model: Model, members: dict[str, Member]) -> Space:
    models = {name: member.model for name, member in members.items()} | {"": model}
    return replace(
        space,
        baseline=space.baseline.but(members={n: m.space.baseline for n, m in members.items()}),
        members={name: member.space for name, member in members.items()},
        steps={name: each.calls for name, each in models.items() if each.backend == "ensemble"},
    )


def _unchecked(study: Study, model: Model, space: Space) -> Iterator[str]:
    if study.quality is None:
        parts = (space, *space.members.values())
        lowered = any(
            v.precision != p.baseline.precision or v.name for p in parts for v in p.variants
        )
        risk = ", though the study changes precision or weights" if lowered else ""
        yield f"quality is unchecked{risk}: set quality.data to check it"
    elif len(model.outputs) > 1 and not study.quality.output:
        first = model.outputs[0].name
        yield f"quality is judged on the first output, '{first}': see quality.output"
    if study.constraints.gpu_memory_mb and not (
        space.baseline.uses_gpu or any(v.on_gpu for v in space.variants)
    ):
        yield "constraints.gpu_memory_mb has no effect, since configs run on the CPU"


def _pattern(file: StudyFile) -> Pattern:
    arrivals = file.study.workload.arrivals
    if arrivals.trace is None:
        return Pattern(arrivals.burstiness)
    place = file.place("workload.arrivals.trace")
    return Pattern(trace=read_gaps(arrivals.trace, arrivals.column, place))
