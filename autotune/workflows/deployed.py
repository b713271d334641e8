"""The model that a repository holds, measured beside a run's own configs."""

from dataclasses import replace
from pathlib import Path

from autotune.errors import BadInput
from autotune.measure.lab import Lab
from autotune.model.placement import as_given
from autotune.model.source import open_model
from autotune.serving.process import run_command
from autotune.study.words import Trial
from autotune.variants.backend import Unbuildable
from autotune.variants.builder import Builder
from autotune.workflows.prepare import Prepared
from autotune.workflows.subject import as_variant

NAME = "deployed"
NUMBER = -1  # it is no trial of the run's
BUILD_S = 3600


def deployed_trial(job: Prepared, lab: Lab, folder: Path, cache: Path) -> Trial:
    """Ready to measure as it is; or failed, if it is not a model that this run could measure."""
    site, built = job.server.site, {"": lab.deployer.built} | lab.deployer.members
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
            built[name][given.variant] = builder.build(model, given.variant, BUILD_S, as_given=True)
    except (BadInput, Unbuildable) as error:
        words = error.cause if isinstance(error, BadInput) else str(error)
        return Trial(trial=NUMBER, config=job.space.baseline.but(name=NAME)).failed("load", words)
    return Trial(trial=NUMBER, config=parts.pop("").but(members=parts))
