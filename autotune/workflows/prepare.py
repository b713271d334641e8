"""Checks a study against its model, its data and its server, before any load is sent."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from autotune.data.sets import DataSets, read_sets
from autotune.data.trace import read_gaps
from autotune.errors import BadInput
from autotune.load.schedule import Pattern
from autotune.model.source import Model
from autotune.quality.classes import numbered
from autotune.quality.judge import Judge, make_judge
from autotune.search.defaults import default_search_space
from autotune.search.space import Space
from autotune.serving.server import Server
from autotune.study.spec import Study, StudyFile
from autotune.study.words import LeftOut, Variant
from autotune.variants.catalogue import choose_variants, is_converted
from autotune.workflows.shapes import most_carried, with_room
from autotune.workflows.space import fit_space
from autotune.workflows.subject import as_variant, open_subjects, placed


@dataclass(frozen=True)
class Prepared:
    file: StudyFile
    model: Model
    own_variants: dict[Variant, Model]
    data: DataSets
    pattern: Pattern
    judge: Judge | None
    server: Server
    launch: str  # which kind of server, and why
    space: Space
    left_out: tuple[LeftOut, ...]
    notes: tuple[str, ...]

    @property
    def study(self) -> Study:
        return self.file.study


def prepare(file: StudyFile) -> Prepared:
    study, pattern = file.study, _pattern(file)
    if study.timeout_ms < max(study.target.bounds_ms.values()):
        cause = "it is below the target, so a request in good time would be an error"
        raise BadInput(file.place("workload.timeout_ms"), cause, "raise it, or leave it out")
    if "cost" in study.objectives and not study.server.price_per_hour:
        raise BadInput(file.place("objectives"), "cost needs a price", "set server.price_per_hour")
    model, others, choice = open_subjects(file)
    server, site, data = choice.server, choice.server.site, read_sets(file, model.inputs)
    if data.evaluation is not None:
        data = replace(data, evaluation=numbered(file, model, data.evaluation))
    carried = most_carried(model, data)
    model = with_room(model, carried, file.place("model"))
    others = {n: with_room(m, carried, file.place(f"variants.{n}")) for n, m in others.items()}
    main = placed(file, model, server, data.workload, file.place("model"))
    own = [as_variant(file, n, m, model, server, data.workload) for n, m in others.items()]

    asked = study.search_space or default_search_space(
        main.given, study.target, site.cores, data.evaluation is not None
    )
    calibrated = data.with_calibration()
    variants, left_out = choose_variants(
        model, main.given.variant, asked, site, calibrated.calibration is not None
    )
    if not variants and not own:
        reasons = "; ".join(dict.fromkeys(out.reason for out in left_out))
        fix = "; ".join(["add a device, a backend or a precision that can run here", *choice.notes])
        raise BadInput(file.place("search_space"), f"no variant is left ({reasons})", fix)
    if any(v.quantization == "static" and is_converted(v, model) for v in variants):
        data = calibrated
    space, knob_notes = fit_space(file, asked, main, variants, own, site, data)
    if "energy" in study.objectives and not all(variant.on_gpu for variant in space.variants):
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
        left_out,
        tuple(dict.fromkeys(notes)),
    )


def _unchecked(study: Study, model: Model, space: Space) -> Iterator[str]:
    if study.quality is None:
        lowered = any(v.precision != space.baseline.precision or v.name for v in space.variants)
        risk = ", though the study changes precision or weights" if lowered else ""
        yield f"quality is unchecked{risk}: set quality.data to check it"
    elif len(model.outputs) > 1 and not study.quality.output:
        first = model.outputs[0].name
        yield f"quality is judged on the first output, '{first}': see quality.output"
    if study.constraints.gpu_memory_mb and not any(v.on_gpu for v in space.variants):
        yield "constraints.gpu_memory_mb has no effect, since configs run on the CPU"


def _pattern(file: StudyFile) -> Pattern:
    arrivals = file.study.workload.arrivals
    if arrivals.trace is None:
        return Pattern(arrivals.burstiness)
    place = file.place("workload.arrivals.trace")
    return Pattern(trace=read_gaps(arrivals.trace, arrivals.column, place))
