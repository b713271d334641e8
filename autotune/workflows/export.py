"""autotune export: a run's winner into a model repository."""

import re
import shlex
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from autotune.errors import AutotuneError, BadInput, NothingMeetsStudy
from autotune.export.client import usage_words
from autotune.export.folder import Package, read_manifest
from autotune.export.holds import hold_on
from autotune.export.native import native_obstacle, native_warnings
from autotune.export.repository import opened, refuse_source
from autotune.export.swapping import UndoFailed, swap_in
from autotune.kinds import kind_of
from autotune.model import pbtxt
from autotune.model.source import ALERTS
from autotune.ops.home import Home
from autotune.ops.rehearsal import rehearse
from autotune.ranking.picking import picked
from autotune.records import MAIN, Hold, Run, Trial
from autotune.report.deployment import canary_words
from autotune.serving.triton import Endpoint
from autotune.store.store import Store
from autotune.variants.backends import backend_named
from autotune.variants.cache import variant_folder
from autotune.variants.launch import LAUNCH


class DeployedModelChanged(AutotuneError):
    """Someone changed the model that an export was to replace."""


class OnHold(AutotuneError):
    """An unattended export met a hold."""


@dataclass(frozen=True)
class TrialChoice:
    """Which trial to export. By default it is the winner of the latest finished run."""

    run: int | None = None
    trial: int | None = None
    pick: str | None = None
    rps: float | None = None


@dataclass(frozen=True)
class ExportOptions:
    native: bool = False
    alias: str | None = None
    dry_run: bool = False
    verify: bool = True
    reload: Endpoint | None = None
    overrides: Sequence[str] = ()  # of the scratch server's keys
    wait_s: float = 0
    unchanged: Callable[[], bool] = lambda: True  # of the deployed model, just before the swap
    unattended: bool = False  # a hold stops it, where a person would get a warning


@dataclass(frozen=True)
class Exported:
    run: Run
    trial: Trial
    folder: Path
    replaced: Path | None
    as_measured: bool
    members: list[str]
    diff: str
    requirements: tuple[str, ...]
    warnings: tuple[str, ...]
    usage: tuple[str, ...] = ()  # what the model takes and gives, and how to try it


def export(
    study: str, repository: Path, home: Home, choice: TrialChoice, options: ExportOptions
) -> Exported:
    with home.store() as store, home.using_cache():
        run = store.find(study, choice.run)
        trial = _chosen(store, run, choice)
        package = Package(run, trial, home.variants, options.native, options.alias)
        _check(package, repository, home, options.reload is not None)
        parts = {package.name(part): part for part in package.artifacts}
        target = repository / package.name()
        of_the_live = list(_replacement_warnings(package, repository))
        try:
            if options.dry_run:
                with tempfile.TemporaryDirectory() as scratch:
                    staged = {name: Path(scratch, name) for name in parts}
                    for name, part in parts.items():
                        package.write(staged[name], part)
                    diff, replaced = _diff(package, repository, staged), None
            else:
                with opened(repository, home.replaced) as into:
                    writers = {n: partial(package.write, part=part) for n, part in parts.items()}
                    staged = {name: into.stage(name, write) for name, write in writers.items()}
                    diff = _diff(package, repository, staged)
                    if options.verify:
                        rehearse(package, staged, options.overrides, options.wait_s)
                    if not options.unchanged():
                        cause = "the deployed model was changed while the study ran"
                        raise DeployedModelChanged(target, cause, "run the study again")
                    if options.unattended and (held := holds_on(package, repository)):
                        raise OnHold(target, str(held[0]), held[0].lift_command)
                    with _recorded(store, package, target):
                        replaced = swap_in(into, staged, options.reload)[target.name]
        except OSError as error:
            failed = AutotuneError.of(error)
            cause = f"cannot write it: {failed.place}: {failed.cause}"
            raise AutotuneError(target, cause, f"{failed.fix}; then export again") from None
    for hold in holds_on(package, repository):
        words = "an export by hand goes ahead, and nightly stays stopped until you run"
        of_the_live.append(f"{hold}: {words} {hold.lift_command}")
    unconverted = [own for part, own in package.artifacts.items() if not package.converts(part)]
    as_measured, members = len(unconverted) == len(package.artifacts), list(parts)[:-1]
    pins = tuple(sorted({pin for artifact in unconverted for pin in artifact.requirements}))
    warnings = tuple(dict.fromkeys((*_warnings(package), *of_the_live)))
    usage = tuple(_runner_words(package))
    if not options.dry_run:
        usage = (*usage_words(target), *usage, *_next_steps(package, target))
    return Exported(run, trial, target, replaced, as_measured, members, diff, pins, warnings, usage)


