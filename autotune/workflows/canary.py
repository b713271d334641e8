"""autotune canary: compares a canary with the live model, promotes it, or removes it."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

from autotune.errors import AutotuneError, BadInput
from autotune.export.folder import read_manifest, write_promoted
from autotune.export.holds import hold_on
from autotune.export.manifest import Manifest, open_export
from autotune.export.repository import opened, refuse_source
from autotune.export.swapping import reload, swap_in, unload
from autotune.model import pbtxt
from autotune.ops.home import Home
from autotune.ops.verifying.connection import Connection
from autotune.ops.verifying.contents import check_files, exported_models
from autotune.ops.verifying.rivals import agreement, check_interface, paired_ratio
from autotune.ops.verifying.timing import send_load, time_one
from autotune.records import Run, Trial
from autotune.records.verification import CanaryComparison, Side
from autotune.serving.live import LiveModel
from autotune.serving.server import ConfigFailed
from autotune.serving.triton import Endpoint
from autotune.variants.launch import LAUNCH
from autotune.workflows.verify import Verifier, VerifyOptions

TIMED_PAIRS = 32


@dataclass(frozen=True)
class Promoted:
    manifest: Manifest
    folders: list[Path]  # the live ones, the study's own last
    replaced: Path | None
    changed: bool  # False if they already held this export
    warnings: tuple[str, ...] = ()


def _open_canary(folder: Path) -> Manifest:
    manifest = open_export(folder)
    if not manifest.live_names:
        fix = "give a folder that 'autotune export --as NAME' wrote"
        raise BadInput(folder, "this is the live model, and not a canary", fix)
    return manifest


def _absolute(folder: Path) -> Path:
    return folder.resolve() if folder.name in ("", "..") else folder.absolute()


def compare(folder: Path, connection: Connection, options: VerifyOptions) -> CanaryComparison:
    """Verify a canary, and send its examples to it and to the incumbent by turns."""
    manifest = _open_canary(folder)
    if LAUNCH in manifest.files:
        cause = "an LLM's canary runs in a server of its own, so has no incumbent beside it"
        raise BadInput(folder, cause, "use 'autotune verify' and 'autotune measure' on each server")
    live = manifest.live_names[manifest.name]
    models = connection.model(manifest.name), connection.model(live)
    connection.triton_version()
    try:
        theirs = models[1].config()
    except ConfigFailed as error:
        cause = f"the server has no {live} to compare the canary with: {error}"
        raise BadInput("--url", cause, "check the canary alone with 'autotune verify'") from None
    # First, so that their traffic so far does not count what is sent here.
    sides = _side(models[0], folder), _side(models[1], _absolute(folder).with_name(live))
    verifier = Verifier(folder, manifest, connection, options)
    own, more = verifier.run(), list[str]()
    with suppress(ConfigFailed):  # the checks have said that the canary is not served
        ours = models[0].config()
        own = own.but(checks=(*own.checks, check_interface(ours, theirs)))
        more += _fewer_rows(ours, theirs)
    done = CanaryComparison(verification=own, canary=sides[0], incumbent=sides[1])
    try:
        done = _by_turns(done, verifier, models)
    except ConfigFailed as error:
        more.append(f"they were not compared on the examples: {error}")
    return done.but(verification=own.but(warnings=(*own.warnings, *more)))


def _side(model: LiveModel, folder: Path) -> Side:
    side = Side(model=model.name)
    with suppress(ConfigFailed):
        total = model.statistics()
        mean_ms = total.mean_ms and round(total.mean_ms, 3)
        side = side.but(requests=total.requests, failures=total.failures, mean_ms=mean_ms)
    with suppress(BadInput):  # an incumbent need not be an export
        manifest = open_export(folder)
        return side.but(
            run=manifest.run,
            trial=manifest.measured.trial,
            config=str(manifest.measured.config),
            promised_rps=manifest.promised_rps,
            target=manifest.conditions.workload["target"],
            measured_on=manifest.measured_on,
            quality=manifest.measured.quality,
        )
    return side


def _by_turns(
    done: CanaryComparison, verifier: Verifier, models: Sequence[LiveModel]
) -> CanaryComparison:
    """Add to a comparison what the canary's examples show on both models."""
    if (deployment := verifier.deployment) is None:
        return done
    answers = (verifier.examples[0].ask(deployment, model.name) for model in models)
    done = done.but(agreement=agreement(next(answers), next(answers), verifier.folder))
    payloads, pairs = [verifier.payloads(model.name) for model in models], []
    count = len(payloads[0])
    for turn in range(count if verifier.is_of_prompts else TIMED_PAIRS):
        order = (0, 1) if (turn + turn // count) % 2 else (1, 0)
        ms = {n: time_one(models[n], deployment, payloads[n][turn % count]).mean_ms for n in order}
        if not ((ours := ms[0]) and (theirs := ms[1])):
            break  # the server does not count them
        pairs.append((ours, theirs))
    canary, incumbent, options = (
        done.canary.but(probe=verifier.probe),
        done.incumbent,
        verifier.options,
    )
    if len(pairs) > 1:
        ratio, interval = paired_ratio(pairs)
        done = done.but(lone_ratio=ratio, lone_interval=interval)
        ours, theirs = (round(median(side), 3) for side in zip(*pairs, strict=True))
        canary, incumbent = canary.but(lone_ms=ours), incumbent.but(lone_ms=theirs)
    if options.rps:
        load = payloads[1], verifier.manifest, options.rps, options.requests
        incumbent = incumbent.but(probe=send_load(deployment, *load)[0])
    return done.but(canary=canary, incumbent=incumbent)


def _fewer_rows(canary: pbtxt.ModelConfig, incumbent: pbtxt.ModelConfig) -> Iterator[str]:
    if 0 < (size := canary.max_batch_size) < (before := incumbent.max_batch_size):
        yield f"{incumbent.name} takes {before} rows in a request, and the canary only {size}"


def promote(folder: Path, home: Home, server: Endpoint | None = None) -> Promoted:
    """Write a canary's models under the live names, as one export that a rollback undoes. The
    canary stays, since requests may still be routed to it."""
    folder = _absolute(folder)
    _refuse_reload(_open_canary(folder), server)
    with opened(folder.parent, home.replaced) as repository:
        manifest = _open_canary(folder)  # again, now that no other command can change it
        names, stored = manifest.live_names, _stored(manifest, home)
        targets = [folder.with_name(live) for live in names.values()]
        _refuse_changed(folder, manifest)
        sources = (stored[0].model_path, *stored[0].member_paths) if stored else ()
        for target in targets:
            for source in (*manifest.model_paths, *sources):
                refuse_source(target, Path(source))
        if _is_promoted(targets[-1], manifest):  # a second swap would take a second rollback
            _reload(server, targets)
            return Promoted(manifest, targets, None, changed=False)
        for hold in filter(None, map(hold_on, reversed(targets))):
            fix = f"lift the hold first, with: {hold.lift_command}"
            raise BadInput(folder, f"it was not promoted: {hold}", fix)
        warnings = list(_replacement_warnings(folder, manifest))
        writers = {n: partial(write_promoted, folder.with_name(c), names) for c, n in names.items()}
        staged = {name: repository.stage(name, write) for name, write in writers.items()}
        replaced = swap_in(repository, staged, server)[targets[-1].name]
    try:
        if stored:
            with home.store() as store:
                store.note_export(*stored, targets[-1], canary=False)
    except AutotuneError as error:
        warnings.append(f"the store has no row for this promotion: {error.cause}")
    return Promoted(manifest, targets, replaced, True, tuple(warnings))


def _reload(server: Endpoint | None, folders: Sequence[Path]) -> None:
    try:
        if server:
            reload(server, folders[0].parent, [folder.name for folder in folders])
    except ConfigFailed as error:
        cause = f"it was promoted already, but the server did not load it: {error}"
        fix = "check that it serves this repository in explicit mode, and has the packages"
        raise AutotuneError("--reload", cause, fix) from None


def _refuse_reload(manifest: Manifest, server: Endpoint | None) -> None:
    if server and LAUNCH in manifest.files:
        raise BadInput("--reload", "that is for Triton", "start or stop this server yourself")


def _stored(manifest: Manifest, home: Home) -> tuple[Run, Trial] | None:
    """Return the run and the trial that an export is of, if the store at hand has them."""
    with suppress(AutotuneError), home.store() as store:
        run = store.find(manifest.study, manifest.run)
        trial = store.trial(run, manifest.measured.trial)
        if (trial.config_id, run.conditions) == (manifest.measured.config_id, manifest.conditions):
            return run, trial
    return None


def _refuse_changed(folder: Path, manifest: Manifest) -> None:
    """Raise BadInput unless a canary's folders are whole, and as they were exported."""
    export = ["autotune", "export", manifest.study, str(folder.parent), "--as", manifest.name]
    export += ["--run", str(manifest.run), "--trial", str(manifest.measured.trial)]
    if folder.name != manifest.name:
        cause = f"it was exported as {manifest.name}, and has been renamed"
        raise BadInput(folder, cause, "give it that name again")
    if (files := check_files(exported_models(folder, manifest))).outcome != "ok":
        cause = f"it is not what was measured: {files.words}"
        raise BadInput(folder, cause, f"export it again, with: {shlex.join(export)}")


def _is_promoted(live: Path, canary: Manifest) -> bool:
    with suppress(BadInput):
        own = open_export(live)
        is_same = (own.measured, own.as_measured) == (canary.measured, canary.as_measured)
        return is_same and check_files(exported_models(live, own)).outcome == "ok"
    return False


def _replacement_warnings(folder: Path, manifest: Manifest) -> Iterator[str]:
    """Warn of what is lost with the models that a promotion replaces."""
    for name, live_name in manifest.live_names.items():
        canary, live = folder.with_name(name), folder.with_name(live_name)
        if not live.is_dir():
            continue
        if read_manifest(live).get("study") != manifest.study:
            yield f"it replaces {live}, which is not an export of this study"
        ours, theirs = ({p.name for p in f.iterdir() if p.name.isdecimal()} for f in (canary, live))
        if lost := sorted(theirs - ours):
            yield f"{live} will no longer have version {', '.join(lost)}"
        with suppress(BadInput):
            yield from _fewer_rows(*(pbtxt.read(f / "config.pbtxt") for f in (canary, live)))


def remove(folder: Path, home: Home, server: Endpoint | None = None) -> list[Path]:
    """Unload a canary with its other models, delete their folders, and return them."""
    folder = _absolute(folder)
    if folder.exists() or not _canary_models(folder):  # or only its other models are left
        _refuse_reload(_open_canary(folder), server)
    with opened(folder.parent, home.replaced) as repository:
        names = _canary_models(folder)
        try:
            if server:
                unload(server, names)
        except ConfigFailed as error:
            fix = "check that it is in explicit mode; for a server that polls, leave out --reload"
            cause = f"the server did not unload it, so no folder was removed: {error}"
            raise AutotuneError("--reload", cause, fix) from None
        for name in names:
            if folder.with_name(name).exists():
                repository.remove(name)
    return [folder.with_name(name) for name in names]


def _canary_models(folder: Path) -> list[str]:
    """Name a canary and the models that were exported as its parts, callers first."""
    names = [folder.name] if folder.exists() else []
    parts = {}
    for path in folder.parent.iterdir() if folder.parent.is_dir() else ():
        with suppress(IndexError, KeyError, TypeError, ValueError):
            own = read_manifest(path)
            is_part = own["member"] and path.name == f"{folder.name}_{own['member']}"
            if is_part and own["models"][-1] == folder.name != own["conditions"]["model"]["name"]:
                parts[path.name] = own["models"].index(path.name)
    return names + sorted(parts, key=parts.__getitem__, reverse=True)
