"""Measures what each way to a faster winner gains, in interleaved rounds."""

import math
import multiprocessing
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psutil
from onnx import TensorProto, helper

from autotune.kinds import prepare
from autotune.measure.session import Session
from autotune.records import Config
from autotune.study.reader import read_study
from autotune.variants.runner import onnxruntime_session
from scripts.benchmarks import ours
from tests.models import save_graph, write_full_study
from tests.python_models import python_model

ROUNDS = 5
IMAGE = ["batch", 3, 224, 224]  # 602 KB at fp32
BARE_BATCHES = (1, 4, 16)


def speeds(study: Path, home: Path, configs: Sequence[Config], seconds: float) -> list[float]:
    """Return each config's median rate in a closed loop, over rounds in rotating order."""
    with ExitStack() as stack:
        sessions = [stack.enter_context(ours.deployed(study, home, dict(c))) for c in configs]
        counts = [max(8, round(_speed(session, 16) * seconds)) for session in sessions]
        rates = [list[float]() for _ in sessions]
        for first in range(ROUNDS):
            for at in np.roll(range(len(sessions)), -first):
                rates[at].append(_speed(sessions[at], counts[at]))
    return list(map(statistics.median, rates))


def _speed(session: Session, requests: int) -> float:
    levels = [session.saturating_concurrency] * requests
    return requests / float(session.closed(levels).ended.max())


def mixed(study: Path, home: Path, seconds: float) -> dict:
    """Tune a model whose plain int8 fails, and time the mix that passed beside it and fp32."""
    tuned = ours.tune(study, home)
    trials = {Config(**trial["config"]): trial for trial in reversed(tuned.trials)}
    plain = next(c for c in trials if c.precision == "int8" and not c.mix)
    verdicts = {
        c.label: (t["quality"]["verdict"], t["quality"]["delta"]) for c, t in trials.items()
    }
    passed = [c for c in trials if c.mix and verdicts[c.label][0] == "pass"]
    if verdicts[plain.label][0] != "fail" or not passed:
        return {"verdicts": verdicts}
    mix = passed[0]
    fp32 = mix.but(precision="fp32", quantization=None, mix=None)
    rates = speeds(study, home, [fp32, mix.but(mix=None), mix], seconds)
    return {"verdicts": verdicts, "mix": mix.label, "plain": plain.label, "rates": rates}


def _loop(folder: Path, feeds: list[dict], threads: int, seconds: float) -> float:
    session, rows = onnxruntime_session(folder, threads), 0
    session.run(None, feeds[0])
    began = time.perf_counter()
    while (taken := time.perf_counter() - began) < seconds:
        session.run(None, feed := feeds[rows % len(feeds)])
        rows += len(next(iter(feed.values())))
    return rows / taken


def against_bare(study: Path, home: Path, target_ms: float, seconds: float) -> dict:
    """Bisect a winner's limit, and between its steps run its model in a loop on each core. The
    bare rate is that of the best batch size."""
    winner, job = ours.tune(study, home).winner, prepare(read_study(study))
    folder, rows = job.model.files["1/model.onnx"], job.data.workload
    (work := home / "bare").mkdir(exist_ok=True)
    (work / "model.onnx").symlink_to(folder)
    cores, bare = job.server.site.cores, {size: list[float]() for size in BARE_BATCHES}
    bracket = [winner["limit_rps"] / 2, winner["limit_rps"] * 1.5]
    pool = ProcessPoolExecutor(cores, multiprocessing.get_context("spawn"))
    with pool, ours.deployed(study, home, winner["config"]) as session:
        for _ in range(ours.BISECTIONS):
            rate = math.sqrt(math.prod(bracket))
            bracket[ours.replay_p99(session, rate, round(rate * seconds), 7) > target_ms] = rate
            for size, found in bare.items():
                feed = {
                    n: np.concatenate([rows.request(r)[n] for r in range(size)])
                    for n in rows.columns
                }
                loops = [pool.submit(_loop, work, [feed], 1, seconds / 8) for _ in range(cores)]
                found.append(sum(loop.result() for loop in loops))
    limit = bracket[0] * (bracket[0] > winner["limit_rps"] / 2)
    best = max(map(statistics.median, bare.values()))
    return {"limit_rps": limit, "bare_rps": best, "config": str(Config(**winner["config"]))}


