"""Checks a study against its model, its data and the machine, before any server starts."""

from dataclasses import dataclass

import numpy as np

from autotune.data.rows import Rows
from autotune.data.sets import DataSets, read_sets
from autotune.data.trace import read_gaps
from autotune.errors import BadInput, require
from autotune.hardware.host import Host, read_host
from autotune.load.kserve import WIRES
from autotune.load.schedule import Pattern
from autotune.model.source import Model, open_model
from autotune.quality.judge import Judge, make_judge
from autotune.search.space import Space, default_search_space, knob_choices
from autotune.serving.embedded import EmbeddedServer
from autotune.serving.numpy_guard import check_python_model
from autotune.serving.server import Server
from autotune.study.spec import Study, StudyFile
from autotune.study.words import LeftOut
from autotune.variants.catalogue import choose_variants


@dataclass(frozen=True)
class Prepared:
    file: StudyFile
    model: Model
    data: DataSets
    pattern: Pattern
    judge: Judge | None
    host: Host
    server: Server
    space: Space
    left_out: tuple[LeftOut, ...]
    notes: tuple[str, ...]

    @property
    def study(self) -> Study:
        return self.file.study


def prepare(file: StudyFile) -> Prepared:
    study, host = file.study, read_host()
    model = open_model(study.model, file.path.parent, file.place("model"))
    data = read_sets(file, model.inputs)
    pattern = _pattern(file)
    server = EmbeddedServer(study.server.load_timeout_s, WIRES[study.server.protocol])
    if model.graph:
        require("onnxruntime", "embedded", file.place("model"))
    check_python_model(model, np.__version__)
    if study.timeout_ms < max(study.target.bounds_ms.values()):
        cause = "it is below the target, so a request in good time would be an error"
        raise BadInput(file.place("workload.timeout_ms"), cause, "raise it, or leave it out")

    baseline = model.baseline(host.cores)
    asked = study.search_space or default_search_space(
        baseline, study.target, host.cores, data.evaluation is not None
    )
    calibrated = data.with_calibration()
    variants, left_out = choose_variants(
        baseline.variant,
        asked.backend or [baseline.backend],
        asked.precision or [baseline.precision],
        asked.quantization,
        host,
        can_calibrate=calibrated.calibration is not None,
    )
    if not variants:
        reasons = "; ".join(f"{out.variant.label}: {out.reason}" for out in left_out)
        fix = "add a backend or a precision that can run here"
        raise BadInput(file.place("search_space"), f"no variant is left ({reasons})", fix)
    if any(v.quantization == "static" and v.precision != baseline.precision for v in variants):
        data = calibrated

    knobs, knob_notes = knob_choices(asked, baseline, _can_batch(model, data.workload))
    notes = [*model.notes, *data.notes, *knob_notes]
    if data.evaluation is None:
        lowered = any(variant.precision != baseline.precision for variant in variants)
        risk = ", though the study lowers precision" if lowered else ""
        notes.append(f"quality is unchecked{risk}: set quality.data to check it")
    elif len(model.outputs) > 1 and study.quality and not study.quality.output:
        first = model.outputs[0].name
        notes.append(f"quality is judged on the first output, '{first}': see quality.output")
    if study.constraints.gpu_memory_mb:
        notes.append("constraints.gpu_memory_mb has no effect, since configs run on the CPU")
    if baseline.precision == "fp16":
        notes.append("the model's weights are fp16, which ONNX Runtime widens to fp32 on a CPU")
    judge = make_judge(file, model.outputs, data.evaluation)
    space = Space(baseline, variants, knobs, host.cores, model.own_threads)
    return Prepared(file, model, data, pattern, judge, host, server, space, left_out, tuple(notes))


def _pattern(file: StudyFile) -> Pattern:
    arrivals = file.study.workload.arrivals
    if arrivals.trace is None:
        return Pattern(arrivals.burstiness)
    place = file.place("workload.arrivals.trace")
    return Pattern(trace=read_gaps(arrivals.trace, arrivals.column, place))


def _can_batch(model: Model, workload: Rows) -> bool:
    """A config without batching may gain it when the graph, and every request, has a batch axis."""
    if model.config.max_batch_size > 0:
        return model.graph is None or model.graph.batchable
    declared = (*model.config.input, *model.config.output)
    return (
        model.graph is not None
        and model.graph.batchable
        and all(entry.dims[0] == -1 and not entry.HasField("reshape") for entry in declared)
        and all(array.shape[1] == 1 for array in workload.inputs.values())
    )
