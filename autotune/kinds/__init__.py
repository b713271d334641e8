"""All that differs between a tensor model, a pipeline and an LLM. Only this file chooses a kind."""

from functools import cache, partial

from autotune.data.trace import read_gaps
from autotune.errors import BadInput
from autotune.kinds.kind import ModelKind
from autotune.kinds.llm import Llm
from autotune.kinds.pipeline import Pipeline
from autotune.kinds.served import Served
from autotune.kinds.tensor import TensorModel
from autotune.load.schedule import Pattern
from autotune.model.source import Model
from autotune.records import Config
from autotune.study.spec import StudyFile
from autotune.variants.opening import open_named

# The first to claim a model has it.
KINDS: list[type[ModelKind]] = [Llm, Served, Pipeline, TensorModel]


def open_study(file: StudyFile) -> tuple[type[ModelKind], Model]:
    """Open a study's model, and tell which kind it is."""
    opener = cache(partial(open_named, file, file.study.model, "model"))
    return next((kind, model) for kind in KINDS if (model := kind.claim(file, opener)))


def prepare(file: StudyFile) -> ModelKind:
    """Check a study against its model, its data and its server, before any load is sent."""
    study, arrivals = file.study, file.study.workload.arrivals
    if arrivals.trace is None:
        pattern = Pattern(arrivals.burstiness)
    else:
        place = file.place("workload.arrivals.trace")
        pattern = Pattern(trace=read_gaps(arrivals.trace, arrivals.column, place))
    if study.timeout_ms < study.goal.longest_ms:
        cause = "it is below the target, so a request in good time would be an error"
        raise BadInput(file.place("workload.timeout_ms"), cause, "raise it, or leave it out")
    if "cost" in study.objectives and not study.server.price_per_hour:
        raise BadInput(file.place("objectives"), "cost needs a price", "set server.price_per_hour")
    kind, model = open_study(file)
    return kind.prepare(file, model, pattern)


def kind_of(config: Config) -> type[ModelKind]:
    """Tell the kind of model that a stored config is for."""
    return next(kind for kind in KINDS if kind.owns(config))
