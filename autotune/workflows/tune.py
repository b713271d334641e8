"""autotune run: takes the device, and joins the study's run or begins one."""

from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from autotune.kinds.baseline import baseline_must_work, open_lab, try_longest
from autotune.kinds.conditions import conditions
from autotune.kinds.prepare import prepare
from autotune.kinds.prepared import Prepared
from autotune.ops.home import Home
from autotune.ops.progress import Progress, Status
from autotune.records.base import digest
from autotune.records.run import Run
from autotune.store.lease import WorkerLease
from autotune.store.store import Start
from autotune.study.spec import StudyFile
from autotune.tuning.budget import Budget
from autotune.tuning.worker import Tuning


@dataclass(frozen=True)
class RunOptions:
    fresh: bool = False
    wait_s: float = 0  # for the device
    deployed: Path | None = None  # a model's folder, to measure too
    start: Start | None = None  # for a fleet's workers, the store as their driver found it
    origin: Path | None = None  # for those, the folder that stands for the driver's root


def tune(
    file: StudyFile, home: Home, progress: Progress, options: RunOptions = RunOptions()
) -> Run:
    job = prepare(file)
    progress.note(f"server: {job.launch}")
    with home.measuring(job, options.wait_s, progress.note), home.store(create=True) as store:
        store.database.on_outage = progress.note
        start, budget = (
            options.start or store.start(job.study.name, options.fresh),
            Budget(job.study),
        )
        earlier = [] if options.fresh else store.finished(job.study.name, 1)
        with budget.building():
            lab = open_lab(job, home.variants)
        lab.announce = lambda activity: progress.show(Status(activity, None, None, budget.left()))
        with lab.deployer.keeping():
            # First of all, since this is where data that does not fit the model shows.
            with baseline_must_work(job, lab):
                lab.quality(job.space.baseline)
                if job.llm:
                    with lab.deployed(job.space.baseline) as session:
                        try_longest(job, session)
            new = _new_run(job, options.origin)
            run = store.join(new, start)
            if run.status == "finished":
                return run
            budget.carry_on(run.search_seconds, run.build_seconds)
            paths = {"model_path": new.model_path, "member_paths": new.member_paths}
            run = run.but(status="running", spec=new.spec, **paths)
            with WorkerLease(store.database, run.run) as lease:
                tuning = Tuning(
                    job, lab, home, store, lease, progress, run, budget, options.deployed
                )
                return tuning.complete([trial.config for last in earlier for trial in last.front])


def _new_run(job: Prepared, origin: Path | None) -> Run:
    study, found = job.study, conditions(job, "nothing is confirmed yet")
    paths = [
        model.path.absolute() for model in (job.model, *(m.model for m in job.members.values()))
    ]
    named = [
        f"/{p.relative_to(origin)}" if origin and p.is_relative_to(origin) else str(p)
        for p in paths
    ]
    # A larger budget may carry a run on, and so may a like machine with the same files in another
    # place. Any other change would make its trials stale.
    kept = study.model_dump(exclude={"budget": True, "model": True, "server": {"gpus"}})
    alike = found.model_dump(
        exclude={
            "model": {"source"},
            "hardware": {"gpu": {"uuid"}},
            "measurement": {"launch", "generator"},
        }
    )
    return Run(
        study=study.name,
        fingerprint=digest([_placeless(kept), alike]),
        model_path=named[0],
        member_paths=named[1:],
        spec=study.model_dump(mode="json"),
        started_at=datetime.now(UTC),
        objectives=study.objectives,
        pick=study.pick,
        warnings=job.notes,
        conditions=found,
    )


def _placeless(value: Any) -> Any:
    """The conditions have a hash of each file's contents."""
    if isinstance(value, dict):
        return {key: _placeless(inner) for key, inner in value.items()}
    return value.name if isinstance(value, Path) else value
