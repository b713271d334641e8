"""autotune export: a run's winner into a model repository."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from autotune.errors import AutotuneError, BadInput, NothingMeetsStudy
from autotune.export.folder import write_folder
from autotune.export.native import native_warnings
from autotune.export.repository import install, refuse_source
from autotune.model import pbtxt
from autotune.model.knobs import is_rate_limited
from autotune.study.words import Run, Trial
from autotune.workflows.home import Home


@dataclass(frozen=True)
class Exported:
    run: Run
    trial: Trial
    folder: Path
    replaced: Path | None
    as_measured: bool
    warnings: tuple[str, ...]


def export(
    study: str,
    repository: Path,
    home: Home,
    run_number: int | None,
    trial_number: int | None,
    native: bool = False,
) -> Exported:
    with home.store() as store:
        run = store.find(study, run_number)
        if trial_number is not None:
            trial = store.trial(run, trial_number)
        elif run.front:
            trial = run.front[0]
        elif run.nearest_miss:
            cause = f"no config of run {run.run} meets the study"
            raise NothingMeetsStudy(study, cause, run.nearest_miss.relax)
        else:
            raise BadInput(study, f"run {run.run} has no winner yet", "run the study to its end")
    if not trial.feasible:
        cause = f"it does not meet the study: {trial.reason}"
        raise BadInput(f"--trial {trial.trial}", cause, "choose one that 'autotune front' lists")
    if repository.exists() and not repository.is_dir():
        raise BadInput(repository, "this is a file", "name the folder of a model repository")

    target = repository / run.conditions.model["name"]
    refuse_source(target, Path(run.model_path))
    if home.folder.resolve().is_relative_to(target.resolve()) or Path.cwd().is_relative_to(
        target.resolve()
    ):
        cause = "this folder holds the current one, or autotune's state"
        raise BadInput(target, cause, "export to another repository")
    convert = native and trial.config.runtime == "runner"
    write = partial(write_folder, run=run, trial=trial, cache=home.variants, convert=convert)
    try:
        for name in trial.artifact.members if trial.artifact else ():
            install(repository / name, partial(write, member=name), home.replaced)
        replaced = install(target, write, home.replaced)
    except OSError as error:
        fix = "check the permissions and the free space there, then export again"
        raise AutotuneError(target, f"cannot write it: {error}", fix) from None
    warnings = (*_warnings(run, trial), *(native_warnings(trial.config) if convert else ()))
    return Exported(run, trial, target, replaced, not convert, warnings)


def _warnings(run: Run, trial: Trial) -> tuple[str, ...]:
    warnings = []
    if trial.status != "confirmed":
        warnings.append(f"trial {trial.trial} was not confirmed on a fresh schedule")
    if trial.config.largest_batch > 1 and trial.quality.batched is None:
        warnings.append("its own answers were not checked under concurrent load")
    if trial.quality.verdict != "pass":
        warnings.append(f"its quality is {trial.quality.verdict}")
    if trial.config.backend == "tensorrt":
        warnings.append("a plan loads only on the kind of GPU, and the TensorRT, that built it")
    served = pbtxt.parse(trial.artifact.config_pbtxt if trial.artifact else "")
    built = trial.config.backend == "tensorrt" and trial.config.precision and not trial.config.name
    if built and any(-1 in tensor.dims for tensor in served.input):
        warnings.append("the plan takes only the range of shapes that the study's data had")
    if is_rate_limited(served):
        warnings.append("its rate limiter needs a server with --rate-limit=execution_count")
    for setting in run.spec.get("server", {}).get("backend_config", ()):
        warnings.append(f"it was measured with --backend-config={setting}")
    size = trial.config.max_batch_size
    given = run.baseline.config.max_batch_size if run.baseline else size
    if size and (size < given or not given):
        warnings.append(f"a request that carries more than {size} row(s) will now be refused")
    return tuple(warnings)
