"""Sets up the bench around the model as given. Without a working baseline nothing can go on."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from autotune.data.sets import DataSets
from autotune.errors import AutotuneError, BadInput
from autotune.export.folder import Package
from autotune.kinds.kind import DEPLOYED_NAME, ModelKind
from autotune.measure.bench import ServerBench
from autotune.measure.deployer import Deployer
from autotune.measure.scoring import Scorer
from autotune.measure.sheet import Sheets
from autotune.model import pbtxt
from autotune.model.files import files_under, hashes
from autotune.model.source import Model
from autotune.records import DEPLOYED, MAIN, MEASURE, Artifact, Caveat, Run, Trial
from autotune.serving.server import ConfigFailed, FellBack, RequestRefused
from autotune.variants.backend import Unbuildable
from autotune.variants.cache import Built, variant_folder


def open_bench(job: ModelKind, cache: Path) -> ServerBench:
    """Copy the models as given into the cache, and return a bench that can serve them."""
    build, parts = partial(job.build, cache), job.space.baseline.parts.items()
    try:
        built = {n: {p.variant: build(n, p.variant, job.study.budget.copy_s)} for n, p in parts}
    except Unbuildable as error:
        cause = f"cannot copy the model into the cache: {error}"
        raise AutotuneError(cache, cause, "free some space, or move AUTOTUNE_HOME") from None

    def unjudged(model: Model, data: DataSets) -> Scorer:
        return Scorer(
            Sheets(model, data.workload.take(slice(job.traits.unjudged_rows)), None), None
        )

    if judge := job.judge:
        more_s = MEASURE.more_rows_budget_share * job.study.budget.minutes * 60
        scorer = Scorer(Sheets(job.model, judge.evaluation.rows, judge.evaluation), judge, more_s)
    else:
        scorer = unjudged(job.model, job.data)
    sharing = ((n, member) for n, member in job.members.items() if n in job.study.shared_with)
    neighbours = {name: unjudged(member.model, member.data) for name, member in sharing}
    # A server that we start has auto-complete turned off.
    forced = job.model.is_given_a_batcher and job.server.software["server"] == "attach"
    deployer = Deployer(job.server, job.load(), built)
    return ServerBench(deployer, build, scorer, neighbours, cache, forced, job.client_files())


def as_settled(job: ModelKind, bench: ServerBench) -> ModelKind:
    """Return the job with the judge that scoring the baseline has settled, and its notes."""
    judge = bench.scorer.judge
    notes = (Caveat(words=words, topic="quality") for words in (judge.notes if judge else ()))
    return replace(job, judge=judge, notes=(*job.notes, *notes, *job.baseline_notes(bench)))


def stored_deployer(job: ModelKind, trial: Trial, cache: Path) -> Deployer:
    """Return a deployer of the very files and config that a trial measured."""

    def as_built(artifact: Artifact) -> Built:
        folder, text = variant_folder(cache, artifact.variant_key), artifact.config_pbtxt
        if not folder.is_dir() or hashes(files_under(folder)) != artifact.files:
            cause = "the files that were measured are no longer there"
            raise AutotuneError(folder, cause, "run the study again")
        kept = artifact.variant_key, folder, artifact.files, artifact.requirements
        return Built(*kept, pbtxt.parse(text), lambda _: text, lambda _: artifact.texts)

    assert trial.artifact is not None
    artifacts, parts = {MAIN: trial.artifact} | trial.artifact.members, trial.config.parts
    built = {name: {parts[name].variant: as_built(own)} for name, own in artifacts.items()}
    return Deployer(job.server, job.load(), built)


def deployed_trial(
    job: ModelKind, bench: ServerBench, folder: Path, run: Run, trials: Sequence[Trial]
) -> Trial:
    """Return the trial that measured exactly the files in a deployed model's folder, or else a new
    trial for that folder. The new one is marked as failed if this run cannot measure it."""
    for trial in trials:
        if trial.artifact and Package(run, trial, bench.cache).is_in(folder):
            return trial
    try:
        return Trial(trial=DEPLOYED, config=job.deployed(bench, folder))
    except (BadInput, Unbuildable) as error:
        unknown = Trial(trial=DEPLOYED, config=job.space.baseline.but(name=DEPLOYED_NAME))
        return unknown.failed("load", error.cause if isinstance(error, BadInput) else str(error))


@contextmanager
def baseline_must_work(job: ModelKind) -> Iterator[None]:
    """Turn a ConfigFailed within the block into an error that blames the model as given."""
    try:
        yield
    except ConfigFailed as error:
        raise job.explain(error) or _explained(job, error) from None


def _explained(job: ModelKind, error: ConfigFailed) -> AutotuneError:
    """Turn a failure of the baseline into an error with a place, a cause and a fix."""
    place, made_up = job.file.place, job.data.workload.source == "generated"
    if isinstance(error, RequestRefused) and "missing_model" in error.causes:
        cause = f"the model calls one that is not being served: {error}"
        fix = "list its folder's name here; one version of it is served, by default its highest"
        return BadInput(place("members"), cause, fix)
    if isinstance(error, RequestRefused):
        row = error.place or job.data.workload.place(0)
        own = job.data.evaluation is None or (job.study.workload.inputs and error.row is None)
        cause = f"the model fails on {'a generated request' if made_up else row}: {error}"
        fix = "give real requests here" if made_up else "correct that row, or the model"
        return BadInput(place("workload.inputs" if own else "quality.data"), cause, fix)
    if isinstance(error, FellBack):
        cause = "its instance_group asks for a GPU, and it computes on the CPU"
        fix = "have its code use the GPU that it is given, or set KIND_CPU"
        return AutotuneError(place("model"), cause, fix)
    fix = {
        "hang": "mend the model; if it is only slow, raise server.load_timeout_s",
        "quality": "give real requests in workload.inputs" if made_up else "check the data",
    }.get(error.failure, "mend the model, so that it serves as it is given")
    return AutotuneError(place("model"), f"the model as given does not work: {error}", fix)
