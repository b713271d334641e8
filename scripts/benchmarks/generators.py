"""Our generator beside Perf Analyzer, and our throughput under MLPerf's LoadGen."""

import itertools
import queue
import re
import statistics
import subprocess
import threading
import time
from pathlib import Path

import psutil

from autotune.load.transport import Ledger
from autotune.measure.session import Session
from scripts.benchmarks.ours import cpu_seconds
from scripts.benchmarks.peers import Tools

ROUNDS = 3
SETTLE_S = 1.5


def cpu_per_request(tools: Tools, session: Session, name: str, rate: float, seconds: float) -> dict:
    """In microseconds, by turns. Start-up is left out for both."""
    host, port = session.deployment.address
    command = [tools.perf_analyzer, "-m", name, "-u", f"{host}:{port}", "-i", "http", "--async"]
    command += [f"--request-rate-range={rate}", "--request-distribution=poisson", "-p", "600000"]
    ours, theirs = [], []
    for seed in range(ROUNDS):
        before = time.process_time()
        probe, _ = session.probe(rate, round(rate * seconds), seed, "measure")
        ours.append((time.process_time() - before) / (probe.requests + probe.warmup_requests))
        with subprocess.Popen(command, env=tools.environment, stdout=subprocess.DEVNULL) as peer:
            try:
                time.sleep(SETTLE_S)
                session.batches()
                before = cpu_seconds(psutil.Process(peer.pid))
                time.sleep(seconds)
                used = cpu_seconds(psutil.Process(peer.pid)) - before
                theirs.append(used / sum(size * n for size, (_, n) in session.batches().items()))
            finally:
                peer.kill()
    return {"ours_us": statistics.median(ours) * 1e6, "theirs_us": statistics.median(theirs) * 1e6}


def send_lag(session: Session, rate: float, seconds: float) -> dict:
    probes = [session.probe(rate, round(rate * seconds), n, "measure")[0] for n in range(ROUNDS)]
    return {
        "p99_ms": [probe.send_lag_ms.p99 for probe in probes],
        "cpu_us": statistics.median(probe.client_cpu_us or 0 for probe in probes),
        "errors": sum(probe.errors for probe in probes),
    }


def loadgen(session: Session, rate: float, target_ms: float, seconds: float, folder: Path) -> dict:
    """LoadGen schedules, times and judges. Only the sockets are ours, a thread to each."""
    import mlperf_loadgen as lg

    waiting: queue.SimpleQueue[int | None] = queue.SimpleQueue()
    errors: list[str] = []

    def serve() -> None:
        ledger = Ledger([0.0])
        transport = session.deployment.wire.connect(session.deployment.address, ledger, 1)
        for payload in itertools.cycle(session.load.mix.payloads):
            if (query := waiting.get()) is None:
                break
            transport.send(0, payload)
            while transport.in_flight:
                transport.wait(1)
            lg.QuerySamplesComplete([lg.QuerySampleResponse(query, 0, 0)])
        errors.extend(ledger.errors.values())
        transport.close()

    def issue(samples: list) -> None:
        for sample in samples:
            waiting.put(sample.id)

    settings, logs = lg.TestSettings(), lg.LogSettings()
    settings.scenario, settings.mode = lg.TestScenario.Server, lg.TestMode.PerformanceOnly
    settings.server_target_qps = rate
    settings.server_target_latency_ns = round(target_ms * 1e6)
    settings.server_target_latency_percentile = 0.99
    settings.min_duration_ms, settings.min_query_count = round(seconds * 1e3), 1
    folder.mkdir()
    logs.log_output.outdir, logs.enable_trace = str(folder), False
    threads = [threading.Thread(target=serve) for _ in range(round(2 * rate * target_ms / 1e3))]
    for thread in threads:
        thread.start()
    system = lg.ConstructSUT(issue, lambda: None)
    samples = lg.ConstructQSL(256, 256, lambda _: None, lambda _: None)
    lg.StartTestWithLogSettings(system, samples, settings, logs)
    for _ in threads:
        waiting.put(None)
    for thread in threads:
        thread.join()
    lg.DestroyQSL(samples)
    lg.DestroySUT(system)
    summary = (folder / "mlperf_log_summary.txt").read_text()
    verdict = re.findall(r"Result is : (\w+)", summary)[0]
    p99_ms = int(re.findall(r"99.00 percentile latency \(ns\)\s*: (\d+)", summary)[0]) / 1e6
    return {"rps": rate, "result": "ERRORS" if errors else verdict, "p99_ms": p99_ms}