def holds_on(package: Package, repository: Path) -> list[Hold]:
    """List the holds on the models that an export would replace, the study's own first."""
    folders = (repository.absolute() / package.name(part) for part in reversed(package.artifacts))
    return list(filter(None, map(hold_on, folders)))


@contextmanager
def _recorded(store: Store, package: Package, target: Path) -> Iterator[None]:
    """Store an export's row, and take it out again if the block fails and is undone. The row comes
    first, so that no kill can leave an export that a prune does not know of."""
    run, trial = package.run, package.trial
    row = store.note_export(run, trial, target.absolute(), package.alias is not None)
    try:
        yield
    except UndoFailed:
        raise
    except (AutotuneError, OSError):
        with suppress(AutotuneError):  # a row that is left is not trusted without the repository
            store.forget_export(row)
        raise


def _next_steps(package: Package, target: Path) -> Iterator[str]:
    """Say how to check and watch an export once Triton serves it."""
    if LAUNCH in package.artifacts[MAIN].texts:
        return
    if package.alias:
        yield canary_words(str(target))
        return
    command = shlex.join(["autotune", "verify", str(target), "--url", "URL"])
    yield f"To check it, once it is served: {command}"
    if (target / ALERTS).exists():
        yield f"Its alert rules for Prometheus are in {target / ALERTS}"


def _runner_words(package: Package) -> Iterator[str]:
    """Say that the Python backend serves a model, and when Triton's own would be the better."""
    for part, config in package.trial.config.parts.items():
        if config.executes and config.runtime == "runner" and not package.converts(part):
            words = f"{package.name(part)} runs {config.backend} in Triton's Python backend"
            advice = "--native suits a Triton with that backend, above all for requests under 1 ms"
            artifact = package.artifacts[part]
            files = variant_folder(package.cache, artifact.variant_key)
            is_bound = native_obstacle(files, config, pbtxt.parse(artifact.config_pbtxt))
            yield f"{words}, as it was measured" + ("." if is_bound else f": {advice}.")


def _chosen(store: Store, run: Run, choice: TrialChoice) -> Trial:
    if choice.trial is not None:
        if choice.pick or choice.rps:
            raise BadInput("--pick", "--trial has already chosen", "keep one of the two")
        trial = store.trial(run, choice.trial)
        if not trial.feasible:
            cause = f"it does not meet the study: {trial.reason}"
            fix = "choose one that 'autotune front' lists"
            raise BadInput(f"--trial {trial.trial}", cause, fix)
        return trial
    if run.nearest_miss:
        cause = f"no config of run {run.run} meets the study"
        raise NothingMeetsStudy(run.study, cause, run.nearest_miss.relax)
    if not run.front:
        raise BadInput(run.study, f"run {run.run} has no winner yet", "run the study to its end")
    if choice.pick or choice.rps is not None:
        return picked(run, choice.pick or "cost", choice.rps)
    return run.front[0]


