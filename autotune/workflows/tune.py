"""autotune run: takes the device, and joins the study's run or begins one."""

from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from autotune.export.folder import read_manifest
from autotune.kinds import prepare
from autotune.kinds.baseline import as_settled, baseline_must_work, deployed_trial, open_bench
from autotune.kinds.conditions import conditions
from autotune.kinds.kind import ModelKind
from autotune.log import log
from autotune.measure.answering import kept_if_killed
from autotune.ops.home import Home
from autotune.ops.run_log import run_log
from autotune.records import SEARCH, Clock, Run, digest
from autotune.search.forecast import forecaster_for
from autotune.store.store import Start, Store
from autotune.study.spec import StudyFile
from autotune.tuning.budget import Budget
from autotune.tuning.progress import Progress
from autotune.tuning.start import overrun_caveat, score_baseline
from autotune.tuning.task import Task
from autotune.tuning.worker import complete_run

# Keys that version 0.1.0 lacks, with their defaults. At those, its unfinished runs carry on.
LATER_KEYS: dict[str, object] = {"columns": (), "serve": False}
LATER_KEYS |= {"trust_remote_code": False, "allow_pickle": False}
LATER_KEYS |= dict.fromkeys(("trim_padding", "mixed_precision", "compiled"))
LATER_KEYS |= dict.fromkeys(("transport", "http_threads", "pinned_memory_mb"))
LATER_KEYS |= dict.fromkeys(("memory_share", "context", "chunked_prefill", "speculation"))
LATER_KEYS |= dict.fromkeys(("data_parallel", "pipeline_parallel", "expert_parallel", "default"))
LATER_KEYS |= {"help": (), "memory_share_of": "device"}


@dataclass(frozen=True)
class RunOptions:
    fresh: bool = False
    wait_s: float = 0  # for the device
    deployed: Path | None = None  # a model's folder, to measure too
    start: Start | None = None  # for a fleet's workers, the store as their driver found it
    origin: Path | None = None  # for a fleet's workers, where the driver's files are unpacked


def tune(
    file: StudyFile, home: Home, progress: Progress, options: RunOptions = RunOptions()
) -> Run:
    with run_log(home, file.study.name):
        job = prepare(file)
        log.info("server: %s", job.launch)
        with home.measuring(job, options.wait_s), home.store(create=True) as store:
            store.database.patient = True
            return _tune(job, home.variants, store, progress, options)


def _tune(
    job: ModelKind, cache: Path, store: Store, progress: Progress, options: RunOptions
) -> Run:
    start = options.start or store.start(job.study.name, options.fresh)
    earlier = [] if options.fresh else store.finished(job.study.name, SEARCH.remembered_runs)
    budget = Budget(job.study, Clock())
    with budget.building():
        bench = open_bench(job, cache)
    scored = [job.study.name, job.server.software, [rows.hash for rows in job.data.scored]]
    bench.kept = (
        cache / f"answers-{digest([scored, job.server.wire.name])[:20]}" if job.judge else None
    )
    with bench.deployer.keeping(), kept_if_killed(bench.kept, options.fresh):
        # First of all, since this is where data that does not fit the model shows.
        with baseline_must_work(job):
            overruns = score_baseline(bench, job.space, budget)
            job.check_baseline(bench)
        new = _new_run(job := as_settled(job, bench), options.origin)
        if (run := store.join(new, start)).status == "finished":
            return run
        budget.carry_on(run.search_seconds, run.build_seconds)
        paths = {"model_path": new.model_path, "member_paths": new.member_paths}
        run = run.but(status="running", spec=new.spec, **paths)
        folder, gpu = options.deployed, job.server.site.gpu
        task = Task(
            job.study,
            job.space,
            job.pattern,
            forecaster_for(bench.deployer.load),
            partial(conditions, job),
            job.left_out,
            [*job.notes, *map(overrun_caveat, overruns)],
            earlier=[(last, store.trials(last)) for last in earlier],
            deployed=partial(deployed_trial, job, bench, folder) if folder else None,
            deployed_from=_exported_from(folder, run.study) if folder else None,
            decisions=overruns,
            gpu=gpu.uuid if gpu else None,
        )
        return complete_run(task, bench, store, run, budget, progress)


def _exported_from(folder: Path, study: str) -> tuple[int, int] | None:
    """Return the run and the trial that a deployed model's manifest names, if of this study."""
    match read_manifest(folder):
        case {"study": name, "run": int(run), "measured": {"trial": int(trial)}} if name == study:
            return run, trial
    return None


def _new_run(job: ModelKind, origin: Path | None) -> Run:
    study, found = job.study, conditions(job, "nothing is confirmed yet")
    paths = [model.path.absolute() for model in job.served_models]
    if origin:  # a fleet's worker stores the paths as its driver has them
        paths = ["/" / p.relative_to(origin) if p.is_relative_to(origin) else p for p in paths]
    # A larger budget may carry a run on, and so may a like machine with the same files in another
    # place. Any other change would make its trials stale.
    kept = study.model_dump(exclude={"budget": True, "model": True, "server": {"gpus"}})
    if study.target.max_error_rate is None:  # so that a run from before that key carries on
        del kept["target"]["max_error_rate"]
    for key in study.quality.unused_keys if study.quality else ():  # likewise
        del kept["quality"][key]
    local: dict[str, Any] = {"model": {"source"}, "hardware": {"gpu": {"uuid"}}}
    alike = found.model_dump(exclude=local | {"measurement": {"launch", "generator"}})
    return Run(
        study=study.name,
        fingerprint=digest([as_fingerprinted(kept), alike]),
        model_path=str(paths[0]),
        member_paths=list(map(str, paths[1:])),
        spec=study.model_dump(mode="json"),
        started_at=datetime.now(UTC),
        objectives=study.objectives,
        pick=study.pick,
        warnings=list(map(str, job.notes)),
        conditions=found,
    )


def as_fingerprinted(value: Any) -> Any:
    """Reduce each path in a study to its file's name, since the conditions hash its contents; and
    drop the later keys that it does not use."""
    if isinstance(value, dict):
        used = (key for key in value if key not in LATER_KEYS or value[key] != LATER_KEYS[key])
        return {key: as_fingerprinted(value[key]) for key in used}
    return value.name if isinstance(value, Path) else value
