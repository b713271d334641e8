"""Sets up the lab around the model as given. Without a working baseline nothing can go on."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from autotune.errors import AutotuneError, BadInput
from autotune.kinds.members import Member
from autotune.kinds.prepared import Prepared
from autotune.kinds.traffic import make_load
from autotune.load.prompts import Prompts
from autotune.measure.bench import Lab
from autotune.measure.deployer import Deployer
from autotune.measure.scoring import Scorer
from autotune.measure.session import Session
from autotune.model import pbtxt
from autotune.model.files import files_under, hashes
from autotune.records.config import Config, Variant
from autotune.records.trial import Artifact, Trial
from autotune.serving.process import run_command
from autotune.serving.server import ConfigFailed, FellBack, RequestRefused
from autotune.variants.backend import Unbuildable
from autotune.variants.builder import Builder
from autotune.variants.cache import Built, variant_folder
from autotune.variants.llm import build_llm


def build(
    job: Prepared, variant: Variant, cache: Path, timeout_s: float, member: str = ""
) -> Built:
    builder = Builder(cache, job.server.site, run_command, job.server.trtexec)
    if llm := job.llm:
        recipe, version = llm.recipes[variant.backend], job.server.software.get(variant.backend, "")
        return build_llm(builder, llm.model_of(variant), recipe, variant, version, timeout_s)
    own: Prepared | Member = job.members[member] if member else job
    model, data, space = own.model, own.data, own.space
    if variant == space.baseline.variant or variant in job.own_variants:
        return builder.build(job.own_variants.get(variant, model), variant, timeout_s, True)
    if "tensorrt" not in (variant.backend, variant.provider):
        return builder.build(model, variant, timeout_s, False, data.calibration)
    sets = [rows for rows in (data.workload, data.evaluation) if rows is not None]
    sizes = space.by_variant[variant].batch_sizes
    return builder.build_largest(model, variant, timeout_s, data.calibration, sets, sizes)


def open_lab(job: Prepared, cache: Path) -> Lab:
    try:
        built = {
            name: {part.variant: build(job, part.variant, cache, job.study.budget.copy_s, name)}
            for name, part in job.space.baseline.parts.items()
        }
    except Unbuildable as error:
        cause = f"cannot copy the model into the cache: {error}"
        raise AutotuneError(cache, cause, "free some space, or move AUTOTUNE_HOME") from None
    deployer = Deployer(job.server, make_load(job), built.pop(""))
    deployer.members = built
    rows = job.data.workload if job.data.evaluation is None else job.data.evaluation
    neighbours = {
        name: Scorer(member.model, member.data.workload, None)
        for name, member in job.members.items()
        if name in job.study.shared_with
    }
    # A server that we start has auto-complete turned off.
    forced = job.model.is_given_a_batcher and job.server.software["server"] == "attach"
    return Lab(job.study, deployer, Scorer(job.model, rows, job.judge), neighbours, cache, forced)


def stored_deployer(job: Prepared, trial: Trial, cache: Path) -> Deployer:
    """For the very files and config that a trial measured."""

    def built(artifact: Artifact, config: Config) -> dict[Variant, Built]:
        folder = variant_folder(cache, artifact.variant_key)
        if not folder.is_dir() or hashes(files_under(folder)) != artifact.files:
            cause = "the files that were measured are no longer there"
            raise AutotuneError(folder, cause, "run the study again")
        served = pbtxt.parse(artifact.config_pbtxt)
        found = Built(
            artifact.variant_key,
            folder,
            artifact.files,
            artifact.requirements,
            served,
            lambda _: artifact.texts,
        )
        return {config.variant: found}

    assert trial.artifact is not None
    deployer = Deployer(job.server, make_load(job), built(trial.artifact, trial.config))
    for name, artifact in trial.artifact.members.items():
        deployer.members[name] = built(artifact, trial.config.members[name])
    return deployer


def try_longest(job: Prepared, session: Session) -> None:
    """An LLM's first request is a short one, which shows neither its context nor a cut answer."""
    if isinstance(mix := session.load.mix, Prompts):
        try:
            session.answers([mix.longest()], [1])
        except RequestRefused as error:
            fix = (
                "shorten workload.prompt_tokens and output_tokens, or give the server more context"
            )
            fix = "use a server that takes ignore_eos" if "ignore_eos" in str(error) else fix
            cause = f"its longest request fails: {error}"
            raise BadInput(job.file.place("workload"), cause, fix) from None


@contextmanager
def baseline_must_work(job: Prepared, lab: Lab) -> Iterator[None]:
    """Turns the failure of a config into an error that ends the command."""
    made_up = job.data.workload.source == "generated"
    try:
        yield
    except RequestRefused as error:
        scored = error.row is not None
        if job.llm and not scored:
            fix = "check the model, server.endpoint, and that the server takes ignore_eos"
            fix = "give its key in server.headers" if re.match("HTTP 40[13]", str(error)) else fix
            raise AutotuneError(
                job.file.place("model"), f"its first request failed: {error}", fix
            ) from None
        row = lab.scorer.rows.place(error.row or 0) if scored else job.data.workload.place(0)
        own_inputs = job.data.evaluation is None or (job.study.workload.inputs and not scored)
        if re.search(r"(?i)model.* is not (ready|found)|unknown model|not available", str(error)):
            cause = f"the model calls one that is not being served: {error}"
            raise BadInput(
                job.file.place("members"),
                cause,
                "list its folder's name here; one version of it is served, by default its highest",
            ) from None
        raise BadInput(
            job.file.place("workload.inputs" if own_inputs else "quality.data"),
            f"the model fails on {'a generated request' if made_up else row}: {error}",
            "give real requests here" if made_up else "correct that row, or the model",
        ) from None
    except FellBack:
        cause = "its instance_group asks for a GPU, and it computes on the CPU"
        if job.llm:
            cause, fix = (
                "the server puts nothing on the GPU",
                "use its CUDA build, or 'device: cpu'",
            )
            raise AutotuneError(job.file.place("search_space.device"), cause, fix) from None
        fix = "have its code use the GPU that it is given, or set KIND_CPU"
        raise AutotuneError(job.file.place("model"), cause, fix) from None
    except ConfigFailed as error:
        fix = {
            "hang": "mend the model; if it is only slow, raise server.load_timeout_s",
            "quality": "give real requests in workload.inputs" if made_up else "check the data",
        }.get(error.failure, "mend the model, so that it serves as it is given")
        cause = f"the model as given does not work: {error}"
        raise AutotuneError(job.file.place("model"), cause, fix) from None
