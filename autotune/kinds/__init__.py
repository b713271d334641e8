"""All that differs between a tensor model, a pipeline and an LLM. Only this file chooses a kind."""

from dataclasses import replace
from functools import cache, partial

from autotune.data.trace import Trace, read_trace
from autotune.errors import BadInput
from autotune.kinds.kind import ModelKind
from autotune.kinds.llm import Llm
from autotune.kinds.pipeline import Pipeline
from autotune.kinds.served import Served
from autotune.kinds.tensor import TensorModel
from autotune.load.schedule import Pattern
from autotune.model.source import Model
from autotune.records import Caveat, Config
from autotune.study.spec import StudyFile
from autotune.variants.opening import open_named

# The first to claim a model has it.
KINDS: list[type[ModelKind]] = [Llm, Served, Pipeline, TensorModel]


def open_study(file: StudyFile) -> tuple[type[ModelKind], Model]:
    """Open a study's model, and tell which kind it is."""
    opener = cache(partial(open_named, file, file.study.model, "model"))
    return next((kind, model) for kind in KINDS if (model := kind.claim(file, opener)))


def trace_of(file: StudyFile) -> Trace | None:
    arrivals, place = file.study.workload.arrivals, file.place("workload.arrivals.trace")
    return read_trace(arrivals.trace, arrivals.column, place) if arrivals.trace else None


def prepare(file: StudyFile, trace: Trace | None = None) -> ModelKind:
    """Check a study against its model, its data and its server, before any load is sent. Its
    `trace` may be given, if that has been read."""
    study, trace = file.study, trace or trace_of(file)
    pattern = Pattern(trace=trace.gaps) if trace else Pattern(study.workload.arrivals.burstiness)
    if trace and trace.gaps is None and not study.workload.expected_rps:
        file = _expecting(file, trace.traffic.peak_rps)
    if study.timeout_ms < study.goal.longest_ms:
        cause = "it is below the target, so a request in good time would be an error"
        raise BadInput(file.place("workload.timeout_ms"), cause, "raise it, or leave it out")
    if "cost" in study.objectives and not study.server.price_per_hour:
        raise BadInput(file.place("objectives"), "cost needs a price", "set server.price_per_hour")
    kind, model = open_study(file)
    job = kind.prepare(file, model, pattern)
    notes = [Caveat(words=note, topic="throughput") for note in trace.notes] if trace else []
    return replace(job, notes=(*job.notes, *notes))


def _expecting(file: StudyFile, rps: float) -> StudyFile:
    """Set the study's expected load. A series of rates is served at its peak, not at its mean."""
    workload = file.study.workload.model_copy(update={"expected_rps": float(f"{rps:.6g}")})
    return file.model_copy(update={"study": file.study.model_copy(update={"workload": workload})})


def kind_of(config: Config) -> type[ModelKind]:
    """Tell the kind of model that a stored config is for."""
    return next(kind for kind in KINDS if kind.owns(config))
