"""autotune nightly: runs each study, compares it, and exports what clearly wins."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from autotune.errors import AutotuneError, BadInput, NothingMeetsStudy, Regression
from autotune.export.contents import contents_of, was_exported
from autotune.export.folder import read_manifest
from autotune.export.holds import hold_on
from autotune.export.repository import refuse_source
from autotune.kinds import open_study
from autotune.log import log
from autotune.model import pbtxt
from autotune.model.files import files_under, hashes
from autotune.ops.challenge import UNMEASURED, challenge, concerns_of, export_obstacle, regressions
from autotune.ops.home import Home
from autotune.ops.isolation import in_own_process
from autotune.records import Hold, Night
from autotune.study.reader import read_study
from autotune.study.spec import StudyFile
from autotune.tuning.progress import Progress
from autotune.workflows.compare import compare_with_last
from autotune.workflows.export import (
    DeployedModelChanged,
    ExportOptions,
    OnHold,
    TrialChoice,
    export,
)
from autotune.workflows.fleet import tune_on_ray
from autotune.workflows.report import report
from autotune.workflows.tune import RunOptions, tune

SLACK_MINUTES = 30


@dataclass(frozen=True)
class NightlyOptions:
    home: Home
    watching: Callable[[], AbstractContextManager[Progress]]
    overrides: Sequence[str]
    repository: Path | None
    exporting: ExportOptions
    ray: str | None
    on_stop: Callable[[Night], object]  # is called when a signal ends the current study


def nightly(paths: Sequence[Path], options: NightlyOptions) -> Iterator[Night]:
    """Run each study and yield its outcome. A process for each keeps crashes and hangs apart."""
    names: set[str] = set()
    for path in paths:
        name, began = path.stem, time.monotonic()
        try:
            file = read_study(path, options.overrides)
            if file.study.name in names:
                name, cause = str(path), f"another study is named '{file.study.name}'"
                raise BadInput(path, cause, "set its 'name'")
            name, budget = file.study.name, file.study.budget
            most_s = 60 * (3 * budget.minutes + 2 * budget.build_minutes + SLACK_MINUTES)
            most_s += 2 * options.exporting.wait_s
            night = in_own_process(partial(_watched_night, file, options), "fork", most_s)
        except AutotuneError as error:
            night = _failed(Night(study=name, action="kept", reason=""), error)
        except (KeyboardInterrupt, SystemExit):
            reason = "it was stopped by a signal; the same command carries on"
            options.on_stop(Night(study=name, action="failed", reason=reason, exit_code=1))
            raise
        names.add(name)
        seconds = round(time.monotonic() - began, 1)
        yield night.but(seconds=seconds, dry_run=options.exporting.dry_run)


def _failed(night: Night, error: AutotuneError) -> Night:
    reason = f"{error.place}: {error.cause}. Fix: {error.fix}"
    reason += f". Log: {error.log}" if error.log else ""
    return night.but(action="failed", reason=reason, exit_code=error.exit_code)


def _watched_night(file: StudyFile, options: NightlyOptions) -> Night:
    with options.watching() as progress:
        log.info("study %s", file.study.name)
        return _night(file, options, progress)


def _night(file: StudyFile, options: NightlyOptions, progress: Progress) -> Night:
    """Tune one study, compare the run with the last, and export its winner if that clearly wins."""
    home = replace(options.home, patient=True)
    target = _target(file, options.repository, home)
    live = target if target and target.exists() else None
    before = _file_hashes(target)
    tuning = file, home, progress, RunOptions(wait_s=options.exporting.wait_s, deployed=live)
    run, *others = tune_on_ray(options.ray, *tuning) if options.ray else [tune(*tuning)]
    with home.store() as store:
        comparison = compare_with_last(store, run)
    with suppress(OSError):  # the summary will fail too, and say so
        report(run.study, run.run, None, home)
    challenger, reason = challenge(run, live is not None)
    is_stuck = export_obstacle(run) is not None  # no later night will export either
    if challenger and others:
        reason = "the cluster has several kinds of GPU, each with its own winner"
        challenger, is_stuck = None, True
    exit_code = Regression.exit_code if comparison and comparison.outcome == "worse" else 0
    stuck = [reason] if is_stuck and (options.repository or not run.front) else []
    night = Night(
        study=run.study,
        action="kept",
        reason=reason,
        exit_code=exit_code if run.front else NothingMeetsStudy.exit_code,
        run=run,
        comparison=comparison,
        challenger=challenger,
        path=target and str(target),
        warnings=run.warnings,
        hold=_hold(target),
        concerns=[*stuck, *concerns_of(run, comparison)],
    )
    if run.deployed and run.deployed.failure in UNMEASURED and not challenger:
        return night.but(action="failed", exit_code=AutotuneError.exit_code)
    if challenger is None:
        return night
    if options.repository is None:
        return night.but(reason=f"{reason}; without --export-to, it is not exported")
    if night.hold:
        return _blocked(night, f"{reason}, but {night.hold}")
    if live and (lost := _versions_lost(live, run.conditions.model["version"])):
        words = f"but clients may ask for the deployed version {lost[0]}: export once by hand"
        return _blocked(night, f"{reason}, {words}")
    exporting = replace(
        options.exporting, unchanged=lambda: _file_hashes(target) == before, unattended=True
    )
    choice = TrialChoice(run.run, challenger.trial)
    try:
        done = export(run.study, options.repository, home, choice, exporting)
    except (DeployedModelChanged, OnHold) as error:
        return _blocked(night.but(hold=_hold(target)), f"{reason}, but {error.cause}")
    except AutotuneError as error:
        return _failed(night, error)
    night = night.but(diff=done.diff, warnings=(*run.warnings, *done.warnings))
    if exporting.dry_run:
        return night.but(
            reason=f"{reason}; without --dry-run, it would be exported", would_export=True
        )
    # What was amiss with the deployed model has been mended.
    return night.but(action="exported", concerns=list(regressions(comparison)))


def _blocked(night: Night, reason: str) -> Night:
    """Return a night whose challenger won, and stays out until a person acts."""
    return night.but(reason=reason, concerns=(reason, *night.concerns))


def _hold(target: Path | None) -> Hold | None:
    """Return any hold on a deployed model, or on one that was exported with it."""
    if target is None:
        return None
    others = (target.with_name(name) for name in contents_of(target).models)
    return next(filter(None, map(hold_on, (target, *others))), None)


def _target(file: StudyFile, repository: Path | None, home: Home) -> Path | None:
    """Return the folder where the study's model is deployed, or would be, if that is known."""
    name = file.study.name
    if repository is None:
        with home.store() as store:
            return store.last_export(name, partial(was_exported, name, home.replaced))
    _, model = open_study(file)
    refuse_source(target := repository / model.name, model.path)
    if (owner := read_manifest(target).get("study", name)) != name:
        fix = "name one of the two models otherwise; or, to take its place, export once by hand"
        raise BadInput(target, f"this is an export of the study '{owner}'", fix)
    return target.absolute()


def _file_hashes(target: Path | None) -> object:
    """Hash a deployed model and those exported with it, so that any change to them shows."""
    names = [*read_manifest(target).get("models", ()), target.name] if target else []
    folders = (target.parent / name for name in names if target and (target.parent / name).is_dir())
    return [hashes(files_under(folder)) for folder in folders]


def _versions_lost(live: Path, exported: int) -> list[str]:
    """List the versions that an export would stop serving. With no policy, Triton serves one."""
    path = live / "config.pbtxt"
    if not (path.exists() and pbtxt.read(path).HasField("version_policy")):
        return []
    return sorted(p.name for p in live.iterdir() if p.name.isdecimal() and int(p.name) != exported)