def image_study(work: Path, name: str, **server: str) -> Path:
    """Write a study of a model that takes an image and does next to nothing with it."""
    nodes = [helper.make_node("Slice", ["image", "first", "end"], ["corner"])]
    ends = (
        [("image", TensorProto.FLOAT, IMAGE)],
        [("corner", TensorProto.FLOAT, ["batch", 3, 1, 1])],
    )
    cuts = {"first": np.zeros(4, np.int64), "end": np.array([2**30, 3, 1, 1])}
    save_graph(work / "corner.onnx", nodes, *ends, cuts)
    server |= {"launch": "embedded"}
    keys = {"model": "corner.onnx", "target": {"p99_ms": 100}, "workload": {"client_processes": 1}}
    return write_full_study(work / f"{name}.yaml", **keys, server=server)


def shared_memory(work: Path, home: Path, rate: float, seconds: float) -> dict:
    """Return the microseconds of CPU for each large request, in the generator and in the server."""
    ways, found = ("network", "system_shared_memory"), dict[str, list[list[float]]]()
    with ExitStack() as stack:
        sessions = {}
        for way in ways:
            study = image_study(work, way, transport=way)
            config = prepare(read_study(study)).space.baseline.but(
                instance_count=1, threads_per_instance=1
            )
            sessions[way] = stack.enter_context(ours.deployed(study, home, dict(config)))
        for seed in range(ROUNDS):
            for way in ways[:: 1 if seed % 2 else -1]:
                session = sessions[way]
                family = list(map(psutil.Process, session.deployment.pids()))
                before = time.process_time(), sum(map(ours.cpu_seconds, family))
                probe, _ = session.probe(rate, round(rate * seconds), seed, "measure")
                after = time.process_time(), sum(map(ours.cpu_seconds, family))
                each = np.subtract(after, before) * 1e6 / (probe.requests + probe.warmup_requests)
                found.setdefault(way, []).append(each.tolist())
    return {way: np.median(own, axis=0).tolist() for way, own in found.items()}


def runner_cost(work: Path, home: Path) -> dict:
    """Return the microseconds that Triton counts as computing a tiny lone request in the runner,
    beside those of ONNX Runtime's own call, and of a Python model that only echoes."""
    ends = ([(name, TensorProto.FLOAT, ["batch", 4])] for name in ("INPUT", "OUTPUT"))
    folder = save_graph(
        work / "tiny/model.onnx", [helper.make_node("Relu", ["INPUT"], ["OUTPUT"])], *ends
    ).parent
    python_model(
        work / "echo",
        'return [answer(get(each, "INPUT")) for each in requests]',
        "max_batch_size: 4",
    )
    found: dict[str, list[float]] = {"runner": [], "echo": [], "bare": []}
    with ExitStack() as stack:
        sessions = {}
        for name, model in (("runner", "tiny/model.onnx"), ("echo", "echo")):
            study = write_full_study(work / f"{name}.yaml", model=model, target={"p99_ms": 100})
            config = prepare(read_study(study)).space.baseline.unbatched.but(instance_count=1)
            sessions[name] = stack.enter_context(ours.deployed(study, home, dict(config)))
        for _ in range(ROUNDS):
            for name, session in sessions.items():
                before = session.deployment.totals()
                session.closed([1] * 2000)
                found[name].append((session.deployment.totals().compute_ms - before.compute_ms) / 2)
            found["bare"].append(1e6 / _loop(folder, [{"INPUT": np.ones((1, 4), "f")}], 1, 0.2))
    return {name: statistics.median(own) for name, own in found.items()}
