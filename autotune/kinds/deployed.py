"""The model that a repository holds, measured beside a run's own configs."""

from dataclasses import replace
from pathlib import Path

from autotune.errors import BadInput
from autotune.export.folder import read_manifest
from autotune.kinds.prepared import Prepared
from autotune.kinds.subject import as_variant
from autotune.measure.bench import Lab
from autotune.model.files import files_under, hashes
from autotune.model.placement import as_given
from autotune.model.source import EXPORT_FILES, open_model
from autotune.records.config import Config
from autotune.records.trial import Trial
from autotune.serving.process import run_command
from autotune.variants.backend import Unbuildable
from autotune.variants.builder import Builder
from autotune.variants.cache import Built
from autotune.variants.launch import LAUNCH, Launch

NAME = "deployed"
NUMBER = -1  # it is no trial of the run's


def deployed_trial(job: Prepared, lab: Lab, folder: Path, cache: Path) -> Trial:
    """Ready to measure as it is; or failed, if it is not a model that this run could measure."""
    site, built = job.server.site, {"": lab.deployer.built} | lab.deployer.members
    if job.llm:
        return _deployed_llm(job, lab, folder)
    builder, parts = Builder(cache, site, run_command), {}
    try:
        for name in built:
            path = folder.with_name(name) if name else folder
            model = open_model(str(path.absolute()), Path(), str(path))
            if name:
                given = as_given(model, site, str(path)).but(name=NAME)
            else:
                model = replace(model, calls=job.model.calls, members=job.model.members)
                found = as_variant(job.file, NAME, model, job.model, job.server, job.data.workload)
                model, given = found.model, found.given
            parts[name] = given
            seconds = job.study.budget.copy_s
            built[name][given.variant] = builder.build(model, given.variant, seconds, as_given=True)
    except (BadInput, Unbuildable) as error:
        words = error.cause if isinstance(error, BadInput) else str(error)
        return Trial(trial=NUMBER, config=job.space.baseline.but(name=NAME)).failed("load", words)
    return Trial(trial=NUMBER, config=parts.pop("").but(members=parts))


def _deployed_llm(job: Prepared, lab: Lab, folder: Path) -> Trial:
    """By its launch.json or its model.json. The manifest only tells what config that is."""
    try:
        config = Config.model_validate(read_manifest(folder)["measured"]["config"]).but(name=NAME)
        files = {
            name: path for name, path in files_under(folder).items() if name not in EXPORT_FILES
        }
        if job.model.backend != "vllm":
            Launch.model_validate_json(files[LAUNCH].read_bytes())
    except (KeyError, OSError, ValueError):
        config = job.space.baseline.but(name=NAME)
        return Trial(trial=NUMBER, config=config).failed("load", "it is not an export of an LLM")
    lab.deployer.built[config.variant] = Built(NAME, folder, hashes(files), (), job.model.config)
    return Trial(trial=NUMBER, config=config)