def _check(package: Package, repository: Path, home: Home, reload: bool) -> None:
    """Refuse an export that cannot work, or that would replace what it must not."""
    run = package.run
    if repository.exists() and not repository.is_dir():
        raise BadInput(repository, "this is a file", "name the folder of a model repository")
    if LAUNCH in package.artifacts[MAIN].texts:
        if run.is_of_an_endpoint:
            cause = "it measured a running endpoint, and has no launch to export"
            raise BadInput(run.study, cause, "tune a server that autotune starts")
        if reload:
            raise BadInput("--reload", "that is for Triton", "restart the server with its serve.sh")
    if package.alias is not None:
        if not re.fullmatch(r"\w[\w.-]{0,99}", package.alias, re.ASCII):
            raise BadInput("--as", "this cannot be a model's name", "use letters, digits and _.-")
        if package.alias in (run.conditions.model["name"], *package.artifacts):
            raise BadInput("--as", "this is the live model's own name", "choose another")
        if run.conditions.model["has_bls"]:
            cause = "a BLS model would go on calling the live members, by the names in its code"
            raise BadInput("--as", cause, "export to another repository")
    for target in (repository / package.name(part) for part in package.artifacts):
        for source in (run.model_path, *run.member_paths):
            refuse_source(target, Path(source))
        if package.alias and target.exists() and read_manifest(target).get("study") != run.study:
            raise BadInput("--as", f"{target} is another model", "choose another name")
        if any(p.resolve().is_relative_to(target.resolve()) for p in (home.folder, Path.cwd())):
            cause = "this folder holds the current one, or autotune's state"
            raise BadInput(target, cause, "export to another repository")


def _diff(package: Package, repository: Path, staged: dict[str, Path]) -> str:
    """Diff the new configs against the repository's, or the baseline's where it has none."""
    baseline, text = package.run.baseline and package.run.baseline.artifact, ""
    for part, artifact in package.artifacts.items():
        given = baseline and baseline.members.get(part, baseline)
        for file in artifact.configs:
            name, label = package.name(part), "the baseline"
            before = given.configs.get(file, "") if given else ""
            if (live := repository / name / file).is_file():
                before, label = live.read_text(encoding="utf-8-sig", errors="replace"), str(live)
            now = (staged[name] / file).read_text(encoding="utf-8")
            text += pbtxt.config_diff(before, now, label, f"{name}/{file}")
    return text


def _replacement_warnings(package: Package, repository: Path) -> Iterator[str]:
    """Warn of what is lost with the models that an export replaces."""
    for part, artifact in package.artifacts.items():
        if not (live := repository / package.name(part)).is_dir():
            continue
        owner = read_manifest(live).get("study")
        if owner != package.run.study and (part != MAIN or owner):
            yield f"it replaces {live}, which is not an export of this study"
        own = {name.partition("/")[0] for name in artifact.files}
        if lost := sorted({p.name for p in live.iterdir() if p.name.isdecimal()} - own):
            yield f"{live} will no longer have version {', '.join(lost)}"
        with suppress(BadInput):
            size = pbtxt.parse(artifact.config_pbtxt).max_batch_size
            if 0 < size < (before := pbtxt.read(live / "config.pbtxt").max_batch_size):
                yield f"{live} took {before} rows in a request, and will now take {size}"


def _warnings(package: Package) -> Iterator[str]:
    run, trial = package.run, package.trial
    if trial.status != "confirmed":
        yield f"trial {trial.trial} was not confirmed on a fresh schedule"
    if trial.config.most_merged > 1 and not trial.quality.is_checked_in_batches:
        yield "its own answers were not all checked under concurrent load"
    if (verdict := trial.quality.worst_verdict) != "pass" and not trial.is_baseline:
        yield f"its quality is {verdict}, so it is not confirmed to answer as well as the baseline"
    for setting in run.spec.get("server", {}).get("backend_config", ()):
        yield f"it was measured with --backend-config={setting}"
    if flags := run.conditions.software.get("flags"):
        yield f"it was measured with {flags}"
    if transport := run.conditions.measurement.get("transport"):
        yield f"its figures hold only for clients that use {transport.replace('_', ' ')}"
    for part, artifact in package.artifacts.items():
        config, served = trial.config.parts[part], pbtxt.parse(artifact.config_pbtxt)
        yield from backend_named(config.backend).export_warnings(config, served, native=False)
        if pbtxt.is_rate_limited(served):
            yield "its rate limiter needs a server with --rate-limit=execution_count"
        if config.response_cache:
            yield "its response cache needs a server with --cache-config=local,size=BYTES"
        yield from kind_of(trial.config).export_warnings(run, trial, part)
        if package.converts(part):
            yield from native_warnings(config)
