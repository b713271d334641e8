"""autotune run --ray: one worker on each GPU of a Ray cluster. Ray places them, and that is all:
they share the run through the store, as any processes would."""

import logging
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from autotune.errors import AutotuneError, BadInput, require
from autotune.export.folder import read_manifest
from autotune.log import log
from autotune.model.files import files_under
from autotune.ops import shipping
from autotune.ops.home import Home, find_home
from autotune.ops.isolation import in_own_process
from autotune.ops.run_log import run_log
from autotune.records import Run
from autotune.serving.process import Guarded, scratch_folder
from autotune.store.store import Store
from autotune.study.spec import StudyFile
from autotune.tuning.progress import Progress, Status
from autotune.variants.cache import intact_files, mark_used
from autotune.workflows.tune import RunOptions, tune

POLL_S = 2


@dataclass(frozen=True)
class WorkerJob:
    file: StudyFile
    store_url: str
    options: RunOptions


@dataclass(frozen=True)
class WorkerResult:
    run: int
    variants: dict[str, bytes]  # archives of the front's variants that this worker has, by key


Outcome = WorkerResult | AutotuneError


def tune_on_ray(
    address: str, file: StudyFile, home: Home, progress: Progress, options: RunOptions
) -> list[Run]:
    """Tune on a Ray cluster, and return a run for each kind of hardware, the fastest first."""
    require("ray", "ray", "--ray")
    if not home.is_shared:
        fix = "give --store postgresql://HOST/DATABASE, as every node can reach it"
        raise BadInput("--ray", "its workers cannot share a SQLite file", fix)
    if file.study.server.url or file.study.server.gpus:
        cause = "with --ray, Ray picks the GPUs"
        raise BadInput(file.place("server"), cause, "remove url and gpus")
    deployed = options.deployed
    others = read_manifest(deployed).get("models", ()) if deployed else ()
    more = [deployed, *(deployed.with_name(name) for name in others)] if deployed else []
    packed = shipping.pack(shipping.study_files(file, more))
    # Ray prints its own news, such as of a dead worker, where our results go.
    logged, quiet = run_log(home, file.study.name), redirect_stdout(sys.stderr)
    with logged, home.store(create=True) as store, home.using_cache(), quiet:
        store.database.patient = True
        start = store.start(file.study.name, options.fresh)
        job = WorkerJob(file, str(home.store_url), replace(options, start=start))
        first, shown = min([start.last_run + 1, *start.unfinished]), set[object]()
        done, errors = list[WorkerResult](), list[AutotuneError]()
        for result in _workers(address, job, packed):
            _show_news(store, file.study.name, first, shown, progress)
            if isinstance(result, AutotuneError):
                log.warning("a worker failed: %s: %s", result.place, result.cause)
                errors.append(result)
            elif result:
                done.append(result)
        if not done:
            raise errors[0]
        runs = [store.find(file.study.name, number) for number in {each.run for each in done}]
        for key, files in (pair for each in done for pair in each.variants.items()):
            shutil.rmtree(home.variants / key, ignore_errors=True)
            shipping.unpack(files, home.variants / key)
            mark_used(home.variants, store.id, [key])
    return sorted(runs, key=lambda run: -(run.front[0].throughput_rps or 0) if run.front else 0)


def _workers(address: str, job: WorkerJob, packed: bytes) -> Iterator[Outcome | None]:
    """Start the workers, and yield each one's result or error, and None after an idle poll."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    study = job.file.study
    try:
        if address.strip().lower() in ("", "local"):
            raise ValueError("that would start a cluster")
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, RuntimeError, ValueError) as error:
        fix = "give a running cluster's HOST:PORT from one of its nodes, or ray://HOST:PORT"
        raise BadInput("--ray", f"cannot join {address}: {error}", fix) from None
    try:
        nodes = [node for node in ray.nodes() if node["Alive"]]
        gpus = int(ray.cluster_resources().get("GPU", 0)) if study.server.gpus is None else 0
        places: list[dict[str, Any]] = [{"num_gpus": 1}] * gpus or [
            {"scheduling_strategy": NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)}
            for node in nodes
            if node["Resources"].get("CPU")
        ]
        if not places:
            raise BadInput("--ray", "the cluster has no GPU and no CPU to give", "add a node")
        log.info("starting %d worker(s), one on each %s", len(places), "GPU" if gpus else "node")
        task, files = ray.remote(max_calls=1)(_work), ray.put(packed)
        waiting = [task.options(max_retries=0, **place).remote(job, files) for place in places]
        polls_left = None
        while waiting and polls_left != 0:
            ready, waiting = ray.wait(waiting, timeout=POLL_S)
            polls_left = polls_left and polls_left - 1
            try:
                result = ray.get(ready[0]) if ready else None
            except ray.exceptions.RayError as error:
                fix = "install this autotune on every node; the same command carries on"
                result = AutotuneError("--ray", str(error).strip().splitlines()[-1][:500], fix)
            # One that has not started by the end, since its GPU is another job's, is not needed.
            if isinstance(result, WorkerResult) and polls_left is None:
                budget_s = 60 * (study.budget.minutes + study.budget.build_minutes)
                polls_left = int(budget_s / POLL_S) + 1
            yield result
    finally:
        ray.shutdown()


def _work(job: WorkerJob, packed: bytes) -> Outcome:
    """Tune on one node, in a process of its own, since Ray's threads would delay the generator."""
    scratch = scratch_folder()
    with Guarded([], scratch):
        shipping.unpack(packed, scratch)
        if (scratch / shipping.HUB).exists():
            os.environ["HF_HUB_CACHE"] = str(scratch / shipping.HUB)
        try:
            return in_own_process(partial(_tune_here, job, scratch), "spawn")
        except AutotuneError as error:
            return error


def _tune_here(job: WorkerJob, scratch: Path) -> WorkerResult:
    root, options = scratch / "root", job.options
    os.environ["AUTOTUNE_HOME"] = os.environ.get("AUTOTUNE_HOME") or str(scratch / "home")
    home = find_home(job.store_url)
    if (scratch / shipping.CONVERTED).exists():
        shutil.copytree(scratch / shipping.CONVERTED, home.conversions, dirs_exist_ok=True)
    deployed = options.deployed and shipping.under(root, options.deployed)
    file = shipping.relocated(job.file, root)
    run = tune(file, home, Progress(), replace(options, origin=root, deployed=deployed))
    variants = {}
    for artifact in (trial.artifact for trial in run.front if trial.artifact):
        own = [artifact, *artifact.members.values()]
        if all(intact_files(home.variants / each.variant_key) == each.files for each in own):
            for key in artifact.cache_keys:
                variants[key] = shipping.pack(files_under(home.variants / key))
    return WorkerResult(run.run, variants)


def _show_news(
    store: Store, study: str, first: int, shown: set[object], progress: Progress
) -> None:
    """Show the decisions and trials that workers have stored since the last call."""
    for run in store.runs(study, first):
        for number, decision in enumerate(store.decisions(run)):
            if (run.run, number) not in shown:
                shown.add((run.run, number))
                log.debug("%s", decision.line)
        for trial in store.trials(run):
            if (news := (run.run, trial.trial, trial.status)) not in shown:
                shown.add(news)
                progress.ended(Status(trial, None, None))
